"""Profiles against exact densities."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import coarea
from coarea.profiles.levels import Levels
from tests.support import flat, independent, normal


def square(p):
    return p["x"] @ p["x"]


def product(p):
    return p["x"].prod()


def assert_close(result, name, exact, *bugs):
    """Within four standard errors, which are small enough to reject `bugs`."""
    values, errors = result[name].values, result[f"{name}_se"].values
    assert (abs(values - exact) < 4 * errors + 1e-7).all(), (values - exact, errors)
    assert errors.max() < 0.05
    for bug in bugs:
        assert (abs(bug - exact) > 8 * errors).any()


@pytest.mark.slow
def test_a_chi_square_is_followed_25_nats_into_its_tail():
    grid = np.array([4.0, 1.0, 2.0, 30.0, 70.0])
    result = coarea.free_energy(normal(x=5), square, grid, seed=1)
    exact = -stats.chi2(5).logpdf(grid)
    assert exact[-1] - exact.min() > 25
    assert list(result["square"]) == list(grid)
    assert_close(result, "free_energy", exact, exact - 0.5 * np.log(grid))
    assert_close(result, "mean_force", 0.5 - 1.5 / grid, 0.5)
    assert result.attrs["normalised"] == "exactly"
    assert len(coarea.plots.profile(result, ax=Figure().subplots()).collections) == 1


@pytest.mark.slow
def test_a_grid_in_the_tail_is_normalised_too_on_any_executor():
    grid = np.array([40.0, 45.0])
    with ThreadPoolExecutor(2) as pool:
        here, there = (
            coarea.free_energy(normal(x=5), square, grid, seed=1, draws=100, executor=executor)
            for executor in (None, pool)
        )
    assert_close(here, "free_energy", -stats.chi2(5).logpdf(grid))
    assert here.equals(there)


@pytest.mark.slow
def test_the_surface_free_energy():
    result = coarea.free_energy(normal(x=5), square, [1.0, 4.0], measure="surface", seed=1)
    assert abs(np.diff(result["free_energy"])[0] + 1.272589) < 1e-3


@pytest.mark.slow
def test_components_are_weighted_and_a_critical_value_is_not_crossed():
    """Off centre, the hyperbola's branches differ in mass and in mean force."""
    grid = np.array([-1.5, -0.5, 0.0, 0.5, 1.0, 2.0])
    model = independent(x=dist.Normal(np.array([0.5, 0.5])))
    result = coarea.free_energy(model, product, grid, seed=1, draws=1000)
    assert np.isnan(result["free_energy"][2])
    assert np.abs(result.attrs["critical_values"]).max() < 0.1

    def density(z, sides=(-1, 1)):
        u = np.linspace(-8, 3, 4001)[:, None]
        x = np.concatenate([side * np.exp(u) for side in sides])
        return np.sum(stats.norm.pdf(x, 0.5) * stats.norm.pdf(z / x, 0.5), axis=0) * (u[1] - u[0])

    def force(z, *sides):
        return np.log(density(z - 1e-5, *sides) / density(z + 1e-5, *sides)) / 2e-5

    result, grid = result.drop_sel(product=0.0), np.delete(grid, 2)
    assert_close(result, "free_energy", -np.log(density(grid)))
    assert_close(result, "mean_force", force(grid), force(grid, (1,)))


@pytest.mark.slow
def test_a_lost_branch_makes_the_density_jump():
    grid = np.array([0.3, 0.8, 1.5, 3.0, 5.0])
    model = independent(x=dist.Uniform(-1, 2))
    result = coarea.free_energy(model, lambda p: p["x"] ** 2, grid, seed=1, draws=100)
    assert result["free_energy"][-1] == np.inf
    exact = np.log(6 * np.sqrt(grid) / (1 + (grid < 1)))[:-1]
    assert_close(
        result.isel(quantity=slice(-1)), "free_energy", exact, np.log(6 * grid[:-1] ** 0.5)
    )


@pytest.mark.slow
def test_two_dimensions():
    def moments(p):
        return jnp.array([p["x"].sum(), square(p)])

    sums, squares = np.array([0.0, 1.5, 3.0]), np.array([4.0, 5.0, 8.0])
    result = coarea.free_energy(normal(x=6), moments, (sums, squares), seed=1, draws=100)
    spread = squares - sums[:, None] ** 2 / 6
    exact = -stats.norm(0, 6**0.5).logpdf(sums[:, None]) - stats.chi2(5).logpdf(spread)
    assert_close(result, "free_energy", exact)
    at = result.sel({"moments[0]": 3.0, "moments[1]": 5.0})
    assert_close(at, "mean_force", np.array([0.4285714, 0.0714286]), np.array([0.5, 0.1]))
    assert coarea.plots.profile(result, ax=Figure().subplots()).get_ylabel() == "moments[1]"


