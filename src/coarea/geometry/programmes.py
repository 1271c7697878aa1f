"""What linear programmes tell of a polytope: a point inside it, or why it is empty."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from coarea.geometry.polytope import Affine, Polytope
from coarea.geometry.sparse_gram import SparseGram

# Rows and columns are scaled in turn so often. The programmes need only the right decades.
_SWEEPS = 12
# From so many walls on, the simplex method may take longer than a run, so it comes second.
_MANY_WALLS, _STEPS = 2000, 12


class Interior(NamedTuple):
    point: np.ndarray
    """It is off every wall that it can be off."""
    is_forced: np.ndarray
    """Which variables are on a wall at all points of the polytope."""


class Conflict(NamedTuple):
    """The rows and limits that cannot all hold, as indices."""

    rows: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    miss: float
    """The largest residual at the point within the limits that comes nearest."""


class Programmes:
    """They see the polytope as a cone, with one more variable that multiplies all its constants."""

    def __init__(self, polytope: Polytope) -> None:
        self._polytope, size = polytope, len(polytope.lower)
        self._origin = np.clip(0.0, polytope.lower, polytope.upper)
        identity = sparse.eye_array(size, format="csr")
        matrix, right, lower, upper = polytope.through(Affine(identity, self._origin))
        self._lower, self._upper = (np.flatnonzero(np.isfinite(x)) for x in (lower, upper))
        self._limits = np.append(polytope.lower[self._lower], polytope.upper[self._upper])
        sides = sparse.vstack([matrix, -identity[self._lower], identity[self._upper]])
        constants = np.concatenate([right, -lower[self._lower], upper[self._upper]])
        cone, self._units = _equilibrated(sparse.hstack([sides, -constants[:, None]], format="csr"))
        self._equations, self._walls = cone[: len(right)], cone[len(right) :]

    def interior(self) -> Interior | None:
        """None if there seems to be no point. It takes one programme (Freund, Roundy, Todd 1985).

        In the cone, a wall that can be left at all can be left by a distance of 1.
        """
        (count, size), rows = self._walls.shape, self._equations.shape[0]
        if count > _MANY_WALLS and (point := self._by_affine_scaling()) is not None:
            return Interior(point, np.zeros(size - 1, bool))
        found = _solve(
            np.append(np.zeros(size), -np.ones(count)),
            sparse.hstack([self._walls, sparse.eye_array(count)]),
            sparse.hstack([self._equations, sparse.csr_array((rows, count))]),
            [(None, None)] * (size - 1) + [(1, None)] + [(0, 1)] * count,
        )
        if not found.success:
            return None
        point, is_touched = self._point(found.x), found.x[size:] < 0.5
        is_forced = np.zeros(size - 1, bool)
        forced = np.append(self._lower, self._upper)[is_touched]
        point[forced], is_forced[forced] = self._limits[is_touched], True
        return Interior(point, is_forced)

    def _by_affine_scaling(self) -> np.ndarray | None:
        """A point well off all walls, if a few least-squares steps from the middle find one."""
        matrix, right, lower, upper = self._polytope
        first = np.minimum((upper - lower) / 2, self._units[:-1] / self._units[-1])
        point = np.clip(self._origin, lower + first, upper - first)
        for _ in range(_STEPS):
            room = np.where(
                self._polytope.is_walled, np.minimum(point - lower, upper - point), first
            )
            if not (room > 1e-4 * first).all():
                break
            rows = sparse.csr_array(matrix * room)
            sizes = np.maximum(sparse.linalg.norm(rows, axis=1), 1e-300)
            misses = (right - matrix @ point) / sizes
            if np.abs(misses).max() < 1e-11:
                return point
            gram = SparseGram(sparse.csr_array(rows / sizes[:, None]), 1e-10)
            step = room * gram.pseudo_solve(misses[:, None])[:, 0]
            reach = np.abs(step) / np.where(step > 0, upper - point, point - lower)
            point = point + step / max(reach.max() / 0.9, 1)
        return None

    def conflict(self) -> Conflict | None:
        """A witness that it is empty, if there is one: what its least total violation rests on."""
        (count, size), rows = self._walls.shape, self._equations.shape[0]
        found = _solve(
            np.append(np.zeros(size), np.ones(2 * rows)),
            sparse.hstack([self._walls, sparse.csr_array((count, 2 * rows))]),
            sparse.hstack([self._equations, sparse.eye_array(rows), -sparse.eye_array(rows)]),
            [(None, None)] * (size - 1) + [(1, 1)] + [(0, None)] * (2 * rows),
        )
        if not (found.success and found.fun > 0):
            return None
        rows_used, walls = (np.abs(x.marginals) > 1e-9 for x in (found.eqlin, found.ineqlin))
        lower, upper = np.split(walls, [len(self._lower)])
        miss = np.abs(self._polytope.matrix @ self._point(found.x) - self._polytope.right).max()
        return Conflict(np.flatnonzero(rows_used), self._lower[lower], self._upper[upper], miss)

    def _point(self, solution: np.ndarray) -> np.ndarray:
        scaled = solution[: len(self._units)] * self._units
        return self._origin + scaled[:-1] / scaled[-1]


def _solve(cost: np.ndarray, walls: Any, equations: Any, limits: list[Any]) -> Any:
    from scipy.optimize import linprog

    zeros = (np.zeros(x.shape[0]) for x in (walls, equations))
    return linprog(cost, walls, next(zeros), equations, next(zeros), limits)


def _equilibrated(matrix: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """With entries near 1 whatever the units (Curtis and Reid 1972), and each column's factor."""
    matrix.eliminate_zeros()
    entries = matrix.tocoo()
    logs, factors = np.log(np.abs(entries.data)), np.zeros(matrix.shape[1])
    for _ in range(_SWEEPS):
        for owners in entries.row, entries.col:
            counts = np.maximum(np.bincount(owners, minlength=len(factors)), 1)
            means = np.bincount(owners, logs, len(factors)) / counts
            logs -= means[owners]
        factors -= means
    entries.data = np.sign(entries.data) * np.exp(logs)
    return entries.tocsr(), np.exp(factors)
