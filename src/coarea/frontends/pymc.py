"""Models written in PyMC."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from coarea.errors import CoareaError, ModelError
from coarea.frontends.angles import Direction, declare_angle, model_of
from coarea.frontends.observations import constrained, residual_name
from coarea.frontends.supports import trace_model
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.traced import naming_errors
from coarea.public import Model

_WHAT = "the PyMC model"

type Outputs = Iterator[tuple[tuple[str, str], Any]]


def from_pymc(model: Any) -> Model:
    """Build a model from a PyMC model, with its data as they are now.

    Free variables are the parameters, `Deterministic`s the derived quantities, and observed
    variables the likelihood. `Potential`s are prior. Dims and coords label the trace.
    """
    _check(model)
    from coarea.frontends.pymc_agreement import Agreement, is_unusual
    from coarea.frontends.pymc_transforms import marking
    from coarea.frontends.pytensor import GRAPHS, Graph

    with GRAPHS, naming_errors(_WHAT):
        layout = Layout(_parameters(model))
        equations, transforms = _equations(model), model.rvs_to_transforms
        marked = {x: marking(x, transforms[x]) for x in model.free_RVs}
        shapes = [parameter.free_shape[: -parameter.radial or None] for parameter in layout]
        forward = Graph(model.value_vars, dict(_evaluation(model, equations, marked)), shapes)
        declared = [variable.type() for variable in model.free_RVs]
        backward = Graph(declared, dict(_unconstrained(model, declared)))
    names = [parameter.name for parameter in layout]
    circle, circular = Direction(), [parameter.name for parameter in layout if parameter.radial]

    def run(free: Values) -> Evaluation:
        # PyMC's own coordinate for an angle is the angle, which may wind round for ever.
        angles = {name: circle(free[name]) for name in circular}
        parts = forward(*((free | angles)[name] for name in names))
        normals = {
            name: tuple(jnp.broadcast_arrays(residual, parts["scales"][name].astype(float)))
            for name, residual in parts.get("residuals", {}).items()
        }
        jacobians = {name: jnp.zeros(()) for name in names} | parts.get("jacobians", {})
        jacobians |= {x: circle.log_abs_det_jacobian(free[x], angles[x]) for x in circular}
        subjects = parts.get("subjects", {})
        return Evaluation(parts["values"] | angles, parts["terms"], subjects, jacobians, normals)  # type: ignore[arg-type]

    def unconstrain(values: Values) -> Values:
        with GRAPHS:
            free = backward(*(jnp.asarray(values[name]) for name in names))["free"]
        return free | {name: circle.inv(free[name]) for name in circular}

    with GRAPHS:
        traced = trace_model(run, layout, _WHAT, may_drop=False)
    observed = [variable.name for variable in equations]
    program = Program(
        layout,
        (*(x.name for x in model.deterministics), *observed, *map(residual_name, observed)),
        traced,
        unconstrain,
        likelihood=frozenset(x.name for x in model.observed_RVs if x not in equations),
        dims={
            name: tuple(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims))
            for name, dims in model.named_vars_to_dims.items()
        },
        proper=frozenset(x.name for x in model.free_RVs if _is_proper(model, x)),
        coords={dim: _labels(labels) for dim, labels in model.coords.items() if labels is not None},
        data=_constant_data(model),
    )
    with GRAPHS:
        if is_unusual(model):
            outputs = _evaluation(model, equations, transforms)
            compared = {key: x for key, x in outputs if key[0] in ("terms", "values")}
            agreement = Agreement(program, model.value_vars, compared)
            agreement.confirm()
            program = replace(program, verify=agreement.verify)
    return constrained(model_of(program), observed)


def _check(model: Any) -> None:
    try:
        import pymc
        import pytensor
    except ImportError as error:
        raise CoareaError(f'`from_pymc` needs PyMC ({error}): pip install "coarea[pymc]"') from None
    if not isinstance(model, pymc.Model):
        raise ModelError(f"`from_pymc` takes a pymc.Model, not {type(model).__name__}.")
    if pytensor.config.floatX != "float64":
        raise ModelError("coarea needs float64: set pytensor.config.floatX, then build the model.")
    if not model.free_RVs:
        raise ModelError(f"There is nothing to sample: {_WHAT} has no unobserved variable.")
    for variable in model.free_RVs:
        if np.dtype(variable.dtype).kind != "f":
            raise ModelError(
                f"The parameter {variable.name!r} is discrete, and coarea samples continuous "
                "parameters only. Sum it out of the density, or observe it."
            )
        if isinstance(variable.owner.op, pymc.DiracDelta):
            raise ModelError(
                f"The `DiracDelta` {variable.name!r} has no density. Make it a `pm.Deterministic`, "
                f"and to fix its value write `.constrain({variable.name!r}, value)` on the model."
            )


def _parameters(model: Any) -> Iterator[Parameter]:
    from pymc.distributions import transforms

    shapes = {value.name: value.type.shape for value in model.value_vars}
    if any(None in shape for shape in shapes.values()):
        shapes = model.eval_rv_shapes()
    for variable, value in zip(model.free_RVs, model.value_vars, strict=True):
        transform = model.rvs_to_transforms[variable]
        is_linear = isinstance(transform, transforms.ZeroSumTransform | None)
        is_elementwise = transform is None or isinstance(transform, _elementwise_transforms())
        shape = tuple(map(int, shapes[value.name]))
        if isinstance(transform, transforms.CircularTransform):
            yield declare_angle(variable.name, shape)
        else:
            yield Parameter(variable.name, shape, is_elementwise, bounded=not is_linear)


def _elementwise_transforms() -> tuple[type, ...]:
    from pymc.distributions.transforms import LogExpM1
    from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform

    return IntervalTransform, LogExpM1, LogOddsTransform, LogTransform


def _equations(model: Any) -> dict[Any, Any]:
    """The observed variables that have no randomness of their own, each with what it equals."""
    import pymc
    from pytensor.graph.traversal import ancestors
    from pytensor.tensor.random.type import RandomType

    found = {}
    for variable in model.observed_RVs:
        others = [x for x in model.basic_RVs if x is not variable]
        if isinstance(variable.owner.op, pymc.DiracDelta):
            found[variable] = variable.owner.op.dist_params(variable.owner)[0]
        elif not _is_distribution(variable) and not any(
            isinstance(x.type, RandomType) for x in ancestors([variable], others)
        ):
            found[variable] = variable
    return found


def _is_distribution(variable: Any) -> bool:
    from pymc.logprob.abstract import MeasurableOp

    return isinstance(variable.owner.op, MeasurableOp)


def _evaluation(model: Any, equations: dict[Any, Any], transforms: dict[Any, Any]) -> Outputs:
    """In terms of the unconstrained values."""
    from pymc.logprob.basic import transformed_conditional_logp
    from pymc.logprob.utils import replace_rvs_by_values

    stated = [x for x in (*model.free_RVs, *model.observed_RVs) if x not in equations]
    # A `DiracDelta` stands for its data in what follows it, and an expression for itself.
    values = {x: value for x, value in model.rvs_to_values.items() if equations.get(x) is not x}
    given = {"rvs_to_values": values, "rvs_to_transforms": {x: transforms.get(x) for x in values}}
    parts = dict(_parts(model, equations, transforms))
    yield from zip(parts, replace_rvs_by_values(list(parts.values()), **given), strict=True)
    terms = transformed_conditional_logp(stated, jacobian=False, **given)
    yield from zip((("terms", x.name) for x in stated), terms, strict=True)


def _parts(model: Any, equations: dict[Any, Any], transforms: dict[Any, Any]) -> Outputs:
    """In terms of the random variables."""
    import pymc

    for variable in (*model.free_RVs, *model.deterministics):
        yield ("values", variable.name), variable
    for potential in model.potentials:
        yield ("terms", potential.name), potential
    for variable in model.free_RVs:
        if transform := transforms[variable]:
            jacobian = transform.log_jac_det(model.rvs_to_values[variable], *variable.owner.inputs)
            yield ("jacobians", variable.name), jacobian
    for variable in model.observed_RVs:
        data, node = model.rvs_to_values[variable], variable.owner
        if variable in equations:
            yield ("values", variable.name), equations[variable]
            yield ("values", residual_name(variable.name)), equations[variable] - data
            continue
        yield ("subjects", variable.name), data
        if isinstance(node.op, pymc.Normal):
            mean, scale = node.op.dist_params(node)
            yield ("residuals", variable.name), mean - data
            yield ("scales", variable.name), scale


def _unconstrained(model: Any, declared: list[Any]) -> Outputs:
    from pytensor.graph.replace import clone_replace

    given = dict(zip(model.free_RVs, declared, strict=True))
    given |= {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    for variable, value in zip(model.free_RVs, declared, strict=True):
        if transform := model.rvs_to_transforms[variable]:
            free = transform.forward(value, *variable.owner.inputs)
            value = clone_replace(free, given, rebuild_strict=False)
        yield ("free", variable.name), value


def _is_proper(model: Any, variable: Any) -> bool:
    """A transform other than the distribution's own, such as `ordered`, cuts off some mass."""
    import pymc
    from pymc.distributions.transforms import _default_transform

    op = variable.owner.op
    if isinstance(op, pymc.Flat | pymc.HalfFlat | pymc.ICAR) or "CustomDist" in type(op).__name__:
        return False
    return type(model.rvs_to_transforms[variable]) is type(_default_transform(op, variable))


def _labels(labels: Any) -> np.ndarray:
    from pandas import Index

    return np.asarray(Index(list(labels), tupleize_cols=False))


def _constant_data(model: Any) -> dict[str, np.ndarray]:
    from pymc.backends.arviz import find_constants

    return {name: np.array(value) for name, value in find_constants(model).items()}
