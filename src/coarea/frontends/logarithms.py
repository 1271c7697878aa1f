"""Take the logarithm of a distance from a bound without rounding it first.

A sixth of the mass of Beta(0.03, 0.03) lies within 1e-16 of 1, where 1 - x is 0 in floats. So a
bijector marks its value with the exact log of that distance. `with_exact_logs` follows the marks
through a traced program by the rules of `distances.py`, and each `log` that they reach uses them.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.scipy.special import xlogy

from coarea.frontends import distances as rules
from coarea.frontends.distances import Distance, Marked, constant
from coarea.model.freezing import apply
from coarea.model.linearity import MOVES
from coarea.model.traced import Traced


@jax.jit
def mark_beyond(value: Array, bound: Any, sign: Any, log: Array) -> Array:
    """The value, marked as a rounding of bound + sign × exp(log), for a literal sign."""
    return value


@jax.jit
def mark_between(value: Array, lower: Any, upper: Any, logit: Array) -> Array:
    """The value, marked as a rounding of lower + (upper - lower) × expit(logit)."""
    return value


@jax.jit
def mark_share(value: Array, log: Array) -> Array:
    """The value, marked as a rounding of exp(log), which is an element of a simplex."""
    return value


def _beyond(_: Marked, bound: Marked, sign: Marked, log: Marked) -> Marked:
    distance = Distance(bound.as_anchor, sign.number, log.array)
    return Marked(above=distance) if sign.number == 1 else Marked(below=distance)


type _Rules = dict[str, Callable[..., Marked]]
_MARKS: _Rules = {
    "mark_beyond": _beyond,
    "mark_between": lambda _, lower, upper, logit: rules.between(lower, upper, logit.array),
    "mark_share": lambda _, log: rules.exponential(log.array),
}
_LINKS: _Rules = {
    "exp": lambda x: rules.exponential(x.array),
    "logistic": lambda x: rules.between(constant(0.0), constant(1.0), x.array),
}
_ARITHMETIC: _Rules = {
    "add": rules.added,
    "div": rules.divided,
    "integer_pow": lambda x, y: rules.raised(x, y.number),
    "max": rules.larger,
    "min": rules.smaller,
    "mul": rules.multiplied,
    "neg": rules.negated,
    "pow": lambda x, y: rules.raised(x, y.as_factor),
    "rsqrt": lambda x: rules.raised(x, -0.5),
    "sqrt": lambda x: rules.raised(x, 0.5),
    "square": lambda x: rules.raised(x, 2.0),
    "sub": lambda x, y: rules.added(x, rules.negated(y)),
}
_MOVES = {*MOVES, "convert_element_type", "stop_gradient"}
_COPIES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}
_LOGS = {"log", "log1p", "logit", "xlogy", "xlog1py"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_NUMBERS = (np.dtype(np.float64), np.dtype(np.int64))
_SPECIAL = re.compile(r"jax\W.*scipy\W(special|betaln)\.py")


def with_exact_logs(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call a function of a pytree, with exact logs wherever its marks reach outside its loops."""
    jaxpr, types = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
    return _evaluate(jaxpr, jaxpr.consts, argument, types, links=False)


def with_exact_links(function: Traced, argument: Any) -> Any:
    """Call a traced function with exact logs, both of its marks and of each `exp` and `expit`."""
    return _evaluate(function.code.jaxpr, function.constants, argument, function.types, links=True)


def _evaluate(jaxpr: Any, constants: Sequence[Any], argument: Any, types: Any, links: bool) -> Any:
    inputs = list(map(Marked, jax.tree.leaves(argument)))
    results = _run(jaxpr, constants, inputs, _wanted(jaxpr, ()), links)
    return jax.tree.unflatten(jax.tree.structure(types), [result.array for result in results])


