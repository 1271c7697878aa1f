"""Look for a witness that the constrained density has infinite mass.

A witness is a path on which the mass of successive decades does not fall. Paths lead to a bound,
to infinity along a coordinate or a level line, or into a crossing of the level set.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from coarea.errors import ImproperError
from coarea.geometry.feasible import descend
from coarea.geometry.rank import Rows, half_log_dets, involved_columns
from coarea.geometry.singular import Singularity, find_singularity
from coarea.geometry.sparse import row_norms
from coarea.planning.ridges import ridges
from coarea.planning.starts import Starts

# In log units: from 1e-13 to 1e-52 of a parameter's distance from its bound.
_DEPTHS = np.array([30.0, 60.0, 90.0, 120.0])
# In log units too: from 1e5 to 1e41 widths; and to 1e11, where other coordinates must keep pace.
_FAR, _FOLLOWED = (np.log(10.0) * (5 + np.arange(4) * decades) for decades in (12, 2))
# Hyperparameters come first, and few models have more.
_MAX_CANDIDATES = 24
# Slopes are exact up to rounding, so a proper power law can be this close to the limit.
_SLOPE_TOLERANCE = 1e-8
# Beyond this size a log density looks level, because rounding hides its changes.
_SWAMPED = 1e12
# In nats below the mass. No chain of a feasible length would come upon a tail that lies so low.
_OUT_OF_REACH = 30.0

ExtraTerm = Callable[[np.ndarray], np.ndarray]


class Witness(NamedTuple):
    error: ImproperError
    subject: str
    """The parameter's element, or the constraint, that the path belongs to."""
    cause: Literal["tilt", "runaway", "ridge", "node", "distant"]
    """The last is a runaway too far below the mass for a chain to find."""


