"""Functions that build, rearrange and summarise containers."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from coarea.frontends.stan.library.scalars import log_add_exp
from coarea.frontends.stan.values import (
    Function,
    StanError,
    Value,
    apply,
    constant,
    elementwise,
    flat,
    joined,
    mismatch,
    xp,
)

SIZES: dict[str, Function] = {
    "rows": lambda x: constant(x.shape[0] if "r" in x.axes else 1),
    "cols": lambda x: constant(x.shape[-1] if "c" in x.axes else 1),
    "size": lambda x: constant(x.shape[0] if "a" in x.axes else prod(x.shape)),
    "num_elements": lambda x: constant(prod(x.shape)),
    "dims": lambda x: constant(np.array(_dims(x), int), "a"),
}


def _dims(x: Value) -> tuple[int, ...]:
    inner = x.axes.lstrip("a")
    if inner in ("r", "c"):
        return (*x.shape, 1) if inner == "r" else (*x.shape[:-1], 1, x.shape[-1])
    return x.shape


def reshaped(x: Value, axes: str, *shape: int) -> Value:
    if prod(shape) != prod(x.shape):
        raise StanError(f"{prod(x.shape)} elements do not fill the size {list(shape)}.")
    return apply(lambda x: x.reshape(len(x), *shape), axes, x)


def item(x: Value, position: int) -> Value:
    return apply(lambda x: x[:, position], x.axes[1:], x)


def concatenate(values: Sequence[Value], axes: str, axis: int) -> Value:
    for value in values:
        if (
            np.delete(value.shape, axis - 1).tolist()
            != np.delete(values[0].shape, axis - 1).tolist()
        ):
            raise mismatch(values[0], value)
    return apply(lambda *arrays: joined(arrays, axis), axes, *values)


def stack(axis: str, values: Sequence[Value]) -> Value:
    axes = axis + values[0].axes
    return concatenate([reshaped(x, axes, 1, *x.shape) for x in values], axes, 1)


def as_matrix(x: Value) -> Value:
    if len(x.axes) == 2:
        return Value(x.real().array, "rc")
    return reshaped(x, "rc", *((1, prod(x.shape)) if x.axes == "c" else (prod(x.shape), 1)))


def _append(along: str, x: Value, y: Value) -> Value:
    if {x.axes, y.axes} <= {"", along}:
        return concatenate([reshaped(z.real(), along, prod(z.shape)) for z in (x, y)], along, 1)
    return concatenate([as_matrix(x), as_matrix(y)], "rc", 1 if along == "r" else 2)


def _swapped(x: Value) -> Value:
    return apply(lambda x: xp.swapaxes(x, 1, 2), x.axes, x)


def _flattened(axes: str, x: Value) -> Value:
    """Matrices go column by column, and arrays row by row."""
    x = _swapped(x) if x.axes == "rc" else x
    return reshaped(x if axes == "a" else x.real(), axes, prod(x.shape))


def _to_matrix(x: Value, *sizes: Value) -> Value:
    if not sizes:
        return _swapped(as_matrix(x)) if x.axes == "ar" else as_matrix(x)
    rows, columns = (size.size() for size in sizes[:2])
    if not sizes[2:] or elementwise(xp.abs, sizes[2]).size("an order"):
        return _swapped(reshaped(_flattened("r", x), "rc", columns, rows))
    return reshaped(_flattened("r", x), "rc", rows, columns)


def _repeated(x: Value, axes: str, *shape: int) -> Value:
    return apply(lambda x: xp.broadcast_to(x, (len(x), *shape)), axes, x)


def _rep_array(x: Value, *sizes: Value) -> Value:
    axes = "a" * len(sizes) + x.axes
    single = reshaped(x, axes, *(1,) * len(sizes), *x.shape)
    return _repeated(single, axes, *(size.size() for size in sizes), *x.shape)


def _rep_matrix(x: Value, *sizes: Value) -> Value:
    shape = [size.size() for size in sizes]
    shape = [*x.shape, *shape] if x.axes == "r" else [*shape, *x.shape]
    return _repeated(as_matrix(x.real()), "rc", *shape)


def _sorted(sign: int, x: Value) -> Value:
    return apply(lambda x: sign * xp.sort(sign * x, axis=1), x.axes, x)


def _sort_indices(sign: int, x: Value) -> Value:
    return apply(lambda x: xp.argsort(sign * x, axis=1, stable=True) + 1, "a", x)


def _reduction(function: Function, of_two: Function | None = None) -> Function:
    def reduce(x: Value, *other: Value) -> Value:
        if other and of_two:
            return elementwise(of_two, x, *other)
        return apply(lambda x: function(flat(x), axis=1), "", x)

    return reduce


def _extreme(function: Function, empty: float, x: Any, axis: int) -> Any:
    return function(x, axis=axis) if x.shape[axis] else np.full(len(x), empty)


def log_sum_exp(x: Any, axis: int) -> Any:
    if x.shape[axis] == 2:
        return log_add_exp(*xp.unstack(x, axis=axis))
    return _extreme(xp.logsumexp, -np.inf, x, axis)


def log_softmax(x: Any) -> Any:
    return x - log_sum_exp(x, x.ndim - 1)[..., None]


def _log_mix(weights: Value, *densities: Value) -> Value:
    if len(densities) == 2:

        def mix(w: Any, x: Any, y: Any) -> Any:
            mixed = log_add_exp(xp.log(w) + x, xp.log1p(-w) + y)
            return xp.where((w >= 0) & (w <= 1), mixed, np.nan)

        return elementwise(mix, weights.real(), *densities)

    if weights.shape != densities[0].shape[-1:]:
        raise mismatch(weights, densities[0])

    def mix_each(w: Any, x: Any) -> Any:
        return log_sum_exp(xp.log(w)[:, None] + (x if x.ndim == 3 else x[:, None]), 2).sum(axis=1)

    return apply(mix_each, "", weights, *densities)


def _families(axes: str, suffix: str) -> dict[str, Function]:
    return {
        f"zeros_{suffix}": lambda n: constant(np.zeros(n.size()), axes),
        f"ones_{suffix}": lambda n: constant(np.ones(n.size()), axes),
        f"one_hot_{suffix}": lambda n, k: constant(np.eye(1, n.size(), k.size() - 1)[0], axes),
        f"linspaced_{suffix}": lambda n, first, last: apply(
            # Of a single element, Stan returns the upper end.
            lambda x, y: xp.linspace(y, x, n.size(), axis=1)[:, ::-1],
            axes,
            first,
            last,
        ),
    }


FUNCTIONS: dict[str, Function] = {
    **SIZES,
    **_families("r", "vector"),
    **_families("c", "row_vector"),
    **_families("a", "array"),
    "append_array": lambda x, y: concatenate([x, y], x.axes, 1),
    "append_col": partial(_append, "c"),
    "append_row": partial(_append, "r"),
    "cumulative_sum": lambda x: apply(lambda x: xp.cumsum(x, axis=1), x.axes, x),
    "identity_matrix": lambda n: constant(np.eye(n.size()), "rc"),
    "log_mix": _log_mix,
    "log_softmax": lambda x: apply(log_softmax, x.axes, x),
    "log_sum_exp": _reduction(log_sum_exp, lambda x, y: log_add_exp(1.0 * x, 1.0 * y)),
    "max": _reduction(partial(_extreme, xp.max, -np.inf), xp.maximum),
    "mean": _reduction(xp.mean),
    "min": _reduction(partial(_extreme, xp.min, np.inf), xp.minimum),
    "norm1": _reduction(lambda x, axis: abs(x).sum(axis)),
    "norm2": _reduction(lambda x, axis: xp.sqrt((x**2).sum(axis))),
    "ones_int_array": lambda n: constant(np.ones(n.size(), int), "a"),
    "prod": _reduction(xp.prod),
    "rep_array": _rep_array,
    "rep_matrix": _rep_matrix,
    "rep_row_vector": lambda x, n: Value(_rep_array(x.real(), n).array, "c"),
    "rep_vector": lambda x, n: Value(_rep_array(x.real(), n).array, "r"),
    "reverse": lambda x: apply(lambda x: x[:, ::-1], x.axes, x),
    "sd": _reduction(lambda x, axis: xp.std(x, axis=axis, ddof=int(x.shape[1] > 1))),
    "softmax": lambda x: apply(lambda x: xp.exp(log_softmax(x)), x.axes, x),
    "sort_asc": partial(_sorted, 1),
    "sort_desc": partial(_sorted, -1),
    "sort_indices_asc": partial(_sort_indices, 1),
    "sort_indices_desc": partial(_sort_indices, -1),
    "sum": _reduction(xp.sum),
    "to_array_1d": partial(_flattened, "a"),
    "to_array_2d": lambda x: Value(x.array, "aa"),
    "to_matrix": _to_matrix,
    "to_row_vector": partial(_flattened, "c"),
    "to_vector": partial(_flattened, "r"),
    "uniform_simplex": lambda n: constant(np.full(n.size(), 1 / n.size()), "r"),
    "variance": _reduction(lambda x, axis: xp.var(x, axis=axis, ddof=int(x.shape[1] > 1))),
    "zeros_int_array": lambda n: constant(np.zeros(n.size(), int), "a"),
}
