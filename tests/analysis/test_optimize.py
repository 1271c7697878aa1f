import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import coarea
from benchmarks.against_scipy import PROBLEMS
from tests.support import ellipse, flat, independent, margins, normal


def shifted(**options):
    model = independent(x=dist.Normal(2, 2), y=dist.Normal(1, 2))
    return model.constrain(ellipse, 1.0, **options)


@pytest.mark.parametrize("options", [{}, {"scale": 1e-4}, {"scale": 1e-9}, {"measure": "surface"}])
@pytest.mark.parametrize(("gram", "exact"), [(0, 1.933817), (-1, 2.998301), (1, 1.339407)])
def test_the_three_modes_of_the_ellipse(options, gram, exact):
    mode = coarea.optimize(shifted(**options), gram=gram, seed=1)
    assert mode.values["x"] == pytest.approx(exact, abs=2e-6)


@pytest.mark.parametrize("unit", [1.0, 1e8, 1e-9])
def test_meters(unit):
    model = coarea.from_log_density(
        lambda p: -0.5 * jnp.sum((p["flow"] / unit - np.array([10, 6, 3])) ** 2),
        {"flow": 3},
        derived={"balance": lambda p: p["flow"] @ np.array([1, -1, -1])},
    )
    mode = coarea.optimize(model.constrain("balance"), seed=1)
    np.testing.assert_allclose(mode.values["flow"] / unit, np.array([29, 19, 10]) / 3)
    np.testing.assert_allclose(mode.sds["flow"] / unit, np.sqrt(2 / 3))
    assert mode.sds["balance"] / unit < 1e-9
    assert mode.multipliers["balance"] * unit == pytest.approx(1 / 3)
    assert mode.log_density == pytest.approx(-1 / 6)
    assert list(mode.to_dataframe().index) == ["flow[0]", "flow[1]", "flow[2]", "balance"]
    assert "Lagrange multipliers" in repr(mode)


@pytest.mark.parametrize("scale", [3.0, 1e-3])
def test_a_soft_constraint_has_a_multiplier_too(scale):
    model = normal(x=2).constrain(lambda p: p["x"].sum(), 3, scale=scale, name="sum")
    mode = coarea.optimize(model, seed=1)
    assert mode.multipliers["sum"] == pytest.approx(-3 / (2 + scale**2))
    np.testing.assert_allclose(mode.sds["x"], np.sqrt(1 - 1 / (2 + scale**2)))


def test_the_curvature_of_the_set_enters_the_sds():
    model = coarea.from_log_density(lambda p: 25 * p["x"][0], {"x": 3})
    mode = coarea.optimize(model.constrain(lambda p: p["x"] @ p["x"], 1), seed=1)
    np.testing.assert_allclose(mode.sds["x"], [0, 0.2, 0.2], atol=1e-7)


def test_no_jacobian_of_a_bijector_or_of_lifting():
    model = independent(x=dist.Gamma(np.array([2.0, 3.0, 5.0])))
    mode = coarea.optimize(model.constrain(lambda p: p["x"].sum(), 7), seed=1)
    np.testing.assert_allclose(mode.values["x"], [1, 2, 4])
    model = independent(x=dist.Normal(), s=dist.Gamma(4.0)).constrain("x", scale="s")
    assert coarea.optimize(model, seed=1).values["s"] == pytest.approx(2)


def test_a_mode_on_a_bound():
    model = independent(x=dist.TruncatedNormal(np.array([3.0, -1.0]), low=0))
    mode = coarea.optimize(model.constrain(lambda p: p["x"].sum(), 1, name="sum"), seed=1)
    np.testing.assert_allclose(mode.values["x"], [1, 0], atol=1e-9)
    np.testing.assert_allclose(mode.sds["x"], 0, atol=1e-4)
    assert mode.multipliers["sum"] == pytest.approx(2)


@pytest.mark.slow
def test_the_highest_of_several_components_and_redundant_rows():
    model = independent(x=dist.Normal(-0.1), y=dist.Normal())
    assert coarea.optimize(model.constrain(lambda p: p["x"] * p["y"], 1), seed=1).values["x"] < 0
    table = independent(x=dist.Gamma(2.0).expand((2, 2))).constrain(margins, [2, 2, 1, 3])
    np.testing.assert_allclose(coarea.optimize(table, seed=1).values["x"], [[0.5, 1.5]] * 2)


