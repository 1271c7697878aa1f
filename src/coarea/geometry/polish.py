"""Finish a climb to a maximum on a corner, where Newton's method stalls short of it.

BFGS with a weak Wolfe search converges there too (Lewis and Overton 2013). SciPy's stops at the
first corner, since its search demands that the slope shrinks.
"""

from collections.abc import Callable

import numpy as np

from coarea.geometry.feasible import Linearise, descend, equilibrate

Slope = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps points to an objective and its gradient, in units of the scale."""

_STEPS_PER_DIMENSION, _HALVINGS, _PLANES = 300, 50, 8


def polish(
    slope: Slope, linearise: Linearise, point: np.ndarray, scale: np.ndarray, rank: int
) -> np.ndarray | None:
    """None if it does not settle."""
    for _ in range(_PLANES):
        plane = _TangentPlane(slope, linearise, point, scale, rank)
        offset, is_settled = _maximise(plane)
        if is_settled:
            return plane.locate(offset)[0][0]
        # It may only have come to the end of this plane.
        if not plane(offset)[0] > plane(0 * offset)[0]:
            break
        point = plane.locate(offset)[0][0]
    # No gradient shows where a wall runs, but in one dimension there is no way along it.
    return point if plane.size == 1 else None


class _TangentPlane:
    """The objective as a function of the offset from a point, along its tangents."""

    def __init__(
        self, slope: Slope, linearise: Linearise, point: np.ndarray, scale: np.ndarray, rank: int
    ) -> None:
        self._slope, self._linearise, self._point, self._scale = slope, linearise, point, scale
        # At a corner of the set, one face's normal may miss the other faces. Their mean does not.
        nudges = 0.1 * scale * np.random.default_rng(0).standard_normal((8, len(scale)))
        around = linearise(point + np.vstack([nudges, -nudges, 0 * scale]))[1] * scale
        rows, _ = equilibrate(np.nanmean(around, axis=0, keepdims=True))
        self._normals, self._tangents = np.split(np.linalg.svd(rows[0])[2], [rank])
        self.size = len(self._tangents)

    def __call__(self, offset: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient."""
        found, is_on_set = self.locate(offset)
        (value,), (gradient,) = self._slope(found)
        jacobian = self._linearise(found)[1][0] * self._scale
        if not (is_on_set and np.isfinite(value + gradient.sum() + jacobian.sum())):
            return -np.inf, np.zeros_like(offset)
        multipliers = np.linalg.lstsq(self._normals @ jacobian.T, self._normals @ gradient)[0]
        return value, self._tangents @ (gradient - multipliers @ jacobian)

    def locate(self, offset: np.ndarray) -> tuple[np.ndarray, bool]:
        """The point, as one row, and whether it is on the set."""
        start, moves = (
            self._point + offset @ self._tangents * self._scale,
            self._normals * self._scale,
        )

        def across(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            residuals, jacobians = self._linearise(start + heights @ moves)
            return residuals, jacobians @ moves.T

        landed = descend(across, np.zeros((1, len(moves))), np.ones(len(moves)), 30, 1e-14)
        return start + landed.points @ moves, bool(landed.feasible.all())


def _maximise(plane: _TangentPlane) -> tuple[np.ndarray, bool]:
    """The offset, and whether only rounding stopped the rise, and not a step or a wall."""
    # The start is a little off the corner, on which a gradient may belong to no side.
    here, inverse = 1e-3 * np.sin(np.arange(1.0, plane.size + 1)), np.eye(plane.size)
    value, gradient = plane(here)
    for _ in range(_STEPS_PER_DIMENSION * plane.size):
        direction = inverse @ gradient
        rate, short, long, length, drop = gradient @ direction, 0.0, np.inf, 1.0, 0.0
        for _ in range(_HALVINGS):
            higher, turned = plane(here + length * direction)
            if not higher > value:
                long, drop = length, value - higher
            elif turned @ direction > 0.5 * rate:
                short = length
            else:
                break
            length = min((short + long) / 2, 2 * length)
        else:
            return here + short * direction, bool(rate * short + drop < 1e-9 * (1 + abs(value)))
        step, change = length * direction, gradient - turned
        pulled, curvature = inverse @ change, step @ change
        other = ((1 + change @ pulled / curvature) / 2 * step - pulled) / curvature
        inverse += np.stack([step, other], axis=1) @ np.stack([other, step])
        here, value, gradient = here + step, higher, turned
    return here, False
