"""Dispersed points that satisfy the constraints."""

import numpy as np

from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.feasible import Descent, descend
from coarea.reduction.cloud import Cloud
from coarea.reduction.probe import Probe


def find_starts(
    probe: Probe, cloud: Cloud, rigid: np.ndarray, tight: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Points on the `rigid` rows and near the `tight` ones, those from the cloud's core first."""
    attempts = []
    for count, spreads in ((64, [1.5, 1.5, 3.0, 6.0]), (256, [0.3, 3.0, 10.0, 30.0])):
        count = probe.affordable(count, count // 16)
        points = cloud.draw(rng, count, np.repeat(spreads, count)[::4])
        descent, usable = settle(probe, points, cloud.scale, rigid, tight)
        if usable.any():
            return descent.points[usable]
        attempts.append(descent)
    raise explain_failure(probe, Descent(*map(np.concatenate, zip(*attempts, strict=True))), rigid)


def settle(
    probe: Probe, points: np.ndarray, scale: np.ndarray, rigid: np.ndarray, tight: np.ndarray
) -> tuple[Descent, np.ndarray]:
    """Project points, and say which of them a chain can start from."""
    if len(tight):
        # A soft constraint need not be met: it may have no solution at all.
        near = descend(probe.linearise(np.union1d(rigid, tight)), points, scale, 60).points
        points = np.where(_has_density(probe, near)[:, None], near, points)
    descent = descend(probe.linearise(rigid), points, scale)
    return descent, descent.feasible & _has_density(probe, descent.points)


def explain_failure(probe: Probe, descent: Descent, rigid: np.ndarray) -> Exception:
    density = probe.density
    if descent.feasible.any():
        names = ", ".join(dict.fromkeys(repr(c.name) for c in density.constraints))
        return (InfeasibleError if len(rigid) else ModelError)(
            f"The density is zero or NaN at every point found that satisfies {names} "
            "(residual 0). Declare the parameters' bounds, or pass `init`."
        )
    misses = np.nan_to_num(np.abs(descent.residuals), nan=np.inf)
    best = np.argmin(misses.max(axis=1))
    unmet = np.flatnonzero(~(np.abs(descent.distances[best]) < 1e-6))
    listed = ", ".join(
        f"{density.row_label(rigid[row])!r} by {misses[best, row]:.3g}" for row in unmet[:8]
    )
    return InfeasibleError(
        f"No feasible point was found from {len(misses)} starts. The smallest residual reached "
        f"is {misses[best].max():.3g}, missing {listed}{' and more' if len(unmet) > 8 else ''}. "
        "Check that the values are within reach of the parameters' bounds and agree with each "
        "other; or give the constraint a `scale`; or pass `init` if you know a solution."
    )


def _has_density(probe: Probe, points: np.ndarray) -> np.ndarray:
    density = probe.density
    gaps, jacobians, scales = probe.rows(points)
    soft = density.rows_where([c.is_soft for c in density.constraints])
    return (
        np.isfinite(probe.log_density(points)[0])
        & np.isfinite(gaps + jacobians.sum(axis=2)).all(axis=1)
        & (scales[:, soft] > 0).all(axis=1)
    )
