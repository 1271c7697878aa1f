"""Stan values, as arrays with one leading axis for the iterations that run side by side.

That axis holds the *lanes*. Its length is 1 where all lanes agree. An array is NumPy's if it
follows from the data alone, and JAX's if it depends on parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Function = Callable[..., Any]


class StanError(Exception):
    """A fault in a statement. Whoever runs the statement adds its file and line."""


class UnsupportedError(StanError):
    def __init__(self, what: str, remedy: str = "") -> None:
        super().__init__(f"coarea does not support {what}. {remedy}".strip())


class RaggedError(Exception):
    """A size differs between lanes, so they must run in groups."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self.lanes: Any = None


class _Namespace:
    """NumPy's and SciPy's functions on data, and JAX's on anything else."""

    def __getattr__(self, name: str) -> Function:
        def dispatch(*arguments: Any, **options: Any) -> Any:
            first = arguments[0] if isinstance(arguments[0], list) else ()
            on_data = not any(isinstance(x, jax.Array) for x in (*arguments, *first))
            general, special = (np, scipy.special) if on_data else (jnp, jax.scipy.special)
            home = general if hasattr(general, name) else special
            return getattr(home, name)(*arguments, **options)

        return dispatch

    def linalg(self, name: str, *arrays: Any, **options: Any) -> Any:
        on_data = all(isinstance(x, np.ndarray) for x in arrays)
        try:
            return getattr((np if on_data else jnp).linalg, name)(*arrays, **options)
        except np.linalg.LinAlgError as error:
            raise StanError(f"{error}.") from None


xp = _Namespace()


@dataclass(eq=False)
class Deferred:
    """An array that depends on earlier iterations, and so waits for the scan over them."""

    function: Function | None
    """Acts on each lane of the operands. Without one, `picks` indexes the flattened operand."""
    operands: Sequence[Any]
    shape: tuple[int, ...]
    dtype: Any
    steps: np.ndarray
    """The iteration of each lane."""
    picks: Any = None
    result: Any = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Value:
    array: Any
    axes: str = ""
    """A letter for each: "a" of an array, "r" over rows, "c" over columns."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[1:])

    @property
    def is_data(self) -> bool:
        return isinstance(self.array, np.ndarray)

    @property
    def is_int(self) -> bool:
        return bool(self.array.dtype.kind != "f")

    def real(self) -> "Value":
        return apply(lambda x: x.astype(float), self.axes, self) if self.is_int else self

    def known(self, what: str) -> np.ndarray:
        if not self.is_data:
            raise UnsupportedError(f"{what} that depends on parameters")
        return self.array

    def size(self, what: str = "a size") -> int:
        """The integer that all lanes hold."""
        numbers = self.known(what)
        if (numbers != numbers[0]).any():
            raise RaggedError(numbers)
        if numbers[0] < 0:
            raise StanError(f"{what} is negative: {numbers[0]}.")
        return int(numbers[0])


def constant(number: Any, axes: str = "") -> Value:
    return Value(np.asarray(number)[None], axes)


def apply(function: Function, axes: str, *values: Value) -> Value:
    """`function` of the arrays. It must treat each lane on its own."""
    arrays = [value.array for value in values]
    waiting = [x for x in arrays if isinstance(x, Deferred)]
    if not waiting:
        return Value(function(*arrays), axes)

    def with_data(*unknown: Any) -> Any:
        remaining = iter(unknown)
        return function(*(next(remaining) if isinstance(x, Deferred) else x for x in arrays))

    result = jax.eval_shape(with_data, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in waiting))
    return Value(Deferred(function, arrays, result.shape, result.dtype, waiting[0].steps), axes)


def elementwise(function: Function, *values: Value) -> Value:
    """Scalars meet every element of the containers, whose sizes must agree."""
    # An array of integers that meets a vector gives a vector.
    widest = max(values, key=lambda value: (len(value.axes), -value.axes.count("a")))
    for value in values:
        if value.shape != widest.shape[: len(value.shape)]:
            raise mismatch(widest, value)
    rank = len(widest.axes) + 1
    return apply(lambda *arrays: function(*(padded(x, rank) for x in arrays)), widest.axes, *values)


def mismatch(first: Any, second: Any) -> StanError:
    return StanError(f"the sizes {list(first.shape)} and {list(second.shape)} do not match.")


def padded(array: Any, rank: int) -> Any:
    return array if array.ndim == rank else array.reshape(array.shape + (1,) * (rank - array.ndim))


def spread(array: Any, count: int) -> Any:
    """With this many lanes."""
    return array if len(array) == count else xp.broadcast_to(array, (count, *array.shape[1:]))


def flat(array: Any) -> Any:
    return array.reshape(len(array), array.size // len(array))


def joined(arrays: Sequence[Any], axis: int) -> Any:
    count = max(map(len, arrays))
    return xp.concatenate([spread(x, count) for x in arrays], axis=axis)


def by_lane(function: Function) -> Function:
    """Extend a JAX function of single values to lanes. On data it runs at once."""

    def mapped(*arrays: Any) -> Any:
        if all(len(x) == 1 for x in arrays):
            return function(*(x[0] for x in arrays))[None]
        axes = [None if len(x) == 1 else 0 for x in arrays]
        return jax.vmap(function, axes)(*(x[0] if len(x) == 1 else x for x in arrays))

    def extended(*arrays: Any) -> Any:
        if not all(isinstance(x, np.ndarray) for x in arrays):
            return mapped(*arrays)
        with jax.core.eval_context():
            return np.asarray(mapped(*arrays))

    return extended


def held(keep: Any, array: Any) -> Any:
    """No derivative flows through the other lanes, whose results may well be NaN."""
    if not isinstance(array, jax.Array) or array.dtype.kind != "f":
        return array
    return jnp.where(padded(keep, array.ndim), array, jax.lax.stop_gradient(array))


def take(array: Any, picks: np.ndarray) -> Any:
    """Elements of the flattened array. Slices and repeats differentiate faster than a gather."""
    if isinstance(array, np.ndarray):
        return array.reshape(-1)[picks]
    if not picks.size:
        return np.zeros(picks.shape, array.dtype)
    run = _run_length(flat(picks))
    if picks.ndim > 1 and run > 1:
        rows = take(array, picks[::run])[:, None]
        return jnp.broadcast_to(rows, (len(rows), run, *picks.shape[1:])).reshape(picks.shape)
    return _take(array.reshape(-1), picks.ravel()).reshape(picks.shape)


def _run_length(rows: np.ndarray) -> int:
    """How many times in succession each row is repeated."""
    changes = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
    return int(np.gcd.reduce(changes, initial=len(rows)))


def _take(vector: Any, picks: np.ndarray) -> Any:
    first, count = int(picks[0]), len(picks)
    stride = int(picks[1]) - first if count > 1 else 1
    if stride > 0 and (np.diff(picks) == stride).all():
        return jax.lax.slice(vector, (first,), (int(picks[-1]) + 1,), (stride,))
    if (run := _run_length(picks[:, None])) > 1:
        return jnp.broadcast_to(_take(vector, picks[::run])[:, None], (count // run, run)).ravel()
    period = int((picks[1:] == first).argmax()) + 1
    if period > 1 and count % period == 0 and (picks.reshape(-1, period) == picks[:period]).all():
        return jnp.broadcast_to(_take(vector, picks[:period]), (count // period, period)).ravel()
    numbers = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    indices = picks[:, None].astype(np.int32)
    return jax.lax.gather(vector, indices, numbers, (1,), mode="promise_in_bounds")
