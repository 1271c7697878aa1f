"""Finish a climb to a maximum on a corner, where Newton's method stalls short of it.

BFGS with a weak Wolfe search converges there too (Lewis and Overton 2013). SciPy's stops at the
first corner, since its search demands that the slope shrinks.
"""

from collections.abc import Callable

import numpy as np

from coarea.geometry.feasible import Linearise, descend, equilibrate

Slope = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps points to an objective and its gradient, in units of the scale."""

_Charted = Callable[[np.ndarray], tuple[float, np.ndarray]]

_STEPS_PER_DIMENSION, _HALVINGS = 300, 50
_MAX_SIMPLEX = 4


def polish(
    slope: Slope, linearise: Linearise, point: np.ndarray, scale: np.ndarray, rank: int
) -> np.ndarray | None:
    """None if it does not settle. It works in a chart over the tangent space at `point`."""
    # If the set has a corner too, the normal of one face may miss the others, but their mean not.
    nudges = 0.1 * scale * np.random.default_rng(0).standard_normal((8, len(scale)))
    around = linearise(point + np.vstack([nudges, -nudges, 0 * scale]))[1] * scale
    rows, _ = equilibrate(np.nanmean(around, axis=0, keepdims=True))
    normals, tangents = np.split(np.linalg.svd(rows[0])[2], [rank])

    def locate(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """The point, the Jacobian there, and whether it is on the set."""
        start = point + offset @ tangents * scale

        def across(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            residuals, jacobians = linearise(start + heights @ normals * scale)
            return residuals, jacobians * scale @ normals.T

        landed = descend(across, np.zeros((1, len(normals))), np.ones(len(normals)), 30, 1e-14)
        found = start + landed.points @ normals * scale
        return found, linearise(found)[1][0] * scale, bool(landed.feasible.all())

    def charted(offset: np.ndarray) -> tuple[float, np.ndarray]:
        found, jacobian, is_on_set = locate(offset)
        (value,), (gradient,) = slope(found)
        if not (is_on_set and np.isfinite(value + gradient.sum() + jacobian.sum())):
            return -np.inf, np.zeros_like(offset)
        multipliers = np.linalg.lstsq(normals @ jacobian.T, normals @ gradient)[0]
        return value, tangents @ (gradient - multipliers @ jacobian)

    offset = _maximise(charted, len(tangents))
    return None if offset is None else locate(offset)[0][0]


def _maximise(function: _Charted, size: int) -> np.ndarray | None:
    """The start is a little off the corner, on which a gradient may belong to no side."""
    here, inverse = 1e-3 * np.sin(np.arange(1.0, size + 1)), np.eye(size)
    value, gradient = function(here)
    for _ in range(_STEPS_PER_DIMENSION * size):
        direction = inverse @ gradient
        rate, short, long, length = gradient @ direction, 0.0, np.inf, 1.0
        is_walled = False
        for _ in range(_HALVINGS):
            higher, turned = function(here + length * direction)
            if not higher > value:
                long, is_walled = length, higher == -np.inf
            elif turned @ direction > 0.5 * rate:
                short = length
            else:
                break
            length = min((short + long) / 2, 2 * length)
        else:  # Rounding hides any further rise, or a wall stops it.
            return _along_wall(function, size) if is_walled else here + short * direction
        step, change = length * direction, gradient - turned
        pulled, curvature = inverse @ change, step @ change
        other = ((1 + change @ pulled / curvature) / 2 * step - pulled) / curvature
        inverse += np.stack([step, other], axis=1) @ np.stack([other, step])
        here, value, gradient = here + step, higher, turned
    return None


def _along_wall(function: _Charted, size: int) -> np.ndarray | None:
    """No gradient shows where a wall runs, and a search without one is good in few dimensions."""
    from scipy.optimize import minimize

    if size > _MAX_SIMPLEX:
        return None
    offset = np.zeros(size)
    for width in (1e-1, 1e-1, 1e-2, 1e-4):
        simplex = offset + width * np.eye(size + 1, size, -1)
        options = {"initial_simplex": simplex, "xatol": 1e-9, "fatol": 1e-12, "adaptive": True}
        offset = minimize(
            lambda x: -function(x)[0], offset, method="Nelder-Mead", options=options
        ).x
    return offset
