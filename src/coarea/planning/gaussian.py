"""Find where a model's mass lies and how wide it is, in whatever units it was written."""

from typing import NamedTuple

import numpy as np

from coarea.errors import SearchError
from coarea.geometry.sparse import Jacobians, matrices, typical
from coarea.planning.probe import Probe

# Independent fits from dispersed points, so that they may settle in different modes.
_FITS = 4
_PAIRS = 6
# A fit stops after the first count, or the second after it was last travelling, as towards 1e30.
_ITERATIONS, _ARRIVAL, _MAX_ITERATIONS = 50, 20, 250
# A coordinate that gets this large has run away. Its square must still be far from overflow.
_HUGE = 1e60
_MEDIAN_ABS_NORMAL = 0.6745
_MAX_FOLLOWED = 30


class Gaussian(NamedTuple):
    """A rough diagonal Gaussian approximation of the density before any constraint."""

    centres: np.ndarray
    scale: np.ndarray
    loose: np.ndarray
    """The coordinates that the density does not confine."""

    def draw(self, rng: np.random.Generator, count: int, spread: np.ndarray | float) -> np.ndarray:
        noise = rng.standard_normal((count, len(self.scale))) * np.reshape(spread, (-1, 1))
        return self.centres[np.arange(count) % len(self.centres)] + self.scale * noise


def fit_gaussian(
    probe: Probe, rng: np.random.Generator, hint: np.ndarray | None = None
) -> Gaussian:
    """Coordinates that only the constraints confine take their width from those."""
    first = Gaussian(
        _finite_points(probe, rng, hint), np.ones(probe.size), np.zeros(probe.size, bool)
    )
    gaussian = first
    for _ in range(4):
        gaussian, flat, runaway = _fit(probe, rng, _merged(gaussian, first, gaussian.loose))
        runaway |= _never_falls(probe, gaussian) & ~(gaussian.loose | flat)
        loose = gaussian.loose | flat | runaway
        if loose.sum() > gaussian.loose.sum():
            gaussian = _merged(first, gaussian, loose)
            gaussian = _size_by_constraints(probe, rng, gaussian) if probe.n_rows else gaussian
        # A runaway drags the others along, so those are fitted again with it held still.
        if loose.all() or not runaway.any():
            break
    return gaussian


def _never_falls(probe: Probe, gaussian: Gaussian) -> np.ndarray:
    """A Jacobian on a flat prior rises like a power, which seems to settle at any width."""
    density, size = probe.density, probe.size
    if not probe.n_rows or size > _MAX_FOLLOWED or density.traced_terms.has_open_loop:
        return np.zeros(size, bool)
    centre = gaussian.centres[0]
    leaps = np.diag(100 * (np.abs(centre) + gaussian.scale))
    heights = probe.log_density(centre + np.vstack([leaps, -leaps, np.zeros(size)]))[0]
    return (heights[:-1] > heights[-1]).reshape(2, size).any(axis=0) & ~density.layout.bounded


def _merged(if_loose: Gaussian, otherwise: Gaussian, loose: np.ndarray) -> Gaussian:
    centres = np.where(loose, if_loose.centres, otherwise.centres)
    return Gaussian(centres, np.where(loose, if_loose.scale, otherwise.scale), loose)


