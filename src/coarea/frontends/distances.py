"""Take the logarithm of a distance from a bound without rounding it first.

A sixth of the mass of Beta(0.03, 0.03) lies within 1e-16 of 1, where 1 - x is 0 in floats. So a
bijector marks its value with the exact log of that distance. `with_exact_logs` follows the marks
through a traced program, and each `log` that they reach uses them. Every rule holds up to rounding:
a value that meets an operation with no rule only loses its marks.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal
from jax.scipy.special import xlogy

from coarea.model.linearity import MOVES

SMALLEST = 1e-300
"""How close a value comes to a bound of 0, so that a change of units does not flush it to 0."""
_ROUNDING = 4 * np.finfo(float).eps
_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


@jax.jit
def mark_above(value: Array, bound: Any, log_distance: Array) -> Array:
    """The value, marked as a rounding of bound + exp(log_distance)."""
    return value


@jax.jit
def mark_below(value: Array, bound: Any, log_distance: Array) -> Array:
    """The value, marked as a rounding of bound - exp(log_distance)."""
    return value


def with_exact_logs(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The same function of a pytree, without its marks. Those in a loop stay, and do nothing."""

    def exact(argument: Any) -> Any:
        closed, types = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
        results = _run(closed.jaxpr, closed.consts, list(map(_Value, jax.tree.leaves(argument))))
        return jax.tree.unflatten(jax.tree.structure(types), [result.array for result in results])

    return exact


class _Distance(NamedTuple):
    """Stands for anchor + factor × exp(log). A part is a `float` if it is known when tracing."""

    anchor: Any
    factor: Any
    log: Any

    @property
    def is_from_zero(self) -> bool:
        return isinstance(self.anchor, float) and self.anchor == 0


class _Value(NamedTuple):
    array: Any
    number: float | None = None
    """Of all its elements, if it is written in the program."""
    above: _Distance | None = None
    below: _Distance | None = None

    @property
    def best(self) -> Any:
        return self.array if self.number is None else self.number

    @property
    def marks(self) -> list[_Distance]:
        return [x for x in (self.above, self.below) if x]

    @property
    def rank(self) -> int:
        """Of two operands, the marks of the higher are followed. A varying bound ranks highest."""
        return max((1 if isinstance(x.anchor, float) else 2 for x in self.marks), default=0)

    def mapped(self, change: Callable[[_Distance], _Distance | None]) -> "_Value":
        above, below = (x and change(x) for x in (self.above, self.below))
        return _Value(None, None, above, below)


def _run(jaxpr: Any, constants: Sequence[Any], inputs: list[_Value]) -> list[_Value]:
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Value, constants), *inputs], strict=True)
    )

    def read(x: Any) -> _Value:
        if not isinstance(x, Literal):
            return known[x]
        is_number = _type(x).shape == () and (_is_real(x) or _type(x).dtype == np.int64)
        return _Value(x.val, float(x.val) if is_number else None)

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(x) for x in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    name, is_marked = _name(equation), any(x.marks for x in operands)
    if name in ("mark_above", "mark_below"):
        value, bound, log = operands
        if name == "mark_above":
            return [value._replace(above=_Distance(bound.best, 1.0, log.array))]
        return [value._replace(below=_Distance(bound.best, -1.0, log.array))]
    if is_marked and name == "jit":
        inner = equation.params["jaxpr"]
        return _run(inner.jaxpr, inner.consts, operands)
    if is_marked and name in ("log", "log1p", "xlogy", "xlog1py"):
        *weight, x = operands
        if parts := _split_log(_sum(x, _Value(1.0, 1.0)) if "1p" in name else x):
            log, factor = parts
            if weight:
                log = weight[0].array * log + xlogy(weight[0].array, factor)
            else:
                log += jnp.log(factor)
            return [_Value(jnp.broadcast_to(log, _type(equation.outvars[0]).shape))]
    if is_marked and name in _COMPARISONS and (sign := _sign(*operands)):
        return [
            _Value(jnp.full(_type(equation.outvars[0]).shape, getattr(operator, name)(sign, 0)))
        ]
    arrays = _bind(equation, [x.array for x in operands])
    if not is_marked:
        number = _number(equation, operands)
        return [_Value(array, number) for array in arrays]
    if not all(map(_is_real, equation.outvars)):
        return list(map(_Value, arrays))
    if name == "gather" and jnp.size(arrays[0]) > jnp.size(operands[0].array):
        return [_Value(arrays[0])]  # Spread over the data, marks would cost more than they save.
    if name in MOVES or name in ("convert_element_type", "stop_gradient"):
        sides = (_moved(equation, operands, side) for side in ("above", "below"))
        return [_Value(array, None, *marks) for array, *marks in zip(arrays, *sides, strict=True)]
    marks = _arithmetic(equation, operands)
    return [marks._replace(array=array) for array in arrays]


