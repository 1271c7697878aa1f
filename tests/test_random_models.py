import pytest

from tests.random_models import judge


@pytest.mark.parametrize("seed", [15, 29, 108, 136, 182])
@pytest.mark.slow
def test_a_random_model_agrees_with_a_thin_shell(seed):
    verdict, notes = judge(seed)
    assert verdict == "right", notes