def _fit(
    probe: Probe, rng: np.random.Generator, start: Gaussian
) -> tuple[Gaussian, np.ndarray, np.ndarray]:
    """Damped Newton steps on the smoothed density, with a diagonal Hessian.

    Smoothing over the current width keeps a hierarchical model out of its funnel's neck.
    Also returns the coordinates that the density ignores, and those that it drives away.
    """
    centres, frozen = start.centres, start.loose
    scale, last_step = start.scale * np.ones_like(centres), np.zeros_like(centres)
    widest = _widest(probe)
    reach, flat = scale.copy(), np.ones(probe.size, bool)
    streak, earlier, last = np.zeros_like(scale), centres, _ITERATIONS
    for iteration in range(_MAX_ITERATIONS):
        offsets = scale * rng.standard_normal((_PAIRS, *centres.shape))
        points = np.stack([centres + offsets, centres - offsets])
        log_density, gradients = probe.log_density(points.reshape(-1, probe.size))
        finite = np.isfinite(log_density).reshape(points.shape[:-1])
        usable = finite.all(axis=0)
        ahead, behind = gradients.reshape(points.shape) * scale * ~frozen
        slope = _median((ahead + behind) / 2, usable)
        stiffness = _median(np.abs(ahead - behind) / 2, usable) / _MEDIAN_ABS_NORMAL
        level = (slope == 0) & (stiffness == 0)
        flat &= level.all(axis=0)

        newton = scale * slope / np.maximum(stiffness, 1e-12)
        reach *= np.where(newton * last_step < 0, 0.3, np.where(np.abs(newton) > reach, 3.0, 1.0))
        reach = np.maximum(reach, 0.1 * scale)
        last_step = np.clip(0.7 * newton, -reach, reach)
        # Against a region with no density, back away from it; with no room at all, shrink.
        cramped, room = usable.mean(axis=0)[:, None] < 0.5, finite.mean(axis=(0, 1))[:, None]
        retreat = np.sum((points - centres) * finite[..., None], axis=(0, 1)) / _PAIRS
        moved = centres + np.where(cramped, 0.5 * retreat * ~frozen, last_step)
        inside = np.isfinite(probe.log_density(moved)[0])[:, None]
        centres, reach = np.where(inside, moved, centres), np.where(inside, reach, 0.3 * reach)
        # A width that keeps growing is off by many decades, and may grow faster.
        fastest = np.where(streak < 8, 4.0, 100.0)
        growth = np.where(level, 1.0, np.clip(np.maximum(stiffness, 1e-12) ** -0.5, 0.05, fastest))
        growth = np.where(cramped, np.where(room < 0.4, 0.3, np.minimum(growth, 0.5)), growth)
        growth = np.where(frozen, 1.0, np.minimum(growth, widest / scale))
        scale, streak = scale * growth, (streak + 1) * (growth >= 4)
        # Far from a tiny value, a width that fitted it would be lost in the centre's rounding.
        scale = np.maximum(scale, 1e-14 * np.abs(centres))
        is_gone = np.abs(centres) + scale > _HUGE
        settled = (np.abs(np.log(growth)) < 0.7) & (np.abs(newton) < 2 * scale) & ~cramped
        if settled.mean(axis=0).min() >= 0.5 and settled.mean() >= 0.9:
            break
        if iteration % 10 == 0:
            # A log or a logit soon arrives anywhere, unless it is sliding down a funnel's neck.
            is_sliding = (np.abs(centres - earlier) * probe.density.layout.bounded > 1).any(axis=1)
            is_far = ((np.abs(newton) > 30 * scale) | (streak > 1)) & (scale < widest)
            if ((is_far & ~is_sliding[:, None]).mean(axis=0) >= 0.5).any():
                last = max(last, iteration + _ARRIVAL)
            earlier = centres
        if is_gone.mean(axis=0).max() >= 0.5 or iteration >= last:
            break
    # Those that follow a runaway may seem settled, and are on their way too.
    is_gone |= is_gone.any() & (np.abs(centres) + scale > _HUGE ** (1 / 3))
    escaping = (np.abs(newton) > 30 * scale) | is_gone | (room == 0)
    runaway = escaping.mean(axis=0) >= 0.5
    return (
        Gaussian(centres, np.exp(np.median(np.log(scale), axis=0)), frozen),
        flat,
        runaway & ~flat,
    )


def _widest(probe: Probe) -> np.ndarray:
    """A log or a logit has no units, and overflows if it is spread widely."""
    layout = probe.density.layout
    return layout.per_coordinate([4.0 if p.bounded and p.elementwise else np.inf for p in layout])


