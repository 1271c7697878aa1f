"""Find where a level set is not a smooth manifold."""

from typing import NamedTuple

import numpy as np

from coarea.geometry.feasible import Linearise, descend
from coarea.geometry.rank import involved_columns, rank, row_sizes
from coarea.geometry.sparse import SparseJacobians, are_finite, chosen, row_norms
from coarea.geometry.sparse_gram import weak_rows

_APPROACH_STEPS = 12
_MAX_INVOLVED = 40


class Singularity(NamedTuple):
    path: np.ndarray
    """Points of the set, each about a third as far from the singular point as the last."""
    half_log_dets: np.ndarray
    """Of the Gram matrix along the path."""
    row: int
    """The row that has most to do with the loss of rank."""
    is_curve_like: bool
    """Whether, across the singular points, the set has just one dimension."""


def degenerate_row(
    linearise: Linearise, points: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> int | None:
    """A row that only touches its value all over the set, as a square does, if there is one."""
    points = points[np.arange(6) % len(points)]
    nudges = rng.standard_normal(points.shape) / np.sqrt(len(scale))
    # A nudge must not be lost in the rounding of a coordinate.
    nudges *= np.maximum(1, 1e6 * np.spacing(np.abs(points)) / scale)
    ahead, behind = (linearise(points + sign * 1e-3 * scale * nudges)[0] for sign in (1, -1))
    one_sided = (np.sign(ahead) * np.sign(behind) >= 0).all(axis=0)
    if one_sided.any():
        return int(np.argmax(one_sided))

    on_set = linearise(points)[1] * scale
    nearby = linearise(points + 1e-2 * scale * nudges)[1] * scale
    nearby = chosen(are_finite(nearby), nearby, on_set)
    sizes = np.maximum(row_norms(nearby), 1e-300)
    if isinstance(on_set, SparseJacobians):
        if len(vanishing := np.flatnonzero((row_norms(on_set) < 1e-3 * sizes).all(axis=0))):
            return int(vanishing[0])
        if len(weak_rows(on_set.matrices()[0])) <= len(weak_rows(nearby.matrices()[0])):
            return None
        on_set, nearby = np.asarray(on_set), np.asarray(nearby)
    found = int(rank(on_set, sizes).max())
    left, values, right = np.linalg.svd(on_set / sizes[..., None], full_matrices=False)
    weakest = int(np.argmax(np.abs(left[0, :, -1])))
    if found:
        values_nearby = np.linalg.svd(nearby / sizes[..., None], compute_uv=False)
        if (values[:, found - 1] < 1e-3 * values_nearby[:, found - 1]).all():
            return weakest
    if found == len(on_set[0]):
        return None
    # The rows are only redundant if the set extends in every direction that they leave free.
    normals = right[:, :found]
    tangents = nudges - (normals.mT @ (normals @ nudges[..., None]))[..., 0]
    aims = points + 1e-3 * scale * tangents
    returned = np.linalg.norm((descend(linearise, aims, scale).points - aims) / scale, axis=1)
    return weakest if np.median(returned) > 1e-4 / np.sqrt(len(scale)) else None


def find_singularity(
    linearise: Linearise,
    points: np.ndarray,
    scale: np.ndarray,
    full_rank: int,
    rng: np.random.Generator,
) -> Singularity | None:
    """Follow the Jacobian's smallest singular value downhill along the set, to zero if it goes."""
    jacobians = linearise(points)[1] * scale
    involved = involved_columns(jacobians)
    if not 0 < full_rank < involved.sum() <= _MAX_INVOLVED:
        return None
    approach = _Approach(linearise, scale, row_sizes(jacobians), full_rank)
    weakest_first = np.argsort(approach.decompose(points)[1][:, full_rank - 1])
    paths, reached = approach.run(points[weakest_first[:8]])
    if not reached.any():
        return None
    path = paths[:, np.argmax(reached)]
    left, values, _ = approach.decompose(path)

    # Singular points that are not isolated show up as a spread among neighbouring limits.
    nudges = rng.standard_normal((2 * involved.sum() + 4, len(scale))) * involved
    neighbours = descend(linearise, path[-1] + 1e-2 * scale * nudges, scale).points
    paths, reached = approach.run(neighbours)
    limits = (paths[-1, reached] - path[-1]) / (1e-2 * scale)
    spread = np.linalg.svd(limits, compute_uv=False) / np.sqrt(max(len(limits), 1))
    across = involved.sum() - full_rank - np.sum(spread > 0.1)
    row = int(np.argmax(np.abs(left[-1, :, full_rank - 1])))
    return Singularity(path, np.log(values[:, :full_rank]).sum(axis=1), row, bool(across == 1))


class _Approach(NamedTuple):
    linearise: Linearise
    scale: np.ndarray
    sizes: np.ndarray
    rank: int

    def jacobians(self, points: np.ndarray) -> np.ndarray:
        jacobians = np.asarray(self.linearise(points)[1]) * self.scale / self.sizes[:, None]
        return np.nan_to_num(jacobians, posinf=0.0, neginf=0.0)

    def decompose(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.linalg.svd(self.jacobians(points), full_matrices=False)

    def run(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton steps on the singular value, cut short so as to stay on one side of the zero."""
        path, last = [points], self.rank - 1
        alive, lengths = np.ones(len(points), bool), np.ones(len(points))
        for _ in range(_APPROACH_STEPS):
            left, values, right = self.decompose(points)
            shift = 1e-4 * lengths[:, None] * right[:, last] * self.scale
            change = self.jacobians(points + shift) - self.jacobians(points - shift)
            slope = np.einsum("km,kmn->kn", left[..., last], change) / (2e-4 * lengths[:, None])
            normals = right[:, : self.rank]
            slope -= (normals.mT @ (normals @ slope[..., None]))[..., 0]
            steepness = np.maximum(np.linalg.norm(slope, axis=1), 1e-300)
            wanted = 0.7 * values[:, last] / steepness
            alive &= wanted < 10
            if not alive.any():
                break
            lengths = np.clip(wanted, 1e-12, 0.7)
            aims = points - (lengths / steepness)[:, None] * slope * self.scale
            landed = descend(self.linearise, aims, self.scale, iterations=12)
            alive &= landed.feasible & (self.decompose(landed.points)[1][:, last] < values[:, last])
            points = np.where(alive[:, None], landed.points, points)
            path.append(points)
        return np.stack(path), alive & (lengths < 1e-3)
