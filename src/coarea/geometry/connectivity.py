"""Group points by walking between them along a level set."""

from collections.abc import Callable

import numpy as np

from coarea.geometry.feasible import Linearise, descend, equilibrate, pseudo_solve

LogDensity = Callable[[np.ndarray], np.ndarray]

_MAX_STEPS = 40
_ATTEMPTS_PER_ROUND = 3
_IDLE_ROUNDS = 2


def connect(
    linearise: Linearise,
    log_density: LogDensity,
    points: np.ndarray,
    scale: np.ndarray,
    valley: float,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """For each point, the index of the highest point that it was shown to be connected to.

    Points with equal `groups` count as connected already. A group joins only one higher group
    at a time, on a path that stays within `valley` of its peak, so low points bridge nothing.
    A walk may fail on a connected set; it never succeeds across a gap.
    """
    count = len(points)
    heights = log_density(points)
    order = np.argsort(-heights, kind="stable")
    standing = np.argsort(order)
    peaks = np.arange(count)
    if groups is not None:
        peaks = order[np.argmax(groups[order] == groups[:, None], axis=1)]
    whitened = (points - points[0]) / scale
    squares = np.sum(whitened**2, axis=1)
    untried = squares[:, None] + squares - 2 * whitened @ whitened.T
    on_corner = _on_corner(linearise, points, scale)
    untried[:, on_corner] = np.inf
    idle = 0
    while idle < _IDLE_ROUNDS:
        untried[on_corner & (peaks != np.arange(count))] = np.inf
        floors = np.maximum(heights[peaks] - valley, -1e300)
        allowed = (standing[peaks] < standing[peaks][:, None]) & (heights >= floors[:, None])
        distances = np.where(allowed & (heights >= floors)[:, None], untried, np.inf)
        pairs = np.hstack(
            [np.zeros((2, 0), int)]
            + [
                _nearest_pairs(distances, np.flatnonzero(peaks == peak), 1 + 2 * idle)
                for peak in np.unique(peaks)
            ]
        )
        if not pairs.size:
            break
        origins, goals = pairs
        untried[origins, goals] = np.inf
        arrived = _walk(
            linearise, log_density, points[origins], points[goals], scale, floors[origins]
        )
        joins = np.arange(count)
        joins[peaks[origins[arrived]]] = peaks[goals[arrived]]
        while not np.array_equal(joins[peaks], peaks):
            peaks = joins[peaks]
        idle = 0 if arrived.any() else idle + 1
    return peaks


def _on_corner(linearise: Linearise, points: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Such a point can be reached from two faces, but does not connect them."""
    nudge = 1e-6 * scale * np.sin(np.arange(1.0, len(scale) + 1))
    sides = (equilibrate(linearise(points + sign * nudge)[1] * scale)[0] for sign in (1, -1))
    return ~_keeps_orientation(*map(np.nan_to_num, sides))


def _nearest_pairs(distances: np.ndarray, members: np.ndarray, effort: int) -> np.ndarray:
    block = distances[members]
    count = min(effort * min(len(members), _ATTEMPTS_PER_ROUND), block.size - 1)
    nearest = np.argpartition(block, count, axis=None)[:count]
    rows, goals = np.unravel_index(nearest[np.isfinite(block.flat[nearest])], block.shape)
    return np.stack([members[rows], goals])


def _walk(
    linearise: Linearise,
    log_density: LogDensity,
    points: np.ndarray,
    goals: np.ndarray,
    scale: np.ndarray,
    floors: np.ndarray,
) -> np.ndarray:
    """Whether short projected steps straight towards each goal reach it."""

    def distance(points: np.ndarray, which: np.ndarray) -> np.ndarray:
        return np.linalg.norm((goals[which] - points) / scale, axis=1)

    points, active = points.copy(), np.arange(len(points))
    jacobians = linearise(points)[1] * scale
    remaining = distance(points, active)
    longest = np.maximum(remaining / 4, 0.5)
    reach = longest.copy()
    for _ in range(_MAX_STEPS):
        active = active[(remaining[active] > 1e-4) & (reach[active] > 1e-3 * remaining[active])]
        if not len(active):
            break
        rows, weights = equilibrate(jacobians[active])
        offsets = ((goals[active] - points[active]) / scale)[..., None]
        step = (offsets - pseudo_solve(rows, rows @ offsets))[..., 0]
        length = np.minimum(np.linalg.norm(step, axis=1), reach[active])
        step *= (length / np.maximum(np.linalg.norm(step, axis=1), 1e-300))[:, None]
        aim = points[active] + step * scale
        landed = descend(linearise, aim, scale, iterations=8, tolerance=1e-6)
        turned = np.nan_to_num(landed.jacobians * scale * weights[..., None])
        # On a smooth stretch the chord is normal to the mean gradient; across a jump it is not.
        chord = ((landed.points - points[active]) / scale)[..., None]
        jump = np.abs((rows + turned) @ chord).max(axis=(1, 2), initial=0) / 2
        good = (
            landed.feasible
            & (np.linalg.norm((landed.points - aim) / scale, axis=1) <= length + 1e-5)
            & (distance(landed.points, active) < remaining[active])
            & (log_density(landed.points) >= floors[active])
            & (jump <= 0.02 * np.minimum(length, 2.0) + 1e-5)
            & _keeps_orientation(rows, turned)
        )
        # On a corner the gradient may be halfway between the faces', so the turn looks mild.
        turning = np.flatnonzero(good & ~_is_aligned(rows, turned, 0.85))
        if len(turning):
            good[turning] = ~_on_corner(linearise, landed.points[turning], scale)
        moved = active[good]
        points[moved], jacobians[moved] = landed.points[good], landed.jacobians[good] * scale
        remaining[moved] = distance(points[moved], moved)
        reach[active] = np.where(good, np.minimum(2 * length, longest[active]), length / 3)
        reach[moved] = np.maximum(reach[moved], np.minimum(length[good] * 4, 0.1))
    return remaining <= 1e-4


def _keeps_orientation(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A gap or a singular point turns the normals over, and a corner turns them sharply."""
    m, n = before.shape[1:]
    if m <= n:
        change = (after - before) @ pseudo_solve(before, np.eye(m)[None], 1e-8)
    else:
        change = pseudo_solve(before, after - before, 1e-8)
    return _is_aligned(before, after, 0.45) & (np.linalg.slogdet(np.eye(min(m, n)) + change)[0] > 0)


def _is_aligned(before: np.ndarray, after: np.ndarray, cosine: float) -> np.ndarray:
    return np.all(np.sum(before * after, axis=2) >= cosine * np.linalg.norm(after, axis=2), axis=1)
