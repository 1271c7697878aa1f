"""The vectorised kernel, on whatever device JAX has."""

import jax.numpy as jnp
import numpy as np
import pytest

import coarea
from tests.support import assert_mean, ellipse, flat, funnel, margins, normal


def batch(model, chains=256, draws=150, **options):
    options = {"warmup": 200, "seed": 1} | options
    return coarea.sample(model, chains=chains, draws=draws, vectorize=True, **options).posterior


@pytest.mark.slow
def test_the_fixman_term():
    model = flat(x=(), y=()).constrain(ellipse, 1.0)
    draws = batch(model)
    assert_mean(draws["x"] ** 2, 4.5, 3.476396, 4.832302)
    np.testing.assert_array_equal(batch(model)["x"], draws["x"])


@pytest.mark.slow
def test_a_lifted_funnel():
    assert_mean(batch(funnel(0.01), draws=400)["v"], 0.6379479, 2.01546)


@pytest.mark.slow
def test_components_get_their_weights():
    model = coarea.from_log_density(
        lambda p: -0.5 * ((p["x"] - 0.5) ** 2 + p["y"] ** 2), {"x": (), "y": ()}
    ).constrain(lambda p: p["x"] * p["y"], 1.0)
    assert_mean(batch(model)["x"] > 0, 0.7502863, 0.5)


@pytest.mark.slow
def test_thousands_of_short_chains_with_linear_constraints():
    x = batch(normal(x=(3, 3)).constrain(margins), chains=4096, draws=20, warmup=100)["x"].values
    assert x.shape == (4096, 20, 3, 3)
    assert_mean((x**2).mean(axis=(1, 2, 3))[None], 4 / 9, 1.0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:R-hat is 1.0")  # of the worst of 80 elements
def test_a_structured_solver():
    model = flat(x=40, y=40).constrain(lambda p: p["x"] ** 2 / 9 + p["y"] ** 2, 1.0)
    draws = batch(model, chains=16, draws=300, warmup=100)
    assert draws.attrs["solver"] == "block"
    assert_mean((draws["x"].values ** 2).mean(axis=2), 4.5, 3.476396)


@pytest.mark.slow
def test_chains_that_disagree_are_reported():
    model = coarea.from_log_density(lambda p: -0.5 * jnp.sum((p["x"] / 1e3) ** 2), {"x": 2})
    starts = [{"x": np.full(2, 1e9 * (chain // 32))} for chain in range(64)]
    with pytest.warns(coarea.SamplingWarning):
        batch(model, chains=64, draws=10, warmup=0, init=starts)


@pytest.mark.slow
def test_a_batch_too_large_for_the_device_is_refused():
    model = normal(x=30_000, y=()).constrain(lambda p: p["x"] @ p["x"], 30_000.0)
    with pytest.raises(coarea.ModelError, match=r"Use at most [\d,]+ chains"):
        coarea.sample(model, chains=10**6, draws=1, vectorize=True, var_names="y")
