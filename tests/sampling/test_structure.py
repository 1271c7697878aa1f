"""Structure is found with no hint, and leaves the distribution as it was."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import coarea
from benchmarks import large_problems
from tests.support import assert_mean, flat, margins, normal, reduced

# These short runs are judged on means over many elements, and not on the worst element.
pytestmark = pytest.mark.filterwarnings("ignore:R-hat is 1.0", "ignore:The effective sample")


def sampled(model, solver, draws=500, **options):
    trace = coarea.sample(model, draws=draws, warmup=300, chains=2, seed=1, **options)
    assert trace.posterior.attrs["solver"] == solver
    assert trace.sample_stats["constraint_residual"].max() < 1e-6
    return {name: x.values for name, x in trace.posterior.data_vars.items()}


def solver_of(model, method="auto"):
    return reduced(model, method).target.solver


def ellipses(p, shift=0.0):
    return p["x"] ** 2 / 9 + (p["y"] - shift) ** 2 - 1


def entangled(rows):
    """The same equations, each mixed with the one before it."""
    return rows + 0.6 * jnp.append(0.0, rows[:-1])


@pytest.mark.slow
@pytest.mark.parametrize(("measure", "exact"), [("conditional", 4.5), ("surface", 3.476396)])
def test_independent_ellipses(measure, exact):
    """Enough of them that the search for starts and components is sparse too."""
    x = sampled(flat(x=400, y=400).constrain(ellipses, measure=measure), "block", 400)["x"]
    assert_mean((x**2).mean(axis=2), exact, 3.476396 + 4.5 - exact)


@pytest.mark.slow
def test_a_band_with_a_dense_row_and_a_dense_column():
    shapes = {"x": 40, "y": 40, "shift": (), "total": ()}
    model = coarea.from_log_density(lambda p: -0.5 * (p["shift"] / 0.05) ** 2, shapes)
    model = model.constrain(lambda p: entangled(ellipses(p, p["shift"])))
    model = model.constrain(lambda p: jnp.sinh(p["total"]) - jnp.mean(p["x"]))
    draws = sampled(model, "banded", 1500)
    assert_mean((draws["x"] ** 2).mean(axis=2), 4.5, 3.476396)
    assert_mean(draws["shift"] ** 2, 0.05**2)


@pytest.mark.slow
def test_many_observations_with_an_unknown_scale():
    data = np.random.default_rng(0).normal(1.0, 0.7, 60)
    model = normal(mu=(), s=()).constrain(
        lambda p: jnp.full(60, p["mu"] ** 3), data, scale=lambda p: jnp.exp(p["s"])
    )
    mu, s = np.meshgrid(np.linspace(0.5, 1.4, 400), np.linspace(-1.2, 0.4, 400))
    log_p = stats.norm.logpdf(data, mu[..., None] ** 3, np.exp(s)[..., None]).sum(-1)
    weights = np.exp(log_p - (mu**2 + s**2) / 2)
    draws = sampled(model, "Woodbury", 5000, method="manifold")
    assert_mean(draws["mu"], np.average(mu, weights=weights))
    assert_mean(draws["s"], np.average(s, weights=weights))


@pytest.mark.slow
def test_a_sum_is_eliminated():
    sds = np.linspace(0.5, 2, 2000)
    model = coarea.from_log_density(lambda p: -0.5 * jnp.sum((p["x"] / sds) ** 2), {"x": 2000})
    x = sampled(model.constrain(lambda p: p["x"].sum(), 2000.0), "eliminated, dense", 700)["x"]
    assert_mean(x[..., :100].mean(axis=2), 2000 * (sds[:100] ** 2).mean() / (sds @ sds), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [None, 1e-7])
def test_a_large_table_with_redundant_margins(scale):
    model = normal(x=(50, 50)).constrain(margins, scale=scale)
    x = sampled(model, "eliminated, block", 600)["x"]
    assert_mean((x**2).mean(axis=(2, 3)), (49 / 50) ** 2, 1.0, 49 / 50)


def test_a_function_that_is_linear_only_near_the_start_is_not_eliminated():
    def tilted(p):
        return -0.5 * (p["x"] ** 2 + (p["y"] - 9) ** 2)

    def bent(p):
        return p["y"] - jnp.where(p["x"] < 3.5, p["x"], p["x"] + (p["x"] - 3.5) ** 2)

    model = coarea.from_log_density(tilted, {"x": (), "y": ()}).constrain(bent)
    x = np.linspace(-2, 9, 4001)
    weights = np.exp(tilted({"x": x, "y": -np.asarray(bent({"x": x, "y": 0.0}))}))
    draws = sampled(model, "dense", 3000, init={"x": 0.0, "y": 0.0})
    assert_mean(draws["x"], np.average(x, weights=weights), 4.5)


def test_structure_is_found_through_a_numpyro_scan():
    def series():
        def step(last, _):
            level = numpyro.sample("level", dist.Normal(0.8 * last))
            noise = numpyro.sample("noise", dist.Normal())
            return level, jnp.sinh(level) - 0.3 * last + noise

        numpyro.deterministic("seen", scan(step, 0.0, None, length=200)[1])

    assert solver_of(coarea.from_numpyro(series).constrain("seen", 1.0)) == "banded"


@pytest.mark.slow
def test_a_problem_beyond_the_dense_limit_takes_steps():
    assert solver_of(large_problems.chain(4000)) == "banded"
    trace = coarea.sample(large_problems.state_space(4000), draws=3, warmup=12, chains=1, seed=1)
    assert trace.posterior.attrs["solver"] == "banded"
    assert trace.sample_stats["constraint_residual"].max() < 1e-6
    assert trace.sample_stats["acceptance_rate"].mean() > 0.1


@pytest.mark.slow
def test_a_sparse_set_with_countless_mirror_images():
    model = coarea.from_log_density(
        lambda p: -0.5 * jnp.sum((p["x"] - 0.5) ** 2 + p["y"] ** 2), {"x": 40, "y": 40}
    )
    x = sampled(model.constrain(lambda p: p["x"] * p["y"], 1.0), "block")["x"]
    assert_mean((x > 0).mean(axis=2), 0.7502863, 0.5, 1.0)


@pytest.mark.slow
def test_one_equation_with_two_roots_among_many():
    model = coarea.from_log_density(
        lambda p: -0.5 * (jnp.sum((p["x"] - 0.3) ** 2) + p["y"] ** 2), {"x": 230, "y": ()}
    ).constrain(lambda p: jnp.where(np.arange(230) == 17, p["x"] ** 2, p["x"]), 1.0)
    x = sampled(model, "block", 500)["x"]
    assert_mean(x[..., 17] > 0, 1 / (1 + np.exp(-0.6)), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "size"), [(4, 160), (6, 120)])
def test_an_ill_conditioned_band_is_solved_densely(order, size):
    model = normal(x=size).constrain(lambda p: jnp.diff(p["x"], order))
    x = sampled(model, "eliminated, dense", 1000)["x"]
    polynomials = np.linalg.qr(np.vander(np.linspace(-1, 1, size), order))[0]
    np.testing.assert_allclose(x @ polynomials @ polynomials.T, x, atol=1e-5)
    assert_mean((x**2).sum(axis=2), order, order + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "size"), [(8, 150), (6, 600), (3, 6000)])
def test_equations_that_rounding_would_decide_are_refused(order, size):
    with pytest.raises(coarea.ModelError, match=r"nearly dependent|loses rank"):
        coarea.sample(normal(x=size).constrain(lambda p: jnp.diff(p["x"], order)), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("root", [-3.0, -3.5])
def test_roots_with_no_mass_do_not_count_as_components(root):
    model = coarea.from_log_density(
        lambda p: -0.5 * jnp.sum((p["x"] - 3) ** 2 + p["y"] ** 2), {"x": 400, "y": 400}
    ).constrain(lambda p: (p["x"] - 3) * (p["x"] - root) - p["y"] ** 2)
    assert sampled(model, "block", 400)["x"].min() >= 3


def test_nearly_level_rows_do_not_stall_the_search_for_starts():
    model = normal(x=2000, y=2000).constrain(lambda p: p["x"] ** 3 + 0.1 * p["y"] ** 3, 1.0)
    assert solver_of(model) == "block"


def test_a_dense_problem_beyond_the_limit_is_refused_with_its_size():
    model = normal(x=20_000).constrain(lambda p: jnp.cumsum(p["x"] ** 3)[::2])
    with pytest.raises(coarea.ModelError, match=r"10,000 constraint rows.* 1\.6 GB.*limit is 25,"):
        coarea.sample(model)


def repeated_sum(p):
    return jnp.full(3, p["x"].sum())


def ridge(scale):
    x = np.linspace(-2, 2, 150)
    return normal(b=3).constrain(lambda p: p["b"][0] * p["b"][1] * x + p["b"][2], x, scale=scale)


@pytest.mark.parametrize(
    ("model", "solver"),
    [
        (lambda: ridge(0.01), "Woodbury"),
        (lambda: ridge(10.0), "none"),
        (lambda: normal(x=2).constrain(repeated_sum, scale=1e-6), "eliminated, dense"),
        (lambda: normal(x=2).constrain(lambda p: p["x"].clip(-99).sum(), scale=1e-8), "dense"),
        (lambda: large_problems.observations(1000), "none"),
        (lambda: normal(x=9).constrain(lambda p: p["x"].sum(), scale=0.1), "eliminated, dense"),
        (lambda: normal(x=9).constrain(lambda p: p["x"] @ p["x"], 9.0, scale=3.0), "none"),
        (lambda: normal(x=9).constrain(lambda p: p["x"] @ p["x"], 9.0, scale=0.03), "dense"),
    ],
)
def test_auto_lifts_where_a_penalty_would_bend(model, solver):
    assert solver_of(model()) == solver


@pytest.mark.slow
def test_two_ridges_of_many_observations_get_their_weights():
    x = np.random.default_rng(0).standard_normal(150)
    y = x + 0.03 * np.random.default_rng(1).standard_normal(150)
    model = coarea.from_log_density(
        lambda p: -0.5 * (jnp.sum((p["b"] - 0.3) ** 2) + (p["s"] / 3) ** 2), {"b": 2, "s": ()}
    ).constrain(lambda p: p["b"][0] * p["b"][1] * x, y, scale=lambda p: jnp.exp(p["s"]))
    # The product is known to 0.3%, so this is the hyperbola, with its conditional measure.
    b = np.exp(np.linspace(-4, 4, 2001))
    masses = [
        stats.norm.pdf([s * b, s / b * (x @ y) / (x @ x)], 0.3).prod(0).sum() for s in (1, -1)
    ]
    draws = sampled(model, "Woodbury", 2000)
    assert_mean(draws["b"][..., 0] > 0, masses[0] / sum(masses), 0.5, 1.0)