def _wanted(jaxpr: Any, results: Iterable[Any]) -> set[Any]:
    """The variables whose marks could reach a logarithm or these results. Others need none."""
    wanted = {x for x in results if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        name, inputs = _name(equation), equation.invars
        if name == "jit":
            inner = _wanted_within(equation, wanted)
            pairs = zip(inputs, equation.params["jaxpr"].jaxpr.invars, strict=True)
            inputs = [x for x, inside in pairs if inside in inner]
        elif name in _LOGS:
            inputs = inputs[-1:]
        elif wanted.isdisjoint(equation.outvars) or not (name in _ARITHMETIC or name in _MOVES):
            continue
        wanted.update(x for x in inputs if not isinstance(x, Literal) and _is_real(x))
    return wanted


def _wanted_within(call: JaxprEqn, wanted: set[Any]) -> set[Any]:
    inner = call.params["jaxpr"].jaxpr
    pairs = zip(call.outvars, inner.outvars, strict=True)
    return _wanted(inner, [inside for x, inside in pairs if x in wanted])


def _run(
    jaxpr: Any, constants: Sequence[Any], inputs: list[Marked], wanted: set[Any], links: bool
) -> list[Marked]:
    variables, values = [*jaxpr.constvars, *jaxpr.invars], [*map(_datum, constants), *inputs]
    known = dict(zip(variables, values, strict=True))
    origins = _MARKS | _LINKS if links else _MARKS

    def read(x: Any) -> Marked:
        return _literal(x) if isinstance(x, Literal) else known[x]

    for equation in jaxpr.eqns:
        name, operands = _name(equation), [read(x) for x in equation.invars]
        is_wanted = not wanted.isdisjoint(equation.outvars)
        if name in origins:
            (array,) = [operands[0].array] if name in _MARKS else _bind(equation, operands)
            results = [(origins[name](*operands) if is_wanted else Marked())._replace(array=array)]
        elif name == "jit" and any(
            x.marks and variable in wanted
            for x, variable in zip(operands, equation.invars, strict=True)
        ):
            inner, within = equation.params["jaxpr"], _wanted_within(equation, wanted)
            results = _run(inner.jaxpr, inner.consts, operands, within, links)
        # A parameter is never on its bound, but the link of an infinity is.
        elif name in _COMPARISONS and not links and (sign := rules.sign_of_difference(*operands)):
            results = [Marked(_broadcast(getattr(operator, name)(sign, 0), equation.outvars[0]))]
        else:
            results = _apply(name, equation, operands, is_wanted)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _apply(name: str, equation: JaxprEqn, operands: list[Marked], is_wanted: bool) -> list[Marked]:
    if not any(x.marks for x in operands):
        number, is_data = _number(name, equation, operands), any(x.is_data for x in operands)
        return [Marked(x, number=number, is_data=is_data) for x in _bind(equation, operands)]
    if name in _LOGS and (log := _log(name, *reversed(operands))) is not None:
        return [Marked(_broadcast(log, equation.outvars[0]))]
    arrays = _bind(equation, operands)
    # Spread over the data, marks would cost more than they save.
    is_spread = name == "gather" and arrays[0].size > operands[0].array.size
    if is_wanted and name in _MOVES and not is_spread:
        sides = (_moved(equation, operands, side) for side in ("above", "below"))
        return [Marked(*parts) for parts in zip(arrays, *sides, strict=True)]
    if is_wanted and name in _ARITHMETIC:
        exponent = [constant(float(equation.params["y"]))] if name == "integer_pow" else []
        return [_ARITHMETIC[name](*operands, *exponent)._replace(array=arrays[0])]
    return list(map(Marked, arrays))


def _log(name: str, x: Marked, weight: Marked | None = None) -> Array | None:
    """The exact result of one of `_LOGS`, if the marks of x give it."""
    if name == "logit":
        near, far = _log("log", x), _log("log1p", rules.negated(x))
        return None if near is None or far is None else near - far
    if not (parts := rules.log_and_factor(rules.added(x, constant(1.0)) if "1p" in name else x)):
        return None
    log, factor = parts
    if isinstance(factor, float) and factor == 1:
        return log if weight is None else weight.array * log
    if weight is None:
        return log + jnp.log(factor)
    return weight.array * log + xlogy(weight.array, factor)


def _moved(equation: JaxprEqn, operands: list[Marked], side: str) -> list[Distance | None]:
    """Rearrange each part of the marks as the values are."""
    like = next((getattr(x, side) for x in operands if getattr(x, side)), None)
    if like is None:
        return [None] * len(equation.outvars)
    marks = {
        index: getattr(x, side) or rules.as_distance(x, like)
        for index, x in enumerate(operands)
        if _is_real(equation.invars[index])
    }

    def part(field: str) -> list[Any]:
        first, *rest = given = [getattr(mark, field) for mark in marks.values()]
        if all(isinstance(x, float) for x in given) and all(x == first for x in rest):
            return [first] * len(equation.outvars)
        parts = list(operands)
        for index, x in zip(marks, given, strict=True):
            parts[index] = Marked(_broadcast(x, equation.invars[index]))
        return _bind(equation, parts)

    return [Distance(*parts) for parts in zip(*map(part, Distance._fields), strict=True)]


def _name(equation: JaxprEqn) -> str:
    """That of the primitive, or of the function if it is a mark or one of JAX's special functions.

    Those take their own care of rounding, at great length, so marks are not followed into them.
    """
    name = equation.primitive.name
    if name not in ("jit", "custom_jvp_call"):
        return name
    origin = next(iter(jaxprs_in_params(equation.params))).debug_info
    is_special = _SPECIAL.search(origin.func_src_info)
    return origin.func_name if is_special or origin.func_name in _MARKS else name


def _bind(equation: JaxprEqn, operands: list[Marked]) -> list[Any]:
    return apply(equation, *(x.array for x in operands))


def _literal(x: Any) -> Marked:
    is_number = x.aval.shape == () and x.aval.dtype in _NUMBERS and math.isfinite(x.val)
    return Marked(x.val, number=float(x.val) if is_number else None)


def _datum(array: Any) -> Marked:
    is_known = isinstance(array, np.ndarray | Array) and not isinstance(array, jax.core.Tracer)
    if not (is_known and array.dtype in _NUMBERS and array.size):
        return Marked(array)
    first = (elements := np.asarray(array)).flat[0]
    is_uniform = np.isfinite(first) and (elements == first).all()
    return Marked(array, number=float(first) if is_uniform else None, is_data=True)


def _number(name: str, equation: JaxprEqn, operands: list[Marked]) -> float | None:
    numbers = [x.number for x in operands]
    if None in numbers or not all(map(_is_real, equation.outvars)):
        return None
    if name in ("add", "sub", "mul", "neg"):
        return getattr(operator, name)(*numbers)
    return numbers[0] if name in _COPIES else None


def _broadcast(array: Any, variable: Any) -> Array:
    return jnp.broadcast_to(jnp.asarray(array, variable.aval.dtype), variable.aval.shape)


def _is_real(variable: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == np.float64
