"""Units change neither the conditional answer nor what it costs."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st

import coarea
from benchmarks.problems import curve
from tests.support import assert_mean, ess, funnel, independent, normal, posterior


def mixed(units, rows, scale):
    """A parabola with priors, an ellipse without, and positive parts of a total."""

    def log_prior(p):
        x, parts = p["x"] / units[:2], p["parts"] / units[4:]
        return -0.5 * x @ x + jnp.sum(np.array([1, 2]) * jnp.log(parts) - parts)

    def equations(p):
        x, e, parts = p["x"] / units[:2], p["e"] / units[2:4], p["parts"] / units[4:]
        return rows * jnp.stack([x[1] - x[0] ** 2, e[0] ** 2 / 9 + e[1] ** 2, parts.sum()])

    model = coarea.from_log_density(
        log_prior, {"x": 2, "e": 2, "parts": 2}, supports={"parts": dist.constraints.positive}
    )
    return model.constrain(equations, rows * [0, 1, 1], scale=scale * rows)


def cost(units, rows, scale):
    trace = coarea.sample(mixed(units, rows, scale), draws=3000, seed=1)
    x, e, parts = (trace.posterior[name].values[..., 0] for name in ("x", "e", "parts"))
    assert_mean((x / units[0]) ** 2, 0.366, 0.501)
    assert_mean((e / units[2]) ** 2, 4.5, 3.476396)
    assert_mean(parts / units[4], 0.4, 1 / 3)
    return trace.sample_stats["n_steps"].sum().item() / min(map(ess, (x, e, parts)))


@cache
def plain_cost(scale):
    return cost(np.ones(6), np.ones(3), scale)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.integers(-9, 9), min_size=9, max_size=9), st.sampled_from([0.0, 1e-4]))
def test_any_units(exponents, scale):
    units = 10.0 ** np.array(exponents)
    assert 0.5 < cost(units[:6], units[6:], scale) / plain_cost(scale) < 2


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e8])
def test_meters_with_flat_priors(unit):
    model = coarea.from_log_density(
        lambda p: 0.0,
        {"flow": 3},
        log_likelihood=lambda p: -0.5 * jnp.sum((p["flow"] / unit - np.array([10, 6, 3])) ** 2),
    )
    flow = posterior(model.constrain(lambda p: p["flow"] @ np.array([1, -1, -1])))["flow"] / unit
    assert_mean(flow[..., 0], 29 / 3, 10.0)
    assert_mean((flow[..., 2] - 10 / 3) ** 2, 2 / 3, 1.0)


@pytest.mark.parametrize("rate", [1e-8, 1.0])
def test_a_large_total(rate):
    model = independent(x=dist.Gamma(np.array([2.0, 3.0, 5.0]), rate))
    x = posterior(model.constrain(lambda p: p["x"].sum(), 6.3e8))["x"]
    assert_mean(x[..., 0] / 6.3e8, 0.2, 0.1428571)


@pytest.mark.parametrize("scale", [None, 1e-3])
def test_a_large_offset(scale):
    offset = np.array([1e9, -3e8])
    model = independent(x=dist.Normal(offset)).constrain(
        lambda p: p["x"][1] - (p["x"][0] - offset[0]) ** 2, offset[1], scale=scale
    )
    assert_mean((posterior(model)["x"][..., 0] - offset[0]) ** 2, 0.366, 0.501)


@pytest.mark.parametrize(("unit", "exact"), [(3.0, 4.5), (1.0, 3.476396)])
def test_the_surface_measure_is_in_the_users_units(unit, exact):
    model = coarea.from_log_density(lambda p: 0.0, {"x": 2}).constrain(
        lambda p: 1e9 * ((unit * p["x"][0]) ** 2 / 9 + p["x"][1] ** 2), 1e9, measure="surface"
    )
    assert_mean((unit * posterior(model)["x"][..., 0]) ** 2, exact, 4.5 + 3.476396 - exact)


@pytest.mark.parametrize("kind", [list, np.float32, np.int32, pd.Series, jnp.array])
def test_values_scales_and_starts_of_any_kind(kind):
    model = normal(x=2).constrain("x", kind([2, 4]), scale=kind([1, 0]))
    x = posterior(model, 1000, init={"x": kind([1, 1])})["x"]
    assert_mean(x[..., 0], 1.0, 0.0)
    np.testing.assert_allclose(x[..., 1], 4.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [curve, *(lambda s=s: funnel(s) for s in (1.0, 0.2, 1e-2, 1e-4, 1e-8, None))]
)
def test_uneven_curvature_mixes_with_defaults(model):
    for seed in range(3):
        for draws in posterior(model(), 1000, seed).values():
            for series in draws.reshape(4, 1000, -1).transpose(2, 0, 1):
                assert array_stats.rhat(series) < 1.01
                assert ess(series) > 400
