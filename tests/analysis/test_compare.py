import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import coarea
from coarea import ModelError
from tests.support import ellipse, flat, normal

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def report():
    return coarea.compare(normal(x=(), y=()).constrain(ellipse, 1.0), seed=1)


def assert_second_moment(report, measure, scale, exact, parameter="x"):
    row = report.to_dataframe().loc[parameter, measure, scale]
    assert abs(row["mean"]) < 4 * row["mean_mcse"]
    assert abs(row["sd"] - np.sqrt(exact)) < 4 * row["sd_mcse"] < 0.04


@pytest.mark.slow
def test_both_rigid_limits_and_the_verdict(report):
    assert_second_moment(report, "conditional", 0.0, 1.360014)
    assert_second_moment(report, "surface", 0.0, 1.132773)
    assert report.scales[0] > report.largest_safe_scale() >= 0.1
    assert "The choice of measure" in str(report)
    assert "under a tenth of a posterior sd is" in report.verdict
    assert "<table" in report._repr_html_()


@pytest.mark.slow
def test_given_scales_and_a_measure_that_matters():
    report = coarea.compare(flat(x=(), y=()).constrain(ellipse, 1.0), scales=[0.01, 0.1], seed=1)
    assert report.scales == [0.1, 0.01]
    for scale in (0.0, 0.01):
        assert_second_moment(report, "conditional", scale, 4.5)
        assert_second_moment(report, "surface", scale, 3.476396)
    assert report.measure_matters
    assert "measure matters here" in report.verdict
    assert report.order() is None
    assert "not resolved: at scale 0.01 any bias is under 0.0" in report.verdict


@pytest.mark.slow
def test_second_order_convergence_where_the_measure_does_not_matter():
    """Each mean is 6 / (2 + scale²) with sd √½, so the bias is 0.1 sd at a scale of 0.22."""
    model = normal(x=2).constrain(lambda p: p["x"].sum(), 6.0)
    report = coarea.compare(model, scales=[0.6, 0.4, 0.28, 0.16], seed=1, draws=50_000)
    order = report.order()
    assert abs(order.value - 1.95) < 4 * order.error < 0.95  # The exact slope at these scales.
    assert report.largest_safe_scale() == 0.16
    assert report.measure_matters is False
    assert "does not matter here" in report.verdict


@pytest.mark.slow
def test_a_loose_constraint_with_no_conditional_limit():
    model = normal(x=(), y=()).constrain(lambda p: p["x"] * p["y"], scale=2.0)
    report = coarea.compare(model, seed=1, draws=7000)
    assert_second_moment(report, "conditional", 2.0, 1.718502 / 2)
    assert_second_moment(report, "surface", 2.0, 2.523233 / 2)
    assert report.measure_matters
    assert "Under the conditional measure there is no rigid limit" in report.verdict
    assert "matters here: at your scale of 2" in report.verdict


@pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
def test_too_few_draws_show_no_scale_to_be_safe():
    """The bias is 0.18 sds, which 400 draws cannot resolve."""
    model = normal(x=2).constrain(lambda p: p["x"].sum(), 6.0)
    report = coarea.compare(model, scales=[0.3], seed=1, draws=100)
    assert not report.bias("conditional", 0.3).resolved.any()
    assert report.largest_safe_scale() is None
    assert "is shown by these `draws`" in report.verdict


def test_more_equations_than_parameters():
    model = normal(x=()).constrain(lambda p: p["x"] * jnp.ones(3), [0, 1, 2], scale=1.0)
    report = coarea.compare(model, seed=1, draws=2000)
    assert report.measures == ["conditional"]
    assert "no rigid limit. No feasible point" in report.verdict
    row = report.to_dataframe().loc["x", "conditional", 1.0]
    assert abs(row["mean"] - 0.75) < 4 * row["mean_mcse"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: normal(x=()), {}, "has no constraint"),
        (
            lambda: normal(x=()).constrain("x", scale=lambda p: jnp.exp(p["x"])),
            {},
            "is a parameter",
        ),
        (lambda: normal(x=()).constrain("x"), {"scales": [0.1, -1]}, "positive"),
        (lambda: normal(x=()).constrain("x"), {"scales": [np.nan]}, "NaN"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ModelError, match=message):
        coarea.compare(model(), **options)


def test_the_plots_show_the_figures(report):
    table = report.to_dataframe()["sd"]
    ax = coarea.plots.convergence(report, "x", "sd")
    limits = {line.get_label(): line.get_ydata()[0] for line in ax.lines}
    assert limits["surface, rigid"] == table["x", "surface", 0.0]
    np.testing.assert_array_equal(
        ax.containers[0][0].get_ydata(), table["x", "conditional"].iloc[:-1]
    )

    ax.clear()
    assert coarea.plots.marginals(report, "y", ax=ax) is ax
    density, edges, _ = ax.patches[-1].get_data()
    assert density @ np.diff(edges) == pytest.approx(1, abs=0.01)
    assert ax.get_legend_handles_labels()[1] == ["conditional", "surface"]

    trace = report.run("surface").trace
    x, y = coarea.plots.level_set(trace, ["x", "y"]).collections[0].get_offsets().T
    np.testing.assert_allclose(ellipse({"x": x, "y": y}), 1)
    with pytest.raises(ModelError, match="takes 2 or 3 elements"):
        coarea.plots.level_set(trace, "x")
    with pytest.raises(ModelError, match="Known names: x, y"):
        coarea.plots.convergence(report, "z")
    with pytest.raises(ModelError, match="takes what `compare` returns"):
        coarea.plots.marginals(trace, "x")
    with pytest.raises(ModelError, match="no 'conditional' run at scale 7"):
        coarea.plots.marginals(report, scale=7)


def test_a_level_set_in_space():
    trace = coarea.sample(flat(q=3).constrain(lambda p: p["q"] @ p["q"], 1.0), seed=1)
    ax = coarea.plots.level_set(trace, "q")
    assert (ax.name, ax.get_zlabel()) == ("3d", "q[2]")
