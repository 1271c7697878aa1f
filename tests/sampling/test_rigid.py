"""Rigid constraints against exact moments. Each `assert_mean` lists what a bug would give."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate

import coarea
from tests.support import (
    assert_mean,
    ellipse,
    flat,
    independent,
    margins,
    normal,
    parabola,
    posterior,
)


@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 4.5, (3.476396, 2.7, 5.665412)), ("surface", 3.476396, (4.5, 2.7))],
)
def test_ellipse(measure, exact, bugs):
    p = posterior(flat(x=(), y=()).constrain(ellipse, 1.0, measure=measure))
    assert_mean(p["x"] ** 2, exact, *bugs)


@pytest.mark.parametrize(
    ("measure", "exact", "bug"), [("conditional", 0.366, 0.501), ("surface", 0.501, 0.366)]
)
def test_parabola(measure, exact, bug):
    p = posterior(coarea.from_numpyro(parabola).constrain("gap", measure=measure))
    assert_mean(p["x"] ** 2, exact, bug)
    np.testing.assert_allclose(p["y"], p["x"] ** 2, atol=1e-8)


def tube(p):
    return (1 - jnp.hypot(p["q"][0], p["q"][1])) ** 2 + p["q"][2] ** 2 - 0.25


def quartic(p):
    return (0.75 + p["q"] @ p["q"]) ** 2 - 4 * (p["q"][0] ** 2 + p["q"][1] ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equation", "measure", "exact", "bugs"),
    [
        (tube, "conditional", 0.25, (0.0,)),
        (quartic, "conditional", 0.0, (0.25, 0.4444444)),
        (quartic, "surface", 0.25, (0.0,)),
    ],
)
def test_torus_written_two_ways(equation, measure, exact, bugs):
    q = posterior(flat(q=3).constrain(equation, measure=measure))["q"]
    assert_mean(2 * (np.hypot(q[..., 0], q[..., 1]) - 1), exact, *bugs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "tilt", "measure", "exact", "bugs"),
    [
        (100, 0, "conditional", 0.4150686, ()),
        (100, 10, "conditional", 0.3513775, (0.4150686, 0.4694526)),
        (100, 10, "surface", 0.4150686, (0.3513775,)),
        (1000, 0, "conditional", 0.4142993, ()),
    ],
)
def test_von_mises_fisher(size, tilt, measure, exact, bugs):
    model = coarea.from_log_density(lambda p: size / 2 * p["x"][0], {"x": size}).constrain(
        lambda p: jnp.exp(tilt * p["x"][0]) * (p["x"] @ p["x"] - 1), measure=measure
    )
    assert_mean(posterior(model, draws=3000)["x"][..., 0], exact, *bugs)


def linear_gaussian(**options):
    index, sd = np.arange(4), np.arange(1.0, 5.0)
    covariance = np.outer(sd, sd) * 0.5 ** np.abs(index[:, None] - index)
    rows = np.array([[1, 1, 1, 1], [1, -1, 0, 2]])
    model = independent(x=dist.MultivariateNormal(np.zeros(4), covariance))
    return model.constrain(lambda p: rows @ p["x"], [2, 1], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "method", "mean", "variance", "bug"),
    [
        (None, "auto", 0.1391491, 0.331791, 1.39),
        (2.0, "penalty", 0.1216275, 1.026922, 0.6915513),
        (2.0, "manifold", 0.1216275, 1.026922, 0.6915513),
    ],
)
def test_linear_gaussian(scale, method, mean, variance, bug):
    x = posterior(linear_gaussian(scale=scale), method=method)["x"]
    assert_mean(x[..., 0], mean, 0.5)
    assert_mean((x[..., 3] - x[..., 3].mean()) ** 2, variance, bug)


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["conditional", "surface"])
def test_gammas_given_their_sum_are_dirichlet(measure):
    model = independent(x=dist.Gamma(np.array([2.0, 3.0, 5.0])))
    x = posterior(model.constrain(lambda p: p["x"].sum(), 1, measure=measure), 20000)["x"]
    assert_mean(x[..., 0], 0.2, 0.1428571, 0.1938544)
    assert_mean((x**2).sum(-1), 0.4363636, 0.4438266)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 0.6553322, (0.7719996, 0.7036619)), ("surface", 0.7036619, (0.6481712,))],
)
def test_product_of_betas(measure, exact, bugs):
    model = independent(x=dist.Beta(2, 3), y=dist.Beta(4, 2))
    p = posterior(model.constrain(lambda p: p["x"] * p["y"], 0.05, measure=measure))
    assert_mean(p["x"] + p["y"], exact, *bugs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 0.4444444, (0.435154, 0.3333333)), ("surface", 0.435154, (0.4457352,))],
)
def test_hardy_weinberg_curve_on_the_simplex(measure, exact, bugs):
    def imbalance(p):
        w = p["w"]
        return w[1] ** 2 - 4 * w[0] * w[2] + 5 * (w.sum() - 1)

    model = independent(w=dist.Dirichlet(np.full(3, 2.0))).constrain(imbalance, measure=measure)
    w = posterior(model, 20000)["w"]
    assert_mean(w[..., 1], exact, *bugs)
    assert_mean(w[..., 0] + w[..., 1] / 2, 0.5, 0.5323336)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "masses", "exact", "bugs"),
    [
        ("conditional", (16, 1, 16), 1 / 3, (0.3210211, 0.2689514)),
        ("surface", (1, 1, 1), 0.3210211, (1 / 3, 0.3090909)),
        ("surface", (16, 1, 16), 0.2689514, (0.3210211,)),
    ],
)
def test_trimer(measure, masses, exact, bugs):
    root = np.sqrt(masses)[:, None]
    model = coarea.from_log_density(
        # A trap on the centre of mass removes the free translation and nothing else.
        lambda p: -0.5 * jnp.sum((root * p["q"]).sum(0) ** 2) / sum(masses),
        {"q": (3, 3)},
        derived={"bonds": lambda p: jnp.diff(p["q"] / root, axis=0)},
    ).constrain(lambda p: jnp.sum(p["bonds"] ** 2, axis=1), 1.0, measure=measure)
    bonds = posterior(model, 30000)["bonds"]
    assert_mean(bonds.prod(axis=-2).sum(-1) ** 2, exact, *bugs)


@pytest.mark.slow
def test_stiefel_written_with_all_its_entries():
    x = posterior(flat(x=(5, 2)).constrain(lambda p: p["x"].T @ p["x"], np.eye(2)))["x"]
    assert_mean(x[..., 0, 0] ** 4, 3 / 35)
    assert_mean((x[..., 0, 0] * x[..., 1, 1]) ** 2, 6 / 140)
    assert_mean(x[..., :2, :].prod(axis=(-1, -2)), -1 / 140, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["conditional", "surface"])
def test_table_with_all_its_margins(measure):
    model = independent(x=dist.Gamma(3.0).expand((2, 3)))
    x = posterior(model.constrain(margins, [2, 4, 1, 2, 3], measure=measure), 25000)["x"]
    assert_mean(x[..., 0, 1], 0.7177081, 0.7299346, 0.6985496)
    assert_mean((x**2).sum((-1, -2)), 8.421945, 8.638118)


@pytest.mark.slow
def test_margins_stated_as_two_constraints():
    model = independent(x=dist.Exponential().expand((2, 3)))
    model = model.constrain(lambda p: p["x"].sum(1), [3, 7]).constrain(
        lambda p: p["x"].sum(0), [2, 3, 5]
    )
    x = posterior(model)["x"]
    for column, exact in enumerate([5 / 6, 13 / 12, 13 / 12]):
        assert_mean(x[..., 0, column], exact)


@pytest.mark.slow
def test_doubly_centred_normals():
    x = posterior(normal(x=(3, 3)).constrain(margins))["x"]
    assert_mean(x[..., 1, 2] ** 2, 4 / 9, 2 / 3)


@pytest.mark.slow
def test_margins_that_a_simplex_already_meets():
    model = independent(x=dist.Dirichlet(np.ones(3)).expand((2,)))
    x = posterior(model.constrain(margins, [1, 1, 2 / 3, 2 / 3, 2 / 3]))["x"]
    assert_mean(x[..., 0, 0], 1 / 3)
    np.testing.assert_allclose(x.sum(-2), 2 / 3)


@pytest.mark.slow
def test_sample_with_fixed_mean_and_variance():
    model = normal(x=5).constrain(lambda p: p["x"].mean(), 1)
    x = posterior(model.constrain(lambda p: p["x"].var(ddof=1), 4))["x"]
    assert_mean((x[..., 0] - 1) ** 2, 3.2, 4.0)
    assert_mean((x[..., 0] - 1) ** 4, 20.48)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 1.72281, (1.69763, 1.646437)), ("surface", 1.646437, (1.72281,))],
)
def test_sample_with_fixed_sum_and_product(measure, exact, bugs):
    model = independent(x=dist.Gamma(2.0).expand((3,)))
    model = model.constrain(lambda p: p["x"].sum(), 3, measure=measure)
    model = model.constrain(lambda p: jnp.log(p["x"]).sum(), np.log(0.2), measure=measure)
    assert_mean((posterior(model)["x"] ** 2).mean(-1), exact, *bugs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equation", "measure", "exact", "bugs"),
    [
        (lambda p: p["x"] - p["y"], "conditional", 1.5, (2.0,)),
        (lambda p: p["x"] / p["y"] - 1, "conditional", 2.0, (1.5, 1.0)),
        (lambda p: jnp.log(p["x"]) - jnp.log(p["y"]), "conditional", 2.0, (1.5,)),
        (lambda p: p["x"] / p["y"] - 1, "surface", 1.5, (2.0,)),
    ],
)
def test_borel_kolmogorov(equation, measure, exact, bugs):
    model = independent(x=dist.Gamma(2.0), y=dist.Gamma(2.0))
    assert_mean(posterior(model.constrain(equation, measure=measure))["x"], exact, *bugs)


def test_observed_sum():
    x = posterior(normal(x=(), y=()).constrain(lambda p: p["x"] + p["y"], 3))["x"]
    assert_mean(x, 1.5, 0.0)
    assert_mean((x - 1.5) ** 2, 0.5, 1.0)


@pytest.mark.slow
def test_simplex_with_a_given_mean():
    model = independent(w=dist.Dirichlet(np.ones(3)))
    w = posterior(model.constrain(lambda p: p["w"] @ np.arange(3.0), 0.5))["w"]
    for cell, exact in enumerate([0.625, 0.25, 0.125]):
        assert_mean(w[..., cell], exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "exact"),
    [("conditional", (0.354, 0.327, 0.625)), ("surface", (0.361, 0.324, 0.611))],
)
def test_benchmarked_probabilities(measure, exact):
    model = independent(x=dist.Normal(np.array([-2.0, -1, 0]), np.array([1, 0.5, 1])))
    weights = np.array([0.5, 0.3, 0.2])
    model = model.constrain(lambda p: weights @ (1 / (1 + jnp.exp(-p["x"]))), 0.4, measure=measure)
    probabilities = 1 / (1 + np.exp(-posterior(model, 10000)["x"]))
    for cell in range(3):
        assert_mean(probabilities[..., cell], exact[cell])
    assert_mean(probabilities[..., 2], exact[2], 0.625 + 0.611 - exact[2])


@pytest.mark.slow
def test_positive_parts_of_a_total():
    model = independent(x=dist.TruncatedNormal(2, 2, low=0), y=dist.TruncatedNormal(1, 2, low=0))
    p = posterior(model.constrain(lambda p: p["x"] + p["y"], 1))
    assert_mean(p["x"], 0.520, 1.0)
    assert min(p["x"].min(), p["y"].min()) > 0


@pytest.mark.slow
def test_measures_mix_by_constraint():
    model = flat(x=(), y=(), z=2).constrain(ellipse, 1.0, measure="surface")
    p = posterior(model.constrain(lambda p: p["z"][0] ** 2 / 9 + p["z"][1] ** 2, 1.0))
    assert_mean(p["x"] ** 2, 3.476396, 4.5)
    assert_mean(p["z"][..., 0] ** 2, 4.5, 3.476396)


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["conditional", "surface"])
def test_support_that_depends_on_a_parameter(measure):
    """a ~ Exponential(1) and b ~ Uniform(0, a), on the curve a b = 1."""
    model = coarea.from_log_density(
        lambda p: -p["a"] - jnp.log(p["a"]),
        {"a": (), "b": ()},
        supports={
            "a": dist.constraints.positive,
            "b": lambda p: dist.constraints.interval(0.0, p["a"]),
        },
    ).constrain(lambda p: p["a"] * p["b"], 1.0, measure=measure)

    def mean(element):
        def moment(power):
            return integrate.quad(lambda a: a ** (power - 1) * np.exp(-a) * element(a), 1, 60)[0]

        return moment(1) / moment(0)

    means = {"conditional": mean(lambda a: 1 / a), "surface": mean(lambda a: np.hypot(1, a**-2))}
    assert_mean(posterior(model)["a"], means.pop(measure), *means.values())
