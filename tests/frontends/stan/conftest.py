import warnings

import pytest

import coarea


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """`from_stan` on a text. It raises unless the results are Stan's."""

    def load(code, data=None):
        path = tmp_path_factory.mktemp("stan") / "model.stan"
        path.write_text(code, encoding="utf-8")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*stanli cannot run")
            return coarea.from_stan(path, data)

    return load
