"""Prefix and infix operators."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from coarea.frontends.stan.values import StanError, Value, apply, elementwise, mismatch, xp

# Up to this inner size, a product in many lanes is faster as a sum than as a matrix product.
_SMALL = 16


def transpose(x: Value) -> Value:
    if x.axes == "rc":
        return apply(lambda x: xp.swapaxes(x, 1, 2), "rc", x)
    return Value(x.array, "c" if x.axes == "r" else "r")


def multiply(x: Value, y: Value) -> Value:
    if not x.axes or not y.axes:
        return elementwise(operator.mul, x, y)
    if x.axes == "r":
        return apply(lambda x, y: x[:, :, None] * y[:, None, :], "rc", x, y)
    if x.shape[-1] != y.shape[0]:
        raise mismatch(x, y)
    return apply(_contract, x.axes[:-1] + y.axes[1:], x, y)


def _contract(x: Any, y: Any) -> Any:
    """The last axis of x with the first of y, in each lane."""
    if len(y) == 1:
        return (x[0] @ y[0])[None] if len(x) == 1 else x @ y[0]
    left, right = "ij"[3 - x.ndim :], "jk"[: y.ndim - 1]
    result = left[:-1] + right[1:]
    if len(x) == 1:
        return xp.einsum(f"{left},l{right}->l{result}", x[0], y)
    if x.shape[-1] > _SMALL:
        return xp.einsum(f"l{left},l{right}->l{result}", x, y)
    products = (x[..., None] if y.ndim == 3 else x) * (y[:, None] if x.ndim == 3 else y)
    return products.sum(axis=x.ndim - 1)


def solve(matrix: Value, y: Value) -> Value:
    if matrix.shape != (y.shape[0],) * 2:
        raise mismatch(matrix, y)

    def solution(matrix: Any, y: Any) -> Any:
        return (
            xp.linalg("solve", matrix, y) if y.ndim == 3 else solution(matrix, y[..., None])[..., 0]
        )

    return apply(solution, y.axes, matrix, y)


def divide(x: Value, y: Value) -> Value:
    if y.axes == "rc" and x.axes:
        return transpose(solve(transpose(y), transpose(x)))
    return elementwise(_quotient if x.is_int and y.is_int else operator.truediv, x, y)


def _quotient(x: Any, y: Any) -> Any:
    """Rounds towards zero."""
    if isinstance(y, np.ndarray) and not y.all():
        raise StanError("an integer is divided by zero.")
    return xp.sign(x) * xp.sign(y) * (abs(x) // abs(y))


def power(x: Value, y: Value) -> Value:
    if y.is_data and y.array.shape == (1,) and float(y.array[0]).is_integer():
        exponent = int(y.array[0])
        return apply(lambda x: x**exponent, x.axes, x.real())
    return elementwise(xp.power, x.real(), y.real())


def _test(compare: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    return partial(elementwise, lambda x, y: compare(x, y).astype(int))


PREFIX: dict[str, Callable[[Value], Value]] = {
    "-": partial(elementwise, operator.neg),
    "+": lambda x: x,
    "!": partial(elementwise, lambda x: (x == 0).astype(int)),
}
INFIX: dict[str, Callable[[Value, Value], Value]] = {
    "+": partial(elementwise, operator.add),
    "-": partial(elementwise, operator.sub),
    "*": multiply,
    "/": divide,
    "\\": solve,
    "%/%": divide,
    "%": partial(elementwise, lambda x, y: x - y * _quotient(x, y)),
    ".*": partial(elementwise, operator.mul),
    "./": lambda x, y: (
        divide(x, y) if x.is_int and y.is_int else elementwise(operator.truediv, x, y)
    ),
    "^": power,
    ".^": power,
    "==": _test(operator.eq),
    "!=": _test(operator.ne),
    "<": _test(operator.lt),
    "<=": _test(operator.le),
    ">": _test(operator.gt),
    ">=": _test(operator.ge),
}
