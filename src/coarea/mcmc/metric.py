"""How warm-up estimates the metric."""

from typing import Any

import numpy as np

from coarea.geometry.metric import BLOCK, Metric

# Each block of directions adds about this share to the cost of a step.
_BLOCK_COST = 0.15
# A quantile, and the mean of a squared standard normal that is clipped there.
_CLIP, _CLIPPED_NORMAL = 0.7, 0.54


def estimate_metric(
    metric: Metric, positions: np.ndarray, accelerations: np.ndarray, least: Any = 0.0
) -> Metric:
    """The metric in which draws and their accelerations have the same covariance.

    With no constraint, an acceleration is a gradient, and this minimises the Fisher divergence
    from a standard normal. On a level set it also holds the force that bends the trajectory, so
    curvature counts as a wall, and a direction that a constraint forbids counts as nothing. No
    scale is set below the `least`.
    """
    draws = (positions - positions.mean(axis=0)) / metric.scale
    if not np.abs(draws).max() < 1e100:  # The chain has run away, and squares would overflow.
        return metric
    forces = metric.inverse().push(accelerations) * metric.scale
    if not np.ptp(positions, axis=0).any():
        return metric.changed(metric.scale / np.sqrt(1 + np.abs(forces).max(axis=0)))
    forces -= forces.mean(axis=0)
    # Halving copes with a few sharp bends, so they must not set the scale everywhere.
    squares = forces**2
    clipped = np.minimum(squares, np.quantile(squares, _CLIP, axis=0)).mean(axis=0)
    stiffness = np.maximum(clipped / _CLIPPED_NORMAL, 0.01 * squares.mean(axis=0))
    ratio = (np.mean(draws**2, axis=0) + 1e-14) / (stiffness + 1e-14)
    growth = np.maximum(np.minimum(ratio**0.25, 100.0), least / metric.scale)
    scale, most = metric.scale * growth, metric.stretch.size

    rank = min(most, len(draws) // 5)
    if rank < min(len(scale), 6):
        return metric.changed(scale)
    forces *= growth
    norms = np.linalg.norm(forces, axis=1, keepdims=True) + 1e-300
    forces *= np.minimum(1, 1.5 * np.median(norms) / norms)
    count = _useful_directions(draws / growth, forces, rank)
    if not count:
        return metric.changed(scale)
    variances, directions = _geometric_mean(draws / growth, forces, rank)
    chosen = np.argsort(-np.abs(np.log(variances)))[: min(most, count)]
    return metric.changed(scale, directions[chosen], np.sqrt(variances[chosen]) - 1)


def widest(metric: Metric, deviations: np.ndarray) -> float:
    """The standard deviation along the leading principal direction, in the metric."""
    whitened = metric.inverse().pull(deviations)
    leading = np.linalg.qr(_principal(whitened, min(4, *whitened.shape)))[0]
    return max(float(np.linalg.norm(whitened @ leading, 2)) / np.sqrt(len(whitened)), 1.0)


def _useful_directions(draws: np.ndarray, forces: np.ndarray, rank: int) -> int:
    """Fit one half of the draws and judge on the other, or noise would pass for correlation."""
    half = len(draws) // 2
    _, directions = _geometric_mean(draws[:half], forces[:half], rank)
    wide, stiff = (np.var(x[half:] @ directions.T, axis=0) + 1e-6 for x in (draws, forces))
    log_widths = 0.25 * np.log(wide / stiff)
    left = log_widths[np.argsort(-np.abs(log_widths))]
    # All coordinates limit the step through their fourth powers. A wide one counts for more.
    costs = [
        (1 + _BLOCK_COST * blocks)
        * _excess(left[blocks * BLOCK :], 8, draws.shape[1])
        * _excess(-left[blocks * BLOCK :], 4, draws.shape[1])
        for blocks in range(-(-min(rank, len(left)) // BLOCK) + 1)
    ]
    return BLOCK * int(np.argmin(costs))


def _excess(logs: np.ndarray, power: int, size: int) -> float:
    """The power mean of `size` factors, of which those that are not given, or are less, are 1."""
    return (1 + np.expm1(power * logs[logs > 0]).sum() / size) ** (1 / power)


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
