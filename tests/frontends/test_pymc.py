import sys

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray
from hypothesis import example, given
from hypothesis import strategies as st
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import special, stats

import coarea
from coarea import CoareaError, ModelError
from coarea.target.density import Density
from tests.support import assert_mean

REGIONS = ["north", "south", "west"]


def regions(y=(0.5, 1.0, 3.0), width=2.0):
    with pm.Model(coords={"region": REGIONS}) as model:
        level = pm.Normal("level", 0, pm.Data("width", width), dims="region")
        pm.Deterministic("total", level.sum())
        pm.Potential("tilt", level[0])
        pm.Normal(
            "y", level, 1, observed=pm.Data("seen", np.array(y), dims="region"), dims="region"
        )
    return model


@pytest.fixture(scope="module")
def fitted():
    source = regions()
    model = coarea.from_pymc(source).constrain("total", 3.0)
    return source, model, coarea.sample(model, seed=1, log_likelihood=True)


def test_dims_data_and_potentials_are_kept(fitted):
    _, model, trace = fitted
    free = 0.8 * np.array([1.5, 1.0, 3.0])
    assert_mean(trace.posterior["level"].sel(region="north"), free[0] + 1 - free.mean(), 0.2)
    assert trace.observed_data["y"].sel(region="west") == 3.0
    assert trace.constant_data["width"].item() == 2.0
    assert trace.log_likelihood["y"].dims == ("chain", "draw", "region")
    assert model.program.likelihood == {"y"}
    assert set(model.prior().log_terms.types[0]) == {"level", "tilt"}


def test_new_data_compiles_nothing_and_leaves_the_old_model_alone(fitted):
    _, _, trace = fitted
    source, events = regions(), []
    before = coarea.from_pymc(source).constrain("total", 3.0)
    pm.set_data({"seen": [3.0, 1.5, 0.5], "width": 3.0}, source)

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        model = coarea.from_pymc(source).constrain("total", 3.0)
        refit = coarea.sample(model, seed=1, log_likelihood=True)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]
    assert_mean(refit.posterior["level"][..., 0], 0.9 * 4 + 1 - 0.9 * 2, 0.73)
    again = coarea.sample(before, seed=1, log_likelihood=True)
    xarray.testing.assert_equal(again.posterior["level"], trace.posterior["level"])


