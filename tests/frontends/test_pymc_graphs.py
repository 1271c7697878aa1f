"""PyMC's densities, with their gradients, where PyTensor's JAX forms fall short."""

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import collect_default_updates
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify
from scipy import stats

import coarea
from coarea.target.density import Density


def height_and_slope(source):
    return jax.jit(jax.value_and_grad(Density.of(coarea.from_pymc(source)).log_unconstrained))


def assert_matches(source, exact, points):
    """`exact` is the log density of a model whose only parameter is flat."""
    function = height_and_slope(source)
    for x in points:
        height, (slope,) = function(np.array([x]))
        assert height == pytest.approx(exact(x))
        assert slope == pytest.approx((exact(x + 1e-5) - exact(x - 1e-5)) / 2e-5, 1e-5, 1e-6)


def test_a_censored_normal_far_into_both_tails():
    with pm.Model() as source:
        pm.Censored("y", pm.Normal.dist(pm.Flat("m")), -1, 2, observed=[-1, 0.5, 2])

    def exact(m):
        return stats.norm.logcdf(-1, m) + stats.norm.logpdf(0.5, m) + stats.norm.logsf(2, m)

    assert_matches(source, exact, [-100.0, -20.0, 0.0, 12.0, 100.0])


@pytest.mark.parametrize("upper", [3.0, np.inf])
def test_a_truncated_normal_far_from_its_bounds(upper):
    with pm.Model() as source:
        pm.TruncatedNormal("y", pm.Flat("m"), 1, lower=0, upper=upper, observed=1.0)
    own = source.compile_logp(mode="FAST_COMPILE")
    assert_matches(source, lambda m: own({"m": m}), [-60.0, 1.0, 60.0])


def test_censored_degrees_of_freedom_and_an_interpolated_density():
    with pm.Model() as source:
        nu = pm.Interpolated(
            "nu", np.array([1.0, 9.0]), np.array([1.0, 9.0]), default_transform=None
        )
        pm.Censored("y", pm.StudentT.dist(nu), None, 2, observed=2.0)
    assert_matches(source, lambda nu: np.log(nu / 40) + stats.t(nu).logsf(2), [2.0, 7.5])


def test_a_parameter_is_checked_inside_a_scan():
    def flips(p, size):
        def step(last, p):
            flip = pm.Bernoulli.dist(p / (1 + last))
            return flip, collect_default_updates([flip])

        return pytensor.scan(step, outputs_info=[np.int64(0)], non_sequences=[p], n_steps=2)[0]

    with pm.Model() as source:
        pm.CustomDist("y", pm.Flat("p"), dist=flips, observed=np.ones(2, int), dtype="int64")
    function = height_and_slope(source)
    assert function(np.array([0.8]))[0] == pytest.approx(np.log(0.8 * 0.4))
    assert function(np.array([1.2]))[0] == -np.inf


def test_a_parameter_is_checked_inside_a_call():
    p = pt.dscalar()
    call = OpFromGraph([p], [pm.logp(pm.Bernoulli.dist(p), 1)], inline=False)
    with pm.Model() as source:
        pm.Potential("y", call(pm.Flat("p")))
    assert height_and_slope(source)(np.array([1.2]))[0] == -np.inf


def test_a_scan_with_two_lags_whose_lengths_are_dims():
    def series(start, size):
        def step(older, last):
            level = pm.Normal.dist(last - 0.5 * older)
            return level, collect_default_updates([level])

        return pytensor.scan(step, outputs_info=[{"initial": start, "taps": [-2, -1]}], n_steps=3)[
            0
        ]

    with pm.Model(coords={"lag": [0, 1], "time": range(3)}) as source:
        pm.CustomDist("y", pm.Flat("start", dims="lag"), dist=series, dims="time")
    whole = np.array([0.3, -0.2, 1.0, 0.5, 2.0])
    height, _ = height_and_slope(pm.observe(source, {"y": whole[2:]}))(whole[:2])
    assert height == pytest.approx(stats.norm.logpdf(whole[2:], whole[1:4] - whole[:3] / 2).sum())


@pytest.mark.parametrize("update", [pt.inc_subtensor, pt.set_subtensor])
def test_an_update_out_of_range_is_refused(update):
    with pm.Model() as source:
        pm.Deterministic("d", update(pt.zeros((2, 4))[:, np.array([1, 4])], pm.Normal("x")))
    with pytest.raises(coarea.ModelError, match="out of range: 4, on an axis of length 4"):
        coarea.from_pymc(source)


class Scaled(Op):
    """Doubles in PyTensor, and in JAX multiplies by `factor` from `start` on."""

    def __init__(self, factor, start=0.0):
        self.factor, self.start = factor, start

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(2 * inputs[0])


jax_funcify.register(Scaled, lambda op, **_: lambda x: jnp.where(x > op.start, op.factor, 2) * x)


@pytest.mark.parametrize(("kind", "part"), [(pm.Deterministic, "value"), (pm.Potential, "density")])
def test_a_jax_form_that_disagrees_with_pytensor_is_refused(kind, part):
    def build(factor):
        with pm.Model() as source:
            kind("d", Scaled(factor)(pm.HalfNormal("x")))
        return coarea.from_pymc(source)

    build(2.0)
    with pytest.raises(coarea.ModelError, match=f"{part} of 'd' differs"):
        build(3.0)


def test_a_jax_form_is_checked_again_at_the_draws_with_the_old_data():
    with pm.Model() as source:
        pm.Deterministic("d", Scaled(3.0, start=9.0)(pm.HalfNormal("x")) + pm.Data("shift", 1.0))
    program = coarea.from_pymc(source).program
    pm.set_data({"shift": 2.0}, source)
    assert program.verify({"x": np.full((2, 3), 8.0)}) == []
    (warning,) = program.verify({"x": np.full((2, 3), 10.0)})
    assert "value of 'd' differs by 10" in warning


def test_rounding_in_a_chaotic_map_is_no_mismatch():
    def step(x, rate):
        return x * pt.exp(rate * (1 - x))

    with pm.Model() as source:
        rate = pm.Uniform("rate", 2.8, 3.0)
        path = pytensor.scan(step, None, np.float64(0.3), rate, n_steps=300, return_updates=False)
        pm.Deterministic("path", path)
    assert coarea.from_pymc(source).program.verify({"rate": np.array([[2.85], [2.95]])}) == []
