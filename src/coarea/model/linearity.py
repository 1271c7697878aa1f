"""Prove from a program's operations that it is affine.

Evaluating it could not: a function may be linear only near the points that were tried.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from coarea.model.purity import carries
from coarea.model.traced import Traced

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
MOVES = {
    *("broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("pad", "reshape", "rev", "select_n", "slice", "split", "squeeze", "stack", "tile"),
    *("transpose", "unstack"),
}
"""Operations that only rearrange elements, as their integer and boolean operands direct."""
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter", "scatter-add"}
_SUMS |= {"fft", "real", "imag", "reduce_window_sum"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}


class Degree(IntEnum):
    CONSTANT = 0
    LINEAR = 1
    CURVED = 2


def is_affine(traced: Traced) -> bool:
    jaxpr = traced.code.jaxpr
    return Degree.CURVED not in degrees(jaxpr, [Degree.LINEAR] * len(jaxpr.invars))


def degrees(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    """Of each output, given those of the inputs."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[int]:
        return [0 if isinstance(x, Literal) else known.get(x, 0) for x in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def settled_scan(equation: JaxprEqn, inputs: Sequence[int]) -> tuple[list[int], list[int]]:
    """The degrees of a loop body's inputs and outputs that hold in every iteration."""
    (body,), carried, inputs = jaxprs_in_params(equation.params), carries(equation), list(inputs)
    while True:
        outputs = degrees(body, inputs)
        widened = list(map(max, inputs[carried], outputs))
        if widened == inputs[carried]:
            return inputs, widened + outputs[len(widened) :]
        inputs[carried] = widened


def _apply(equation: JaxprEqn, inputs: list[int]) -> list[int]:
    name = equation.primitive.name
    if any(inputs) and name in CALLS:
        return degrees(next(jaxprs_in_params(equation.params)), inputs)
    if any(inputs) and name == "scan":
        return settled_scan(equation, inputs)[1]
    # An index or a predicate that varies comes from a curved operation, and so is curved.
    if name in MOVES | _SUMS or str(equation.params.get("new_dtype")) in ("float64", "complex128"):
        degree = max(inputs, default=0)
    elif name in _PRODUCTS or (name == "div" and not inputs[1]):
        degree = min(sum(inputs), Degree.CURVED)
    else:
        degree = Degree.CURVED * any(inputs)
    return [degree] * len(equation.outvars)