@pytest.mark.filterwarnings("ignore:The effect of Potentials")
def test_pymc_predicts_from_the_trace(fitted):
    source, _, trace = fitted
    predicted = pm.sample_posterior_predictive(
        trace, source, random_seed=1, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    misses = predicted.posterior_predictive["y"] - trace.posterior["level"]
    assert misses.dims == ("chain", "draw", "region")
    assert_mean(misses.sel(region="west") ** 2, 1.0, 1.53)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_the_density_and_the_transforms_are_pymcs_own():
    with pm.Model() as source:
        top = pm.LogNormal("top")
        pm.Uniform("below", 0, top)
        pm.Dirichlet("shares", np.ones((2, 3)))
        pm.ZeroSumNormal("centred", top, shape=4)
        pm.Normal("ordered", [0, 1, 2], transform=pm.distributions.transforms.ordered)
        pm.HalfFlat("flat")
        pm.Poisson("count", top, observed=[1, 4])
        pm.Normal("gappy", top, observed=np.ma.masked_invalid([1.0, np.nan]))
    model = coarea.from_pymc(source)
    density, program = Density.of(model), model.program
    point = np.random.default_rng(0).standard_normal(program.layout.size)
    values = zip(source.value_vars, program.layout.unravel(point).values(), strict=True)
    expected = source.compile_logp(mode="FAST_COMPILE")({x.name: value for x, value in values})
    assert jax.jit(density.log_unconstrained)(point) == pytest.approx(expected)
    round_trip = jax.jit(lambda x: program.layout.ravel(program.unconstrain(density.values(x))))
    np.testing.assert_allclose(round_trip(point), point)
    assert {"ordered", "flat"}.isdisjoint(program.proper)
    assert {"top", "below", "shares", "centred"} <= program.proper


def test_an_invalid_parameter_has_no_density():
    with pm.Model() as source:
        pm.Bernoulli("y", pm.Normal("p"), observed=[1])
    density = Density.of(coarea.from_pymc(source))
    assert density.log_unconstrained(np.array([1.5])) == -np.inf
    assert density.log_unconstrained(np.array([0.5])) == pytest.approx(
        stats.norm.logpdf(0.5) + np.log(0.5)
    )


@pytest.fixture(scope="module")
def logits():
    with pm.Model() as source:
        pm.Bernoulli("y", logit_p=pm.Flat("x") * np.ones(3), observed=[1, 0, 0])
    return jax.jit(jax.value_and_grad(Density.of(coarea.from_pymc(source)).log_unconstrained))


@given(x=st.floats(-1e4, 1e4))
@example(x=0.0)
def test_a_logit_has_its_density_and_gradient_everywhere(logits, x):
    value, (slope,) = logits(np.array([x]))
    assert value == pytest.approx(special.log_expit(x) + 2 * special.log_expit(-x))
    assert slope == pytest.approx(1 - 3 * special.expit(x))


@pytest.mark.slow
def test_an_angle_and_a_tight_observation():
    with pm.Model() as source:
        angle, x = pm.VonMises("angle", 0, 1.0), pm.Normal("x")
        pm.Normal("y", x + pm.Normal("z") + 0 * angle, 1e-6, observed=1.0)
    trace = coarea.sample(coarea.from_pymc(source), draws=2000, seed=1)
    assert trace.attrs["lifted"] == "y"
    assert_mean(trace.posterior["x"], 0.5, 0.0)
    assert_mean(np.cos(trace.posterior["angle"]), special.i1(1) / special.i0(1), 0.0)


@pytest.mark.slow
def test_the_analyses_take_a_pymc_model(fitted):
    _, model, trace = fitted
    mode = coarea.optimize(model, seed=1).values["level"]
    free = 0.8 * np.array([1.5, 1.0, 3.0])
    np.testing.assert_allclose(mode, free + 1 - free.mean(), atol=1e-6)
    assert "total" in {finding.quantity for finding in coarea.check(model, seed=1).findings}
    wider = coarea.from_pymc(regions(width=3.0)).constrain("total", 3.0)
    moved = coarea.reweight(trace.isel(region=[2, 0, 1], missing_dims="ignore"), model, wider)
    assert_mean(moved.posterior["level"].sel(region="west"), 0.9 * 3 + 1 - 0.9 * 5.5 / 3, 0.7)


class BlackBox(Op):
    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: pm.Poisson("k", 1.0), "'k' is discrete"),
        (lambda: pm.Deterministic("d", BlackBox()(pm.Normal("x"))), "BlackBox, in 'd', has no JAX"),
        (lambda: pm.Deterministic("d", pm.Normal("x") + pm.Normal.dist()), "'d' depends on random"),
        (lambda: None, "nothing to sample"),
    ],
)
def test_refusals(write, message):
    with pm.Model() as source:
        write()
    with pytest.raises(ModelError, match=message):
        coarea.from_pymc(source)


def test_what_is_not_a_model_and_a_missing_extra(monkeypatch):
    with pytest.raises(ModelError, match=r"takes a pymc\.Model, not function"):
        coarea.from_pymc(regions)
    monkeypatch.setitem(sys.modules, "pymc", None)
    with pytest.raises(CoareaError, match=r'pip install "coarea\[pymc\]"'):
        coarea.from_pymc(None)


def test_pymcs_own_objects_are_named_where_they_do_not_belong():
    model = regions()
    with pytest.raises(ModelError, match="not pymc's Model"):
        coarea.sample(model)
    (variable, *_) = model.free_RVs
    with pytest.raises(ModelError, match=f"write '{variable.name}'"):
        coarea.from_pymc(model).constrain(variable)