class Propriety:
    """Its methods stray into overflow and NaN: call them under `numpy.errstate`."""

    def __init__(self, starts: Starts, rows: Rows, surface_term: ExtraTerm | None) -> None:
        self._starts, self._rank, self._surface_term = starts, rows.rank, surface_term
        self._kept = np.array(rows.kept, int)
        self._landscape = starts.landscape
        self._probe, self._rigid = self._landscape.probe, self._landscape.rigid
        density = self._landscape.density
        self._layout = density.layout
        self._can_go_far = not density.has_open_loop

    def witness(self, allows_ridges: bool = False) -> Witness | None:
        """The first that is found, and a distant one only if there is no other."""
        searches = [self._at_bounds(), self._at_infinity()] * self._can_go_far + [self._at_node()]
        distant = None
        for witness in chain(*searches, () if allows_ridges else self._along_ridges()):
            if witness.cause != "distant":
                return witness
            distant = witness
        return distant

    def singularity(self) -> Singularity | None:
        starts, linearise = self._starts, self._probe.linearise(self._rigid)
        if not self._rank:
            return None
        rng = self._landscape.rng
        return find_singularity(linearise, starts.points, starts.scale, self._rank, rng)

    def funnel_scales(self) -> set[str]:
        """The parameters that squeeze others as they approach a bound."""
        return {
            self._layout.label(index).partition("[")[0]
            for index in self._candidates(self._layout.bounded & self._can_go_far)
            for direction in (-1, 1)
            if any(rates.any() for _, rates in self._funnels(index, direction))
        }

    def _candidates(self, eligible: np.ndarray) -> np.ndarray:
        """Those with no prior, and then those of small parameters, as hyperparameters are."""
        sizes = self._layout.per_coordinate([np.prod(p.free_shape) for p in self._layout])
        order = np.lexsort([sizes, ~self._landscape.gaussian.loose])
        return order[eligible[order]][: self._probe.affordable(_MAX_CANDIDATES, 4)]

    def _at_bounds(self) -> Iterator[Witness]:
        """Send one bounded coordinate to its bound, and with it the effects that it scales."""
        for index in self._candidates(self._layout.bounded):
            for direction in (-1, 1):
                for centre, rates in self._funnels(index, direction):
                    path = np.tile(centre, (len(_DEPTHS), 1))
                    # A start deep in the other tail must not shorten the way.
                    path[:, index] = direction * (max(direction * centre[index], 0) + _DEPTHS)
                    widths = self._starts.scale * np.exp(-np.outer(_DEPTHS, rates))
                    if self._diverges(path, index, widths, _DEPTHS):
                        untilted = self._log_mass(path, index, widths)
                        yield self._explain(path, index, not _is_level_or_rising(untilted, _DEPTHS))

    def _funnels(self, index: int, direction: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Points on which other coordinates may close in, and the rate at which each does."""
        base = self._starts.points[0]
        axis, scale = direction * (np.arange(len(base)) == index), self._starts.scale
        points = base + np.outer([0, 8, 8], axis) + np.outer([0, 0, 1], scale * (axis == 0))
        _, (shallow, deep, shifted) = self._probe.log_density(points)
        squeezed = (np.abs(deep) * scale > 100 * (1 + np.abs(shallow) * scale)) & (axis == 0)
        squeezed |= (np.abs(shifted - deep) * scale > 1e3) & (axis == 0)
        yield base, np.zeros(len(base))
        if not squeezed.any():
            return
        peak = points[1].copy()
        for _ in range(3):
            gradient = self._probe.log_density(peak[None])[1][0]
            peak += np.where(squeezed, gradient * scale / (deep - shifted), 0.0)
        for centre in (np.where(squeezed, 0.0, base), np.where(squeezed, peak, base)):
            # The coordinate may be a standard deviation or a variance.
            for rate in (1.0, 0.5):
                depths = np.array([6.0, 10.0, 14.0])
                spine = centre + np.outer(depths, axis)
                ray = spine + np.outer(np.exp(-rate * depths), scale * squeezed)
                drop = self._probe.log_density(spine)[0] - self._probe.log_density(ray)[0]
                if abs(drop[2] - drop[1]) < 1e-2 * (1 + abs(drop[1])):
                    yield centre, rate * squeezed

    def _at_infinity(self) -> Iterator[Witness]:
        """Send an unbounded coordinate far away, and let those with no prior follow on the set."""
        starts, unbounded = self._starts, ~self._layout.bounded
        loose = self._landscape.gaussian.loose & unbounded
        rows = np.union1d(self._rigid, self._landscape.soft)
        involved = involved_columns(self._landscape.survey.jacobians[:, rows])
        linearise = self._probe.linearise(rows)
        widths = np.tile(starts.scale, (4, 1))
        uninvolved = self._candidates(unbounded & ~involved)
        uninvolved = uninvolved[~self._plummets(uninvolved)]
        for index in [*uninvolved, *np.flatnonzero(loose & involved)[:2]]:
            depths = _FOLLOWED if involved[index] else _FAR
            free = 1e4 * starts.scale * loose * (np.arange(len(loose)) != index)
            for direction in (-1, 1):
                path = np.tile(starts.points[0], (len(depths), 1))
                path[:, index] += direction * starts.scale[index] * np.exp(depths)
                if involved[index]:
                    if not descend(linearise, path[:1], free, 25).feasible.all():
                        continue
                    path = descend(linearise, path, free).points
                if self._diverges(path, index, widths, depths, stretch=depths):
                    yield self._explain(path, index, is_tilt=False)

    def _plummets(self, indices: np.ndarray) -> np.ndarray:
        """Which coordinates lose a million nats on both sides, as most do. It saves their paths."""
        if not len(indices):
            return np.zeros(0, bool)
        axes = (indices[:, None] == np.arange(self._layout.size)) * self._starts.scale
        points = self._starts.points[0] + np.vstack([1e5 * axes, -1e5 * axes, 0 * axes[:1]])
        heights = self._probe.log_density(points)[0]
        return (heights[:-1] < heights[-1] - 1e6).reshape(2, -1).all(axis=0)

    def _log_mass(self, path: np.ndarray, index: int, widths: np.ndarray) -> np.ndarray:
        """A lower bound, before the rigid rows: the other coordinates integrated over `widths`."""
        log_widths = np.log(np.delete(widths, index, axis=1)).sum(axis=1)
        return self._landscape.log_penalised(path, self._rigid) + log_widths

    def _diverges(
        self,
        path: np.ndarray,
        index: int,
        widths: np.ndarray,
        depths: np.ndarray,
        stretch: np.ndarray | float = 0.0,
    ) -> bool:
        log_mass = self._log_mass(path, index, widths) + stretch
        if self._rank and np.isfinite(log_mass).all():
            others = np.arange(path.shape[1]) != index
            residuals, jacobians = self._probe.linearise(self._kept)(path)
            rounding = 1e-13 * (abs(jacobians) @ (np.abs(path) * others)[..., None])[..., 0]
            jacobians = jacobians * (widths * others)[:, None]
            if not (np.abs(residuals) <= 1e-9 * row_norms(jacobians) + rounding).all():
                return False
            log_mass -= half_log_dets(jacobians, self._rank)
        if not (
            _is_level_or_rising(log_mass, depths) and self._is_resolved(path[0], index, widths[0])
        ):
            return False
        if self._surface_term is None:
            return True
        return _is_level_or_rising(log_mass + self._surface_term(path), depths)

    def _is_resolved(self, point: np.ndarray, index: int, widths: np.ndarray) -> bool:
        """Whether the density there is the model's, and not what is left of a cancellation.

        That would jump when the other coordinates change in their last digits.
        """
        sizes = np.minimum(1e-13 * np.abs(point), 1e-6 * widths) * (np.arange(len(point)) != index)
        nudges = np.outer(np.arange(8), sizes * np.cos(np.arange(len(point))))
        heights = self._probe.log_density(point + nudges)[0]
        return bool(np.ptp(heights) < 1e-2)

    def _along_ridges(self) -> Iterator[Witness]:
        widths = self._landscape.gaussian.scale
        for direction in ridges(self._starts)[:1]:
            shares = np.abs(direction) / widths
            moved = self._layout.slices.items()
            names = [x for x, at in moved if shares[at].max(initial=0) > 1e-6 * shares.max()]
            message = (
                f"Nothing confines {' and '.join(map(repr, names))}: the density stays the same "
                "along a line that moves them together, so the posterior is improper. Give one of "
                "them a proper prior, or fix their level with a constraint."
            )
            yield Witness(ImproperError(message, names), names[0], "ridge")

    def _at_node(self) -> Iterator[Witness]:
        """On a curve, ∫ ds / √det G diverges at any singular point, unless the density vanishes."""
        singularity = self.singularity()
        if singularity is None or not singularity.is_curve_like:
            return
        path = singularity.path[3:]
        strides = np.linalg.norm(np.diff(path, axis=0) / self._starts.scale, axis=1)
        log_density = self._landscape.log_penalised(path, self._rigid)
        if self._surface_term is not None:
            log_density += self._surface_term(path)
        log_mass = (log_density - singularity.half_log_dets[3:])[1:] + np.log(strides)
        if not (np.diff(log_mass) / -np.diff(np.log(strides)) > -0.02)[-5:].all():
            return
        density, row = self._landscape.density, self._rigid[singularity.row]
        message = (
            f"The level set of {density.row_label(row)!r} has a singular point, where it crosses "
            "itself or forms a cusp. The conditional density grows there like 1 / distance or "
            "faster, so it is improper. Use measure='surface', give the constraint a `scale`, or "
            "change its value."
        )
        names = density.names_of(row)
        yield Witness(ImproperError(message, names), names[0], "node")

    def _explain(self, path: np.ndarray, index: int, is_tilt: bool) -> Witness:
        label = self._layout.label(index)
        name = label.partition("[")[0]
        if is_tilt:
            message = (
                f"Conditioning tilts the prior of {label!r} by a power that is not integrable at "
                "its bound, so the posterior is improper. To leave that prior as written, pass "
                f"keep=({name!r},) to `constrain`."
            )
            return Witness(ImproperError(message, [name]), label, "tilt")
        # The other coordinates may find a better place out there than the one that the path holds.
        tails = self._starts.points.copy()
        tails[:, index] = path[0, index]
        top, tail = (
            self._landscape.log_penalised(x, self._rigid).max()
            for x in (self._starts.points, np.vstack([path[:1], tails]))
        )
        if top - tail > _OUT_OF_REACH and not self._landscape.gaussian.loose[index]:
            message = (
                f"The posterior is improper: the density levels off as {label!r} runs away. That "
                f"plateau lies {top - tail:,.0f} nats below the mode, and the draws describe the "
                "mode alone. Give it a proper prior, or bounds."
            )
            return Witness(ImproperError(message, [name]), label, "distant")
        message = (
            f"Nothing confines {label!r}: the density does not fall as it runs away, so the "
            "posterior is improper. Give it a proper prior, or bounds."
        )
        return Witness(ImproperError(message, [name]), label, "runaway")


def _is_level_or_rising(log_mass: np.ndarray, depths: np.ndarray) -> bool:
    if np.abs(log_mass).max() > _SWAMPED:
        return False
    slopes = np.diff(log_mass) / np.diff(depths)
    return bool(
        np.isfinite(slopes).all() and slopes.min() > -_SLOPE_TOLERANCE and np.ptp(slopes) < 0.05
    )
