"""Observing a deterministic quantity."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import coarea
from coarea.target.density import Density
from tests.support import assert_mean, posterior


def product():
    return numpyro.sample("x", dist.Normal()) * numpyro.sample("y", dist.Normal())


def named():
    numpyro.deterministic("z", product())


def as_a_point_mass():
    numpyro.sample("z", dist.Delta(product()))


def with_pymc(observe):
    with pm.Model() as model:
        z = pm.Normal("x") * pm.Normal("y")
        if observe:
            pm.Deterministic("z", z)
        else:
            pm.DiracDelta("z", z, observed=2.0)
    return coarea.from_pymc(pm.observe(model, {"z": 2.0}) if observe else model)


WAYS = {
    "condition": lambda: coarea.from_numpyro(handlers.condition(named, {"z": 2.0})),
    "in a scope": lambda: coarea.from_numpyro(
        handlers.scope(handlers.condition(named, {"z": 2.0}), "a")
    ),
    "Delta": lambda: coarea.from_numpyro(
        lambda: numpyro.sample("z", dist.Delta(product()), obs=2.0)
    ),
    "Delta, conditioned": lambda: coarea.from_numpyro(
        handlers.condition(as_a_point_mass, {"z": 2.0})
    ),
    "pm.observe": lambda: with_pymc(observe=True),
    "DiracDelta": lambda: with_pymc(observe=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_observation_becomes_the_constraint(way):
    model = WAYS[way]()
    density, point = Density.of(model), np.array([0.5, 3.0])
    assert model.summary.endswith("z (rigid, conditional)")
    height, residuals = jax.jit(lambda x: (density.log_unconstrained(x), density.residuals(x)))(
        point
    )
    assert height == pytest.approx(stats.norm.logpdf(point).sum())
    np.testing.assert_allclose(residuals, [-0.5])


def test_what_is_no_constraint():
    model = coarea.from_numpyro(as_a_point_mass)
    assert (model.program.derived, model.constraints) == (("z",), ())

    def known():
        named()
        numpyro.sample("other", dist.Normal())

    given = handlers.condition(known, {"x": 1.0, "y": 2.0, "z": 2.0})
    assert not coarea.from_numpyro(given).constraints


def test_a_mask_gets_the_line_to_write():
    def model():
        x = numpyro.sample("x", dist.Normal(np.zeros(2)))
        numpyro.sample("z", dist.Delta(x).mask(np.array([True, False])), obs=np.ones(2))

    with pytest.raises(coarea.ModelError, match=r"\.constrain\(lambda p: p\['z'\]\[mask\]"):
        coarea.from_numpyro(model)


@pytest.mark.slow
def test_a_series_that_is_observed_exactly():
    def step(*_):
        x, y = (numpyro.sample(name, dist.Exponential()) for name in "xy")
        return None, numpyro.deterministic("z", x + y)

    given = handlers.condition(lambda: scan(step, None, None, length=2), {"z": [1.0, 4.0]})
    p = posterior(coarea.from_numpyro(given), 1000)
    np.testing.assert_allclose(p["z"][0, 0], [1.0, 4.0])
    assert_mean(p["x"][..., 1], 2.0, 1.0)
