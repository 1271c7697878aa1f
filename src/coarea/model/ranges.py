"""Prove conditions by interval arithmetic, so that the density need not test them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from scipy.special import expit

from coarea.model.signature import is_key
from coarea.model.traced import Traced

_REARRANGING = frozenset(
    {"broadcast_in_dim", "concatenate", "copy", "gather", "reshape", "rev", "slice", "squeeze"}
    | {"stack", "stop_gradient", "tile", "transpose"}
)
"""The operations that only move the elements of their real operands."""


class Range(NamedTuple):
    """Holds every element of an array, in exact arithmetic. None stands for one that may be NaN."""

    low: float
    high: float
    is_open: bool = False


_REALS, _EITHER = Range(-np.inf, np.inf, True), Range(0, 1)
_NO, _YES = Range(0, 0), Range(1, 1)


def always_true(conditions: Traced) -> set[str]:
    """The keys of a dict of truth values that hold at any finite argument."""
    ranges = ranges_of(conditions)
    return {name for name, x in conditions.variables.items() if ranges(x) == _YES}


@np.errstate(all="ignore")
def ranges_of(traced: Traced) -> Callable[[Any], Range | None]:
    """The range of each of its variables, at any finite argument."""
    jaxpr = traced.code.jaxpr
    ranges = dict(zip(jaxpr.constvars, map(_of_data, traced.constants), strict=True))
    ranges |= dict.fromkeys(jaxpr.invars, _REALS)
    _run(jaxpr, ranges)
    return partial(_read, ranges)


def _read(ranges: dict[Any, Range | None], variable: Any) -> Range | None:
    return _of_data(variable.val) if isinstance(variable, Literal) else ranges.get(variable)


def _run(jaxpr: Jaxpr, ranges: dict[Any, Range | None]) -> list[Range | None]:
    read = partial(_read, ranges)
    for equation in jaxpr.eqns:
        operands = [read(x) for x in equation.invars]
        if equation.primitive.name in ("jit", "custom_jvp_call"):
            inner = next(iter(jaxprs_in_params(equation.params)))
            results = _run(inner, dict(zip(inner.invars, operands, strict=False)))
        else:
            results = [_result(equation, operands)] * len(equation.outvars)
        ranges.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _result(equation: JaxprEqn, operands: list[Any]) -> Range | None:
    name, dtype = equation.primitive.name, getattr(equation.outvars[0].aval, "dtype", None)
    if name == "select_n":
        return _hull(
            operands[1:]
            if operands[0] not in (_NO, _YES)
            else [operands[1 + (operands[0] == _YES)]]
        )
    if name in _REARRANGING or name in (
        "reduce_and",
        "reduce_max",
        "reduce_min",
        "split",
        "unstack",
    ):
        return _hull(operands[:1] if name == "gather" else operands)
    if name == "convert_element_type" and (
        dtype == np.float64 or operands[0] in (_NO, _YES, _EITHER)
    ):
        return operands[0]
    if name == "eq" and equation.invars[0] is equation.invars[1] and operands[0]:
        return _YES
    if name == "integer_pow" and operands[0]:
        return _power(operands[0], equation.params["y"])
    if name in _RULES and None not in operands:
        return _RULES[name](*operands)
    return _EITHER if dtype == np.bool_ else None


def _of_data(array: Any) -> Range | None:
    if is_key(array) or np.iscomplexobj(array):
        return None
    array = np.asarray(array, float)
    if np.isnan(array).any():
        return None
    return Range(array.min(), array.max()) if array.size else _REALS


def _hull(ranges: Sequence[Any]) -> Range | None:
    if None in ranges:
        return None
    low, high = min(x.low for x in ranges), max(x.high for x in ranges)
    return Range(low, high, all(x.is_open or low < x.low <= x.high < high for x in ranges))


def _add(x: Range, y: Range) -> Range:
    low, high = np.fmax(x.low + y.low, -np.inf), np.fmin(x.high + y.high, np.inf)
    return Range(low, high, x.is_open or y.is_open)


def _negative(x: Range) -> Range:
    return Range(-x.high, -x.low, x.is_open)


def _multiply(x: Range, y: Range) -> Range:
    ends = [a * b if a and b else 0.0 for a, b in product(x[:2], y[:2])]
    has_zero = any(not z.is_open and z.low <= 0 <= z.high for z in (x, y))
    low, high = min(ends), max(ends)
    return Range(low, high, ((x.is_open or y.is_open) and not has_zero) or low == -high == -np.inf)


def _abs(x: Range) -> Range:
    if x.low >= 0:
        return x
    if x.high <= 0:
        return _negative(x)
    # Unless data put it there, an element is at the single point 0 with no probability.
    return Range(0, max(-x.low, x.high), x.is_open)


def _mapped(monotone: Callable[[Any], Any], x: Range) -> Range:
    low, high = sorted(monotone(np.array([x.low, x.high], float)))
    return Range(low, high, x.is_open)


def _power(x: Range, exponent: int) -> Range:
    if exponent < 0:
        x, exponent = _reciprocal(x), -exponent
    x = x if exponent % 2 else _abs(x)
    return _mapped(lambda ends: ends**exponent, x) if exponent else Range(1, 1)


def _reciprocal(x: Range) -> Range:
    return _mapped(lambda ends: 1 / abs(ends), x) if x.low >= 0 else _REALS


def _increasing(function: Callable[[Any], Any], start: float = -np.inf) -> Callable[..., Any]:
    return lambda x: _mapped(function, x) if x.low >= start else None


def _sum(x: Range) -> Range:
    low, high = 0 if x.low >= 0 else -np.inf, 0 if x.high <= 0 else np.inf
    return Range(low, high, x.is_open or x.low > 0 or x.high < 0)


def _less(x: Range, y: Range) -> Range:
    if x.high < y.low or (x.high == y.low and (x.is_open or y.is_open)):
        return _YES
    return _NO if x.low >= y.high else _EITHER


def _not(x: Range) -> Range:
    return Range(1 - x.high, 1 - x.low)


def _either(x: Range, y: Range) -> Range:
    return Range(max(x.low, y.low), max(x.high, y.high))


def _unequal(x: Range, y: Range) -> Range:
    return _either(_less(x, y), _less(y, x))


_RULES: dict[str, Callable[..., Range | None]] = {
    "abs": _abs,
    "add": _add,
    "and": lambda x, y: Range(min(x.low, y.low), min(x.high, y.high)),
    "cumsum": _sum,
    "div": lambda x, y: _multiply(x, _reciprocal(y)),
    "dot_general": lambda x, y: _sum(_multiply(x, y)),
    "eq": lambda x, y: _not(_unequal(x, y)),
    "exp": _increasing(np.exp),
    "expm1": _increasing(np.expm1),
    "ge": lambda x, y: _not(_less(x, y)),
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "log": _increasing(np.log, 0),
    "log1p": _increasing(np.log1p, -1),
    "logistic": _increasing(expit),
    "lt": _less,
    "mul": _multiply,
    "ne": _unequal,
    "neg": _negative,
    "not": _not,
    "or": _either,
    "reduce_sum": _sum,
    "sqrt": _increasing(np.sqrt, 0),
    "square": lambda x: _power(x, 2),
    "sub": lambda x, y: _add(x, _negative(y)),
    "tanh": _increasing(np.tanh),
    **dict.fromkeys(("cos", "sin"), lambda x: Range(-1, 1)),
    **dict.fromkeys(("max", "min"), lambda x, y: _hull([x, y])),
    **dict.fromkeys(("atan", "erf", "erfc", "lgamma"), lambda x: _REALS),
}
