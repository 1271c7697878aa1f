"""Find from a program's operations which inputs each output can depend on.

The pattern holds at every point, since no operation is evaluated on the inputs: both branches
of a `where` count. An operation with no rule here connects all its inputs to all its outputs.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from scipy import sparse

from coarea.model.linearity import CALLS, MOVES, settled_scan
from coarea.model.purity import carries
from coarea.model.traced import Traced

_MAX_ENTRIES = 30_000_000
# A loop may remember this many earlier iterations and still count as sparse.
_MAX_MEMORY = 16
_MAX_TAPS = 64
_ELEMENTWISE = {
    *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("bessel_i0e", "bessel_i1e", "cbrt", "ceil", "clamp", "convert_element_type", "cos", "cosh"),
    *("digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge"),
    *("gt", "igamma", "igammac", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p"),
    *("logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rem", "round"),
    *("rsqrt", "select_n", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub", "tan"),
    *("tanh", "xor"),
}
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"}
_REDUCTIONS |= {"reduce_prod", "reduce_sum"}
_ALONG_AN_AXIS = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort"}

type Pattern = sparse.csr_array
"""Stands for an array that varies: a row for each element, and a column for each input."""


class _TooDenseError(Exception):
    pass


def sparsity(traced: Traced) -> Pattern | None:
    """For a function from a vector to a vector; None if the pattern is too dense to hold."""
    jaxpr = traced.code.jaxpr
    (n,), (m,) = jaxpr.invars[0].aval.shape, traced.types.shape  # type: ignore[attr-defined]
    try:
        (result,) = _run(jaxpr, traced.constants, [sparse.eye_array(n, dtype=bool, format="csr")])
    except _TooDenseError:
        return None
    return result.sorted_indices() if _varies(result) else sparse.csr_array((m, n), dtype=bool)


def _run(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """Each value is a pattern, or the array itself if it is constant."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else known[x] for x in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, parameters = equation.primitive.name, equation.params
    if name in CALLS:
        inner = next(x for x in parameters.values() if hasattr(x, "eqns"))
        return _run(inner, inner.consts, inputs)
    if not any(map(_varies, inputs)):
        return _bind(equation, inputs)
    if name == "scan":
        return _scan(equation, inputs)
    shapes, out = _shapes(equation.invars), _shapes(equation.outvars)
    is_real = [x.aval.dtype.kind == "f" for x in equation.invars]  # type: ignore[attr-defined]
    is_direct = all(real or not _varies(x) for real, x in zip(is_real, inputs, strict=True))
    varying = [(x, shape) for x, shape in zip(inputs, shapes, strict=True) if _varies(x)]

    if name in MOVES and is_direct:
        return _move(equation, inputs, is_real)
    if name in _ELEMENTWISE:
        result = _union([_take(x, np.broadcast_to(_ids(shape), out[0])) for x, shape in varying])
        # A constant mask is a common way to pick elements.
        for mask in (x for x in inputs if name == "mul" and not _varies(x)):
            result = _take(result, np.where(np.asarray(mask) != 0, _ids(out[0]), -1))
        return [result]
    if name in _REDUCTIONS:
        return [_reduce(inputs[0], shapes[0], parameters["axes"])[0]]
    if name in _ALONG_AN_AXIS:
        axis = parameters.get("axis", parameters.get("dimension"))
        return [_union([_take(*_reduce(x, shape, (axis,))) for x, shape in varying])] * len(out)
    if name == "dot_general":
        return [_product(equation, inputs)]
    if name == "conv_general_dilated" and prod(shapes[1]) <= _MAX_TAPS:
        return [_convolution(equation, inputs)]
    if name.startswith("scatter") and not _varies(inputs[1]):
        return [_scatter(equation, inputs)]
    everything = _union([_reduce(x, shape, tuple(range(len(shape))))[0] for x, shape in varying])
    return [_take(everything, np.zeros(shape, int)) for shape in out]


def _move(equation: JaxprEqn, inputs: list[Any], is_real: list[bool]) -> list[Pattern]:
    """Run the operation on the elements' numbers, to see where each goes."""
    operands, count = [], 0
    for x, shape, real in zip(inputs, _shapes(equation.invars), is_real, strict=True):
        numbers = count + _ids(shape) if _varies(x) else np.full(shape, -1)
        operands.append(numbers + 1.0 if real else x)
        count += prod(shape) * _varies(x)
    stacked = sparse.vstack(list(filter(_varies, inputs)), format="csr")
    moved = _bind(equation, operands, fill_value=0.0)
    return [_take(stacked, np.asarray(x).astype(int) - 1) for x in moved]


def _scatter(equation: JaxprEqn, inputs: list[Any]) -> Pattern:
    operand, indices, updates = inputs
    shape, _, update_shape = _shapes(equation.invars)
    parts = [operand] if _varies(operand) else []
    if _varies(updates):
        numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
        add = lambda x: lax.scatter_add(np.zeros(shape), indices, x, numbers, mode=mode)  # noqa: E731
        (targets,) = jax.linear_transpose(add, np.zeros(update_shape))(_ids(shape) + 1.0)
        targets = np.asarray(targets).astype(int).ravel() - 1
        (sources,) = np.nonzero(targets >= 0)
        parts.append(_collect(updates, sources, targets[sources], prod(shape)))
    return _union(parts)


def _convolution(equation: JaxprEqn, inputs: list[Any]) -> Pattern:
    """With one tap at a time, it only moves elements."""
    (signal, kernel), (shape, taps) = inputs, _shapes(equation.invars)
    parts = []
    for tap, unit in enumerate(np.eye(prod(taps))):
        (moved,) = _bind(equation, [_ids(shape) + 1.0, unit.reshape(taps)])
        sources = np.rint(moved).astype(int) - 1
        parts += [_take(signal, sources)] if _varies(signal) else []
        parts += [_take(kernel, np.where(sources < 0, -1, tap))] if _varies(kernel) else []
    return _union(parts)


