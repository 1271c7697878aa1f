"""Choose between lifting a soft constraint and leaving it as a penalty.

A penalty shortens every step in proportion to its stiffness, unless the metric can absorb it: so
what counts is how it bends. Lifting removes that at a fixed cost for each step. The thresholds
are about where the two break even on the problems of `benchmarks/lifting.py`.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from coarea.geometry.feasible import Linearise, descend
from coarea.geometry.ordering import MAX_DENSE
from coarea.geometry.rank import involved_columns
from coarea.geometry.sparse import Jacobians
from coarea.model.constraint import Constraint
from coarea.planning.components import Component
from coarea.planning.starts import Starts
from coarea.target.normals import NormalTerm

Method = Literal["auto", "manifold", "penalty"]

# A linear constraint is lifted at almost no cost.
_STIFF_IF_LINEAR = 1.5
# For m rows on n coordinates the threshold is this times √(mn), up to a sparse solver's.
_STIFF, _STIFF_IF_SPARSE = 3.0, 120.0
# With more rows than coordinates: the bend within the posterior, in scales. An unknown scale
# adds a funnel, so less of a bend is enough.
_BEND, _BEND_IF_FREE = 2.0, 0.3
# So few rows are cheap to lift, and worth it if they leave a ridge this much longer than wide.
_FEW_ROWS, _SHARP = 100, 100.0
# How many times longer than wide a ridge must be, for each gradient that a lifted step costs.
_THIN = 10.0
# A sparse solver costs about this many gradients, whatever the size.
_SPARSE_COST = 12
# A sum of this many coordinates can be tight without narrowing any one of them.
_LONG_SUM = 8
# With more rows than coordinates, a lifted step is dear. So NUTS must be seen to need this many
# gradients for an effective draw and a coordinate, and the Jacobian must be this small.
_SLOW, _TALL_ENTRIES = 20.0, 50_000


def dearness(term: NormalTerm) -> tuple[bool, ...]:
    """Cheap terms are lifted first, so that a dear one is not blamed for their ridge."""
    return (
        term.rows > term.coordinates,
        term.has_free_scale,
        _LONG_SUM * term.rows > term.coordinates,
    )


def may_be_tight(term: NormalTerm, starts: Starts, pilot: Callable[[], list[Component]]) -> bool:
    """Whether a normal term of the density is worth restating as a constraint, to be judged as one.

    Most are ordinary likelihoods, for which even a Jacobian would be a loss of time.
    """
    (m, n), gaussian = (term.rows, term.coordinates), starts.landscape.gaussian
    if m > n:
        if m * n > _TALL_ENTRIES or not (seen := pilot()):
            return False
        # Along a thin, curved ridge, pilots tune themselves to stretches and stay apart in them.
        if len(seen) > 2:
            return True
        # A lifted trajectory costs about 30 gradients, however short the written ones are.
        return any(
            x.steps > 30 and x.steps * x.autocorrelation_time > _SLOW * x.positions.shape[1]
            for x in seen
        )
    # Rough fits stop where they meet a ridge, and so lie as many widths apart as it is thin.
    thinness = np.max(np.ptp(gaussian.centres, axis=0) / gaussian.scale)
    if term.is_straight and not term.has_free_scale:
        return _LONG_SUM * m <= n or thinness > _THIN
    return thinness > _THIN * min(m, _SPARSE_COST)


def choose_lifted(starts: Starts, method: Method) -> tuple[bool, ...]:
    return tuple(
        constraint.is_soft
        and (_pays(starts, constraint) if method == "auto" else method == "manifold")
        for constraint in starts.landscape.density.constraints
    )


def shared_method(m: int, n: int) -> Method:
    """For runs of m rows on n coordinates at many scales, so that one program serves them all."""
    return "manifold" if m <= max(n, 50) else "auto"


def _pays(starts: Starts, constraint: Constraint) -> bool:
    landscape = starts.landscape
    rows = landscape.density.rows_of(constraint)
    m, n = len(rows), int(involved_columns(landscape.survey.jacobians[:, rows]).sum())
    is_linear = rows[0] in landscape.linear
    if m > n:
        if n and m <= _FEW_ROWS and _is_sharp_ridge(starts, rows):
            return True
        most = _BEND_IF_FREE if constraint.has_free_scale else _BEND
        can_lift = n > 0 and not is_linear and landscape.probe.size < MAX_DENSE
        return can_lift and _bend(starts, constraint, rows) > most
    # An unknown scale makes a funnel of a penalty, and so does a heavy tail.
    if constraint.has_free_scale or (constraint.has_heavy_tails and rows[0] in landscape.tight):
        return True
    _, jacobians, scales = landscape.probe.rows(starts.points[:16])
    slopes = jacobians[:, rows] * starts.scale / scales[:, rows, None]
    stiffness = _largest_singular_value(slopes)
    if is_linear:
        return stiffness > _STIFF_IF_LINEAR
    change = _largest_singular_value(slopes - slopes[np.arange(len(slopes)) - 1]) / np.sqrt(2)
    threshold = min(_STIFF * np.sqrt(m * n), _STIFF_IF_SPARSE)
    # Warm-up is slow to learn even a straight ridge, if it is very thin.
    return bool(np.sqrt(stiffness * np.clip(change, 1e-4 * stiffness, stiffness)) > threshold)


def _is_sharp_ridge(starts: Starts, rows: np.ndarray) -> bool:
    survey = starts.landscape.survey
    slopes = np.asarray(survey.jacobians[:, rows]) / np.abs(survey.scales[:, rows, None])
    values = np.linalg.svd(slopes[:, :, involved_columns(slopes)], compute_uv=False)
    largest, smallest = np.quantile(values, 0.75, axis=0)[[0, -1]]
    return bool(largest > _SHARP * max(smallest, 1.0))


def _largest_singular_value(jacobians: Jacobians) -> float:
    """Its median over the points, by power iteration."""
    vectors = np.tile(np.sin(np.arange(1.0, jacobians.shape[2] + 1)), (len(jacobians), 1))
    for _ in range(6):
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
        vectors = (jacobians * (jacobians @ vectors[..., None])).sum(axis=1)
    return float(np.median(np.sqrt(np.linalg.norm(vectors, axis=1))))


def _bend(starts: Starts, constraint: Constraint, rows: np.ndarray) -> float:
    """How many scales the fit departs from its linearisation, over a Laplace posterior."""
    landscape = starts.landscape
    linearise = landscape.probe.linearise(rows)
    points = starts.points[:8]
    scales = landscape.probe.rows(points)[2][:, rows]
    if constraint.has_free_scale:
        fit = descend(linearise, points, starts.scale, 20, sizes=np.median(scales, axis=0))
        scales = scales * np.sqrt(np.mean((fit.residuals / scales) ** 2, axis=1, keepdims=True))
        scales = np.tile(scales[np.nanargmin(scales.sum(axis=1))], (len(points), 1))
        points = _modes(starts, linearise, points, scales[0])
    misfits = np.nan_to_num(np.linalg.norm(linearise(points)[0], axis=1), nan=np.inf)
    good = np.flatnonzero(misfits <= 2 * misfits.min() + np.linalg.norm(scales, axis=1).min())
    good = np.resize(good, landscape.probe.affordable(32, 4))
    points, scales = points[good], scales[good]
    residuals, jacobians = linearise(points)
    slopes = np.asarray(jacobians) * starts.scale / scales[..., None]
    _, values, axes = np.linalg.svd(np.nan_to_num(slopes, posinf=0, neginf=0), full_matrices=False)
    noise = landscape.rng.standard_normal(values.shape) / np.hypot(1, values)
    offsets = (noise[:, None] @ axes)[:, 0] * starts.scale
    ahead, behind = (linearise(points + sign * offsets)[0] for sign in (1, -1))
    bends = np.linalg.norm(((ahead + behind) / 2 - residuals) / scales, axis=1)
    return float(np.median(np.nan_to_num(bends, nan=np.inf)))


def _modes(
    starts: Starts, linearise: Linearise, points: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Least squares with the Gaussian as a prior, or a fit would run along a ridge to its end."""
    centre = np.median(starts.landscape.gaussian.centres, axis=0)

    def with_prior(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, jacobians = linearise(points)
        identity = np.tile(np.eye(len(centre)), (len(points), 1, 1))
        return np.hstack([residuals, points - centre]), np.hstack([np.asarray(jacobians), identity])

    sizes = np.append(scales, starts.scale)
    return descend(with_prior, points, starts.scale, 40, sizes=sizes).points
