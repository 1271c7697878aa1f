"""Linear equations within limits, and changes of variables that simplify them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

# A sum that is under this share of its terms has cancelled.
_CANCELLED = 1e-12
# Totals of totals are substituted so deep. A longer chain would fill the matrix in, and tie each
# variable to all those before it.
_LEVELS = 6


class Affine(NamedTuple):
    """The map x → matrix @ x + offset."""

    matrix: sparse.csr_array
    offset: np.ndarray

    @classmethod
    def filling(cls, values: np.ndarray) -> "Affine":
        """The map that puts its argument in the places of the NaNs among these values."""
        is_open = np.isnan(values)
        places = sparse.eye_array(len(values), format="csc")[:, is_open]
        return cls(places.tocsr(), np.where(is_open, 0.0, values))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return (self.matrix @ x.T).T + self.offset

    def after(self, inner: "Affine") -> "Affine":
        return Affine((self.matrix @ inner.matrix).tocsr(), self(inner.offset))


class Polytope(NamedTuple):
    """The points x with matrix @ x = right and lower ≤ x ≤ upper. Limits may be infinite."""

    matrix: sparse.csr_array
    right: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def is_walled(self) -> np.ndarray:
        """Which variables have a finite limit."""
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def through(self, change: Affine) -> "Polytope":
        """The same set in the variables y, where x = change(y) and each x follows at most one y.

        A row that this meets by construction becomes empty.
        """
        matrix, sizes = self.matrix @ change.matrix, abs(self.matrix) @ abs(change.matrix)
        matrix = sparse.csr_array(matrix.multiply(abs(matrix) > _CANCELLED * sizes))
        matrix.eliminate_zeros()
        right = self.right - self.matrix @ change.offset
        right *= np.abs(right) > _CANCELLED * (abs(self.matrix) @ np.abs(change.offset))
        links = change.matrix.tocoo()
        ends = [(x - change.offset)[links.row] / links.data for x in (self.lower, self.upper)]
        lower, upper = (np.full(links.shape[1], x) for x in (-np.inf, np.inf))
        np.maximum.at(lower, links.col, np.minimum(*ends))
        np.minimum.at(upper, links.col, np.maximum(*ends))
        return Polytope(matrix, right, lower, upper)

    def merged(self) -> tuple["Polytope", Affine, np.ndarray]:
        """Without the variables that a row of one or two entries gives.

        Also returns the map back to all variables, and which of them are left.
        """
        polytope, kept = self, np.arange(len(self.lower))
        back = Affine.filling(np.full(len(kept), np.nan))
        while (found := polytope._next_merge()) is not None:
            change, is_kept = found
            polytope, back, kept = polytope.through(change), back.after(change), kept[is_kept]
        rows = np.flatnonzero(np.diff(polytope.matrix.indptr))
        reduced = polytope._replace(matrix=polytope.matrix[rows], right=polytope.right[rows])
        return reduced, back, kept

    def _next_merge(self) -> tuple[Affine, np.ndarray] | None:
        """As many of the merges as can be made at once, and which variables they keep."""
        starts, columns, entries = self.matrix.indptr, self.matrix.indices, self.matrix.data
        size, counts = len(self.lower), np.diff(starts)
        leader, factor, offset = np.arange(size), np.ones(size), np.zeros(size)
        is_kept, is_leading = np.ones(size, bool), np.zeros(size, bool)
        for row in np.flatnonzero((counts == 1) | (counts == 2)):
            ends = starts[row], starts[row + 1] - 1
            for own, other in (ends, ends[::-1]):
                gone, stays = columns[own], columns[other]
                # Keeping the larger variable keeps the entries of other rows from growing.
                is_smaller = abs(entries[own]) >= abs(entries[other])
                if is_smaller and is_kept[gone] and is_kept[stays] and not is_leading[gone]:
                    is_kept[gone], is_leading[stays], leader[gone] = False, True, stays
                    factor[gone] = -entries[other] / entries[own] * (own != other)
                    offset[gone] = self.right[row] / entries[own]
        if is_kept.all():
            return None
        (rows,) = np.nonzero(factor)
        places = rows, (np.cumsum(is_kept) - 1)[leader[rows]]
        matrix = sparse.csr_array((factor[rows], places), shape=(size, is_kept.sum()))
        return Affine(matrix, offset), is_kept

    def explicit(self, rank: np.ndarray) -> dict[int, int]:
        """For some rows, a variable that the row gives and that then keeps to its limits by itself.

        Only rows with a walled variable are used, each for its variable of the least `rank`.
        """
        matrix = self.matrix
        counts, pivots = np.diff(matrix.tocsc().indptr), dict[int, int]()
        is_curved = abs(matrix) @ self.is_walled > 0
        # A variable that no other row has is explicit. Using its row may make others so.
        waiting, levels = np.flatnonzero(is_curved), list[dict[int, int]]()
        while len(waiting) and len(levels) < _LEVELS:
            is_explicit, level = counts == 1, dict[int, int]()
            for row in waiting.tolist():
                own = matrix.indices[slice(*matrix.indptr[row : row + 2])]
                if is_explicit[own].any() and len(
                    found := own[is_explicit[own] & self._holds_by_itself(row)]
                ):
                    level[row] = found[np.argmin(rank[found])]
                    counts[own] -= 1
            if not level:
                break
            pivots, waiting = pivots | level, np.setdiff1d(waiting, list(level))
            levels.append(level)
        return levels[0] if len(levels) == _LEVELS and len(waiting) else pivots

    def substitution(self, pivots: dict[int, int]) -> Affine:
        """The map to all variables from those that are not `explicit`."""
        rows, gone, size = list(pivots), np.array(list(pivots.values()), int), len(self.lower)
        back = Affine.filling(np.where(np.isin(np.arange(size), gone), 0.0, np.nan))
        if not pivots:
            return back
        # Each pass solves every row for its variable, and so settles one more level.
        places = gone, np.arange(len(rows))
        solving = sparse.csr_array((1 / self.matrix[rows, gone], places), shape=(size, len(rows)))
        step = sparse.eye_array(size) - solving @ self.matrix[rows]
        step = sparse.csr_array(
            step - sparse.diags_array(step.diagonal() * np.isin(np.arange(size), gone))
        )
        for _ in range(_LEVELS):
            back = Affine(step, solving @ self.right[rows]).after(back)
        return back

    def _holds_by_itself(self, row: int) -> np.ndarray:
        """For each variable of a row, whether the limits of the others keep it within its own."""
        where = slice(*self.matrix.indptr[row : row + 2])
        own, entries = self.matrix.indices[where], self.matrix.data[where]
        least, most = np.sort([entries * self.lower[own], entries * self.upper[own]], axis=0)
        holds = np.ones(len(own), bool)
        for ours, theirs, right in (
            (most, least, self.right[row]),
            (-least, -most, -self.right[row]),
        ):
            is_open = np.isinf(theirs)
            finite = np.where(is_open, 0.0, theirs)
            rest = np.where(is_open.sum() > is_open, -np.inf, finite.sum() - finite)
            holds &= right - rest <= ours + _CANCELLED * (np.abs(finite).sum() + abs(right))
        return holds
