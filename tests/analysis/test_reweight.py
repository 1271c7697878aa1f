import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import coarea
from coarea import ModelError
from tests.support import assert_mean, ellipse, flat, independent, normal


def model(**options):
    return flat(x=(), y=()).constrain(ellipse, **{"value": 1.0} | options)


def moved(source, target):
    return coarea.reweight(coarea.sample(source, draws=10_000, seed=1), source, target).posterior


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "exact", "fraction"),
    [
        ({}, {"measure": "surface"}, 3.476396, 0.9049014),
        ({"measure": "surface"}, {}, 4.5, 0.8761349),
        ({"scale": 1e-6}, {"scale": 1e-6, "measure": "surface"}, 3.476396, 0.9049014),
        ({}, {}, 4.5, 1.0),
    ],
)
def test_between_measures(source, target, exact, fraction):
    result = moved(model(**source), model(**target))
    assert_mean(result["x"] ** 2, exact, 4.5 + 3.476396 - exact)
    assert result.attrs["ess_fraction"] == pytest.approx(fraction, abs=0.005)
    assert result.attrs["pareto_k"] < 0.5


def test_between_scales():
    result = moved(model(scale=0.1), model(scale=0.05))
    assert_mean((ellipse(result) - 1) ** 2, 0.05**2, 0.1**2)
    assert result.attrs["ess_fraction"] == pytest.approx(0.6614378, abs=0.01)


@pytest.mark.slow
def test_between_two_ways_of_writing_a_constraint():
    gammas = independent(x=dist.Gamma(4.0), y=dist.Gamma(4.0))
    difference = gammas.constrain(lambda p: p["x"] - p["y"])
    ratio = gammas.constrain(lambda p: p["x"] / p["y"], 1.0)
    result = moved(difference, ratio)
    assert_mean(result["x"], 4.0, 3.5)
    assert result.attrs["constraints"] == "constraint_1 (rigid, conditional)"


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (lambda: model(scale=0.01), model, "No weight links a soft constraint to a rigid one"),
        (model, lambda: model(scale=0.01), "No weight links a soft constraint to a rigid one"),
        (lambda: model(scale=0.01), lambda: model(scale=0.05), "unreliable: Pareto k"),
        (lambda: model(scale=0.1), lambda: model(scale=1e-4), "unreliable"),
        (model, lambda: model(value=2.0), "level sets differ in 'ellipse'"),
        (model, lambda: flat(x=(), z=()), "do not match.*x, y.*x, z"),
        (
            lambda: normal(x=2).constrain(lambda p: p["x"][0], 1.0),
            lambda: normal(x=2).constrain(lambda p: jnp.square(p["x"][0]), 1.0),
            "level sets differ",
        ),
        (
            lambda: independent(x=dist.Uniform(0, 1)),
            lambda: independent(x=dist.Uniform(0, 2)),
            "'x' has different bounds",
        ),
    ],
)
def test_refusals(source, target, message):
    trace = coarea.sample(source(), seed=1)
    with pytest.raises(ModelError, match=message):
        coarea.reweight(trace, source(), target())


def test_a_trace_of_another_model():
    trace = coarea.sample(model(), seed=1)
    before = trace.posterior["x"].values.copy()
    for other in (model(measure="surface"), model(value=2.0), normal(z=2).constrain("z")):
        with pytest.raises(ModelError, match="not of the source model"):
            coarea.reweight(trace, other, other)
    np.testing.assert_array_equal(trace.posterior["x"], before)
