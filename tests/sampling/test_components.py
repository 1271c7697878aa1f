"""Disconnected level sets are weighted correctly, even by one chain."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import coarea
from benchmarks.problems import PROBLEMS
from tests.support import assert_mean, flat, independent, normal, posterior


def one_chain(model, draws=10_000, **options):
    return posterior(model, draws, chains=1, **options)


def hyperbola(x=0.5, y=0.0, **options):
    model = independent(x=dist.Normal(x), y=dist.Normal(y))
    return model.constrain(lambda p: p["x"] * p["y"], 1.0, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "share", "mean"),
    [
        ({}, 0.7502863, 0.6725706),
        ({"scale": 1e-3}, 0.7502863, 0.6725706),
        ({"scale": 1e-8}, 0.7502863, 0.6725706),
        ({"measure": "surface"}, 0.7549951, 0.7301442),
    ],
)
def test_hyperbola(options, share, mean):
    x = one_chain(hyperbola(**options))["x"]
    assert_mean(x > 0, share, 0.5, 1.0)
    assert_mean(x, mean, 1.227059, 0.1168108)


@pytest.mark.slow
def test_a_penalty_has_the_same_components():
    x = one_chain(hyperbola(scale=0.05), 20_000, method="penalty")["x"]
    assert_mean(x > 0, 0.7502863, 0.5, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("init", [None, {"x": -1.0, "y": -1.0}])
def test_unequal_branches_whatever_the_start(init):
    assert_mean(one_chain(hyperbola(0.5, 0.5), init=init)["x"] > 0, 0.900, 0.5, 1.0)


@pytest.mark.slow
def test_a_start_on_a_component_with_no_mass_is_left():
    x = one_chain(hyperbola(10.0, 10.0), 2000, init={"x": -1.0, "y": -1.0})["x"]
    assert (x > 0).all()


@pytest.mark.slow
def test_many_other_parameters_go_along():
    model = coarea.from_log_density(
        lambda p: -0.5 * ((p["x"] - 0.5) ** 2 + p["y"] ** 2 + jnp.sum((p["z"] - p["x"] / 4) ** 2)),
        {"x": (), "y": (), "z": 60},
    )
    x = one_chain(model.constrain(lambda p: p["x"] * p["y"], 1.0))["x"]
    assert_mean(x > 0, 0.7502863, 0.5, 1.0)


def orthogonal(size, tilt):
    model = coarea.from_log_density(lambda p: tilt * jnp.trace(p["x"]), {"x": (size, size)})
    return model.constrain(lambda p: p["x"].T @ p["x"], np.eye(size))


@pytest.mark.slow
def test_both_halves_of_the_orthogonal_group():
    x = one_chain(orthogonal(3, 1.0), 20_000)["x"]
    assert_mean(np.linalg.det(x) > 0, 0.568099, 0.5, 1.0)
    assert_mean(np.trace(x, axis1=-2, axis2=-1), 0.9979143, 1.308789)


@pytest.mark.slow
def test_rotations_alone_by_one_more_constraint():
    model = orthogonal(3, 1.0).constrain(lambda p: jnp.linalg.det(p["x"]), 1.0)
    assert_mean(np.trace(one_chain(model)["x"], axis1=-2, axis2=-1), 1.308789, 0.9979143)


@pytest.mark.slow
def test_an_orthogonal_group_too_curved_for_charts():
    assert_mean(np.linalg.det(one_chain(orthogonal(6, 0.0), 3000)["x"]) > 0, 0.5, 1.0)


@pytest.mark.slow
def test_six_rings_of_unequal_mass_and_size():
    """Each ring holds mass in proportion to radius × density / |gradient|."""
    radii = np.array([0.3, 0.8, 1.4, 2.0, 2.7, 3.3])
    model = independent(x=dist.Normal(0, 1.5).expand((2,)))
    model = model.constrain(lambda p: jnp.prod(jnp.linalg.norm(p["x"]) - radii))
    slopes = np.abs(np.prod(radii[:, None] - radii + np.eye(6), axis=1))
    masses = radii * stats.norm.pdf(radii, 0, 1.5) / slopes
    radius = np.linalg.norm(one_chain(model, 30_000)["x"], axis=-1)
    for ring, mass in zip(radii, masses / masses.sum(), strict=True):
        assert_mean(np.isclose(radius, ring), mass, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["conditional", "surface"])
def test_isolated_solutions_have_their_weights(measure):
    roots = np.array([-2.0, -0.5, 0.0, 1.0, 1.5])
    model = normal(x=(), y=()).constrain(lambda p: jnp.prod(p["x"] - roots), measure=measure)
    p = one_chain(model.constrain(lambda p: p["y"] - p["x"] ** 2 / 2))
    slopes = np.abs(np.prod(roots[:, None] - roots + np.eye(5), axis=1))
    masses = np.exp(-(roots**2) / 2 - roots**4 / 8) / (slopes if measure == "conditional" else 1)
    for root, mass in zip(roots[1:], masses[1:] / masses.sum(), strict=True):
        assert_mean(np.isclose(p["x"], root, atol=1e-6), mass, 0.0)


@pytest.mark.slow
def test_a_single_solution():
    p = posterior(normal(x=2).constrain("x", [0.0, 2.0]), 100)
    np.testing.assert_allclose(p["x"], np.broadcast_to([0.0, 2.0], (4, 100, 2)), atol=1e-12)


@pytest.mark.slow
def test_a_deep_valley_on_a_connected_set():
    model = coarea.from_log_density(lambda p: 20 * p["x"][0] ** 2 + p["x"][0], {"x": 2})
    x = one_chain(model.constrain(lambda p: p["x"] @ p["x"], 1.0))["x"]
    cosines = np.cos(np.linspace(0, np.pi, 10_001))
    assert_mean(
        x[..., 0] > 0, np.average(cosines > 0, weights=np.exp(20 * cosines**2 + cosines)), 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_jump_in_the_quantity_divides_the_set(seed):
    model = normal(x=(), y=()).constrain(lambda p: p["y"] - p["x"] - jnp.where(p["x"] > 0, 0.5, 0))
    right = np.exp(-1 / 16) * stats.norm.sf(0.25 * np.sqrt(2))
    assert_mean(one_chain(model, 3000, seed=seed)["x"] > 0, right / (right + 0.5), 0.0)


@pytest.mark.slow
def test_roots_decades_apart_with_no_prior():
    x = one_chain(flat(x=()).constrain(lambda p: (p["x"] - 1) * (p["x"] - 200)))["x"]
    assert_mean(x > 10, 0.5, 0.0)


@pytest.mark.slow
def test_a_thousand_mirror_images_need_no_list():
    model = independent(x=dist.Normal(0.3).expand((10,))).constrain(lambda p: p["x"] ** 2, 1.0)
    x = one_chain(model, 2000)["x"]
    assert_mean((x > 0).mean(axis=2), 1 / (1 + np.exp(-0.6)), 0.5)


@pytest.mark.slow
def test_shells_that_no_jump_links_are_weighted_by_loosening():
    model = flat(x=40).constrain(lambda p: (p["x"] @ p["x"] - 40) * (p["x"] @ p["x"] - 44))
    trace = coarea.sample(model, seed=1)
    assert trace.attrs["moves"] == "loosening"
    is_outer = (trace.posterior["x"].values ** 2).sum(axis=-1) > 42
    assert_mean(is_outer, 1 / (1 + (40 / 44) ** 19), 0.5, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_connected_set_is_one_component(name):
    for seed in range(3):
        assert len(coarea.prepare(PROBLEMS[name](), seed=seed).components) == 1
