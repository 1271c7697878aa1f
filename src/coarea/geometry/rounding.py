"""Fit a Gaussian to a density on a polytope, so that the polytope is round in its coordinates.

Newton's method finds the analytic centre, with the density as one more term beside the walls'
barriers. Expectation propagation then fits each wall by moments, which the barriers do badly where
many walls lie close together (Braunstein, Muntoni and Pagnani 2017).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cholesky, qr, solve_triangular

from coarea.geometry.polytope import Polytope

type Slope = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""The log density and its gradient at each of some points."""

_NEWTON_STEPS, _PROPAGATIONS = 100, 30
# No width grows by more than this factor in a step, and the axes are put back on the equations
# whenever one has changed by as much: rounding errors grow with it.
_GROWTH = 1e3
# Of a row, relative to its length. Below this it follows from the others.
_DEPENDENT = 1e-11
_NODES = (np.arange(100) + 0.5) / 100


class Rounding(NamedTuple):
    """x = centre + axes @ z meets the equations for any z, which is roughly standard normal."""

    centre: np.ndarray
    axes: np.ndarray

    @property
    def widths(self) -> np.ndarray:
        return np.linalg.norm(self.axes, axis=1)


def independent_rows(polytope: Polytope) -> tuple[np.ndarray, np.ndarray]:
    """Of the equations; and which variables these leave no freedom."""
    matrix = polytope.matrix.toarray()
    if not matrix.size:
        return np.zeros(0, int), np.zeros(matrix.shape[1], bool)
    for axis in (1, 0, 1):
        matrix /= np.maximum(np.linalg.norm(matrix, axis=axis, keepdims=True), 1e-300)
    basis, triangle, order = qr(matrix.T, pivoting=True)
    rank = np.sum(np.abs(np.diag(triangle)) > _DEPENDENT)
    return order[:rank], np.linalg.norm(basis[:, rank:], axis=1) < _DEPENDENT


def fit_rounding(
    polytope: Polytope, start: np.ndarray, slope: Slope, pushed: np.ndarray
) -> Rounding | None:
    """None if the density has no centre: it may be improper, or a funnel.

    The rows are independent, `start` is inside, and the density follows only `pushed` variables.
    """
    room = np.minimum(start - polytope.lower, polytope.upper - start)
    scale = np.where(polytope.is_walled, room, 1.0)
    null = qr((polytope.matrix.toarray() * scale).T)[0][:, len(polytope.right) :]
    fit = Rounding(start, scale[:, None] * null)
    curvatures, gain = np.zeros(len(pushed)), np.inf
    for _ in range(_NEWTON_STEPS):
        before, below, above = fit.widths, fit.centre - polytope.lower, polytope.upper - fit.centre
        stiffness = below**-2 + above**-2
        # Differences over a width, given the other variables, see through a corner.
        steps = 0.5 / np.sqrt((stiffness + before**-2)[pushed] + curvatures)
        gradient, hessian = _expansion(slope, fit.centre, steps, pushed)
        if not np.isfinite(hessian.sum() + gradient.sum()) or before.max() > 1e100:
            return None
        curvatures = np.abs(np.diag(hessian))
        fit = fit._replace(axes=_whitened(fit.axes, stiffness, hessian, pushed))
        if gain < 0.05 and np.abs(np.log(fit.widths / before)).max() < 1:
            fit = _propagated(polytope, fit, stiffness, gradient, hessian, pushed)
            fit = _on_equations(polytope, fit)
            return fit if _is_inside(polytope, fit.centre) else None
        force = (gradient + 1 / below - 1 / above) @ fit.axes
        centre, gain = _line_search(polytope, fit.centre, fit.axes @ force, slope)
        fit = fit._replace(centre=centre)
        if np.abs(np.log(fit.widths / scale)).max() > np.log(_GROWTH):
            fit, scale = _on_equations(polytope, fit), fit.widths
    return None


def _is_inside(polytope: Polytope, point: np.ndarray) -> bool:
    return bool(((polytope.lower < point) & (point < polytope.upper)).all())


