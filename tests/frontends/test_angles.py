"""Parameters on the circle."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro.distributions import constraints
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import coarea
from coarea.target.density import Density
from tests.support import assert_mean, independent, posterior

CIRCLE = np.linspace(-np.pi, np.pi, 4001)[1:] - np.pi / 4000


def with_numpyro(loc, concentration):
    def model():
        with numpyro.plate("units", np.size(loc)):
            numpyro.sample("a", dist.VonMises(loc, concentration))

    return coarea.from_numpyro(model)


def with_pymc(loc, concentration):
    with pm.Model() as model:
        pm.VonMises("a", np.atleast_1d(loc), np.array(concentration), initval=np.zeros(1))
    return coarea.from_pymc(model)


def with_jax(loc, concentration):
    return coarea.from_log_density(
        lambda p: dist.VonMises(loc, concentration).log_prob(p["a"]).sum(),
        {"a": np.size(loc)},
        supports={"a": constraints.circular},
    )


def with_reparam(loc, concentration):
    def model():
        with numpyro.handlers.reparam(config={"a": CircularReparam()}):
            numpyro.sample("a", dist.VonMises(np.atleast_1d(loc), concentration))

    return coarea.from_numpyro(model)


@pytest.mark.parametrize("build", [with_numpyro, with_reparam, with_pymc, with_jax])
@pytest.mark.parametrize("concentration", [5.0, 1e6])
def test_the_density_along_each_ray_sums_to_that_of_its_angle(build, concentration):
    model = build(3.141, concentration)
    (name,) = model.program.parameters
    lengths, angles = np.linspace(0.01, 3, 300), np.array([0.5, 3.14, -3.14])
    rays = np.array([model.program.unconstrain({name: np.array([x])})[name][0] for x in angles])
    log_density = jax.jit(jax.vmap(jax.vmap(Density.of(model).log_unconstrained)))
    masses = 0.01 * np.exp(log_density(rays[:, None] * lengths[:, None])) @ lengths
    np.testing.assert_allclose(masses, stats.vonmises(concentration, 3.141).pdf(angles))


def test_a_soft_constraint_on_an_angle_reaches_across_pi():
    model = with_numpyro(3.0, 5.0).constrain(lambda p: p["a"][0], -3.1, scale=0.2)
    distance = np.angle(np.exp(1j * (CIRCLE + 3.1)))
    weights = np.exp(5 * np.cos(CIRCLE - 3) - 0.5 * (distance / 0.2) ** 2)
    a = posterior(model, 1000, init={"a": np.pi})["a"][..., 0]
    assert_mean(a > 0, np.average(CIRCLE > 0, weights=weights), 0.0, 1.0)


def test_the_mode_of_many_angles():
    loc = np.linspace(3.0, 3.3, 12)
    mode = coarea.optimize(with_numpyro(loc, 4.0), seed=1)
    np.testing.assert_allclose(np.sin((mode.values["a"] - loc) / 2), 0, atol=1e-4)
    np.testing.assert_allclose(mode.sds["a"], 0.5, rtol=1e-3)
    assert mode.log_density == pytest.approx(12 * stats.vonmises(4.0).logpdf(0))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "concentration"), [(100, 10.0), (1, 0.01), (1, 1e6)])
def test_angles_near_pi(count, concentration):
    a = posterior(with_numpyro(np.full(count, np.pi), concentration), 1000)["a"]
    exact = 1 - special.i1e(concentration) / special.i0e(concentration)
    assert_mean((1 + np.cos(a)).mean(axis=-1), exact)
    assert_mean(a[..., 0] > 0, 0.5, 0.0, 1.0)


@pytest.mark.slow
def test_one_angle_of_a_pair_fixed_at_pi():
    model = independent(a=dist.SineBivariateVonMises(2.0, 3.0, 2.0, 4.0, correlation=1.0))
    a = posterior(model.constrain(lambda p: p["a"][0], np.pi), 1000)["a"]
    weights = np.exp(4 * np.cos(CIRCLE - 3) + np.sin(np.pi - 2) * np.sin(CIRCLE - 3))
    assert_mean(a[..., 1] < 0, np.average(CIRCLE < 0, weights=weights), 0.0)


@pytest.mark.slow
def test_the_surface_measure_is_length_in_the_angle():
    model = independent(a=dist.VonMises(3.0, 1.0), x=dist.Normal(0, 5))
    model = model.constrain(lambda p: p["x"] - 4 * jnp.sin(p["a"]), measure="surface")
    weights = np.exp(np.cos(CIRCLE - 3) - 0.5 * (0.8 * np.sin(CIRCLE)) ** 2)
    squares = np.cos(CIRCLE) ** 2
    exact = np.average(squares, weights=weights * np.sqrt(1 + 16 * squares))
    a = posterior(model, 1500)["a"]
    assert_mean(np.cos(a) ** 2, exact, np.average(squares, weights=weights))
