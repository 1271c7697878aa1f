"""Look for the pieces of a large sparse level set in small windows of it.

A walk in thousands of dimensions would fail by chance. If the level set of a few rows alone
separates two points, then so does the whole set.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from coarea.geometry.connectivity import connect
from coarea.geometry.feasible import Linearise, equilibrate
from coarea.geometry.jacobian import without_columns
from coarea.geometry.sparse import dense_columns

_MAX_ROWS = 16


def connect_in_windows(
    linearise: Linearise,
    kinds: list[np.ndarray],
    points: np.ndarray,
    scale: np.ndarray,
    groups: np.ndarray | None,
) -> np.ndarray:
    """As `connect`, with no regard for the density. Rows of one kind share a formula."""
    rows = equilibrate(linearise(points)[1] * scale)[0]
    alignment = (rows * rows[np.zeros(len(rows), int)]).sum(axis=2).min(axis=0)
    labels = [np.zeros(len(points), int)]
    for window in _windows(rows.pattern, kinds, alignment):
        columns = np.unique(rows.pattern[window].indices)
        inside = _restricted(linearise, window, columns, points[0])
        level = lambda x: np.zeros(len(x))  # noqa: E731
        labels.append(connect(inside, level, points[:, columns], scale[columns], np.inf, groups))
    _, first, piece = np.unique(labels, axis=1, return_index=True, return_inverse=True)
    return first[piece.ravel()]


def _windows(
    pattern: sparse.csr_array, kinds: list[np.ndarray], alignment: np.ndarray
) -> Iterator[np.ndarray]:
    """Of each kind, the row whose normals differ most, with the rest of its block if small."""
    core = without_columns(pattern, dense_columns(pattern))
    links = sparse.block_array([[None, core], [core.T, None]])
    blocks = csgraph.connected_components(links, directed=False)[1][: len(alignment)]
    for kind in kinds:
        row = kind[np.argmin(alignment[kind])]
        block = np.flatnonzero(blocks == blocks[row])
        yield block if len(block) <= _MAX_ROWS else np.array([row])


def _restricted(
    linearise: Linearise, rows: np.ndarray, columns: np.ndarray, background: np.ndarray
) -> Linearise:
    def inside(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = np.tile(background, (len(points), 1))
        whole[:, columns] = points
        gaps, jacobians = linearise(whole)
        return gaps[:, rows], np.asarray(jacobians[:, rows])[..., columns]

    return inside
