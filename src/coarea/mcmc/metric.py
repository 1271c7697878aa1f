"""The metric, as a linear change of coordinates, and how warm-up estimates it."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

_MAX_DIRECTIONS = 32
# Directions cost time in every step. They pay where they shorten an orbit about this much.
_WORTHWHILE = 2.5


class Metric(NamedTuple):
    """position = A x, where x has unit mass: A = diag(scale) (I + Uᵀ diag(stretch) U).

    So the inverse mass matrix is A Aᵀ: diagonal, with a correction of low rank.
    """

    scale: Any
    directions: Any
    """U, with orthonormal or zero rows."""
    stretch: Any
    is_diagonal: Any

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        rank = min(len(scale), _MAX_DIRECTIONS)
        return cls(scale, np.zeros((rank, len(scale))), np.zeros(rank), np.array(True))

    def push(self, vectors: Any) -> Any:
        """Displacements in x, as rows, to displacements in position."""
        return self.scale * self._stretch(vectors)

    def pull(self, gradients: Any) -> Any:
        """Gradients in position, as rows, to gradients in x."""
        return self._stretch(self.scale * gradients)

    def _stretch(self, rows: Any) -> Any:
        def stretched(rows: Any) -> Any:
            return rows + (rows @ self.directions.T * self.stretch) @ self.directions

        if isinstance(rows, np.ndarray):
            return stretched(rows)
        return lax.cond(self.is_diagonal, lambda rows: rows, stretched, rows)

    def gradients(self, forces: np.ndarray) -> np.ndarray:
        """The inverse of `pull`."""
        return self._replace(stretch=1 / (1 + self.stretch) - 1)._stretch(forces) / self.scale


def estimate_metric(metric: Metric, positions: np.ndarray, accelerations: np.ndarray) -> Metric:
    """The metric in which draws and their accelerations have the same covariance.

    With no constraint, an acceleration is a gradient, and this minimises the Fisher divergence
    from a standard normal. On a level set it also holds the force that bends the orbit, so
    curvature counts as a wall, and a direction that a constraint forbids counts as nothing.
    """
    draws = (positions - positions.mean(axis=0)) / metric.scale
    forces = metric.gradients(accelerations) * metric.scale
    if not np.ptp(positions, axis=0).any():
        return Metric.diagonal(metric.scale / np.maximum(np.abs(forces).max(axis=0), 1.0))
    forces -= forces.mean(axis=0)
    ratio = (np.mean(draws**2, axis=0) + 1e-14) / (np.mean(forces**2, axis=0) + 1e-14)
    growth = np.minimum(ratio**0.25, 100.0)
    estimate = Metric.diagonal(metric.scale * growth)

    rank = min(len(estimate.stretch), len(draws) // 5)
    if rank < min(draws.shape[1], 6):
        return estimate
    variances, directions = _geometric_mean(draws / growth, forces * growth, rank)
    if max(variances.max(), 1.0) / min(variances.min(), 1.0) < _WORTHWHILE**2:
        return estimate
    # What is left over keeps unit variance, so the directions go to the outliers.
    chosen = np.argsort(-np.abs(np.log(variances)))[: len(estimate.stretch)]
    estimate.directions[: len(chosen)] = directions[chosen]
    estimate.stretch[: len(chosen)] = np.sqrt(variances[chosen]) - 1
    return estimate._replace(is_diagonal=np.array(False))


def _geometric_mean(
    draws: np.ndarray, forces: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Solve Σ Cov(forces) Σ = Cov(draws) within the principal subspaces of both."""
    count, size = draws.shape
    basis = np.eye(size)
    if size > 2 * rank:
        basis = np.linalg.qr(np.hstack([_principal(draws, rank), _principal(forces, rank)]))[0]
    wide, stiff = (
        x.T @ x / count + 1e-6 * np.eye(x.shape[1]) for x in (draws @ basis, forces @ basis)
    )
    lower = np.linalg.cholesky(stiff + 1e-12 * np.diag(np.diag(stiff)))
    squares, vectors = np.linalg.eigh(lower.T @ wide @ lower)
    root = np.linalg.solve(lower.T, vectors) * np.maximum(squares, 1e-14) ** 0.25
    variances, directions = np.linalg.eigh(root @ root.T)
    return np.maximum(variances, 1e-12), (basis @ directions).T


def _principal(rows: np.ndarray, rank: int) -> np.ndarray:
    """Nearly the leading principal directions, as columns, by subspace iteration."""
    basis = rows[:: len(rows) // rank][:rank].T
    for _ in range(2):
        basis = rows.T @ (rows @ np.linalg.qr(basis)[0])
    return basis
