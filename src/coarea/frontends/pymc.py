"""Models written in PyMC."""

from collections.abc import Iterator
from threading import RLock
from typing import Any

import jax.numpy as jnp
import numpy as np

from coarea.errors import CoareaError, ModelError
from coarea.frontends.angles import Direction, declare_angle, length_terms, model_of
from coarea.model.indices import check_indices
from coarea.model.program import Evaluation, Layout, Parameter, Program, Values
from coarea.model.traced import naming_errors, trace
from coarea.public import Model

_WHAT = "the PyMC model"
# PyTensor's rewrites share state between threads.
_GRAPHS = RLock()

Outputs = Iterator[tuple[tuple[str, str], Any]]


def from_pymc(model: Any) -> Model:
    """Build a model from a PyMC model, with its data as they are now.

    Free variables are the parameters, `Deterministic`s the derived quantities, and observed
    variables the likelihood. `Potential`s are prior. Dims and coords label the trace.
    """
    _check(model)
    from coarea.frontends.pytensor import Graph

    with _GRAPHS, naming_errors(_WHAT):
        layout = Layout(_parameters(model))
        forward = Graph(model.value_vars, dict(_evaluation(model)))
        declared = [variable.type() for variable in model.free_RVs]
        backward = Graph(declared, dict(_unconstrained(model, declared)))
    names = [parameter.name for parameter in layout]
    circle, circular = Direction(), [parameter.name for parameter in layout if parameter.radial]

    def run(free: Values) -> Evaluation:
        # PyMC's own coordinate for an angle is the angle, which may wind round for ever.
        angles = {name: circle(free[name]) for name in circular}
        parts = forward(*((free | angles)[name] for name in names))
        normals = {
            name: tuple(jnp.broadcast_arrays(gap, parts["scales"][name].astype(float)))
            for name, gap in parts.get("gaps", {}).items()
        }
        jacobians = {name: jnp.zeros(()) for name in names} | parts.get("jacobians", {})
        jacobians |= {x: circle.log_abs_det_jacobian(free[x], angles[x]) for x in circular}
        subjects = parts.get("subjects", {})
        terms = parts["terms"] | length_terms(layout, free)
        return Evaluation(parts["values"] | angles, terms, subjects, jacobians, normals)  # type: ignore[arg-type]

    def unconstrain(values: Values) -> Values:
        with _GRAPHS:
            free = backward(*(jnp.asarray(values[name]) for name in names))["free"]
        return free | {name: circle.inv(free[name]) for name in circular}

    with _GRAPHS:
        traced = trace(run, layout.types, _WHAT)
    check_indices(traced, _WHAT)
    program = Program(
        layout,
        tuple(variable.name for variable in model.deterministics),
        traced,
        unconstrain,
        likelihood=frozenset(variable.name for variable in model.observed_RVs),
        dims={
            name: tuple(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims))
            for name, dims in model.named_vars_to_dims.items()
        },
        proper=frozenset(x.name for x in model.free_RVs if _is_proper(model, x)),
        coords={dim: _labels(labels) for dim, labels in model.coords.items() if labels is not None},
        data=_constant_data(model),
    )
    return model_of(program)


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


def _evaluation(model: Any) -> Outputs:
    """In terms of the unconstrained values."""
    parts = dict(_parts(model))
    yield from zip(parts, model.replace_rvs_by_values(list(parts.values())), strict=True)
    stated = [*model.free_RVs, *model.observed_RVs, *model.potentials]
    terms = model.logp(stated, jacobian=False, sum=False)
    yield from zip((("terms", x.name) for x in stated), terms, strict=True)


def _parts(model: Any) -> Outputs:
    """In terms of the random variables."""
    import pymc

    for variable in (*model.free_RVs, *model.deterministics):
        yield ("values", variable.name), variable
    for variable in model.free_RVs:
        if transform := model.rvs_to_transforms[variable]:
            jacobian = transform.log_jac_det(model.rvs_to_values[variable], *variable.owner.inputs)
            yield ("jacobians", variable.name), jacobian
    for variable in model.observed_RVs:
        data, node = model.rvs_to_values[variable], variable.owner
        yield ("subjects", variable.name), data
        if isinstance(node.op, pymc.Normal):
            mean, scale = node.op.dist_params(node)
            yield ("gaps", variable.name), mean - data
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
