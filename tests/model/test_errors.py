"""Bad input is refused before any sampling, by name."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import coarea
from coarea import InfeasibleError, ModelError
from tests.support import independent, normal, parabola


@pytest.fixture(scope="module")
def model():
    return coarea.from_numpyro(parabola)


@pytest.mark.parametrize(
    ("quantity", "options", "message"),
    [
        ("gpa", {}, "'gpa'.*Did you mean 'gap'.*Known names: gap, x, y"),
        (lambda p: p["z"], {}, "'z'.*Known names: gap, x, y"),
        ("gap", {"scale": "tau"}, "'tau'.*Known names"),
        ("gap", {"value": [1, 2]}, r"value of 'gap' has shape \(2,\).*shape \(\)"),
        ("gap", {"scale": [1, 2]}, r"scale of 'gap' has shape \(2,\)"),
        ("gap", {"value": np.nan}, "value of 'gap' is NaN"),
        ("gap", {"value": None}, "value of 'gap' is NaN"),
        ("gap", {"value": "3"}, "value of 'gap' must be a real number"),
        ("gap", {"scale": np.inf}, "scale of 'gap' is infinite"),
        ("gap", {"scale": -0.1}, "scale of 'gap' is negative"),
        ("gap", {"measure": "hausdorff"}, "measure of 'gap'"),
        ("gap", {"noise": dist.Normal()}, "'gap' has `noise` but no `scale`"),
        ("gap", {"scale": 1, "noise": dist.Gamma(1)}, "noise of 'gap'.*on the reals"),
        ("gap", {"scale": 1, "noise": "cauchy"}, "noise of 'gap' must be a NumPyro"),
        ("gap", {"scale": dist.HalfNormal()}, "scale of 'gap' is a distribution"),
        ("gap", {"keep": True}, "Unknown name True"),
        (3.0, {"name": "three"}, "'three' as a name or a function"),
        (lambda p: 1.0, {"name": "one"}, "'one' depends on no parameter"),
        (lambda p: np.exp(p["x"]), {"name": "e"}, "JAX cannot trace the quantity 'e'"),
        (lambda p: 1 if p["x"] > 0 else 0, {}, "cannot trace the quantity 'constraint_1'"),
        (lambda p: p["x"] == 1, {"name": "same"}, "'same' is bool"),
        (lambda p: None, {"name": "forgot"}, "'forgot' must return an array"),
        (
            lambda p: p["x"] * jnp.ones(3),
            {"scale": 1, "measure": "surface", "name": "many"},
            r"'many', the surface measure has more equations \(3\) than parameters \(2\)",
        ),
    ],
)
def test_constrain_refuses(model, quantity, options, message):
    with pytest.raises(ModelError, match=message):
        model.constrain(quantity, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "`draws`"),
        ({"chains": 2.5}, "`chains`"),
        ({"warmup": -1}, "`warmup`"),
        ({"seed": "one"}, "`seed`"),
        ({"method": "fast"}, "`method`"),
        ({"target_accept": 1.0}, "`target_accept`"),
        ({"draws": 10**12}, "GB"),
        ({"init": {"z": 0.0}}, "'z'.*Known names: x, y"),
        ({"init": {"x": np.nan}}, "`init` of 'x' is NaN"),
        ({"init": {"x": [1, 2]}}, "`init` of 'x' has shape"),
        ({"init": [{"x": 1}]}, "1 entries for 4 chains"),
    ],
)
def test_sample_refuses(model, options, message):
    with pytest.raises(ModelError, match=message):
        coarea.sample(model, **options)


@pytest.mark.parametrize(
    ("index", "wrong"),
    [(3, 3), (-4, -4), (np.array([1, 2, 3]), 3), ((..., np.array([[0], [7]])), 7)],
)
def test_an_index_out_of_range(index, wrong):
    message = f"out of range: {wrong}, on an axis of length 3"
    with pytest.raises(ModelError, match=message):
        normal(x=3).constrain(lambda p: p["x"][index])
    with pytest.raises(ModelError, match=message):
        coarea.from_log_density(lambda p: p["x"][index].sum(), {"x": 3})
    with pytest.raises(ModelError, match=message):
        coarea.from_numpyro(
            lambda: numpyro.factor("f", numpyro.sample("x", dist.Normal(np.zeros(3)))[index])
        )


def test_sample_needs_a_model():
    with pytest.raises(ModelError, match="from_numpyro"):
        coarea.sample(parabola)


def test_a_derived_constant_depends_on_no_parameter():
    model = coarea.from_log_density(lambda p: 0.0, {"x": ()}, derived={"c": lambda p: jnp.ones(2)})
    with pytest.raises(ModelError, match="'c' depends on no parameter"):
        model.constrain("c", 1.0)


def test_a_step_function_has_no_gradient():
    with pytest.raises(ModelError, match=r"'rounded'.*gradient is zero"):
        coarea.sample(normal(x=()).constrain(lambda p: jnp.round(p["x"]), 1, name="rounded"))


def test_a_scale_that_can_be_negative():
    with pytest.raises(ModelError, match="scale of 'x' is zero or negative"):
        coarea.sample(normal(x=(), s=()).constrain("x", scale="s"), seed=1)


def test_an_init_outside_its_support():
    with pytest.raises(ModelError, match="`init` of 'x' is not strictly inside"):
        coarea.sample(independent(x=dist.Exponential()), init={"x": -1.0})


def test_no_feasible_point_reports_the_smallest_residual():
    model = independent(w=dist.Dirichlet(np.ones(3)))
    with pytest.raises(InfeasibleError, match=r"smallest residual reached is 0\.5.*'mean'"):
        coarea.sample(model.constrain(lambda p: p["w"] @ np.arange(3.0), 2.5, name="mean"), seed=1)


def test_nan_data_names_the_site():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=[1.0, np.nan])

    with pytest.raises(ModelError, match="'y'"):
        coarea.sample(coarea.from_numpyro(model), seed=1)


def test_errors_share_a_base():
    assert {ModelError, InfeasibleError, coarea.ImproperError} == set(
        coarea.CoareaError.__subclasses__()
    )
