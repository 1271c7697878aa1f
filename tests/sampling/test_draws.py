"""Thinning, and the choice of variables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coarea
from coarea.mcmc.chain import STATS
from coarea.sampling.draws import Draws
from tests.support import normal, parabola

MODEL = coarea.from_numpyro(parabola).constrain("gap", 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("vectorize", [False, True])
def test_thinned_draws_are_those_of_the_whole_run(vectorize):
    options = {"draws": 3002, "chains": 4, "seed": 1, "vectorize": vectorize}
    whole = coarea.sample(MODEL, **options)
    thinned = coarea.sample(MODEL, thin=3, var_names=np.array(["y", "gap"]), **options)
    assert list(thinned.posterior.data_vars) == ["y", "gap"]
    np.testing.assert_allclose(thinned.posterior["y"], whole.posterior["y"][:, 2::3], rtol=1e-14)
    np.testing.assert_array_equal(thinned.sample_stats["lp"], whole.sample_stats["lp"][:, 2::3])


def test_keeping_only_the_constrained_quantity_raises_no_alarm():
    assert abs(coarea.sample(MODEL, var_names="gap", seed=1).posterior["gap"]).max() < 1e-8


@given(st.integers(1, 7), st.lists(st.integers(1, 9), min_size=7, max_size=12), st.integers(0, 99))
def test_thinning_hides_no_divergence_however_the_run_is_cut(thin, chunks, seed):
    draws = Draws(MODEL.program, 1, sum(chunks), thin)
    stats = np.random.default_rng(seed).integers(0, 4, (1, draws.iterations, len(STATS)))
    ends = np.unique(np.minimum(np.cumsum([0, *chunks]), draws.iterations))
    for start, stop in zip(ends, ends[1:], strict=False):  # noqa: RUF007
        draws.note(slice(0, 1), start, stats[:, start:stop])
    expected, outcome = stats[:, thin - 1 :: thin].copy(), STATS.index("outcome")
    expected[..., outcome] = stats[..., outcome].reshape(-1, thin).max(axis=1)
    np.testing.assert_array_equal(draws.stats, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thin": 0}, "`thin` must be an integer"),
        ({"thin": 20, "draws": 10}, "none of the 10 draws"),
        ({"var_names": ["gapp"]}, "Did you mean 'gap'"),
        ({"var_names": []}, "`var_names` is empty"),
        ({"vectorize": "gpu"}, "`vectorize` must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(coarea.ModelError, match=message):
        coarea.sample(MODEL, **options)


@pytest.mark.slow
def test_draws_too_wide_for_the_kernels_buffer():
    trace = coarea.sample(normal(x=70_000), draws=5, warmup=5, chains=1, seed=1)
    assert trace.posterior["x"].shape == (1, 5, 70_000)


def test_draws_that_do_not_fit_are_refused_with_the_remedy():
    with pytest.raises(coarea.ModelError, match=r"32,00\d\.\d GB.*`thin`.*`var_names`"):
        coarea.sample(normal(x=10**6), draws=10**6)
