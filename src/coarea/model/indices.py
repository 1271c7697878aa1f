"""Refuse a fixed index that is out of range. JAX would silently use the nearest element."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from coarea.compilation import compiled
from coarea.errors import ModelError
from coarea.model.traced import Traced


def check_indices(traced: Traced, what: str, *, may_drop: bool = True) -> None:
    """It sees indexing in the function itself, not within its loops or `jit`ted helpers.

    `may_drop` allows an update out of range, which JAX ignores: `segment_sum` relies on that.
    """
    jaxpr = traced.code.jaxpr
    varying = set(jaxpr.invars)
    lookups = []
    for equation in jaxpr.eqns:
        is_fixed = [isinstance(x, Literal) or x not in varying for x in equation.invars]
        if not all(is_fixed):
            varying.update(equation.outvars)
        is_update = not may_drop and equation.primitive.name.startswith("scatter")
        if (is_update and is_fixed[1]) or (_is_lookup(equation) and all(is_fixed[1:])):
            lookups.append(equation)
    if not lookups:
        return
    indices = traced.intermediates([_indices(equation) for equation in lookups])
    types = jax.tree.unflatten(traced.code.inputs, [x.aval for x in jaxpr.invars])
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    found = compiled(Traced.__call__, indices, zeros)(indices, zeros)
    for equation, starts in zip(lookups, found, strict=True):
        operand: Any = equation.invars[0].aval
        axes, sizes = _windows(equation)
        if equation.primitive.name != "dynamic_slice":
            starts = np.moveaxis(np.asarray(starts[0]), -1, 0)
        for axis, start in zip(axes, map(np.asarray, starts), strict=True):
            length = operand.shape[axis]
            wrong = start[(start < 0) | (start > length - sizes[axis])]
            if wrong.size:
                index = wrong[0] - length * (wrong[0] < 0)
                raise ModelError(
                    f"An index in {what} is out of range: {index}, on an axis of length {length} "
                    f"of an array of shape {operand.shape}. Indices start at 0."
                )


def _indices(equation: JaxprEqn) -> list[Any]:
    return (
        equation.invars[1:] if equation.primitive.name == "dynamic_slice" else equation.invars[1:2]
    )


def _windows(equation: JaxprEqn) -> tuple[Sequence[int], Sequence[int]]:
    """The axes that the indices refer to, and how many elements one index covers on each axis."""
    types: list[Any] = [variable.aval for variable in equation.invars]
    numbers: Any = equation.params.get("dimension_numbers")
    if "slice_sizes" in equation.params:
        sizes = equation.params["slice_sizes"]
        return numbers.start_index_map if numbers else range(len(sizes)), sizes
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    lengths = (types[-1].shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(types[0].ndim)]
    return numbers.scatter_dims_to_operand_dims, sizes


def _is_lookup(equation: JaxprEqn) -> bool:
    """A `mode` that the user chose says what should happen out of range."""
    if equation.primitive.name == "gather":
        return equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return equation.primitive.name == "dynamic_slice"
