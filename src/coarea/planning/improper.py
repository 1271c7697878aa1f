"""Look for a power law that gives the constrained density infinite mass.

Each test follows a path along which the mass of successive decades can be computed, and
finds a fault only if that mass does not fall, at a rate that holds for all of them.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from coarea.errors import ImproperError
from coarea.geometry.feasible import descend
from coarea.geometry.rank import Rows, half_log_dets, involved_columns
from coarea.geometry.singular import Singularity, find_singularity
from coarea.geometry.sparse import row_norms
from coarea.planning.starts import Starts

# In log units: from 1e-13 to 1e-52 of a parameter's distance from its bound.
_DEPTHS = np.array([30.0, 60.0, 90.0, 120.0])
_MAX_CANDIDATES = 24
# Slopes are exact up to rounding, so a proper power law can be this close to the limit.
_SLOPE_TOLERANCE = 1e-8
# Beyond this size a log density looks level, because rounding hides its changes.
_SWAMPED = 1e12
# After a fall of this many nats, a level tail could never be reached.
_PLUMMET = 1e6

ExtraTerm = Callable[[np.ndarray], np.ndarray]


class Divergence(NamedTuple):
    quantity: str
    cause: Literal["tilt", "runaway", "node"]
    message: str

    @property
    def error(self) -> ImproperError:
        return ImproperError(self.message)


class Mass:
    def __init__(self, starts: Starts, rows: Rows, surface_term: ExtraTerm | None) -> None:
        self._starts, self._rank, self._surface_term = starts, rows.rank, surface_term
        self._kept = np.array(rows.kept, int)
        self._landscape = starts.landscape
        self._probe, self._rigid = self._landscape.probe, self._landscape.rigid
        density = self._landscape.density
        self._layout = density.layout
        self._can_go_far = not density.has_open_loop

    def divergence(self) -> Divergence | None:
        if not self._can_go_far:
            return self._at_node()
        return next(self._at_bounds(), None) or next(self._at_infinity(), None) or self._at_node()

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
        order = np.lexsort([sizes, ~self._landscape.cloud.loose])
        return order[eligible[order]][: self._probe.affordable(_MAX_CANDIDATES, 4)]

    def _at_bounds(self) -> Iterator[Divergence]:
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
                        yield self._explain(index, not _is_level_or_rising(untilted, _DEPTHS))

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

    def _at_infinity(self) -> Iterator[Divergence]:
        """Send an unbounded coordinate far away, and let those with no prior follow on the set."""
        starts, unbounded = self._starts, ~self._layout.bounded
        loose = self._landscape.cloud.loose & unbounded
        rows = np.union1d(self._rigid, self._landscape.soft)
        involved = involved_columns(self._landscape.survey.jacobians[:, rows])
        linearise = self._probe.linearise(rows)
        widths = np.tile(starts.scale, (4, 1))
        uninvolved = self._candidates(unbounded & ~involved)
        uninvolved = uninvolved[~self._plummets(uninvolved)]
        for index in [*uninvolved, *np.flatnonzero(loose & involved)[:2]]:
            # Rounding limits how far a point can be followed on the set.
            depths = np.log(10.0) * (5 + np.arange(4) * (2 if involved[index] else 12))
            free = 1e4 * starts.scale * loose * (np.arange(len(loose)) != index)
            for direction in (-1, 1):
                path = np.tile(starts.points[0], (len(depths), 1))
                path[:, index] += direction * starts.scale[index] * np.exp(depths)
                if involved[index]:
                    if not descend(linearise, path[:1], free, 25).feasible.all():
                        continue
                    path = descend(linearise, path, free).points
                if self._diverges(path, index, widths, depths, stretch=depths):
                    yield self._explain(index, is_tilt=False)

    def _plummets(self, indices: np.ndarray) -> np.ndarray:
        """Far out on both sides, as most do. Asking for all at once saves following each."""
        if not len(indices):
            return np.zeros(0, bool)
        axes = (indices[:, None] == np.arange(self._layout.size)) * self._starts.scale
        points = self._starts.points[0] + np.vstack([1e5 * axes, -1e5 * axes, 0 * axes[:1]])
        heights = self._probe.log_density(points)[0]
        return (heights[:-1] < heights[-1] - _PLUMMET).reshape(2, -1).all(axis=0)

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
            gaps, jacobians = self._probe.linearise(self._kept)(path)
            rounding = 1e-13 * (abs(jacobians) @ (np.abs(path) * others)[..., None])[..., 0]
            jacobians = jacobians * (widths * others)[:, None]
            if not (np.abs(gaps) <= 1e-9 * row_norms(jacobians) + rounding).all():
                return False
            log_mass -= half_log_dets(jacobians, self._rank)
        if not _is_level_or_rising(log_mass, depths):
            return False
        if self._surface_term is None:
            return True
        return _is_level_or_rising(log_mass + self._surface_term(path), depths)

    def _at_node(self) -> Divergence | None:
        """On a curve, ∫ ds / √det G diverges at any singular point, unless the density vanishes."""
        singularity = self.singularity()
        if singularity is None or not singularity.is_curve_like:
            return None
        path = singularity.path[3:]
        strides = np.linalg.norm(np.diff(path, axis=0) / self._starts.scale, axis=1)
        log_density = self._landscape.log_penalised(path, self._rigid)
        if self._surface_term is not None:
            log_density += self._surface_term(path)
        log_mass = (log_density - singularity.half_log_dets[3:])[1:] + np.log(strides)
        if not (np.diff(log_mass) / -np.diff(np.log(strides)) > -0.02)[-5:].all():
            return None
        name = self._landscape.density.row_label(self._rigid[singularity.row])
        return Divergence(
            name,
            "node",
            f"The level set of {name!r} has a singular point, where it crosses itself or forms a "
            "cusp. The conditional density grows there like 1 / distance or faster, so it is "
            "improper. Use measure='surface', give the constraint a `scale`, or change its value.",
        )

    def _explain(self, index: int, is_tilt: bool) -> Divergence:
        label = self._layout.label(index)
        name = label.partition("[")[0]
        if is_tilt:
            message = (
                f"Conditioning tilts the prior of {label!r} by a power that is not integrable at "
                "its bound, so the posterior is improper. To leave that prior as written, pass "
                f"keep=({name!r},) to `constrain`."
            )
        else:
            message = (
                f"Nothing confines {label!r}: the density does not fall as it runs away, so the "
                "posterior is improper. Give it a proper prior, or bounds."
            )
        return Divergence(label, "tilt" if is_tilt else "runaway", message)


def _is_level_or_rising(log_mass: np.ndarray, depths: np.ndarray) -> bool:
    if np.abs(log_mass).max() > _SWAMPED:
        return False
    slopes = np.diff(log_mass) / np.diff(depths)
    return bool(
        np.isfinite(slopes).all() and slopes.min() > -_SLOPE_TOLERANCE and np.ptp(slopes) < 0.05
    )
