"""Split a sparsity pattern into dense columns, dense rows and a band, as cheaply as possible."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from coarea.geometry.jacobian import Colouring, without_columns
from coarea.geometry.structured import Structured

MAX_DENSE = 256
_MAX_OVERLAPS = 50_000_000


class Ordering(NamedTuple):
    pattern: sparse.csr_array
    columns: np.ndarray
    """The dense ones."""
    border: np.ndarray
    """The dense rows."""
    rows: np.ndarray
    """(length, lanes): the others, with m in the gaps."""
    width: int
    colours: int
    """At least this many."""

    @property
    def entries(self) -> int:
        """About how many numbers the factors at one point hold."""
        dense = len(self.columns) + 2 * len(self.border)
        return (self.colours + dense) * self.pattern.shape[1] + self.rows.size * (self.width + 1)

    @property
    def cost(self) -> float:
        """Of a step, in the units of `dense_cost`."""
        dense, n = len(self.columns) + len(self.border), self.pattern.shape[1]
        band = self.rows.size * (self.width + 1)
        return 3 * band * self.width + dense**2 * n + 40 * self.entries + 5 * dense * band

    @property
    def name(self) -> str:
        if not self.width:
            return "Woodbury" if len(self.columns) else "block"
        return "block" if len(self.rows) <= 2 * (self.width + 1) else "banded"

    def with_border(self, rows: np.ndarray) -> "Ordering | None":
        return _order(self.pattern, self.columns, np.union1d(self.border, rows).astype(int))

    def solver(self) -> Structured:
        (m, n), size = self.pattern.shape, self.rows.size
        length, lanes = self.rows.shape
        colouring = Colouring.of(self.pattern, self.columns, self.border)
        slots = np.full(m + 1, size)
        slots[self.rows.ravel()] = np.arange(size)
        slots[m] = size
        owners = slots[colouring.owners[: len(colouring.owners) - len(self.border)]]
        slots[self.border] = size + np.arange(len(self.border))

        (filled,) = np.nonzero(owners.ravel() < size)
        (entries,) = _by_key(owners.ravel()[filled], [filled], size, owners.size)
        # Two entries of one column make a term in the Gram matrix.
        by_column = sparse.csr_array((filled + 1, (filled % n, np.arange(len(filled)))))
        first, second = (filled[x] for x in (by_column.T @ by_column).nonzero())
        earlier, later = owners.ravel()[first], owners.ravel()[second]
        below = later > earlier
        places = earlier // lanes, (later - earlier) // lanes - 1, earlier % lanes
        shape = length, self.width, lanes
        keys = np.ravel_multi_index([x[below] for x in places], shape) if self.width else first[:0]
        pairs = _by_key(keys, [first[below], second[below]], size * self.width, owners.size)
        arrays = (
            self.rows,
            slots[:m],
            owners,
            entries.reshape(-1, length, lanes),
            entries.reshape(-1, length, lanes) % n,
            pairs.reshape(2, pairs.shape[1], *shape),
            self.border,
        )
        return Structured(self.name, colouring, *(x.astype(np.int32) for x in arrays))


def dense_cost(m: int, n: int) -> float:
    return m * n * (m + 40)


def best_ordering(pattern: sparse.csr_array) -> Ordering | None:
    """None if no split leaves a sparse core."""
    m, _ = pattern.shape
    per_column = np.bincount(pattern.indices)
    found: list[Ordering] = []
    cuts = {tuple(np.flatnonzero(per_column > x)) for x in (m, m / 2, np.sqrt(m) + 8, 16)}
    for columns, factor in product(sorted(cuts), (np.inf, 8, 2)):
        dense = np.array(columns, int)
        per_row = np.diff(without_columns(pattern, dense).indptr)
        # A row that has only dense columns is no part of the core.
        border = np.flatnonzero((per_row > factor * (np.median(per_row) + 2)) | (per_row == 0))
        if not any(x.columns.size == dense.size and x.border.size == border.size for x in found):
            found += filter(None, [_order(pattern, dense, border)])
    return min(found, key=lambda ordering: ordering.cost, default=None)


def _order(pattern: sparse.csr_array, columns: np.ndarray, border: np.ndarray) -> Ordering | None:
    m, _ = pattern.shape
    inner = np.setdiff1d(np.arange(m), border)
    if len(columns) + len(border) > MAX_DENSE or not len(inner):
        return None
    core = without_columns(pattern, columns)[inner]
    per_column = np.bincount(core.indices)
    if per_column @ per_column > _MAX_OVERLAPS:
        return None
    overlaps = core @ core.T
    _, labels = csgraph.connected_components(overlaps, directed=False)
    pairs, candidates = overlaps.nonzero(), []
    for order in (np.arange(len(inner)), csgraph.reverse_cuthill_mckee(overlaps, True)):
        order = order[np.argsort(labels[order], kind="stable")]
        places = np.argsort(order)
        candidates.append((int(np.max(places[pairs[0]] - places[pairs[1]])), order))
    width, order = min(candidates, key=lambda candidate: candidate[0])
    rows = _pack(inner[order], np.bincount(labels), m)
    return Ordering(pattern, columns, border, rows, width, int(per_column.max()))


def _pack(rows: np.ndarray, sizes: np.ndarray, gap: int) -> np.ndarray:
    """Fill lanes as long as the largest block with whole blocks, so at least half."""
    length, starts, end = int(sizes.max()), [], 0
    for size in sizes.tolist():
        starts.append(end if end % length + size <= length else end + -end % length)
        end = starts[-1] + size
    packed = np.full(end + -end % length, gap)
    packed[np.arange(len(rows)) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)] = rows
    return packed.reshape(-1, length).T


def _by_key(keys: np.ndarray, values: list[np.ndarray], count: int, gap: int) -> np.ndarray:
    """(values, most, count): for each key its values, padded with `gap`."""
    order = np.argsort(keys, kind="stable")
    turns = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    table = np.full((len(values), turns.max(initial=-1) + 1, count), gap)
    table[:, turns, keys[order]] = np.stack(values)[:, order]
    return table
