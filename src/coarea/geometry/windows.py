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

_MAX_ROWS = 16
_BRIDGES = 24
# A part of a window whose density is this many nats lower has no mass.
_NEGLIGIBLE = 14.0


class _Split(NamedTuple):
    columns: np.ndarray
    sides: np.ndarray
    """A label for each point."""
    is_one_of_many: bool


class Windows(NamedTuple):
    linearise: Linearise
    kinds: list[np.ndarray]
    """Rows that share a formula. One window is tried for each kind."""
    scale: np.ndarray

    def connect(self, points: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """For each point, the first point that no window separates from it."""
        labels = [np.zeros(len(points), int), *(x.sides for x in self._splits(points, groups))]
        _, first, piece = np.unique(labels, axis=1, return_index=True, return_inverse=True)
        return first[piece.ravel()]

    def screen(self, points: np.ndarray, log_density: LogDensity) -> np.ndarray | None:
        """The points to keep: those that no window shows on a side with no mass.

        None if one of many like windows has two sides with mass, as then the pieces are countless.
        """
        for columns, sides, is_one_of_many in self._splits(points, None):
            heights = log_density(_embedded(points[:, columns], columns, points[0]))
            is_kept = np.isin(sides, sides[heights >= heights.max() - _NEGLIGIBLE])
            if not is_kept.all():
                rest = self.screen(points[is_kept], log_density)
                return None if rest is None else np.flatnonzero(is_kept)[rest]
            if is_one_of_many:
                return None
        return np.arange(len(points))

    def _splits(self, points: np.ndarray, groups: np.ndarray | None) -> Iterator[_Split]:
        """Of each kind, try the row whose normals differ most, with its block if that is small."""
        normals = equilibrate(self.linearise(points)[1] * self.scale)[0]
        alignment = (normals * normals[np.zeros(len(points), int)]).sum(axis=2).min(axis=0)
        core = without_columns(normals.pattern, dense_columns(normals.pattern))
        links = sparse.block_array([[None, core], [core.T, None]])
        blocks = csgraph.connected_components(links, directed=False)[1][: len(alignment)]
        for kind in self.kinds:
            row = kind[np.argmin(alignment[kind])]
            block = np.flatnonzero(blocks == blocks[row])
            rows = block if len(block) <= _MAX_ROWS else np.array([row])
            columns = np.unique(normals.pattern[rows].indices)
            sides = self._sides(rows, columns, points, groups)
            if sides.any():
                yield _Split(columns, sides, not np.isin(kind, rows).all())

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


def _embedded(inside: np.ndarray, columns: np.ndarray, background: np.ndarray) -> np.ndarray:
    whole = np.tile(background, (len(inside), 1))
    whole[:, columns] = inside
    return whole
