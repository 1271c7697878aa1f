"""Variables. An assignment to elements only notes where their new values are, at no cost in JAX."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from coarea.frontends.stan.runtime.lanes import Lanes, pick, rows_of
from coarea.frontends.stan.values import Deferred, Value, apply, padded, take, xp

KNOWN = -1


class Cells(NamedTuple):
    """Elements, each a number that is known or an address in the heap."""

    numbers: np.ndarray
    addresses: np.ndarray

    def at(self, index: Any) -> "Cells":
        return Cells(self.numbers[index], self.addresses[index])

    def broadcast(self, shape: tuple[int, ...]) -> "Cells":
        return Cells(*(np.broadcast_to(x, shape) for x in self))

    def where(self, keep: np.ndarray, other: "Cells") -> "Cells":
        return Cells(*(np.where(keep, x, y) for x, y in zip(self, other, strict=True)))


class Heap:
    """The arrays that depend on parameters, with an address for each of their elements."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._starts = [0]

    def store(self, array: Any) -> Cells:
        if isinstance(array, np.ndarray):
            return Cells(array, np.broadcast_to(KNOWN, array.shape))
        start = self._starts[-1]
        self.arrays.append(array)
        self._starts.append(start + prod(array.shape))
        addresses = np.arange(start, self._starts[-1]).reshape(array.shape)
        return Cells(np.broadcast_to(np.zeros((), array.dtype), array.shape), addresses)

    def load(self, cells: Cells, steps: np.ndarray | None) -> Any:
        if (cells.addresses == KNOWN).all():
            return np.array(cells.numbers)
        owners = np.searchsorted(self._starts, cells.addresses, side="right") - 1
        ready, picks, waiting = [], np.zeros(owners.shape, int), []
        size = 0
        for owner in np.unique(owners):
            is_own = owners == owner
            array = cells.numbers[is_own] if owner == KNOWN else self.arrays[owner]
            if owner == KNOWN:
                within = np.arange(len(array))
            else:
                within = cells.addresses[is_own] - self._starts[owner]
            if isinstance(array, Deferred):
                own = np.full(owners.shape, within[0])
                own[is_own] = within
                waiting.append((Value(is_own), Value(pick(array, own, steps))))
            else:
                picks[is_own] = size + within
                ready.append(array.reshape(-1))
                size += array.size
        if ready:
            result = Value(take(xp.concatenate(ready) if ready[1:] else ready[0], picks))
        else:
            result = waiting.pop()[1]
        for mask, part in waiting:
            result = apply(xp.where, "", mask, part, result)
        return result.array


@dataclass(eq=False)
class Store:
    """What a name stands for. Elements are addressed by their offsets in row-major order."""

    heap: Heap
    home: Lanes
    axes: str
    shape: tuple[int, ...]
    is_int: bool
    depth: int
    """That of the lanes which declared it."""
    from_data: bool = False
    """Whether the data have a part in its value."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def original(self) -> "Store":
        """The variable itself, if this is a loop's view of it."""
        return self

    @property
    def offsets(self) -> np.ndarray:
        return np.arange(self.size).reshape(1, *self.shape)

    def cells(self, lanes: Lanes, offsets: np.ndarray) -> Cells:
        raise NotImplementedError

    def put(self, lanes: Lanes, offsets: np.ndarray, cells: Cells) -> None:
        raise NotImplementedError

    def read(self, lanes: Lanes, offsets: np.ndarray | None = None) -> Any:
        cells = self.cells(lanes, self.offsets if offsets is None else offsets)
        return self.heap.load(cells, lanes.steps)

    def write(self, lanes: Lanes, offsets: np.ndarray | None, array: Any) -> None:
        self.put(lanes, self.offsets if offsets is None else offsets, self.heap.store(array))

    def add(self, lanes: Lanes, offsets: np.ndarray, array: Any) -> None:
        total = apply(lambda x, y: x + y, "", Value(self.read(lanes, offsets)), Value(array))
        self.write(lanes, offsets, total.array)

    def keys(self, lanes: Lanes, offsets: np.ndarray) -> np.ndarray:
        """One number for each pair of a lane of `home` and an element."""
        return padded(lanes.rows_in(self.home) * self.size, offsets.ndim) + offsets


class Variable(Store):
    def __init__(self, heap: Heap, home: Lanes, value: Value, from_data: bool = False) -> None:
        super().__init__(heap, home, value.axes, value.shape, value.is_int, home.depth, from_data)
        self._whole: Any = value.array
        self._cells: Any = None
        self._is_writable = False

    def cells(self, lanes: Lanes, offsets: np.ndarray) -> Cells:
        if self._cells is None:
            self._cells = Cells(*(x.reshape(-1) for x in self.heap.store(self._whole)))
        is_shared = len(self._cells.numbers) == self.size
        return self._cells.at(offsets if is_shared else self.keys(lanes, offsets))

    def put(self, lanes: Lanes, offsets: np.ndarray, cells: Cells) -> None:
        if not self._is_writable:
            present = self.cells(self.home, self.offsets).broadcast((self.home.count, *self.shape))
            self._cells, self._is_writable = Cells(*(x.flatten() for x in present)), True
        keys = self.keys(lanes, offsets)
        self._cells.numbers[keys], self._cells.addresses[keys] = cells
        self._whole = None

    def read(self, lanes: Lanes, offsets: np.ndarray | None = None) -> Any:
        if offsets is not None:
            return super().read(lanes, offsets)
        if self._whole is None:
            self._whole = super().read(self.home)
        if lanes.are(self.home):
            return self._whole
        return rows_of(self._whole, lanes.rows_in(self.home), lanes.steps)

    def write(self, lanes: Lanes, offsets: np.ndarray | None, array: Any) -> None:
        if offsets is None and lanes.are(self.home):
            self._whole, self._cells, self._is_writable = array, None, False
        else:
            super().write(lanes, offsets, array)


def unassigned(shape: tuple[int, ...], axes: str, is_int: bool) -> Value:
    """Stan starts a real at NaN, and an integer at the smallest one."""
    return Value(np.full((1, *shape), -(2**31) if is_int else np.nan), axes)
