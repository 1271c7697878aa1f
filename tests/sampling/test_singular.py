"""Level sets that are not smooth, empty, or of infinite mass."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import integrate, stats

import coarea
from coarea import ImproperError, InfeasibleError, ModelError
from tests.support import assert_mean, flat, independent, margins, normal, posterior


@pytest.mark.slow
@pytest.mark.parametrize(("measure", "exact"), [("conditional", 1.0), ("surface", 2.0)])
def test_cone(measure, exact):
    model = normal(x=3).constrain(lambda p: p["x"] ** 2 @ np.array([1, 1, -1]), measure=measure)
    x = posterior(model, 20_000, chains=1)["x"]
    assert_mean((x**2).sum(-1), exact, 3 - exact)
    assert_mean(x[..., 2] > 0, 0.5, 1.0)


def figure_eight(p):
    return p["x"] ** 4 - p["x"] ** 2 + p["y"] ** 2


@pytest.mark.parametrize(
    "model",
    [
        lambda: flat(x=(), y=()).constrain(figure_eight),
        lambda: normal(x=(), y=(), z=3).constrain(lambda p: p["x"] * p["y"]),
        lambda: normal(x=3).constrain(lambda p: p["x"].prod()),
        lambda: normal(x=(), y=()).constrain(lambda p: p["y"] ** 2 - p["x"] ** 3),
        lambda: normal(x=3).constrain(
            lambda p: jnp.stack([p["x"][0] * p["x"][1] - p["x"][2], p["x"][2]])
        ),
    ],
)
def test_a_crossing_or_a_cusp_is_improper(model):
    with pytest.raises(ImproperError, match=r"singular point.*measure='surface'"):
        coarea.sample(model(), seed=1)


@pytest.mark.slow
def test_the_figure_eight_has_a_surface_measure():
    x = posterior(flat(x=(), y=()).constrain(figure_eight, measure="surface"))["x"]
    assert_mean(x**2, 0.4403717, 0.3503275)


@pytest.mark.slow
def test_the_soft_figure_eight():
    x = posterior(flat(x=(), y=()).constrain(figure_eight, scale=0.01), 10_000)["x"]
    assert_mean(x**2, 0.2496189, 0.3503275)


@pytest.mark.slow
def test_a_near_crossing_is_proper():
    x = posterior(normal(x=(), y=()).constrain(lambda p: p["x"] * p["y"], 0.01), 10_000)["x"]
    assert_mean(x**2, 0.01 * 99.97389 / 4.721245)  # z K₁(z) / K₀(z)


def twice_a_circle(p):
    gap = p["x"] ** 2 + p["y"] ** 2 - 1
    return jnp.stack([gap, 3 * p["x"] * gap])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({}, 0.3650268),
        ({"measure": "surface"}, 0.5),
        ({"scale": 1e-4}, 0.3650268),
        ({"scale": [1e-4, 5e-5]}, 0.3044766),
    ],
)
def test_rank_that_drops_only_on_the_set(options, exact):
    x = posterior(flat(x=(), y=()).constrain(twice_a_circle, **options))["x"]
    assert_mean(x**2, exact, *({0.3650268, 0.5, 0.3044766} - {exact}))


@pytest.mark.slow
@pytest.mark.parametrize(("measure", "exact"), [("conditional", 1.0), ("surface", 2.0)])
def test_parallel_vectors(measure, exact):
    model = normal(a=3, b=3).constrain(lambda p: jnp.cross(p["a"], p["b"]), measure=measure)
    assert_mean((posterior(model)["a"] ** 2).sum(-1), exact, 3 - exact)


@pytest.mark.parametrize(
    "quantity",
    [
        lambda p: (p["x"][1] - p["x"][0] ** 2) ** 2,
        lambda p: (p["x"].sum() - 1) ** 3,
        lambda p: jnp.abs(p["x"].sum() - 1),
        lambda p: jnp.sum((p["x"][:2] - 1) ** 2),
        lambda p: jnp.linalg.norm(p["x"][:2] - 1),
        lambda p: p["x"][0] ** 2 - 2 * p["x"][0] + 1,
        lambda p: jnp.maximum(p["x"][0], 0),
        lambda p: jnp.stack([p["x"][0], p["x"][0] + p["x"][1] ** 2]),
    ],
)
def test_a_square_is_refused_with_the_remedy(quantity):
    with pytest.raises(ModelError, match=r"Jacobian of 'f.*vanishes.*f = 0, not f\*\*2 = 0"):
        coarea.sample(normal(x=3).constrain(quantity, name="f"), seed=1)


@pytest.mark.filterwarnings("ignore:The draws of 'square' sit 10")
def test_an_empty_set_is_infeasible_but_its_soft_version_is_not():
    model, options = normal(x=2), {"quantity": lambda p: p["x"] @ p["x"], "name": "square"}
    with pytest.raises(InfeasibleError, match="is 1, missing 'square'"):
        coarea.sample(model.constrain(value=-1, **options), seed=1)
    for value, scale, exact in [
        (-1, 0.1, 0.009762319),
        (0, 0.1, 0.07799857),
        (0, 0.01, 0.007960704),
    ]:
        x = posterior(model.constrain(value=value, scale=scale, **options))["x"]
        assert_mean((x**2).sum(-1), exact)


def test_only_the_inconsistent_rows_are_named():
    model = independent(x=dist.Exponential().expand((2, 3)), y=dist.Normal()).constrain("y", 1)
    with pytest.raises(InfeasibleError, match=r"'margins\[0\]'.*'margins\[4\]'") as caught:
        coarea.sample(model.constrain(margins, [3, 7, 2, 3, 6]), seed=1)
    assert "'y'" not in str(caught.value)


def test_a_parameter_that_a_curved_equation_pins_to_its_bound_is_named():
    model = independent(v=dist.Uniform(0, 4).expand((3,)))
    with pytest.raises(InfeasibleError, match=r"only with 'v\[2\]' on the bound"):
        coarea.sample(model.constrain(lambda p: jnp.expm1(p["v"][2])), seed=1)


def improper(support):
    return dist.ImproperUniform(support, (), ())


REAL, POSITIVE = improper(dist.constraints.real), improper(dist.constraints.positive)


@pytest.mark.parametrize(
    "model",
    [
        lambda: independent(a=dist.Normal(), x=REAL),
        lambda: independent(a=dist.Normal(), x=POSITIVE).constrain("a", 1),
        lambda: independent(x=REAL, y=REAL).constrain(lambda p: p["x"] + p["y"], 1),
        lambda: independent(x=REAL, y=REAL).constrain(lambda p: p["x"] + p["y"], 1, scale=0.1),
        lambda: coarea.from_log_density(lambda p: -jnp.logaddexp(0, p["x"]), {"x": ()}),
    ],
)
def test_a_parameter_that_nothing_confines(model):
    with pytest.raises(ImproperError, match="Nothing confines 'x'"):
        coarea.sample(model(), seed=1)


@pytest.mark.slow
def test_an_adaptive_solver_is_not_sent_to_extremes():
    def end(p):
        return odeint(lambda y, t, k: -k * y, p["a"], jnp.array([0.0, 1.0]), p["k"])[-1]

    model = independent(k=dist.LogNormal(0, 0.3), a=dist.LogNormal(0, 0.3))
    k = np.linspace(0.01, 4, 4000)
    weights = stats.lognorm.pdf(k, 0.3) * stats.lognorm.pdf(0.4 * np.exp(k), 0.3) * np.exp(k)
    assert_mean(posterior(model.constrain(end, 0.4), 1000)["k"], np.average(k, weights=weights))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*diverged:coarea.SamplingWarning")
@pytest.mark.parametrize("seed", [1, 6])
def test_a_mode_against_a_wall(seed):
    def model():
        b = numpyro.sample("b", dist.Exponential().expand((2,)))
        numpyro.sample("y", dist.Uniform(0, b[0]), obs=np.array([1.0, 2.0, 1.5]))

    constrained = coarea.from_numpyro(model).constrain(lambda p: p["b"].sum(), 5.0)
    assert_mean(posterior(constrained, seed=seed)["b"][..., 0], 20 / 7, 2.5)


@pytest.mark.parametrize("mismatch", [1e-8, 1e-6, 5e-6])
def test_totals_that_agree_only_to_rounding(mismatch):
    x = posterior(normal(x=(2, 3)).constrain(margins, [0, mismatch, 0, 0, 0]), 1000)["x"]
    assert_mean(x[..., 0, 0] ** 2, 1 / 3, 0.0)


def test_the_sum_of_a_simplex_is_redundant():
    model = independent(w=dist.Dirichlet(np.ones(2))).constrain(lambda p: p["w"].sum(), 1)
    assert_mean(posterior(model)["w"][..., 0] ** 2, 1 / 3)


def test_a_flat_prior_that_a_constraint_confines():
    model = independent(x=POSITIVE, y=POSITIVE).constrain(lambda p: p["x"] + 2 * p["y"], 6)
    assert_mean(posterior(model)["x"], 3.0)


@pytest.mark.slow
def test_an_absolute_value_within_the_quantity():
    model = independent(x=dist.Normal(np.array([0.7, -0.3])))
    x = posterior(model.constrain(lambda p: jnp.abs(p["x"]).sum(), 1.0), 20_000, chains=1)["x"]
    grid = np.linspace(-1, 1, 20_001)
    sides = stats.norm.pdf(1 - abs(grid), -0.3) + stats.norm.pdf(abs(grid) - 1, -0.3)
    assert_mean(x[..., 0], np.average(grid, weights=stats.norm.pdf(grid, 0.7) * sides), 0.5)


@pytest.mark.slow
def test_a_maximum():
    x = posterior(normal(x=3).constrain(lambda p: p["x"].max(), 1.0), 20_000, chains=1)["x"]
    assert_mean(x.argmax(-1) == 0, 1 / 3, 0.5)
    assert_mean(x[..., 0], (1 - 2 * stats.norm.pdf(1) / stats.norm.cdf(1)) / 3)


@pytest.mark.filterwarnings("ignore:.*diverged:coarea.SamplingWarning")
def test_a_density_that_is_nan_in_a_region():
    model = coarea.from_log_density(
        lambda p: jnp.log(p["x"] - 3) - p["x"] - 0.5 * p["y"] ** 2, {"x": (), "y": ()}
    )
    x = posterior(model.constrain(lambda p: p["y"] - jnp.log(p["x"])))["x"]

    def moment(power):
        return integrate.quad(
            lambda x: x**power * (x - 3) * np.exp(-x - np.log(x) ** 2 / 2), 3, 60
        )[0]

    assert_mean(x, moment(1) / moment(0))


def spatial(size, sd=np.inf):
    """Effects and an intercept that trade off exactly, unless the intercept has a prior."""

    def log_density(p):
        terms = jnp.concatenate([jnp.diff(p["x"]), p["x"] + p["a"], p["a"][None] / sd])
        return -0.5 * terms @ terms

    return coarea.from_log_density(log_density, {"x": size, "a": ()})


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 300])
def test_a_flat_ridge_is_improper(size):
    model = spatial(size).constrain(lambda p: p["x"][0] - p["x"][1])
    with pytest.raises(ImproperError, match="Nothing confines 'x' and 'a'"):
        coarea.sample(model, seed=1)
    assert [x.kind for x in coarea.check(model, seed=1).faults] == ["improper"]


def test_a_flat_ridge_of_non_centred_effects_is_improper_whatever_is_kept():
    def log_density(p):
        terms = jnp.concatenate([jnp.diff(p["x"]), p["s"] * p["x"] + p["a"], p["s"][None]])
        return -0.5 * terms @ terms

    supports = {"s": dist.constraints.positive}
    model = coarea.from_log_density(log_density, {"x": 5, "a": (), "s": ()}, supports=supports)
    with pytest.raises(ImproperError, match="Nothing confines 'x' and 'a'"):
        coarea.sample(model, seed=1, var_names="s")


@pytest.mark.slow
def test_a_vague_prior_or_a_constraint_confines_a_ridge():
    assert_mean((posterior(spatial(5, sd=1e6))["a"] / 1e6) ** 2, 1.0)
    assert_mean(posterior(spatial(5).constrain(lambda p: p["x"].sum()))["a"] ** 2, 1 / 5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [4e-9, 1e-15])
def test_redundant_soft_rows_at_any_scale(scale):
    x = posterior(normal(x=(3, 3)).constrain(margins, 1.0, scale=scale))["x"]
    assert_mean((x[..., 0, 0] - 1 / 3) ** 2, 4 / 9)
    assert abs(x.sum(axis=-1) - 1).max() < 6 * scale + 1e-12


def test_repeated_readings_under_a_vague_prior_keep_their_width():
    model = independent(x=dist.Normal(0, 1e8))
    x = posterior(model.constrain(lambda p: p["x"] * np.ones(2), [1.0, 1.002], scale=1e-3))["x"]
    assert_mean(((x - 1.001) / 1e-3) ** 2, 0.5, 1.0)


def test_scales_that_decide_the_law_must_not_be_lost_in_rounding():
    scales = 1e-13 * np.array([1, 2, 3])
    model = normal(a=3, b=3).constrain(lambda p: jnp.cross(p["a"], p["b"]), scale=scales)
    with pytest.raises(ModelError, match="lost in rounding"):
        coarea.sample(model, seed=1)
