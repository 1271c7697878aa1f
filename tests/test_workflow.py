"""What other libraries make of a trace, and what coarea makes of their labels."""

from dataclasses import replace

import arviz
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from arviz_stats import loo
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import Predictive
from scipy import stats

import coarea
from coarea import ModelError
from coarea.planning.init import read_init
from coarea.sampling.trace import assemble
from tests.support import assert_mean

plt.switch_backend("Agg")
SITES = pd.Index(list("abcdef"), name="site")
Y = pd.Series([0.1, 0.9, 0.4, 1.3, -0.2, 0.5], SITES)
ERRORS = pd.Series([1.0, 1.1, 1.2, 1.3, 1.4, 1.5], SITES)


def survey(errors, y=None):
    with numpyro.plate("place", 6):
        level = numpyro.sample("level", dist.Normal(0, 0.5))
        numpyro.sample("y", dist.Normal(level, errors), obs=y)
    numpyro.deterministic("total", level.sum())


FREE = coarea.from_numpyro(survey, ERRORS, Y)
MODEL = FREE.constrain("total", 0.0, measure="surface")


@pytest.fixture(scope="module")
def trace():
    return coarea.sample(MODEL, seed=1, log_likelihood=True)


@pytest.mark.slow
def test_numpyro_predicts_from_the_trace(trace):
    draws = {name: x.values for name, x in trace.posterior.data_vars.items()}
    predicted = Predictive(survey, draws, batch_ndims=2)(jax.random.key(0), ERRORS.to_numpy())
    assert_mean((predicted["y"] - draws["level"])[..., 0] ** 2, 1.0, 1.2)


def test_loo_agrees_with_leaving_each_observation_out(trace):
    prior, exact = 0.25 * (np.eye(6) - 1 / 6), []
    precision = np.linalg.inv(prior + np.diag(ERRORS**2))
    for miss, weight in zip(precision @ Y, np.diag(precision), strict=True):
        exact.append(stats.norm.logpdf(miss / weight, scale=weight**-0.5))
    pointwise = loo(trace, pointwise=True).elpd_i
    assert pointwise["place"].values.tolist() == list(SITES)
    np.testing.assert_allclose(pointwise, exact, atol=0.03)
    with pytest.raises(ModelError, match="needs a model with observed data"):
        coarea.sample(MODEL.prior(), log_likelihood=True)


@pytest.mark.parametrize("name", ["plot_trace", "plot_pair", "plot_energy"])
def test_arviz_plots_the_trace(trace, name):
    options = (
        {} if name == "plot_energy" else {"var_names": "level", "coords": {"place": ["a", "b"]}}
    )
    draws = arviz.from_datatree(trace) if arviz.__version__.startswith("0.") else trace
    getattr(arviz, name)(draws, backend="matplotlib", **options)
    assert any(ax.lines or ax.collections for ax in plt.gcf().axes)
    plt.close("all")


def test_a_trace_goes_through_netcdf_whole_and_says_how_to_repeat_it(tmp_path):
    model = coarea.from_numpyro(survey, ERRORS, Y).constrain("total", 0.0, measure="surface")
    with pytest.warns(coarea.SamplingWarning):
        trace = coarea.sample(model, draws=20, log_likelihood=True)
    trace.to_netcdf(tmp_path / "trace.nc", engine="h5netcdf")
    with xarray.open_datatree(tmp_path / "trace.nc", engine="h5netcdf") as loaded:
        xarray.testing.assert_identical(loaded.load(), trace)
    assert loaded.sample_stats["diverging"].dtype == bool
    assert loaded.attrs["constraints"] == "total (rigid, surface)"
    assert loaded.attrs["inference_library_version"][0].isdigit()
    with pytest.warns(coarea.SamplingWarning):
        again = coarea.sample(model, draws=20, log_likelihood=True, seed=loaded.attrs["seed"])
    xarray.testing.assert_equal(again.posterior["level"], trace.posterior["level"])


@given(order=st.permutations(range(6)), kind=st.sampled_from([pd.Series, xarray.DataArray]))
def test_the_order_of_labelled_values_makes_no_difference(order, kind):
    y, errors = (kind(x.iloc[list(order)]) for x in (Y, ERRORS))
    program = coarea.from_numpyro(survey, ERRORS, y=y).program
    np.testing.assert_array_equal(program.observed["y"], Y)
    assert program.coords["place"].tolist() == list(SITES)
    (constraint,) = FREE.constrain("level", y, scale=errors).constraints
    np.testing.assert_array_equal([constraint.value, constraint.scale], [Y, ERRORS])
    np.testing.assert_array_equal(read_init(program, {"level": y}, 1)[0], Y)


def test_dimensions_that_do_not_fit_are_left_unnamed():
    program = replace(FREE.program, dims={"x": ("place", "place"), "y": ("place",), "z": ("y",)})
    shapes = {"x": (6, 6), "y": (5,), "z": (2,)}
    arrays = {name: np.zeros((1, 1, *shape)) for name, shape in shapes.items()}
    posterior = assemble(replace(FREE, program=program), arrays, {}).posterior
    dims = [posterior[name].dims[2:] for name in shapes]
    assert dims == [("place", "x_dim_1"), ("y_dim_0",), ("z_dim_0",)]


def test_dimensions_are_matched_by_name():
    def table():
        with numpyro.plate("column", 2), numpyro.plate("row", 2):
            numpyro.sample("x", dist.Normal())

    def value(array, dims):
        labelled = xarray.DataArray(array, dims=dims)
        return coarea.from_numpyro(table).constrain("x", labelled).constraints[0].value.tolist()

    assert value([[1, 2], [3, 4]], ("column", "row")) == [1, 3, 2, 4]
    assert value([1, 2], "row") == [1, 1, 2, 2]
    with pytest.raises(ModelError, match=r"has the dimensions \['time'\]"):
        value([1, 2], "time")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: coarea.from_numpyro(survey, ERRORS, Y.rename({"a": "z"})),
        lambda: coarea.from_numpyro(survey, ERRORS, Y.reset_index(drop=True)),
        lambda: FREE.constrain("level", Y.rename({"a": "z"})),
        lambda: FREE.constrain("level", Y.rename({"a": "b"})),
        lambda: FREE.constrain(lambda p: p["level"][::-1], Y),
        lambda: coarea.sample(FREE, init={"level": Y.reset_index(drop=True)}),
    ],
)
def test_labels_that_do_not_match_are_refused(attempt):
    with pytest.raises(ModelError, match=r"labels.*to_numpy"):
        attempt()
