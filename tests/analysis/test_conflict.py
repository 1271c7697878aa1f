"""Evidence and p-values against exact ones."""

import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import coarea
from coarea.analysis.predictive import Predictive
from coarea.analysis.surprise import log_p_value
from tests.support import flat, normal, parabola

READINGS = np.array([20.0, 6.0, 3.0])


def total(p):
    return p["x"].sum()


def square(p):
    return p["x"] @ p["x"]


def balance(p):
    return p["x"][0] - p["x"][1] - p["x"][2]


def assert_evidence(report, exact):
    assert abs(report.log_evidence - exact) < 4 * report.log_evidence_se < 0.2


@pytest.mark.slow
def test_a_conflict_that_samples_well():
    model = normal(x=2).constrain(total, 6.0, scale=0.5)
    report = coarea.conflict(model, seed=1)
    assert_evidence(report, -9.324404)
    assert report.p_value == pytest.approx(6.334248e-05, rel=0.15)
    assert "There is a conflict" in str(report)
    assert list(report.to_dataframe().index) == ["total"]
    ax = coarea.plots.prior(model, seed=1, ax=Figure().subplots())
    assert sorted(ax.get_legend_handles_labels()[1]) == ["asked for", "ends up with", "had"]


@pytest.mark.slow
def test_a_value_out_of_reach():
    model = normal(x=2).constrain(square, -1.0, scale=0.1)
    report = coarea.conflict(model, seed=1)
    assert_evidence(report, -53.92933)
    assert report.p_value < 1e-20
    with pytest.warns(coarea.SamplingWarning, match="'square' sit 10.1 scales from its value"):
        coarea.sample(model, seed=1)
    rigid = coarea.conflict(normal(x=2).constrain(square, -1.0), seed=1)
    assert (rigid.p_value, rigid.log_evidence) == (0, -np.inf)


@pytest.mark.slow
def test_a_rigid_constraint():
    report = coarea.conflict(coarea.from_numpyro(parabola).constrain("gap"), seed=1)
    assert_evidence(report, np.log(0.2784))
    x = stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    assert report.p_value == pytest.approx(2 * stats.norm.sf(x**2).mean(), abs=0.02)


def test_other_noise():
    model = normal(x=2).constrain(total, 6.0, scale=0.5, noise=dist.Cauchy())
    report, z = coarea.conflict(model, seed=1), 2**0.5 * stats.norm.ppf(np.arange(1, 1e5) / 1e5)
    assert_evidence(report, np.log(stats.cauchy(6, 0.5).pdf(z).mean()))
    assert report.p_value == pytest.approx(2 * stats.cauchy(6, 0.5).cdf(z).mean(), abs=0.01)


@pytest.mark.slow
def test_flat_priors_give_the_classical_test_in_any_units():
    model = flat(x=3).constrain("x", 1e8 * READINGS, scale=1e8).constrain(balance)
    report = coarea.conflict(model, seed=1)
    assert report.z_score == pytest.approx(6.35, abs=0.03)
    assert np.isnan(report.log_evidence)
    assert "the evidence is undefined" in str(report)


@pytest.mark.slow
def test_readings_may_be_data():
    model = coarea.from_log_density(
        lambda p: 0.0, {"x": 3}, log_likelihood=lambda p: -0.5 * ((p["x"] - READINGS) ** 2).sum()
    )
    assert coarea.conflict(model.constrain(balance), seed=1).z_score == pytest.approx(
        6.35, abs=0.03
    )


def test_a_prior_that_is_flat_along_the_constraint_has_no_conflict():
    model = coarea.from_log_density(lambda p: -((p["x"][1:] - p["x"][:-1]) ** 2).sum(), {"x": 6})
    report = coarea.conflict(model.constrain(total, 50.0), seed=1)
    assert np.isnan([report.log_evidence, report.p_value]).all()
    assert "none can be tested" in str(report)


@pytest.mark.slow
def test_more_equations_than_parameters_each_with_its_verdict():
    rows = np.random.default_rng(0).normal(size=(5, 2))
    values = rows @ [1.0, -1.0] + 0.1 * np.array([0.5, -0.5, 0.5, 0, 6])
    model = normal(x=2).constrain(lambda p: rows[:4] @ p["x"], values[:4], scale=0.1, name="four")
    model = model.constrain(lambda p: rows[4] @ p["x"], values[4], scale=0.1, name="last")
    report, covariance = coarea.conflict(model, seed=1), rows @ rows.T + 0.01 * np.eye(5)
    assert_evidence(report, stats.multivariate_normal(cov=covariance).logpdf(values))
    precision = np.linalg.inv(covariance)
    overall = stats.chi2(5).sf(values @ precision @ values)
    assert report.z_score == pytest.approx(stats.norm.isf(overall / 2), abs=0.2)
    last = report.constraints["last"]
    assert last.p_value == pytest.approx(
        2 * stats.norm.sf(abs(values[4]) / covariance[4, 4] ** 0.5), abs=0.02
    )
    score = stats.norm.isf(last.p_value_given_others / 2)
    assert score == pytest.approx(abs(precision[4] @ values) / precision[4, 4] ** 0.5, abs=0.2)


@pytest.mark.slow
def test_the_p_value_is_uniform_under_the_prior():
    """One run serves all replicates, whose values only shift the gaps."""

    def skewed(p):
        return np.array([1, 0]) * square(p) + np.array([0, 1]) * p["x"][0] ** 3

    rng, both = np.random.default_rng(1), np.ones(2, bool)
    with np.errstate(all="ignore"):
        predictive = Predictive(normal(x=2).constrain(skewed, scale=0.3), np.random.SeedSequence(1))
        sample = predictive.draw(predictive.given)
        values = [skewed({"x": x}) + 0.3 * rng.normal(size=2) for x in rng.normal(size=(150, 2))]
        shifted = (sample._replace(residuals=sample.residuals - value) for value in values)
        p_values = np.exp([log_p_value(predictive, x, both, True) for x in shifted])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_there_must_be_a_constraint():
    with pytest.raises(coarea.ModelError, match="nothing to test"):
        coarea.conflict(normal(x=2))