def _median(pairs: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Over the usable pairs of each fit; zero where there is none."""
    ordered = np.sort(np.where(usable[..., None], pairs, np.inf), axis=0)
    count, fits = usable.sum(axis=0), np.arange(usable.shape[1])
    middle = (ordered[(count - 1) // 2, fits] + ordered[count // 2, fits]) / 2
    return np.where(np.isfinite(middle), middle, 0.0)


def _finite_points(probe: Probe, rng: np.random.Generator, hint: np.ndarray | None) -> np.ndarray:
    """One point with a finite density for each fit, from ever less likely magnitudes."""
    for exponent in (0, -1, 1, -2, 2, -3, 3, -5, 5, -7, 7, -9, 9, -12, 12):
        points = 10.0**exponent * rng.uniform(-2, 2, (16 * _FITS, probe.size))
        points[8 * _FITS :] = np.abs(points[8 * _FITS :]) * np.resize([1, -1], (8 * _FITS, 1))
        if hint is not None:
            points = np.vstack([points, hint])
        found = points[np.isfinite(probe.log_density(points)[0])]
        if len(found):
            return found[np.arange(_FITS) % len(found)]
    terms, _ = probe.density.log_terms(rng.uniform(-2, 2, probe.size))  # type: ignore[arg-type]
    faults = {name: float(x) for name, x in terms.items() if not np.isfinite(x)}
    cause = ", ".join(f"{name!r} is {x}" for name, x in faults.items()) or "its gradient is not"
    raise SearchError(
        f"The log density is not finite at any point tried: {cause}. "
        "Look for NaN in the data, data outside a distribution's support, and bounds that are "
        "not declared; or pass `init`.",
        faults,
    )


def _size_by_constraints(probe: Probe, rng: np.random.Generator, gaussian: Gaussian) -> Gaussian:
    """Make each loose coordinate as wide as it takes to move each constraint to its value."""
    flat, count = gaussian.loose, probe.affordable(16, 3)
    centred = np.where(flat, 0.0, gaussian.centres)
    if np.isfinite(probe.log_density(centred)[0]).all():
        gaussian = gaussian._replace(centres=centred)
    gaussian = _with_slacks_placed(probe, rng, gaussian)
    residuals, _, scales = probe.rows(
        gaussian._replace(scale=gaussian.scale * ~flat).draw(rng, count, 1.0)
    )
    reference = np.nan_to_num(np.median(np.abs(residuals) + np.abs(scales), axis=0), posinf=0.0)
    reference = np.where(reference > 0, reference, np.inf)
    scale = np.where(flat, 1.0, gaussian.scale)
    for _ in range(30):
        _, jacobians, _ = probe.rows(gaussian._replace(scale=scale).draw(rng, count, 1.0))
        slopes = typical(jacobians)
        # Too wide is the safer error, since the spread of the starting points corrects it.
        effect = _least_in_columns(slopes * scale / reference[:, None])
        growth = np.where(
            np.isfinite(slopes.sum(axis=1)[0]), np.clip(effect**-0.4, 1e-3, 30.0), 1.0
        )
        growth = np.where(flat, np.minimum(growth, _widest(probe) / scale), 1.0)
        scale = scale * growth
        if np.abs(np.log(growth)).max() < 0.4:
            break
    return gaussian._replace(scale=scale)


def _with_slacks_placed(probe: Probe, rng: np.random.Generator, gaussian: Gaussian) -> Gaussian:
    """Each slack with one limit gets the distance from it that its quantity has, in any units."""
    layout = probe.density.layout
    if not (
        is_slack := layout.per_coordinate([bool(p.slack_of) for p in layout]) & gaussian.loose
    ).any():
        return gaussian
    points = gaussian.draw(rng, probe.affordable(16, 3), 1.0)
    distances = np.median(np.abs(probe.rows(np.where(is_slack, -700.0, points))[0]), axis=0)
    near, far = (
        _least_in_columns(
            typical(probe.rows(np.where(is_slack, x, points))[1]) / distances[:, None]
        )
        for x in (0.0, 1.0)
    )
    is_placed = is_slack & (far > 2 * near) & (near > 0)
    return gaussian._replace(centres=np.where(is_placed, -np.log(near), gaussian.centres))


def _least_in_columns(jacobians: Jacobians) -> np.ndarray:
    """Of the entries that are not zero; 1 if there is none."""
    (matrix,) = matrices(jacobians)
    least = np.full(matrix.shape[1], np.inf)
    np.minimum.at(least, matrix.indices, np.where(matrix.data == 0, np.inf, matrix.data))
    return np.where(least == np.inf, 1.0, least)
