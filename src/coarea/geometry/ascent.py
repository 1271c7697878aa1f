"""Climb to local maxima on a level set, from many points at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coarea.geometry.feasible import Linearise, descend

_MAX_ITERATIONS = 300


class Expansion(NamedTuple):
    """An objective to second order along the set, in units of the scale."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    """Minus the Lagrangian's Hessian on the tangent space, plus the identity across it."""


class Ascent(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    decrements: np.ndarray
    """Twice what one more Newton step would gain."""
    is_stopped: np.ndarray
    """Or it only creeps, as along a corner."""


def ascend(
    expand: Callable[[np.ndarray], Expansion],
    linearise: Linearise,
    points: np.ndarray,
    scale: np.ndarray,
) -> Ascent:
    """Newton's method in a trust region, back on the set after every step.

    Curvatures count by their size, so a step leaves a saddle as fast as it nears a maximum.
    """
    points, here = points.copy(), expand(points)
    radius, decrements = np.ones(len(points)), np.full(len(points), np.inf)
    active = np.flatnonzero(_is_finite(here))
    earlier = here.value.copy()
    for iteration in range(_MAX_ITERATIONS):
        if iteration == _MAX_ITERATIONS // 2:
            earlier = here.value.copy()
        if not len(active):
            break
        curvatures, axes = np.linalg.eigh(here.curvature[active])
        slopes = (here.gradient[active, None] @ axes)[:, 0]
        curvatures = np.abs(curvatures) + 1e-300
        # Each axis is cut to the radius on its own: a flat one must not hold back the others.
        limit = radius[active, None]
        along = slopes / np.maximum(curvatures, 1e-14 * curvatures.max(axis=1, keepdims=True))
        decrements[active] = np.sum(slopes * along, axis=1)
        along = np.clip(along, -limit, limit)
        aims = points[active] + (axes @ along[..., None])[..., 0] * scale
        landed = descend(linearise, aims, scale, iterations=30)
        there = expand(landed.points)

        gain = there.value - here.value[active]
        rounding = 1e-14 * (1 + np.abs(here.value[active]))
        is_better = landed.feasible & _is_finite(there) & (gain > -rounding)
        moved = active[is_better]
        points[moved] = landed.points[is_better]
        for old, new in zip(here, there, strict=True):
            old[moved] = new[is_better]
        length = np.abs(along).max(axis=1)
        went_well = is_better & (gain > 0.1 * np.sum(slopes * along, axis=1))
        radius[active] = np.where(went_well, np.maximum(radius[active], 2 * length), length / 3)
        active = active[(decrements[active] > rounding) & (radius[active] > 1e-12)]
    is_rising = np.isin(np.arange(len(points)), active) & (here.value > earlier + 1)
    is_stopped = _is_finite(here) & ~is_rising
    return Ascent(points, here.value, decrements, is_stopped)


def _is_finite(expansion: Expansion) -> np.ndarray:
    return np.isfinite(
        expansion.value + expansion.gradient.sum(1) + expansion.curvature.sum((1, 2))
    )
