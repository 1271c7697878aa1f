"""Which iterations of the enclosing loops a statement runs for."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from coarea.frontends.stan.values import Deferred, Value, apply, padded, take


@dataclass(frozen=True, eq=False)
class Lanes:
    count: int = 1
    parent: "Lanes | None" = None
    origins: np.ndarray | None = None
    """The parent's lane behind each of these; None if they are the same."""
    mask: Value | None = None
    """Within a branch on parameters, whether each lane takes it."""
    depth: int = 0
    """How many such branches there are."""
    steps: np.ndarray | None = None
    """Within a loop that is scanned, the iteration of each lane."""

    def select(self, origins: np.ndarray) -> "Lanes":
        """Some of the lanes, or several copies of each."""
        steps = None if self.steps is None else self.steps[origins]
        mask = self.mask and Value(rows_of(self.mask.array, origins, steps))
        return Lanes(len(origins), self, origins, mask, self.depth, steps)

    def where(self, condition: Value) -> "Lanes | None":
        """Those in which the condition holds; None if there are none."""
        if condition.is_data:
            holds = condition.array != 0
            if holds.all():
                return self
            return self.select(np.flatnonzero(holds)) if holds.any() else None
        mask = apply(lambda x: x != 0, "", condition)
        if self.mask:
            mask = apply(lambda inner, outer: inner & outer, "", mask, self.mask)
        return Lanes(self.count, self, None, mask, self.depth + 1, self.steps)

    def split(self, condition: Value) -> tuple["Lanes | None", "Lanes | None"]:
        return self.where(condition), self.where(apply(lambda x: x == 0, "", condition))

    def rows_in(self, ancestor: "Lanes") -> np.ndarray:
        rows = np.arange(self.count)
        for lanes in self._below(ancestor):
            rows = rows if lanes.origins is None else lanes.origins[rows]
        return rows

    def are(self, ancestor: "Lanes") -> bool:
        return all(lanes.origins is None for lanes in self._below(ancestor))

    def _below(self, ancestor: "Lanes") -> Iterator["Lanes"]:
        lanes: Any = self
        while lanes is not ancestor:
            yield lanes
            lanes = lanes.parent


def pick(array: Any, picks: np.ndarray, steps: Any) -> Any:
    if isinstance(array, Deferred):
        picks = np.broadcast_to(picks, (len(steps), *picks.shape[1:]))
        return Deferred(None, [array], picks.shape, array.dtype, steps, picks)
    return take(array, picks)


def rows_of(array: Any, rows: np.ndarray, steps: Any) -> Any:
    if array.shape[0] == 1 and not isinstance(array, Deferred):
        return array
    size = prod(array.shape[1:])
    within = np.arange(size).reshape(array.shape[1:])
    return pick(array, padded(rows * size, len(array.shape)) + within, steps)
