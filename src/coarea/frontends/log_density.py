"""Models written as plain JAX functions."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from coarea.errors import ModelError
from coarea.frontends.angles import model_of
from coarea.frontends.supports import bijector, declare, trace_model
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.quantity import Lookup, evaluate_quantity, unknown_name
from coarea.model.traced import naming_errors, trace
from coarea.public import Model

Function = Callable[[Values], Any]


def from_log_density(
    log_prior: Function,
    shapes: Mapping[str, Any],
    *,
    supports: Mapping[str, constraints.Constraint | Function] | None = None,
    derived: Mapping[str, Function] | None = None,
    log_likelihood: Function | None = None,
) -> Model:
    """Build a model from JAX functions of `p`, the dict of parameters and derived quantities.

    Parameters
    ----------
    log_prior
        The log density of the parameters on their declared scale, up to a constant.
    shapes
        The shape of each parameter: `()` for a scalar.
    supports
        A NumPyro constraint for each bounded parameter. A support that depends on earlier
        parameters is a function of `p` that returns one.
    derived
        Functions for the derived quantities. Each sees those before it.
    log_likelihood
        The log density of the data. `Model.prior` leaves it out.
    """
    for argument, given in (("supports", supports), ("derived", derived)):
        if not isinstance(given, Mapping | None):
            raise ModelError(f"`{argument}` must be a dict by name, not {type(given).__name__}.")
    supports, derived = dict(supports or {}), dict(derived or {})
    if not isinstance(shapes, Mapping) or not shapes:
        raise ModelError("`shapes` must be a dict from each parameter's name to its shape.")
    for name in supports.keys() - shapes.keys():
        raise unknown_name(name, shapes)
    for name in derived.keys() & shapes.keys():
        raise ModelError(f"{name!r} is both a parameter and a derived quantity: rename one.")
    densities = {"log_prior": log_prior}
    if log_likelihood is not None:
        densities["log_likelihood"] = log_likelihood

    def support(name: str, earlier: Values) -> Any:
        given = supports.get(name, constraints.real)
        is_function = callable(given) and not isinstance(given, constraints.Constraint | type)
        return given(Lookup(earlier)) if is_function else given

    def run(free: Values) -> Evaluation:
        values: Values = {}
        log_jacobians = {}
        for name in shapes:
            transform = bijector(name, support(name, values))
            values[name] = transform(free[name])
            log_jacobians[name] = transform.log_abs_det_jacobian(free[name], values[name])
            if values[name].shape != types[name].shape:
                raise ModelError(f"The bounds of {name!r} do not fit its shape {shapes[name]}.")
        for name, function in derived.items():
            values[name] = _call(function, values, f"the derived quantity {name!r}")
        terms = {name: _call(function, values, name) for name, function in densities.items()}
        if terms["log_prior"].size != 1:
            raise ModelError(
                f"log_prior returns shape {terms['log_prior'].shape}: sum it to a scalar."
            )
        return Evaluation(values, terms, {}, log_jacobians)

    def unconstrain(values: Values) -> Values:
        return {name: bijector(name, support(name, values)).inv(values[name]) for name in shapes}

    types = {name: _type(name, shape) for name, shape in shapes.items()}
    parameters: list[Parameter] = []
    trace(
        lambda p: parameters.extend(declare(x, support(x, p), types[x].shape) for x in shapes),
        types,
        "the supports",
    )
    layout = Layout(parameters)
    likelihood = frozenset(densities) - {"log_prior"}
    traced = trace_model(run, layout, "the model")
    return model_of(Program(layout, tuple(derived), traced, unconstrain, likelihood))


def _call(function: Function, values: Values, what: str) -> Array:
    if not callable(function):
        raise ModelError(f"Give {what} as a function of `p`, not {function!r}.")
    with naming_errors(what):
        return evaluate_quantity(function, values, what)


def _type(name: str, shape: Any) -> jax.ShapeDtypeStruct:
    try:
        lengths = tuple(operator.index(length) for length in np.ravel(shape))
    except TypeError:
        lengths = (0,)
    if not isinstance(name, str) or min(lengths, default=1) < 1:
        raise ModelError(
            f"`shapes` must map names to tuples of positive integers, not {name!r} to {shape!r}."
        )
    return jax.ShapeDtypeStruct(lengths, np.float64)