def test_a_flat_mode_has_infinite_sds():
    model = coarea.from_log_density(lambda p: -0.5 * p["z"] ** 2, {"x": (), "y": (), "z": ()})
    mode = coarea.optimize(model.constrain(ellipse, 1.0), seed=1)
    assert (mode.sds["x"], mode.sds["z"]) == pytest.approx((np.inf, 1))


def test_a_mode_on_a_corner():
    weights = np.array([1.0, 2.0, 3.0])
    model = coarea.from_log_density(lambda p: -jnp.abs(p["v"] - weights) @ weights, {"v": 3})
    with pytest.warns(coarea.SamplingWarning, match="not smooth at the mode"):
        mode = coarea.optimize(model.constrain(lambda p: p["v"].sum(), 7, name="sum"), seed=1)
    np.testing.assert_allclose(mode.values["v"], [2, 2, 3], atol=1e-6)
    assert np.isnan([mode.multipliers["sum"], *mode.sds["v"]]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The density is not smooth")
@pytest.mark.parametrize("corner", ["density", "level set"])
def test_a_mode_on_many_corners_at_once(corner):
    """Each is the soft threshold of y, the first scaled to the sphere."""
    y = 2 * np.random.default_rng(0).normal(size=20)
    exact = np.sign(y) * np.maximum(abs(y) - 1, 0)
    if corner == "density":
        model = coarea.from_log_density(lambda p: p["x"] @ y - abs(p["x"]).sum(), {"x": 20})
        model = model.constrain(lambda p: p["x"] @ p["x"], exact @ exact)
    else:
        model = independent(x=dist.Normal(y)).constrain(
            lambda p: abs(p["x"]).sum(), sum(abs(exact))
        )
    np.testing.assert_allclose(coarea.optimize(model, seed=1).values["x"], exact, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The density is not smooth")
def test_a_mode_on_corners_and_bounds_is_no_runaway():
    y = 2 * np.random.default_rng(0).normal(size=20)
    exact = np.clip(np.sign(y) * np.maximum(abs(y) - 1, 0), -0.6, 0.6)
    model = coarea.from_log_density(
        lambda p: p["x"] @ y - abs(p["x"]).sum(),
        {"x": 20},
        supports={"x": dist.constraints.interval(-0.6, 0.6)},
    ).constrain(lambda p: p["x"] @ p["x"], exact @ exact)
    np.testing.assert_allclose(
        coarea.optimize(model, seed=1, starts=4).values["x"], exact, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:The density is not smooth")
def test_a_mode_on_a_wall_is_found_or_refused():
    def walled(size, wall):
        def log_prior(p):
            return wall(size - p["x"].sum()) - jnp.sum((p["x"] - 2) ** 2)

        return coarea.from_log_density(log_prior, {"x": size})

    def compared(room):
        return jnp.where(room > 0, 0.0, -jnp.inf)

    def hidden(room):
        return jnp.log(jnp.sign(room) + 1)

    for model in walled(1, compared), walled(3, compared), walled(1, hidden):
        np.testing.assert_allclose(coarea.optimize(model, seed=1).values["x"], 1, atol=1e-4)
    with pytest.raises(coarea.ModelError, match="did not settle in 3 dimensions"):
        coarea.optimize(walled(3, hidden), seed=1)


@pytest.mark.parametrize("size", [1, 4])
def test_a_funnel_has_no_mode(size):
    def funnel():
        numpyro.sample("b", dist.Normal(0, numpyro.sample("s", dist.HalfNormal())).expand((size,)))

    with pytest.raises(coarea.ImproperError, match="keeps growing as 's' runs away"):
        coarea.optimize(coarea.from_numpyro(funnel), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_published_optima(name):
    problem = PROBLEMS[name]
    mode = coarea.optimize(problem.model(), seed=1)
    assert -mode.log_density == pytest.approx(problem.minimum, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"), [({"gram": 2}, "`gram`"), ({"starts": 0}, "`starts`")]
)
def test_bad_options(options, message):
    with pytest.raises(coarea.ModelError, match=message):
        coarea.optimize(flat(x=()), **options)