def _name(equation: JaxprEqn) -> str:
    """That of the primitive, or of the function if there is a rule for it as a whole."""
    name = equation.primitive.name
    if name == "jit" and equation.params["name"] in ("mark_above", "mark_below"):
        return equation.params["name"]
    if name == "custom_jvp_call":
        origin = equation.params["call_jaxpr"].jaxpr.debug_info
        if origin.func_name in ("xlogy", "xlog1py") and "special.py" in origin.func_src_info:
            return origin.func_name
    return name


def _bind(equation: JaxprEqn, arrays: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _number(equation: JaxprEqn, operands: list[_Value]) -> float | None:
    name, numbers = equation.primitive.name, [x.number for x in operands]
    if None in numbers or not all(map(_is_real, equation.outvars)):
        return None
    if name in ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze"):
        return numbers[0]
    return _ARITHMETIC[name](*numbers) if name in _ARITHMETIC else None


def _arithmetic(equation: JaxprEqn, operands: list[_Value]) -> _Value:
    """The marks of the result."""
    match equation.primitive.name, operands:
        case "neg", [x]:
            return _negated(x)
        case "add", [x, y]:
            return _sum(x, y)
        case "sub", [x, y]:
            return _sum(x, _negated(y))
        case "mul", [x, y]:
            return _product(x, y)
        case "div", [x, y]:
            number = 1 / y.number if y.number else None
            return _product(x, _power(y, -1.0)._replace(array=1 / y.array, number=number))
        case "min", [x, y]:
            return _guarded(x, y) if x.marks else _guarded(y, x)
        case "max", [x, y]:
            x, y = (x, y) if x.marks else (y, x)
            return _negated(_guarded(_negated(x), _negated(y))._replace(array=x.array))
        case "pow", [x, y]:
            return _power(x, y.best)
        case "integer_pow", [x]:
            return _power(x, float(equation.params["y"]))
        case name, [x] if name in _POWERS:
            return _power(x, _POWERS[name])
    return _Value(None)


def _negated(x: _Value) -> _Value:
    marks = x.mapped(lambda d: _Distance(-d.anchor, -d.factor, d.log))
    return _Value(-x.array, None if x.number is None else -x.number, marks.below, marks.above)


def _sum(x: _Value, y: _Value) -> _Value:
    x, y = (x, y) if x.rank >= y.rank else (y, x)

    def shifted(d: _Distance) -> _Distance | None:
        # Following a fixed bound through any sum would put a test in many an ordinary model.
        if y.number is None and x.rank < 2:
            return None
        anchor = d.anchor + y.best
        is_cancelled = abs(anchor) <= _ROUNDING * abs(d.anchor)
        if isinstance(anchor, float):
            return d._replace(anchor=0.0 if is_cancelled else anchor)
        return d._replace(anchor=jnp.where(is_cancelled, 0.0, anchor))

    return x.mapped(shifted)


def _product(x: _Value, y: _Value) -> _Value:
    x, y = (x, y) if x.rank >= y.rank else (y, x)
    if y.number is not None and y.number < 0:
        x, y = _negated(x), _negated(y)

    def scaled(d: _Distance) -> _Distance | None:
        if d.is_from_zero and y.above and y.above.is_from_zero:
            return _Distance(0.0, d.factor * y.above.factor, d.log + y.above.log)
        if d.is_from_zero:
            return d._replace(factor=d.factor * y.best)
        if y.number is None and isinstance(d.anchor, float) and x.rank < 2:
            return None
        return _Distance(d.anchor * y.best, d.factor * y.best, d.log)

    return x.mapped(scaled)


def _power(x: _Value, exponent: Any) -> _Value:
    if not (x.above and x.above.is_from_zero):
        return _Value(None)
    _, factor, log = x.above
    is_one = isinstance(factor, float) and factor == 1
    above = _Distance(0.0, 1.0 if is_one else jnp.power(factor, exponent), exponent * log)
    if not (is_one and x.below and isinstance(x.below.anchor, float) and x.below.anchor == 1):
        return _Value(None, None, above)
    # A power of a number just below 1 is near 1 too, as in a Kumaraswamy density.
    is_close = x.below.log < math.log(SMALLEST)
    rest = jnp.where(is_close, exponent * x.below.factor, jnp.expm1(above.log))
    return _Value(None, None, above, _Distance(1.0, rest, jnp.where(is_close, x.below.log, 0.0)))


def _sign(x: _Value, y: _Value) -> float:
    """That of x - y if the marks settle it, as for a distribution's test of its support; or 0."""
    if y.marks and not x.marks:
        return -_sign(y, x)
    for anchor, factor, _ in x.marks:
        is_known = isinstance(anchor, float) and isinstance(factor, float) and y.number is not None
        if is_known and factor and (anchor - y.number) * factor >= 0:
            return factor
    return 0.0


def _guarded(x: _Value, limit: _Value) -> _Value:
    """min(x, limit), where a limit within rounding of the bound of x stands for that bound.

    NumPyro clips probabilities so, only to keep their logs finite.
    """
    if x.below is None or limit.number is None or not isinstance(x.below.anchor, float):
        return _Value(None)
    anchor, factor, log = x.below
    if abs(anchor - limit.number) > _ROUNDING * abs(anchor) + SMALLEST:
        return _Value(None)
    if isinstance(factor, float) and factor < 0:
        return x
    is_below = factor < 0
    factor = jnp.where(is_below, factor, limit.number - anchor)
    return _Value(None, below=_Distance(anchor, factor, jnp.where(is_below, log, 0.0)))


def _moved(equation: JaxprEqn, operands: list[_Value], side: str) -> list[_Distance | None]:
    """Rearrange each part of the marks as the values are."""
    like = next((getattr(x, side) for x in operands if getattr(x, side)), None)
    if like is None:
        return [None] * len(equation.outvars)
    marks = {
        index: getattr(x, side) or _as_distance(x, like)
        for index, x in enumerate(operands)
        if _is_real(equation.invars[index])
    }

    def part(field: str) -> list[Any]:
        first, *rest = given = [getattr(mark, field) for mark in marks.values()]
        if all(isinstance(x, float) for x in given) and all(x == first for x in rest):
            return [first] * len(equation.outvars)
        arrays = [x.array for x in operands]
        for index, x in zip(marks, given, strict=True):
            arrays[index] = jnp.broadcast_to(jnp.asarray(x, float), jnp.shape(arrays[index]))
        return _bind(equation, arrays)

    return [_Distance(*parts) for parts in zip(*map(part, _Distance._fields), strict=True)]


def _as_distance(x: _Value, like: _Distance) -> _Distance:
    """A value with no mark, in a form that keeps as much of `like` known as it can."""
    anchor = like.anchor if isinstance(like.anchor, float) else 0.0
    rest = x.best - anchor
    if isinstance(rest, float) and isinstance(like.factor, float) and rest * like.factor > 0:
        return _Distance(anchor, like.factor, math.log(rest / like.factor))
    return _Distance(anchor, rest, 0.0)


def _split_log(x: _Value) -> tuple[Any, Any] | None:
    """A log and a factor with x = factor × exp(log), if the marks give them."""
    if x.above is None:
        return None
    anchor, factor, log = x.above
    if isinstance(anchor, float):
        return (log, factor) if anchor == 0 else None
    plain = anchor + factor * jnp.exp(log)
    return jnp.where(anchor == 0, log, 0.0), jnp.where(anchor == 0, factor, plain)


def _type(variable: Any) -> Any:
    return variable.aval


def _is_real(variable: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == np.float64
