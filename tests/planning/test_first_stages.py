"""The Gaussian approximation, the starts and the witnesses, none of which compiles a kernel."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coarea
from coarea.planning.stages import judge, survey
from tests.support import flat, independent, normal, reduced


def two_normals(centres, sds):
    return coarea.from_log_density(
        lambda p: -0.5 * jnp.sum(((p["x"] - centres) / sds) ** 2), {"x": 2}
    )


@given(st.lists(st.integers(-40, 40), min_size=2, max_size=2), st.integers(0, 12))
def test_the_gaussian_finds_any_units_and_any_offset(exponents, digits):
    centres = np.array([3.0, -7.0]) * 10.0 ** np.array(exponents)
    sds = abs(centres) * 10.0**-digits
    gaussian = survey(two_normals(centres, sds), np.random.default_rng(0)).gaussian
    assert not gaussian.loose.any()
    assert (abs(np.log10(gaussian.scale / sds)) < 1).all()
    assert (abs(np.median(gaussian.centres, axis=0) - centres) < 10 * sds).all()


def test_a_set_between_the_floats_has_starts():
    model = two_normals(np.array([2e9, 2e9 + 1]), np.full(2, 5e-4))
    points = reduced(model.constrain(lambda p: jnp.diff(p["x"]), 1.0003)).starts.points
    np.testing.assert_allclose(np.diff(points), 1.0003, atol=1e-6)


@pytest.mark.parametrize("threshold", [5.0, 40.0])
def test_a_quantity_that_is_level_near_the_mass_has_starts(threshold):
    model = normal(x=2).constrain(lambda p: jax.nn.relu(p["x"] - np.array([0, threshold])), 2.0)
    np.testing.assert_allclose(reduced(model).starts.points[0], [2, threshold + 2])


@pytest.mark.parametrize("concentration", [0.1, 1.0])
@pytest.mark.parametrize("size", [2, 3, 20])
def test_the_sum_of_a_simplex_does_not_vary_even_where_it_saturates(size, concentration):
    model = independent(w=dist.Dirichlet(np.full(size, concentration)))
    model = model.constrain(lambda p: p["w"].sum() - 1, 0.0)
    for seed in range(10):
        assert not survey(model, np.random.default_rng(seed)).survey.varies.any()


def test_dear_rows_are_evaluated_at_few_points():
    design = np.random.default_rng(0).standard_normal((20_000, 5))
    model = normal(b=5).constrain(lambda p: jnp.tanh(design @ p["b"]), 0.0, scale=100.0)
    landscape = survey(model, np.random.default_rng(0))
    with mock.patch.object(landscape.probe, "rows", wraps=landscape.probe.rows) as rows:
        landscape.far(8), landscape.highest(4)
    assert max(len(x.args[0]) for x in rows.call_args_list) * landscape.probe.entries < 3e7


def test_a_few_redundant_tight_rows_are_lifted():
    """As a penalty, their ridge takes seven times the steps."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((12, 3)) @ rng.standard_normal((3, 8))
    model = normal(x=8).constrain(lambda p: rows @ p["x"], rows.sum(axis=1), scale=1e-7)
    assert reduced(model).target.n_lifted == 12


def test_some_starts_leave_a_heavy_tailed_constraint_unmet():
    model = normal(x=()).constrain("x", 12.0, scale=0.01, noise=dist.Cauchy())
    points = reduced(model).starts.points
    assert np.mean(abs(points - 12) < 0.1) > 0.3
    assert np.mean(abs(points) < 3) > 0.1


def test_infeasibility_names_its_witness_and_its_quantity():
    model = normal(x=2, y=()).constrain("y", 1.0)
    model = model.constrain(lambda p: p["x"] @ p["x"], -1.0, name="x' * x")
    with pytest.raises(coarea.InfeasibleError, match="starts fall to that same minimum") as caught:
        reduced(model)
    assert caught.value.quantities == ("x' * x",)
    faults = coarea.check(model, seed=1).faults
    assert [(x.kind, x.quantity) for x in faults] == [("infeasible", "x' * x")]


def test_a_failed_search_is_no_verdict():
    """The nearest root lies a billion widths away, behind as many local minima."""
    model = normal(x=()).constrain(lambda p: jnp.sin(3 * p["x"]) - jnp.log1p(p["x"] ** 2) / 6, -8.0)
    with pytest.raises(coarea.SearchError, match="Only the search has failed"):
        reduced(model)


def plateau(depth):
    return coarea.from_log_density(lambda p: jnp.logaddexp(-0.5 * p["x"] ** 2, -depth), {"x": ()})


def test_a_plateau_is_refused_if_chains_could_reach_it_and_warned_of_if_not():
    with pytest.raises(coarea.ImproperError) as caught:
        judge(reduced(plateau(5.0)))
    assert caught.value.quantities == ("x",)
    (warning,) = judge(reduced(plateau(300.0)))
    assert "levels off as 'x' runs away" in warning


@pytest.mark.parametrize("seed", range(6))
def test_what_is_left_of_a_cancellation_is_no_witness(seed):
    """The density of x is sech² x, until tanh x rounds to 1."""

    def log_density(p):
        a, b = jnp.exp(p["logs"])
        determinant = a**2 * b**2 - (jnp.tanh(p["x"]) * a * b) ** 2
        return jnp.log(determinant) - a - b

    model = coarea.from_log_density(log_density, {"x": (), "logs": 2})
    assert not judge(reduced(model, seed=seed))


def test_a_level_line_is_a_witness_unless_drift_is_allowed():
    model = coarea.from_log_density(lambda p: -((p["a"] - p["b"]) ** 2), {"a": (), "b": ()})
    assert not judge(reduced(model), may_drift=True)
    with pytest.raises(coarea.ImproperError) as caught:
        judge(reduced(model))
    assert caught.value.quantities == ("a", "b")


def test_a_refusal_can_be_overruled():
    model = flat(x=())
    with pytest.raises(coarea.ImproperError):
        coarea.prepare(model, search=False)
    plan = coarea.prepare(model, search=False, allow_improper=True)
    assert "Nothing confines 'x'" in plan.warnings[0]


def test_a_plan_says_how_each_constraint_is_treated():
    model = independent(x=dist.Normal().expand((4,)))
    model = model.constrain(lambda p: p["x"].sum(), name="total")
    model = model.constrain(lambda p: p["x"] @ p["x"], 4.0, scale=1e-4, name="norm")
    model = model.constrain(lambda p: p["x"][0] ** 3, scale=50.0, name="cube")
    lines = dict(
        x.strip().split(" ", 1) for x in str(coarea.prepare(model, search=False)).split("\n")[1:]
    )
    assert "as it is linear" in lines["total"]
    assert "lifted, as" in lines["norm"]
    assert "a penalty, as" in lines["cube"]
    assert "not searched" in lines["components"]
