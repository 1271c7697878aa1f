"""Refuse a fixed index that is out of range. JAX would silently use the nearest element."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from coarea.compilation import compiled
from coarea.errors import ModelError
from coarea.model.traced import Traced


def check_indices(traced: Traced, what: str) -> None:
    """It sees indexing in the function itself, not within its loops or `jit`ted helpers."""
    jaxpr = traced.code.jaxpr
    varying = set(jaxpr.invars)
    lookups = []
    for equation in jaxpr.eqns:
        is_fixed = [isinstance(x, Literal) or x not in varying for x in equation.invars]
        if not all(is_fixed):
            varying.update(equation.outvars)
        if _is_lookup(equation) and all(is_fixed[1:]):
            lookups.append(equation)
    if not lookups:
        return
    indices = traced.intermediates([equation.invars[1:] for equation in lookups])
    types = jax.tree.unflatten(traced.code.inputs, [x.aval for x in jaxpr.invars])
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
    found = compiled(Traced.__call__, indices, zeros)(indices, zeros)
    for equation, starts in zip(lookups, found, strict=True):
        operand: Any = equation.invars[0].aval
        axes = range(len(starts))
        if equation.primitive.name == "gather":
            axes = equation.params["dimension_numbers"].start_index_map
            starts = np.moveaxis(np.asarray(starts[0]), -1, 0)
        for axis, start in zip(axes, map(np.asarray, starts), strict=True):
            length = operand.shape[axis]
            wrong = start[(start < 0) | (start > length - equation.params["slice_sizes"][axis])]
            if wrong.size:
                index = wrong[0] - length * (wrong[0] < 0)
                raise ModelError(
                    f"An index in {what} is out of range: {index}, on an axis of length {length} "
                    f"of an array of shape {operand.shape}. Indices start at 0."
                )


def _is_lookup(equation: JaxprEqn) -> bool:
    """A `mode` that the user chose says what should happen out of range."""
    if equation.primitive.name == "gather":
        return equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return equation.primitive.name == "dynamic_slice"
