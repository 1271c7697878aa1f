"""Posterior means that others have published, on real data."""

import os

import numpy as np
import pytest
from arviz_stats.base import array_stats

import coarea
from benchmarks import nuts_problems
from tests.support import reduced

pytestmark = pytest.mark.skipif(
    not os.path.isdir(os.environ.get(nuts_problems.DATA_VARIABLE, "")),
    reason=f"{nuts_problems.DATA_VARIABLE} names no folder",
)


def assert_published(draws, mean, sd, effective):
    """The reference has a Monte Carlo error too, from about this many `effective` draws."""
    draws = np.asarray(draws)
    error = np.hypot(array_stats.mcse(draws), sd / np.sqrt(effective))
    assert abs(draws.mean() - mean) < 4 * error < 0.6 * sd


@pytest.mark.slow
def test_lip_cancer_in_scotland():
    draws = coarea.sample(nuts_problems.scotland().model, draws=4000, seed=1).posterior
    assert draws.attrs["solver"] == "eliminated, dense"
    assert_published(draws["b0"], -0.217, 0.129, 400)
    assert_published(draws["b1"][..., 0], 0.365, 0.134, 400)
    assert_published(draws["sigma"], 0.514, 0.0885, 400)
    assert_published(draws["rho"], 0.878, 0.144, 400)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:R-hat is 1.0", "ignore:The effective sample")
def test_traffic_injuries_in_new_york():
    """The intercept trades off with the sum, so projected starts have next to no density."""
    model, names = nuts_problems.new_york().model, ["b0", "sigma", "rho"]
    trace = coarea.sample(model, draws=900, warmup=200, chains=2, seed=1, var_names=names)
    assert trace.sample_stats["n_steps"].mean() < 130
    # The intercept is published to two decimals.
    assert abs(trace.posterior["b0"].mean() + 6.61) < 0.008
    assert_published(trace.posterior["sigma"], 1.18, 0.0335, 400)
    assert_published(trace.posterior["rho"], 0.540, 0.040, 400)


@pytest.mark.parametrize("seed", [1, 4, 6])
def test_lynx_and_hare(seed):
    """Most starts lead to a mode with no mass, or to a trajectory that overflows."""
    draws = coarea.sample(
        nuts_problems.lynx_hare().model, draws=3000, chains=2, seed=seed
    ).posterior
    found = np.concatenate([draws[x] for x in ("rates", "initial", "sigma")], axis=2)
    means = 0.54686, 0.027747, 0.80010, 0.024086, 34.035, 5.9359, 0.24806, 0.25102
    sds = 0.0631, 0.00416, 0.0894, 0.00353, 2.917, 0.531, 0.0433, 0.0436
    for index, (mean, sd) in enumerate(zip(means, sds, strict=True)):
        assert_published(found[..., index], mean, sd, 10_000)


def test_soil_is_lifted_wherever_its_starts_fall():
    model = nuts_problems.soil().model
    assert all(reduced(model, seed=seed).target.n_lifted for seed in range(16))


@pytest.mark.slow
def test_soil_is_lifted_and_does_not_diverge():
    trace = coarea.sample(nuts_problems.soil().model, draws=2000, seed=1)
    assert trace.posterior.attrs["solver"] == "Woodbury"
    assert not trace.sample_stats["diverging"].any()
