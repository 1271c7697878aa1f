"""Inequalities, and linear equations within limits, against exact values."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, sparse, stats

import coarea
from benchmarks import bounded_problems
from coarea import ImproperError, InfeasibleError, ModelError
from coarea.compilation import _compile
from tests.support import assert_mean, ellipse, flat, independent, margins, normal, posterior

# Nothing consumes the last metabolite, and (v[1], v[2]) is uniform on a triangle.
DEAD_END = np.array(
    [[1, -1, -1, 0, -1, 0], [0, 1, 1, -1, 0, 0], [0, 0, 0, 0, 1, -1], [0, 0, 0, 0, 0, 1.0]]
)


def total(p):
    return p["x"].sum()


def dead_end(last=1000.0):
    high = np.array([10, 1000, 1000, 1000, 1000, last])
    return independent(v=dist.Uniform(0, high)).constrain(
        lambda p: DEAD_END @ p["v"], name="balance"
    )


@pytest.mark.parametrize(
    ("lower", "upper", "unit"),
    [(1, np.inf, 1), (-np.inf, -40, 1e6), (3, 3 + 1e-6, 1), (-1, 0.5, 1e-9)],
)
def test_a_sum_of_normals_is_truncated(lower, upper, unit):
    model = independent(x=dist.Normal(0, unit / 2).expand((4,)))
    x = posterior(model.bound(total, lower * unit, upper * unit), 2000)["x"] / unit
    assert ((lower <= x.sum(axis=2)) & (x.sum(axis=2) <= upper)).all()
    exact = stats.truncnorm(lower, upper).mean() if upper - lower > 1e-3 else (lower + upper) / 2
    assert_mean(x.sum(axis=2), exact)
    assert_mean((x[..., 0] - x[..., 1]) ** 2, 0.5)


def test_limits_broadcast_and_may_be_infinite_or_equal():
    lower, upper = np.array([0, -np.inf, -np.inf, 2]), np.array([np.inf, -1, np.inf, 2])
    model = normal(x=4).bound("x", [0, None, None, 2], upper)
    assert "fixed on a limit: x[3] = 2" in str(coarea.prepare(model, seed=1))
    x = posterior(model)["x"]
    for index in range(3):
        assert_mean(x[..., index], stats.truncnorm(lower[index], upper[index]).mean())
    assert (x[..., 3] == 2).all()


def test_ordered_normals_have_the_means_of_order_statistics():
    x = posterior(normal(x=5).bound(lambda p: jnp.diff(p["x"]), 0))["x"]
    assert_mean(x[..., 4], 1.16296)
    assert_mean(x[..., 1], -0.49502)


@pytest.mark.parametrize(("shape", "solver"), [(1.0, "reflection"), (0.3, "dense")])
def test_gammas_with_a_fixed_sum_are_dirichlet(shape, solver):
    trace = coarea.sample(independent(x=dist.Gamma(shape).expand((5,))).constrain(total, 1), seed=1)
    assert trace.attrs["solver"] == solver
    assert_mean(trace.posterior["x"][..., 0] ** 2, (shape + 1) / (25 * shape + 5))


def test_the_birkhoff_polytope_is_sampled_uniformly():
    cells = np.random.default_rng(0).random((4_000_000, 2, 2))
    sums = np.hstack([cells.sum(axis=1), cells.sum(axis=2)])
    cells = cells[(sums < 1).all(axis=1) & (cells.sum(axis=(1, 2)) > 1)]
    x = posterior(independent(x=dist.Uniform().expand((3, 3))).constrain(margins, 1))["x"]
    assert np.abs(x.sum(axis=2) - 1).max() < 1e-13
    assert_mean(x[..., 2, 2] ** 2, np.mean(cells**2), 1 / 9)


def on_ellipse(function, measure):
    """Its mean where x² / 9 + y² = 1 and x y ≤ 0.5 and x ≥ -1, under standard normals."""

    def weighted(t, function):
        x, y = 3 * np.cos(t), np.sin(t)
        area = np.hypot(3 * np.sin(t), np.cos(t)) if measure == "surface" else 1
        return function(x) * area * np.exp(-(x**2 + y**2) / 2) * (x * y <= 0.5) * (x >= -1)

    t = np.linspace(0, 2 * np.pi, 400_001)
    return weighted(t, function).sum() / weighted(t, np.ones_like).sum()


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["conditional", "surface"])
def test_a_curved_bound_on_an_ellipse_enters_neither_measure(measure):
    model = normal(x=(), y=()).constrain(ellipse, 1, measure=measure)
    draws = posterior(model.bound(lambda p: p["x"] * p["y"], upper=0.5).bound("x", -1), 40_000)
    other = "surface" if measure == "conditional" else "conditional"
    assert (draws["x"] * draws["y"] <= 0.5 + 1e-8).all()
    assert_mean(draws["x"] ** 2, on_ellipse(np.square, measure), on_ellipse(np.square, other))


def test_a_tiny_curved_region_far_from_the_mass_is_found():
    model = normal(x=2).bound(lambda p: jnp.sum((p["x"] - 5) ** 2), upper=1e-8)
    squares = ((posterior(model, 2000)["x"] - 5) ** 2).sum(axis=2)
    assert_mean(squares, 0.5e-8)


def test_a_soft_constraint_and_an_unknown_scale_go_with_walls():
    model = independent(x=dist.Normal().expand((3,)), s=dist.LogNormal(0, 0.3)).bound("x", 0)
    trace = coarea.sample(model.constrain(total, 1, scale="s"), draws=4000, seed=1)
    rng = np.random.default_rng(0)
    x, s = np.abs(rng.standard_normal((3, 2_000_000))), rng.lognormal(0, 0.3, 2_000_000)
    weights = stats.norm.pdf(x.sum(axis=0), 1, s)
    assert trace.attrs["solver"] == "reflection"
    assert_mean(trace.posterior["x"][..., 0], np.average(x[0], weights=weights), x[0].mean())
    assert_mean(trace.posterior["s"], np.average(s, weights=weights))


@pytest.mark.slow
def test_two_modes_within_walls_are_weighted():
    modes = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([1.0, 8.0]), 0.1)
    )
    model = independent(x=modes, y=dist.Normal()).bound("x", 0, 10).bound("y", 0)
    assert_mean(posterior(model)["x"] > 5, 0.7, 0.5, 1.0)


@pytest.mark.parametrize("last", [1000.0, 0.0])
def test_forced_variables_are_fixed_and_kept(last):
    plan = coarea.prepare(dead_end(last), seed=1)
    assert "fixed on a limit: v[4] = 0, v[5] = 0" in str(plan)
    v = posterior(plan)["v"]
    assert (v[..., 4:] == 0).all()
    assert_mean(v[..., 1], 10 / 3)


def test_a_forced_variable_drops_out_beside_a_curved_constraint():
    model = independent(x=dist.Gamma(2.0).expand((4,))).constrain(lambda p: p["x"][2:].sum())
    x = posterior(model.constrain(lambda p: p["x"][0] * p["x"][1], 1))["x"]
    density = lambda x: np.exp(-x - 1 / x) / x  # noqa: E731
    moments = (integrate.quad(lambda x: x**k * density(x), 0, 50)[0] for k in (1, 0))  # noqa: B023
    assert (x[..., 2:] == 0).all()
    assert_mean(x[..., 0], np.divide(*moments))


def totals(shape):
    model = independent(x=dist.Gamma(np.array([shape, 2.0, 3.0])))
    return model.constrain(lambda p: p["x"][0] - p["x"][1:].sum(), name="total")


def test_a_total_of_positive_parts_is_substituted_and_new_data_compile_nothing():
    plan = coarea.prepare(totals(4.0), seed=1)
    assert "total (rigid, conditional): met by substitution" in str(plan)
    assert_mean(posterior(plan)["x"][..., 0], (4 + 5 - 1) / 2, 4.5)
    misses = _compile.cache_info().misses
    assert_mean(posterior(totals(6.0))["x"][..., 0], (6 + 5 - 1) / 2)
    assert _compile.cache_info().misses == misses


def test_an_empty_polytope_names_only_the_limits_that_conflict():
    model = normal(x=3).bound("x", [1, 1, -5]).bound(lambda p: p["x"][:2].sum(), upper=1, name="s")
    with pytest.raises(InfeasibleError, match=r"limits x\[0\] ≥ 1, x\[1\] ≥ 1, s ≤ 1\.") as caught:
        coarea.sample(model)
    assert caught.value.quantities == ("x", "s")


def test_an_empty_curved_region_names_its_limits():
    model = normal(x=2).bound("x", 1).bound(lambda p: p["x"] @ p["x"], upper=1, name="radius")
    with pytest.raises(InfeasibleError, match=r"'x\[0\]', 'x\[1\]', 'radius' reach a limit"):
        coarea.sample(model, seed=1)


def test_an_open_region_with_a_flat_prior_is_improper():
    with pytest.raises(ImproperError):
        coarea.sample(flat(x=2).bound("x", 0), seed=1)


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ((), ModelError, "no limit"),
        ((np.nan,), ModelError, "lower limit of 'x' is NaN"),
        ((0, [1, 2, 3]), ModelError, "does not broadcast"),
        (("x",), ModelError, "bound the difference"),
        (([0, 2], 1), InfeasibleError, r"'x\[1\]' is at least 2 and at most 1"),
    ],
)
def test_bad_limits_are_named(limits, error, message):
    with pytest.raises(error, match=message):
        normal(x=2).bound("x", *limits)


@pytest.mark.parametrize(
    "wall",
    [
        lambda z: numpyro.factor("window", jnp.where((z > 6.5) & (z < 7.5), 0.0, -jnp.inf)),
        lambda z: numpyro.factor("window", jnp.where((z < 6.5) | (z > 7.5), -jnp.inf, 0.0)),
        lambda z: numpyro.factor("window", jnp.log(z >= 6.5) + jnp.log(~(z > 7.5))),
        lambda z: numpyro.sample("window", dist.Uniform(6.5, 7.5), obs=z),
    ],
)
def test_a_wall_in_the_density_becomes_a_bound(wall):
    def model():
        wall(numpyro.sample("x", dist.Normal(4, 1)) + numpyro.sample("y", dist.Normal(8, 1)))

    plan = coarea.prepare(coarea.from_numpyro(model), seed=1)
    assert "window (at least 6.5 and at most 7.5): a wall" in str(plan)
    assert_mean(posterior(plan, 1000)["x"], 1.5934)


def test_a_wall_far_from_the_mass_costs_nothing():
    model = coarea.from_log_density(
        lambda p: jnp.where(p["x"] ** 2 < 1e4, -(p["x"] ** 2), -jnp.inf), {"x": ()}
    )
    assert not coarea.prepare(model, seed=1, search=False).reduction.target.density.constraints


@pytest.mark.parametrize(
    "kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_matrix]
)
@pytest.mark.parametrize("density", [0.01, 0.5])
def test_a_sparse_matrix_works_in_a_quantity(kind, density):
    matrix = kind(sparse.random_array((40, 60), density=density, rng=0))
    x, before = np.random.default_rng(0).random((60, 2)), dict(vars(kind))
    for product in (
        lambda x: matrix @ x,
        lambda x: matrix.dot(x[:, 0]),
        lambda x: x.T @ matrix.T,
        lambda x: sparse.coo_array(np.arange(60.0)) @ x,
    ):
        (bound,) = flat(x=x.shape).bound(lambda p: product(p["x"]), 0).bounds  # noqa: B023
        assert np.allclose(bound.rows.quantity({"x": x}), product(x))
    assert dict(vars(kind)) == before


def test_a_reflected_run_is_the_same_from_a_checkpoint_and_on_an_executor(tmp_path):
    model = normal(x=3).bound(total, 1)
    whole = posterior(model, 1000)["x"]
    posterior(model, 600, checkpoint=tmp_path)
    with ThreadPoolExecutor(2) as pool:
        assert (posterior(model, 1000, checkpoint=tmp_path, executor=pool)["x"] == whole).all()
    for other in normal(x=3), normal(x=3).bound(total, 1.1):
        with pytest.raises(ModelError, match="another model"):
            posterior(other, 1000, checkpoint=tmp_path)


def test_a_batch_reflects_and_an_init_may_lie_outside():
    x = posterior(normal(x=1).bound("x", 1), 500, vectorize=True, chains=16, init={"x": -3.0})["x"]
    assert_mean(x[..., 0], stats.truncnorm(1, np.inf).mean())


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("cobra"), reason="It needs the models of the package cobra.")
@pytest.mark.parametrize(("name", "dimension"), [("textbook", 24), ("iJO1366", 582)])
def test_a_metabolic_network_is_sampled_as_it_is_published(name, dimension):
    network = bounded_problems.Network.read(name)
    plan = coarea.prepare(network.model(), seed=1)
    v = np.concatenate(posterior(plan, 2000, warmup=0)["v"])
    assert plan.reduction.target.size == dimension
    assert ((network.lower <= v) & (v <= network.upper)).all()
    assert np.abs(network.stoichiometry @ v.T).max() < 1e-9


def test_a_share_that_is_forced_to_zero_leaves_a_smaller_simplex():
    model = independent(w=dist.Dirichlet(np.array([1, 2, 0.5, 3.0]))).bound("w", upper=[1, 1, 0, 1])
    w = posterior(model, 2000, init={"w": [0.25] * 4})["w"]
    assert (w[..., 2] == 0).all()
    assert_mean(w[..., 0], 1 / 6)
    assert_mean(w[..., 3] ** 2, 3 * 4 / (6 * 7))


@pytest.mark.slow
def test_chains_leave_the_part_of_a_region_where_its_quantity_is_level():
    def gross(p):
        return abs(p["x"]).sum(axis=-1)

    x = np.random.default_rng(0).standard_normal((2_000_000, 4))
    x += (1 - x.sum(axis=1, keepdims=True)) / 4
    plan = coarea.prepare(normal(x=4).constrain(total, 1).bound(gross, upper=1.6), seed=1)
    assert plan.has_corners
    exact = np.mean(x[gross({"x": x}) < 1.6].min(axis=1) < 0)
    assert_mean(posterior(plan, 1000)["x"].min(axis=2) < 0, exact, 0, 1)


def test_a_flat_density_on_a_cone_is_improper():
    with pytest.raises(ImproperError, match="along a ray that no limit stops"):
        coarea.sample(flat(x=2).bound(lambda p: np.array([[2, -1], [-1, 2]]) @ p["x"], 0), seed=1)


@pytest.mark.parametrize("as_support", [True, False])
def test_fixed_variables_still_inform_their_scale(as_support):
    def model():
        rate = numpyro.sample("rate", dist.Gamma(3.0, 3.0))
        prior = dist.Exponential(rate) if as_support else dist.Normal(0, 1 / rate)
        numpyro.sample("x", prior.expand((2,)))

    zeros = coarea.from_numpyro(model).bound("x", 0).constrain(total)
    assert_mean(posterior(zeros, 1000)["rate"], 5 / 3, 1)


def test_a_face_with_no_density_is_refused():
    def counted():
        x = numpyro.sample("x", dist.Uniform(0, 9).expand((3,)))
        numpyro.sample("counts", dist.Poisson(x), obs=np.array([3, 1, 2]))

    def shares():
        numpyro.sample("x", dist.Dirichlet(numpyro.sample("a", dist.Uniform(1, 5)) * np.ones(3)))

    for model, cause in (counted, "'counts' are impossible"), (shares, "depends on other"):
        with pytest.raises(InfeasibleError, match=rf"force x\[0\] = 0\. .*{cause}"):
            coarea.prepare(coarea.from_numpyro(model).constrain(lambda p: p["x"][0]))
