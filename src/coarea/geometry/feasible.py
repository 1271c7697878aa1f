"""Bring many points to a level set from far away."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coarea.geometry.projection import ROUNDING_LIMIT
from coarea.geometry.sparse import Jacobians, SparseJacobians, are_finite, row_norms
from coarea.geometry.sparse_gram import SparseGram

Linearise = Callable[[np.ndarray], tuple[np.ndarray, Jacobians]]
"""Maps points (k, n) to their residuals (k, m) and Jacobians (k, m, n)."""
# In widths. Floats that lie further apart than this cannot represent the distribution.
_COARSEST = 1e-2


class Descent(NamedTuple):
    points: np.ndarray
    residuals: np.ndarray
    jacobians: Jacobians
    distances: np.ndarray
    """The first-order distance to each row's level set, in units of `scale`, less its rounding."""

    @property
    def feasible(self) -> np.ndarray:
        return (self.distances < 0.1 * ROUNDING_LIMIT).all(axis=1)


def descend(
    linearise: Linearise,
    points: np.ndarray,
    scale: np.ndarray,
    iterations: int = 200,
    tolerance: float = 1e-15,
    sizes: np.ndarray | None = None,
    levels: np.ndarray | None = None,
) -> Descent:
    """Levenberg-Marquardt on the residual, by default as far as rounding allows.

    Coordinates are measured in `scale` and each row by its gradient, so units play no part.
    Rows that cannot all be met need fixed `sizes` instead, for this to be least squares.
    Each point may have `levels` of its own to reach, in place of zero.
    """
    points = points.copy()
    residuals, jacobians = linearise(points)
    levels = np.zeros((len(points), 1)) if levels is None else levels
    residuals = residuals - levels
    radius = np.full(len(points), 2.0)
    active = np.flatnonzero(_is_finite(residuals, jacobians))
    for _ in range(iterations):
        rows, weights = equilibrate(jacobians[active] * scale)
        if sizes is not None:
            rows, weights = rows / (weights * sizes)[..., None], np.ones_like(weights) / sizes
        distances = residuals[active] * weights
        error = np.linalg.norm(distances, axis=1)
        moving = (error > tolerance) & np.isfinite(error)
        if not moving.any():
            break
        active, rows, distances, weights = (x[moving] for x in (active, rows, distances, weights))
        # Among thousands of rows some are always nearly level, and must not take the whole step.
        is_many = isinstance(rows, SparseJacobians) and sizes is None
        cap = 1 + radius[active, None] / distances.shape[1] if is_many else np.inf
        error = _huber(distances, cap)
        aims = np.clip(distances, -cap, cap)
        damping = np.linalg.norm(aims, axis=1) / radius[active] + 1e-14
        step = pseudo_solve(rows, aims[..., None], damping)[..., 0]
        length = np.linalg.norm(step, axis=1)
        step *= np.minimum(1, radius[active] / np.maximum(length, 1e-300))[:, None]
        trial = points[active] - step * scale
        new_residuals, new_jacobians = linearise(trial)
        new_residuals = new_residuals - levels[active]
        new_error = _huber(new_residuals * weights, cap)
        # A residual that dwarfs its gradient may not change at all until the steps are longer.
        out_of_reach = (new_error == error) & (error > 1e8 * radius[active])
        better = ((new_error < error) | out_of_reach) & _is_finite(new_residuals, new_jacobians)
        moved = active[better]
        points[moved] = trial[better]
        residuals[moved], jacobians[moved] = new_residuals[better], new_jacobians[better]
        radius[active] = np.where(
            better, 3 * radius[active], np.minimum(radius[active], length) / 4
        )
        stalled = np.where(better, length < 1e-4 * np.minimum(error, 1), error < 1e-7)
        active = active[~stalled & (radius[active] > 1e-13)]
    weights = equilibrate(jacobians * scale)[1]
    rounding = np.spacing(1.0) * (abs(jacobians) @ np.abs(points)[..., None])[..., 0] * weights
    distances = np.maximum(np.abs(residuals) * weights - np.fmin(rounding, _COARSEST), 0)
    # A gradient whose length overflows would put any residual at no distance.
    return Descent(points, residuals, jacobians, np.where(weights > 0, distances, np.inf))


def _huber(distances: np.ndarray, cap: np.ndarray | float) -> np.ndarray:
    """The norm, in which a distance beyond `cap` counts only linearly."""
    inner = np.minimum(np.abs(distances), cap)
    return np.sqrt(np.sum(inner * (2 * np.abs(distances) - inner), axis=1))


def _is_finite(residuals: np.ndarray, jacobians: Jacobians) -> np.ndarray:
    return np.isfinite(residuals).all(axis=1) & are_finite(jacobians)


def equilibrate(jacobians: Jacobians) -> tuple[Jacobians, np.ndarray]:
    """Rows of unit length, and the weights that make them so."""
    weights = 1 / np.maximum(row_norms(jacobians), 1e-150)
    return jacobians * weights[..., None], weights


def pseudo_solve(
    rows: Jacobians, columns: np.ndarray, damping: np.ndarray | float = 1e-12
) -> np.ndarray:
    """The damped pseudo-inverse of `rows` times `columns`, solved in the smaller space."""
    if isinstance(rows, SparseJacobians):
        grams = map(SparseGram, rows.matrices(), np.broadcast_to(damping, len(rows)))
        return np.stack([gram.pseudo_solve(x) for gram, x in zip(grams, columns, strict=True)])
    m, n = rows.shape[1:]
    gram = rows @ rows.mT if m <= n else rows.mT @ rows
    # Beside long rows the damping alone would be rounded away.
    gram = gram + np.maximum(np.reshape(damping, (-1, 1, 1)), 1e-15 * gram) * np.eye(min(m, n))
    if m <= n:
        return rows.mT @ np.linalg.solve(gram, columns)
    return np.linalg.solve(gram, rows.mT @ columns)