def _product(equation: JaxprEqn, inputs: list[Any]) -> Pattern:
    """Each side is arranged as (batch, free, contracted). The zeros of a constant side count."""
    arranged = []
    for shape, contracted, batch in zip(
        _shapes(equation.invars), *equation.params["dimension_numbers"], strict=True
    ):
        groups = batch, [x for x in range(len(shape)) if x not in (*batch, *contracted)], contracted
        ids = _ids(shape).transpose([axis for group in groups for axis in group])
        arranged.append(ids.reshape([prod(shape[axis] for axis in group) for group in groups]))
    out = _ids((*arranged[0].shape[:2], arranged[1].shape[1]))
    parts = []
    for side, targets in enumerate((out, out.mT)):
        own, other, ids = inputs[side], inputs[1 - side], arranged[1 - side]
        if _varies(own):
            mask = np.ones(ids.shape) if _varies(other) else np.ravel(other)[ids]
            _check(np.count_nonzero(mask) * arranged[side].shape[1])
            batch, free, contracted = np.nonzero(mask)
            sources = arranged[side][batch, :, contracted]
            parts.append(_collect(own, sources, targets[batch, :, free], out.size))
    return _union(parts)


def _scan(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Run all iterations at once, each on what the one before it gave, until nothing changes."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    carried = carries(equation)
    first, count = carried.start, carried.stop - carried.start
    shapes = _shapes(next(jaxprs_in_params(equation.params)).invars)[carried]
    is_varying = settled_scan(equation, list(map(_varies, inputs)))[0][carried]
    step = jaxpr_as_fun(body)

    # The carries that do not vary, such as a counter, are the same for any inputs.
    def record(carry: Any, sliced: Any) -> Any:
        return step(*fixed[:first], *carry, *sliced)[:count], carry

    fixed = [
        np.zeros(v.aval.shape, v.aval.dtype) if _varies(x) else x  # type: ignore[attr-defined]
        for x, v in zip(inputs, equation.invars, strict=True)
    ]
    reverse = equation.params["reverse"]
    final, history = lax.scan(record, fixed[carried], fixed[carried.stop :], length, reverse)
    axes = [None] * first + [0] * (len(inputs) - first)
    together = jax.make_jaxpr(jax.vmap(step, axes, axis_size=length))(
        *fixed[:first], *history, *fixed[carried.stop :]
    )
    width = next(filter(_varies, inputs)).shape[1]

    def pattern(x: Any, size: int) -> Pattern:
        return x if _varies(x) else sparse.csr_array((size, width), dtype=bool)

    def shifted(initial: Any, after: Any, size: int) -> tuple[Pattern, Pattern]:
        """What each iteration starts from, and what the last one leaves."""
        ends = [pattern(initial, size), pattern(after, length * size)]
        states = sparse.vstack(ends[::-1] if reverse else ends, format="csr")
        if reverse:
            return states[size:], states[:size]
        return states[: length * size], states[length * size :]

    outputs: list[Any] = [None] * count
    entries = -1
    for _ in range(_MAX_MEMORY):
        states: list[Any] = [
            shifted(inputs[first + i], outputs[i], prod(shapes[i]))
            if is_varying[i]
            else (history[i], final[i])
            for i in range(count)
        ]
        if entries == (entries := sum(x.nnz for pair in states for x in pair if _varies(x))):
            return [last for _, last in states] + outputs[count:]
        arguments = [*inputs[:first], *(x for x, _ in states), *inputs[carried.stop :]]
        outputs = _run(together, together.consts, arguments)
    raise _TooDenseError


def _bind(equation: JaxprEqn, operands: list[Any], **changes: Any) -> list[Any]:
    parameters = {name: changes.get(name, x) for name, x in equation.params.items()}
    results = equation.primitive.bind(*operands, **parameters)
    return results if equation.primitive.multiple_results else [results]


def _take(pattern: Pattern, ids: np.ndarray) -> Pattern:
    """The rows at `ids`, and an empty row for -1."""
    (targets,) = np.nonzero(np.ravel(ids) >= 0)
    return _collect(pattern, np.ravel(ids)[targets], targets, np.size(ids))


def _collect(pattern: Pattern, sources: np.ndarray, targets: np.ndarray, size: int) -> Pattern:
    """Add each source row to its target row."""
    sources, targets = sources.ravel(), targets.ravel()
    _check(min(np.diff(pattern.indptr)[sources].sum(), size * pattern.shape[1]))
    links = np.ones(len(sources), bool), (targets, sources)
    return sparse.csr_array(links, shape=(size, pattern.shape[0])) @ pattern


def _reduce(pattern: Pattern, shape: tuple[int, ...], axes: Any) -> tuple[Pattern, np.ndarray]:
    """The union over `axes`, and the row of it that each element went to."""
    kept = _ids(tuple(1 if axis in axes else length for axis, length in enumerate(shape)))
    targets = np.broadcast_to(kept, shape)
    return _collect(pattern, _ids(shape), targets, kept.size), targets


def _union(patterns: list[Pattern]) -> Pattern:
    return sum(patterns[1:], patterns[0])


def _check(entries: int) -> None:
    if entries > _MAX_ENTRIES:
        raise _TooDenseError


def _ids(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(prod(shape)).reshape(shape)


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [x.aval.shape for x in variables]


def _varies(value: Any) -> bool:
    return sparse.issparse(value)
