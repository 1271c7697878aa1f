"""Look for the pieces of a large sparse level set in small windows of it.

A walk in thousands of dimensions would fail by chance. If the level set of a few rows alone
separates two points, then so does the whole set.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from coarea.geometry.connectivity import LogDensity, connect
from coarea.geometry.feasible import Linearise, descend, equilibrate
from coarea.geometry.jacobian import without_columns
from coarea.geometry.sparse import dense_columns

MAX_SPLITS = 6
"""With more, there are too many pieces to weight."""
_MAX_ROWS = 16
_BRIDGES = 24
# A part of a window whose density is this many nats lower has no mass.
_NEGLIGIBLE = 14.0


class Split(NamedTuple):
    """A window whose level set separates some points."""

    row: int
    columns: np.ndarray
    sides: np.ndarray
    """A label for each point."""


class Windows(NamedTuple):
    linearise: Linearise
    pattern: sparse.csr_array
    kinds: list[np.ndarray]
    """Rows that share a formula."""
    scale: np.ndarray

    def connect(self, points: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """For each point, the first point that no window separates from it."""
        labels = [np.zeros(len(points), int), *(x.sides for x in self._splits(points, groups))]
        _, first, piece = np.unique(labels, axis=1, return_index=True, return_inverse=True)
        return first[piece.ravel()]

    def screen(self, points: np.ndarray, log_density: LogDensity) -> tuple[np.ndarray, list[Split]]:
        """The points that no window shows on a side with no mass, and what still splits them."""
        splits: list[Split] = []
        for split in self._splits(points, None):
            heights = log_density(_embedded(points[:, split.columns], split.columns, points[0]))
            is_kept = np.isin(split.sides, split.sides[heights >= heights.max() - _NEGLIGIBLE])
            if not is_kept.all():
                rest, splits = self.screen(points[is_kept], log_density)
                return np.flatnonzero(is_kept)[rest], splits
            splits.append(split)
        return np.arange(len(points)), splits

    def _splits(self, points: np.ndarray, groups: np.ndarray | None) -> Iterator[Split]:
        """Of each kind, try the rows whose normals differ most, until one does not split."""
        normals = equilibrate(self.linearise(points)[1] * self.scale)[0]
        alignment = (normals * normals[np.zeros(len(points), int)]).sum(axis=2).min(axis=0)
        core = without_columns(self.pattern, dense_columns(self.pattern))
        links = sparse.block_array([[None, core], [core.T, None]])
        blocks = csgraph.connected_components(links, directed=False)[1][: len(alignment)]
        for untried in self.kinds:
            for _ in range(MAX_SPLITS + 1):
                if not len(untried):
                    break
                row = untried[np.argmin(alignment[untried])]
                block = np.flatnonzero(blocks == blocks[row])
                rows = block if len(block) <= _MAX_ROWS else np.array([row])
                columns = np.unique(self.pattern[rows].indices)
                untried = np.setdiff1d(untried, rows)
                if not (sides := self._sides(rows, columns, points, groups)).any():
                    break
                yield Split(row, columns, sides)

    def _sides(
        self, rows: np.ndarray, columns: np.ndarray, points: np.ndarray, groups: np.ndarray | None
    ) -> np.ndarray:
        def linearise(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gaps, jacobians = self.linearise(_embedded(inside, columns, points[0]))
            return gaps[:, rows], np.asarray(jacobians[:, rows])[..., columns]

        def join(inside: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
            return connect(linearise, lambda x: np.zeros(len(x)), inside, scale, np.inf, groups)

        scale, inside = self.scale[columns], points[:, columns]
        sides = join(inside, groups)
        if sides.any():
            # A walk may have failed for want of points on the way.
            noise = np.random.default_rng(0).standard_normal((_BRIDGES, len(columns)))
            bridges = descend(linearise, np.resize(inside, noise.shape) + scale * noise, scale)
            both = np.vstack([inside, bridges.points[bridges.feasible]])
            sides = join(both, np.append(sides, np.arange(len(inside), len(both))))
        return sides[: len(points)]


def combinations(points: np.ndarray, splits: list[Split]) -> np.ndarray:
    """The first point, with every choice of a side in each window."""
    mixed = points[:1]
    for _, columns, sides in splits:
        choices = points[np.unique(sides, return_index=True)[1]][:, columns]
        mixed = np.vstack([_embedded(choices, columns, point) for point in mixed])
    return mixed


def _embedded(inside: np.ndarray, columns: np.ndarray, background: np.ndarray) -> np.ndarray:
    whole = np.tile(background, (len(inside), 1))
    whole[:, columns] = inside
    return whole
