"""While all iterations of a loop run at once, each has its own view of the outer variables."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.memory import KNOWN, Cells, Store
from coarea.frontends.stan.values import Deferred, spread, xp

_NOTHING = np.zeros(0, int)


class View(Store):
    def __init__(self, outer: Store, home: Lanes) -> None:
        super().__init__(
            outer.heap, home, outer.axes, outer.shape, outer.is_int, outer.depth, outer.from_data
        )
        self.outer = outer

    @property
    def original(self) -> Store:
        return self.outer.original

    def commit(self) -> None:
        """Leave in the outer variable what running the iterations in order would."""
        raise NotImplementedError

    def _outer_keys(self, keys: np.ndarray) -> np.ndarray:
        origins: Any = self.home.origins
        return origins[keys // self.size] * self.size + keys % self.size

    def _outer_lanes(self, outer_keys: np.ndarray) -> Lanes:
        parent: Any = self.home.parent
        return parent.select(outer_keys // self.size)


class Overlay(View):
    """Keeps each iteration's writes apart, and notes what it reads that it has not written."""

    def __init__(self, outer: Store, home: Lanes) -> None:
        super().__init__(outer, home)
        self.written = _NOTHING
        """Sorted keys."""
        self.contents = Cells(np.zeros(0, int if self.is_int else float), _NOTHING)
        self.inherited: tuple[np.ndarray, ...] = ()
        self.recalls: tuple[tuple[Deferred, np.ndarray], ...] = ()
        """In a scan: each read that may come from earlier iterations, with its keys."""
        self.is_recurrent = False
        self.guess: np.ndarray | None = None
        """For a counter: its value as each iteration starts."""

    def cells(self, lanes: Lanes, offsets: np.ndarray) -> Cells:
        keys = self.keys(lanes, offsets)
        if not self.written.size:
            return self._inherit(lanes, offsets, keys, np.zeros(keys.shape, bool))
        found = np.minimum(np.searchsorted(self.written, keys), len(self.written) - 1)
        own, is_own = self.contents.at(found), self.written[found] == keys
        if is_own.all():
            return own
        return own.where(is_own, self._inherit(lanes, offsets, keys, is_own))

    def _inherit(
        self, lanes: Lanes, offsets: np.ndarray, keys: np.ndarray, is_own: np.ndarray
    ) -> Cells:
        self.inherited += (keys[~is_own],)
        if self.guess is not None:
            return self.heap.store(self.guess[keys])
        cells = self.outer.cells(lanes, offsets)
        if not self.is_recurrent or not keys.size:
            return cells
        before = self.heap.load(cells, None)
        recall = Deferred(None, [before], keys.shape, before.dtype, lanes.steps)  # type: ignore[arg-type]
        self.recalls += ((recall, keys),)
        return self.heap.store(recall)

    def put(self, lanes: Lanes, offsets: np.ndarray, cells: Cells) -> None:
        keys = self.keys(lanes, offsets)
        pairs = zip(self.contents, cells.broadcast(keys.shape), strict=True)
        self.written, last = _last_of_each(np.append(self.written, keys))
        self.contents = Cells(*(np.append(old, new)[last] for old, new in pairs))

    def sources(self, keys: np.ndarray) -> np.ndarray:
        """Where in `written` the latest earlier iteration left each element; -1 if none did."""
        if not self.written.size:
            return np.full(keys.shape, -1)
        count = self.home.count
        by_element, wanted = (
            self._outer_keys(x) * count + x // self.size for x in (self.written, keys)
        )
        order = np.argsort(by_element)
        before = np.searchsorted(by_element[order], wanted) - 1
        is_found = (before >= 0) & (by_element[order[before]] // count == wanted // count)
        return np.where(is_found, order[before], -1)

    @property
    def carries(self) -> bool:
        """Whether some iteration reads what an earlier one wrote."""
        return bool((self.sources(np.concatenate([_NOTHING, *self.inherited])) >= 0).any())

    def better_guess(self) -> np.ndarray | None:
        """Of a counter, if each iteration adds what it has added now. None if it is no counter."""
        parent: Any = self.home.parent
        origins: Any = self.home.origins
        if self.shape or not self.is_int or (self.contents.addresses != KNOWN).any():
            return None
        initial = self.outer.read(parent)
        if not isinstance(initial, np.ndarray):
            return None
        initial = spread(initial, parent.count)[origins]
        starts = initial if self.guess is None else self.guess
        added = np.zeros_like(starts)
        added[self.written] = self.contents.numbers - starts[self.written]
        so_far = np.cumsum(added) - added
        return initial + so_far - so_far[np.searchsorted(origins, origins)]

    def commit(self) -> None:
        if self.written.size:
            keys, last = _last_of_each(self._outer_keys(self.written))
            self.outer.put(self._outer_lanes(keys), keys % self.size, self.contents.at(last))


class Accumulator(View):
    """Of a variable that the loop only adds to: the order does not matter."""

    def __init__(self, outer: Store, home: Lanes) -> None:
        super().__init__(outer, home)
        self.additions: tuple[tuple[np.ndarray, Cells], ...] = ()

    def add(self, lanes: Lanes, offsets: np.ndarray, array: Any) -> None:
        self._note(self.keys(lanes, offsets), self.heap.store(array))

    def _note(self, keys: np.ndarray, cells: Cells) -> None:
        self.additions += ((self._outer_keys(keys), cells.broadcast(keys.shape)),)

    def commit(self) -> None:
        for keys, cells in self.additions:
            if isinstance(self.outer, Accumulator):
                lanes = self._outer_lanes(keys.ravel())
                self.outer._note(
                    self.outer.keys(lanes, keys.ravel() % self.size).reshape(keys.shape), cells
                )
                continue
            targets, groups = np.unique(keys.ravel(), return_inverse=True)
            if targets.size:
                terms = self.heap.load(cells, None).reshape(-1)
                total = _sum_by_group(terms, groups, len(targets))
                self.outer.add(self._outer_lanes(targets), targets % self.size, total)


def _last_of_each(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    return distinct, len(keys) - 1 - from_end


def _sum_by_group(terms: Any, groups: np.ndarray, count: int) -> Any:
    if isinstance(terms, np.ndarray):
        return np.bincount(groups, terms, count).astype(terms.dtype)
    each = len(groups) // count
    for shape, axis in (((count, each), 1), ((each, count), 0)):
        regular = np.expand_dims(np.arange(count), axis)
        if prod(shape) == len(groups) and (groups.reshape(shape) == regular).all():
            return xp.sum(terms.reshape(shape), axis=axis)
    return jnp.zeros(count, terms.dtype).at[groups].add(terms, mode="promise_in_bounds")
