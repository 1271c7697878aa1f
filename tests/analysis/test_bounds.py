"""Each analysis sees a model's bounds."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import coarea
from tests.sampling.test_bounds import dead_end, total
from tests.support import assert_mean, ellipse, flat, independent, normal, posterior


def test_the_mode_lies_on_the_bound_with_its_multiplier():
    mode = coarea.optimize(normal(x=2).bound(total, 3, name="total"), seed=1)
    assert mode.values["x"] == pytest.approx([1.5, 1.5], abs=1e-4)
    assert mode.sds["x"] == pytest.approx([0.5**0.5] * 2, abs=1e-3)
    assert mode.multipliers["bound on total"] == pytest.approx(-1.5, abs=1e-3)


@pytest.mark.slow
def test_the_mode_keeps_the_forced_variables():
    mode = coarea.optimize(dead_end().constrain(lambda p: p["v"][1:3], [2, 3], scale=1), seed=1)
    assert mode.values["v"] == pytest.approx([5, 2, 3, 5, 0, 0], abs=1e-5)


def test_check_reports_a_bound_and_an_empty_region():
    square = flat(x=2).bound("x", 0, 1)
    assert [x.kind for x in coarea.check(square, seed=1).findings] == ["bound"]
    faults = coarea.check(square.bound(total, 3, name="total"), seed=1).faults
    assert {(x.kind, x.quantity) for x in faults} == {("infeasible", "x"), ("infeasible", "total")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "exact"),
    [
        (normal(x=4).bound(total, 12), special.log_ndtr(-6)),
        (normal(x=6).bound(lambda p: p["x"][1:] - p["x"][:-1], 0), -np.log(720)),
        (normal(x=3).bound(lambda p: p["x"] @ p["x"], upper=0.1), stats.chi2(3).logcdf(0.1)),
    ],
)
def test_conflict_gives_the_prior_probability_of_the_region(model, exact):
    report = coarea.conflict(model, seed=1)
    assert abs(report.log_probability - exact) < 4 * report.log_probability_se < 0.8
    assert report.log_evidence == report.log_p_value == report.log_probability


@pytest.mark.slow
def test_the_evidence_of_a_constraint_counts_the_bounds():
    report = coarea.conflict(normal(x=2).bound("x", 0).constrain(total, 1), seed=1)
    exact = stats.norm.logpdf(1, 0, 2**0.5) + np.log(special.erf(0.5))
    assert abs(report.log_evidence - exact) < 4 * report.log_evidence_se < 0.3


@pytest.mark.slow
def test_a_free_energy_has_the_term_from_the_walls():
    grid = np.linspace(0.5, 3, 6)
    result = coarea.free_energy(normal(x=2).bound("x", 0), total, grid, seed=1)
    exact = -stats.norm.logpdf(grid, 0, 2**0.5) - np.log(4 * special.erf(grid / 2))
    assert (abs(result["free_energy"] - exact) < 4 * result["free_energy_se"] + 1e-3).all()
    assert result["free_energy_se"].max() < 0.03


@pytest.mark.slow
def test_set_prior_divides_by_the_density_within_the_bounds():
    model = normal(x=2).bound("x", 0)
    assert_mean(posterior(model.set_prior(total, dist.Gamma(4.0, 4.0)))["x"].sum(axis=2), 1, 1.2)
    with pytest.raises(coarea.ModelError, match="cannot go"):
        model.set_prior(total, dist.Normal())


@pytest.mark.slow
def test_reweight_adds_a_bound_and_samples_anew_to_drop_one():
    free, bounded = normal(x=2), normal(x=2).bound(total, 0)
    added = coarea.reweight(coarea.sample(free, draws=4000, seed=1), free, bounded).posterior
    assert added.attrs["ess_fraction"] == pytest.approx(0.5, abs=0.03)
    assert_mean(added["x"][..., 0], np.pi**-0.5, 0)
    dropped = coarea.reweight(coarea.sample(bounded, seed=1), bounded, free).posterior
    assert_mean(dropped["x"][..., 0], 0, np.pi**-0.5)


@pytest.mark.slow
def test_compare_keeps_the_bounds_in_every_run():
    model = normal(x=(), y=()).constrain(ellipse, 1).bound("y", 0.5)
    report = coarea.compare(model, scales=[0.1], draws=3000, seed=1)
    assert all(run.trace.posterior["y"].min() >= 0.5 - 1e-8 for run in report.runs)


def above(limit):
    def log_prior(p):
        return jnp.where(total(p) > limit, -0.5 * p["x"] @ p["x"], -jnp.inf)

    return coarea.from_log_density(log_prior, {"x": 2})


@pytest.mark.slow
def test_a_limit_that_the_model_states_counts_in_the_analyses():
    report = coarea.conflict(above(1), seed=1)
    assert (
        abs(report.log_probability - special.log_ndtr(-(0.5**0.5))) < 4 * report.log_probability_se
    )
    assert [x.kind for x in coarea.check(above(1), seed=1).findings] == ["bound"]
    wider = coarea.reweight(coarea.sample(above(1), seed=1), above(1), above(-1)).posterior
    exact = stats.truncnorm(-(0.5**0.5), np.inf, scale=2**0.5).mean()
    assert_mean(wider["x"].sum("x_dim_0"), exact, 1.8)


def test_the_mode_keeps_to_bounds_in_any_units():
    units = np.array([1e-8, 1e8, 1])
    model = independent(x=dist.Normal(0, units)).bound(lambda p: p["x"][0], 0.5e-8)
    mode = coarea.optimize(model.bound(lambda p: 1e-12 * (p["x"] / units).sum(), upper=0), seed=1)
    assert mode.values["x"] / units == pytest.approx([0.5, -0.25, -0.25], abs=1e-4)