def _expansion(
    slope: Slope, point: np.ndarray, steps: np.ndarray, pushed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient, and minus the Hessian among the pushed variables, by central differences."""
    offsets = np.zeros((len(pushed), len(point)))
    for share in 1, 1e-3, 1e-6:  # A wide step may overflow.
        offsets[np.arange(len(pushed)), pushed] = share * steps
        gradients = slope(point + np.vstack([-offsets, offsets, 0 * point]))[1]
        if np.isfinite(gradients).all():
            break
    hessian = np.subtract(*np.split(gradients[:-1, pushed], 2)) / (2 * share * steps[:, None])
    return gradients[-1], (hessian + hessian.T) / 2


def _whitened(
    axes: np.ndarray, stiffness: np.ndarray, hessian: np.ndarray, pushed: np.ndarray
) -> np.ndarray:
    """Axes of the same span in which the walls and the density together have a curvature of 1."""
    walls = axes * np.sqrt(stiffness)[:, None]
    precision = walls.T @ walls + axes[pushed].T @ hessian @ axes[pushed]
    precision.flat[:: len(precision) + 1] += _GROWTH**-2
    try:
        return solve_triangular(cholesky(precision, lower=True), axes.T, lower=True).T
    except LinAlgError:  # The density is not log-concave here.
        curvatures, directions = np.linalg.eigh(precision)
        return axes @ directions / np.sqrt(np.abs(curvatures) + _GROWTH**-2)


def _line_search(
    polytope: Polytope, point: np.ndarray, step: np.ndarray, slope: Slope
) -> tuple[np.ndarray, float]:
    """The highest point along a step, with the barriers, and how much higher it is."""
    room = np.where(step > 0, polytope.upper - point, point - polytope.lower)
    longest = min(0.99 / np.max(np.abs(step) / room), _GROWTH)
    lengths = np.append(longest * np.geomspace(1e-6, 1, 30), [min(longest, 1), 0])
    points = point + np.outer(lengths, step)
    rooms = np.hstack([points - polytope.lower, polytope.upper - points])
    heights = slope(points)[0] + np.log(rooms[:, np.isfinite(rooms[0])]).sum(axis=1)
    best = np.argmax(np.nan_to_num(heights, nan=-np.inf))
    return points[best], heights[best] - heights[-1]


def _on_equations(polytope: Polytope, fit: Rounding) -> Rounding:
    """The nearest fit that meets them, with each variable measured in its own width."""
    if not len(polytope.right):
        return fit
    widths = fit.widths[:, None]
    normals, triangle = qr(polytope.matrix.toarray().T * widths, mode="economic")
    misses = solve_triangular(triangle, polytope.matrix @ fit.centre - polytope.right, trans="T")
    centre = fit.centre - widths[:, 0] * (normals @ misses)
    axes = fit.axes - widths * (normals @ (normals.T @ (fit.axes / widths)))
    return Rounding(centre, axes)


def _propagated(
    polytope: Polytope,
    fit: Rounding,
    stiffness: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    pushed: np.ndarray,
) -> Rounding:
    """Each wall stands in as a Gaussian factor, with a `stiffness` and a `pull` at the centre."""
    centre, best, walled = fit.centre, fit, np.flatnonzero(polytope.is_walled)
    lower, upper = ((x - centre)[walled] for x in (polytope.lower, polytope.upper))
    pull, stiffness = np.zeros(len(centre)), stiffness.copy()
    pull[walled] = -1 / lower - 1 / upper
    for _ in range(_PROPAGATIONS):
        shift = fit.axes @ ((gradient + pull) @ fit.axes)
        means, variances = shift[walled], fit.widths[walled] ** 2
        best = Rounding(centre + shift, fit.axes) if _is_inside(polytope, centre + shift) else best
        # What the density and the other walls say of each variable.
        precision = np.maximum(1 / variances - stiffness[walled], 1e-8 / variances)
        tilt = means / variances - pull[walled]
        mean, variance = _truncated_moments(precision, tilt, lower, upper)
        change = np.append(np.log(variance / variances) / 2, (mean - means) / np.sqrt(variances))
        if not np.abs(change).max(initial=0) > 0.1 or not np.isfinite(change).all():
            break
        wanted = np.maximum(1 / variance - precision, 0)
        stiffness[walled] = (stiffness[walled] + wanted) / 2
        pull[walled] = (pull[walled] + mean * (wanted + precision) - tilt) / 2
        fit = fit._replace(axes=_whitened(fit.axes, stiffness, hessian, pushed))
    return best


def _truncated_moments(
    precision: np.ndarray, tilt: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of exp(tilt x - precision x² / 2) between limits. Closed forms cancel far in a tail."""
    peak = np.clip(tilt / precision, lower, upper)
    slope = tilt - precision * peak
    reach = 12 / (np.abs(slope) + 2.4 * np.sqrt(precision))
    first, last = np.maximum(lower - peak, -reach), np.minimum(upper - peak, reach)
    places = first + np.outer(_NODES, last - first)
    weights = np.exp(places * (slope - precision * places / 2))
    mean = np.average(places, 0, weights)
    return peak + mean, np.average((places - mean) ** 2, 0, weights)
