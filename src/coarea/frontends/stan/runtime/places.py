"""Turn Stan's indexes into offsets. They are data, so each is checked here, once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coarea.frontends.stan.runtime.memory import Store
from coarea.frontends.stan.values import StanError, Value, padded

_MAX_FILLED = 2_000_000
Index = Value | tuple[Value | None, Value | None]
"""A single or multiple index, or the two ends of a range."""


@dataclass(frozen=True)
class Place:
    """A variable, or a part of it."""

    name: str
    store: Store
    axes: str
    shape: tuple[int, ...]
    start: np.ndarray | None = None
    """The offset that the single indexes add up to; None for the whole variable."""
    strides: tuple[int | np.ndarray, ...] = ()
    """Along each axis: the step between elements, or the offset of each."""
    is_changing: bool = False
    """Whether the innermost loop assigns to the variable."""
    is_used: np.ndarray | None = None
    """If a range was filled up to one length in all lanes: which elements belong to it."""

    @classmethod
    def of(cls, name: str, store: Store) -> "Place":
        strides = [1]
        for length in store.shape[:0:-1]:
            strides.insert(0, strides[0] * length)
        return cls(name, store, store.axes, store.shape, None, tuple(strides[: len(store.shape)]))

    @property
    def offsets(self) -> np.ndarray | None:
        if self.start is None:
            return None
        total = self.start
        for length, stride in zip(self.shape, self.strides, strict=True):
            along = np.arange(length)[None] * stride if isinstance(stride, int) else stride
            total = total[..., None] + np.expand_dims(along, tuple(range(1, total.ndim)))
        return total

    def indexed(self, indexes: list[Index], may_fill: bool = False) -> "Place":
        is_used = None
        start = np.zeros(1, int) if self.start is None else self.start
        axes, shape, strides = "", [], []
        for axis, length, stride, index in zip(
            self.axes, self.shape, self.strides, indexes, strict=False
        ):
            positions, filled = self._positions(index, length, may_fill)
            is_used = is_used if filled is None else filled
            if isinstance(stride, int):
                along = positions * stride
            else:
                along = np.take_along_axis(stride, padded(positions, 2), axis=1)
            if positions.ndim == 1:
                start = start + along.reshape(-1)
            else:
                axes += axis
                shape.append(along.shape[1])
                strides.append(along)
        rest = slice(len(indexes), None)
        return replace(
            self,
            axes=axes + self.axes[rest],
            shape=(*shape, *self.shape[rest]),
            start=start,
            strides=(*strides, *self.strides[rest]),
            is_used=is_used,
        )

    def _positions(self, index: Index, length: int, may_fill: bool) -> tuple[np.ndarray, Any]:
        is_used = None
        if isinstance(index, Value):
            numbers = index.known("an index")
        else:
            first, last = (
                np.array([default]) if end is None else end.known("an index")
                for end, default in zip(index, (1, length), strict=True)
            )
            # A longer range is out of bounds in any case.
            counts = np.clip(last - first + 1, 0, length + 1)
            if may_fill and np.ptp(counts) and len(counts) * counts.max() <= _MAX_FILLED:
                steps = np.arange(counts.max())
                is_used = steps < counts[:, None]
                # Reading on is faster, but would seem to depend on what later iterations write.
                onward = np.where(counts > 0, first, 1)[:, None] + steps
                filler = onward[:, :1] if self.is_changing else np.minimum(onward, length)
                numbers = np.where(is_used, onward, filler)
            else:
                numbers = first[:, None] + np.arange(Value(counts).size())
        wrong = (numbers < 1) | (numbers > length)
        if wrong.any():
            raise StanError(
                f"index {numbers[wrong][0]} of {self.name!r} is out of range: "
                f"it must be between 1 and {length}."
            )
        return numbers - 1, is_used