@pytest.mark.slow
def test_bounds_and_other_constraints():
    """Exponentials with a fixed sum are a Dirichlet, so a sum of two is 5 × Beta(2, 2)."""
    model = independent(x=dist.Exponential().expand((4,))).constrain(lambda p: p["x"].sum(), 5.0)
    grid = np.linspace(0.5, 4.0, 5)
    result = coarea.free_energy(model, lambda p: p["x"][:2].sum(), grid, seed=1)
    assert_close(result, "free_energy", -stats.beta(2, 2, scale=5).logpdf(grid), np.log(5))
    assert_close(result, "mean_force", 1 / (5 - grid) - 1 / grid, 0.0)


def well(x):
    return 12 * (x**2 - 1) ** 2


@pytest.mark.slow
def test_a_coarse_grid_is_refined_for_the_mass_of_a_narrow_well():
    model = coarea.from_log_density(lambda p: -well(p["x"]) - p["x"], {"x": ()})
    grid, fine = np.linspace(-1.5, 1.5, 7), np.linspace(-2, 2, 4001)
    result = coarea.free_energy(model, "x", grid, seed=1, draws=50)
    exact = well(grid) + grid + np.log(np.trapezoid(np.exp(-well(fine) - fine), fine))
    assert abs(result["free_energy"] - exact).max() < 0.003


@pytest.mark.slow
def test_wells_in_another_coordinate_are_weighted_at_every_level():
    model = coarea.from_log_density(
        lambda p: -well(p["x"]) - (p["y"] - p["x"]) ** 2 / 2, {"x": (), "y": ()}
    )
    grid, x = np.linspace(-1, 1, 9), np.linspace(-2, 2, 4001)[:, None]
    weights = np.exp(-well(x) - (grid - x) ** 2 / 2)
    result = coarea.free_energy(model, "y", grid, seed=1, draws=500)
    assert_close(result, "mean_force", grid - (x * weights).sum(0) / weights.sum(0), grid - 1)


@pytest.mark.parametrize(
    ("log_density", "quantity", "message"),
    [
        (lambda p: -square(p), lambda p: p["x"].max(), "has a corner"),
        (lambda p: -square(p), lambda p: abs(p["x"][0]) + p["x"][1], "has a corner"),
        (lambda p: jnp.log(jnp.sign(p["x"][0]) + 1) - square(p), lambda p: p["x"].sum(), "wall"),
        (lambda p: (p["x"][0] > 0) - square(p), lambda p: p["x"].sum(), "a step"),
    ],
)
def test_what_a_mean_force_would_miss_is_refused(log_density, quantity, message):
    with pytest.raises(coarea.ModelError, match=message):
        coarea.free_energy(
            coarea.from_log_density(log_density, {"x": 3}), quantity, [0.5, 1], seed=1
        )


@pytest.mark.slow
def test_an_angle_is_followed_round_the_circle():
    model, grid = independent(x=dist.Normal(np.array([1.0, 0.0]))), np.linspace(0, 2 * np.pi, 9)
    result = coarea.free_energy(model, lambda p: jnp.arctan2(p["x"][1], p["x"][0]), grid, seed=1)
    c = np.cos(grid)
    density = np.exp(-0.5) / (2 * np.pi) * (1 + c * special.ndtr(c) / stats.norm.pdf(c))
    assert_close(result, "free_energy", -np.log(density))


@pytest.mark.slow
def test_an_improper_model_is_normalised_over_the_grid():
    result = coarea.free_energy(flat(x=2), square, [1.0, 3.0], seed=1, draws=100)
    assert result.attrs["normalised"] == "over the grid"
    assert_close(result, "free_energy", np.log(2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantity": "x"}, "has 5 elements"),
        ({"quantity": "y"}, "Unknown name 'y'"),
        ({"grid": [1.0]}, "at least two different values"),
        ({"grid": 3}, "at least two different values"),
        ({"grid": [1.0, np.nan]}, "`grid` is NaN"),
        ({"grid": ([1.0, 2.0], [1.0, 2.0])}, "must be an array"),
        ({"grid": np.arange(1e5)}, "the limit is 10,000"),
        ({"measure": "area"}, "'conditional' or 'surface'"),
        ({"period": -1}, "`period` must be"),
        ({"period": 0.5}, "at most one period"),
        ({"draws": 1}, "`draws` must be"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(coarea.ModelError, match=message):
        coarea.free_energy(normal(x=5), **{"quantity": square, "grid": [1, 2]} | arguments)


@pytest.mark.slow
def test_levels_that_fail_are_reported():
    search = Levels._search

    def failing(self, model, *rest):
        if model.constraints[-1].value > 1:
            raise coarea.ImproperError("Nothing confines 'y'.")
        return search(self, model, *rest)

    with (
        mock.patch.object(Levels, "_search", failing),
        pytest.warns(coarea.SamplingWarning, match="NaN at 3 points. Nothing confines"),
    ):
        coarea.free_energy(normal(x=2), lambda p: p["x"][0], np.arange(-2.0, 5), seed=1, draws=50)


def test_a_grid_out_of_reach_is_refused():
    with pytest.raises(coarea.InfeasibleError, match="'square'"):
        coarea.free_energy(normal(x=5), square, [-2.0, -1.0], seed=1)
