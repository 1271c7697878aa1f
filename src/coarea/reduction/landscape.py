"""What can be learnt of a model before any sampler is compiled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.feasible import Descent, descend, equilibrate
from coarea.geometry.rank import Rows, choose_rows, row_sizes
from coarea.geometry.singular import degenerate_row
from coarea.geometry.sparse import are_finite, chosen
from coarea.reduction.cloud import Cloud, fit_cloud, refit_on_set
from coarea.reduction.density import Density
from coarea.reduction.probe import Probe
from coarea.reduction.rows import RowSurvey


class Landscape:
    """Where a model's mass lies, and which of its rows shape the level set.

    Its methods stray into overflow and NaN and discard them: call them under `numpy.errstate`.
    """

    def __init__(
        self, density: Density, rng: np.random.Generator, hint: np.ndarray | None = None
    ) -> None:
        self.density, self.rng = density, rng
        self.probe = Probe(density)
        self.cloud: Cloud = fit_cloud(self.probe, rng, hint)
        self.survey = RowSurvey(self.probe, self.cloud, rng)
        constraints = density.constraints
        self.rigid = self.varying_rows([not c.is_soft for c in constraints])
        self.soft = density.rows_where([c.is_soft for c in constraints])
        fixed = self.varying_rows([c.is_soft and not c.has_free_scale for c in constraints])
        self.tight = fixed[row_sizes(self.survey.jacobians)[fixed] > self.survey.scales[0, fixed]]
        self.binding = np.union1d(self.rigid, self.tight)

    @cached_property
    def linear(self) -> np.ndarray:
        """The rows that are provably linear in the coordinates."""
        return self.density.rows_where(list(map(self.density.is_linear, self.density.constraints)))

    def varying_rows(self, by_constraint: list[bool]) -> np.ndarray:
        rows = self.density.rows_where(by_constraint)
        return rows[self.survey.varies[rows]]

    def log_penalised(self, points: np.ndarray, ignored: np.ndarray) -> np.ndarray:
        """The log density with a normal penalty for each soft row that is not `ignored`."""
        rows = np.setdiff1d(self.soft, ignored)
        log_density = self.probe.log_density(points)[0]
        if len(rows):
            gaps, scales = (x[:, rows] for x in self.probe.rows(points)[::2])
            log_density = log_density - np.sum(0.5 * (gaps / scales) ** 2 + np.log(scales), axis=1)
        return np.where(np.isnan(log_density), -np.inf, log_density)

    def scatter(
        self, count: int, spreads: tuple[float, ...] = (1.5, 1.0, 3.0, 0.6, 2.0, 6.0, 0.2, 4.0)
    ) -> np.ndarray:
        """Points around the cloud, those from its core first."""
        count = self.probe.affordable(count, 8 if self.probe.is_sparse else count // 8)
        if self.probe.is_sparse:
            # Among thousands of coordinates, some lie far out at any spread.
            return self.cloud.draw(self.rng, count, np.resize(spreads, count) / 4)
        points = self.cloud.draw(self.rng, count, np.repeat(spreads, count)[:: len(spreads)])
        # Where no prior says how far to look, the last third looks over several decades.
        factors = 10 ** self.rng.uniform(-2, 4, (count // 3, 1))
        points[count - len(factors) :] *= np.where(self.cloud.loose, factors, 1.0)
        return points

    def settle(self, points: np.ndarray, scale: np.ndarray) -> tuple[Descent, np.ndarray]:
        """Project on the rigid rows and near the tight ones; say where a chain could start."""
        if len(self.tight):
            # A soft constraint need not be met: it may have no solution at all.
            both = self.binding
            sizes = row_sizes(self.survey.jacobians)[both] if len(both) > self.probe.size else None
            if sizes is not None and not len(self.rigid):
                sizes = self.survey.scales[0, both] * np.median(sizes / self.survey.scales[0, both])
            near = descend(self.probe.linearise(both), points, scale, 60, sizes=sizes).points
            points = np.where(self._has_density(near)[:, None], near, points)
        descent = descend(self.probe.linearise(self.rigid), points, scale)
        return descent, descent.feasible & self._has_density(descent.points)

    def find_starts(self, init: np.ndarray | None = None) -> "Starts":
        """`init` holds coordinates to start from, with NaN for those that are left open."""
        self.survey.require_constants_met()
        scale, given = self.cloud.scale, np.zeros((0, self.probe.size))
        if init is not None:
            is_open = np.isnan(init)
            points = np.where(is_open, self.cloud.draw(self.rng, len(init), 1.0), init)
            # The parameters that were left open give way first.
            yielding = np.where(is_open.any(axis=0) | ~is_open.any(), 1.0, 1e-4)
            descent, usable = self.settle(points, scale * yielding)
            if not usable.all():
                raise self._no_start(Descent(*(x[~usable] for x in descent)), "`init`")
            given = descent.points

        descent, usable = self.settle(self.scatter(64), scale)
        if usable.sum() < min(4, len(usable) // 2) and init is None:
            wider, also = self.settle(self.scatter(256, (0.3, 3.0, 10.0, 30.0)), scale)
            descent = Descent(*map(np.concatenate, zip(descent, wider, strict=True)))
            usable = np.append(usable, also)
            if not usable.any():
                raise self._no_start(descent, f"{len(usable)} starts")
        points = descent.points[usable]
        if init is None and self._is_far_off(points):
            points = np.vstack([self._refit(), points])
        points = np.vstack([given, points])
        narrow = _narrow(scale, points)
        if len(self.tight) > self.probe.size:
            # These all lead to one best fit, but leave room around it.
            narrow = np.maximum(narrow, self.penalised(scale, points, self.tight))
        if (narrow < 1e-3 * scale).any():
            descent, usable = self.settle(points, narrow)
            # A degenerate set looks narrow too, but shrinks again or is too thin to resolve.
            holds = np.ptp(descent.points, axis=0) > 0.1 * narrow
            rows = equilibrate(self.probe.rows(points[:8])[1] * narrow)[0]
            shares = abs(rows).sum(axis=1).max(axis=0)
            if usable.all() and (holds & (shares > 1e-9))[narrow < 1e-3 * scale].all():
                return Starts(self, descent.points, narrow, len(given))
            narrow = np.where(narrow < 1e-3 * scale, scale, narrow)
        return Starts(self, points, narrow, len(given))

    def _is_far_off(self, points: np.ndarray) -> bool:
        """Whether the way to the set has cost so much density that warm-up would be slow."""
        before, after = (self.probe.log_density(x)[0] for x in (self.cloud.centres, points[:8]))
        return (
            len(self.binding) > 0 and before.min() - np.median(after) > 1e3 + 10 * self.probe.size
        )

    def _refit(self) -> np.ndarray:
        """Starts from a cloud that is fitted on the set."""

        def project(points: np.ndarray, scale: np.ndarray) -> np.ndarray:
            return descend(self.probe.linearise(self.binding), points, scale, 8, 1e-3).points

        cloud = refit_on_set(self.probe, self.rng, self.cloud, project)
        descent, usable = self.settle(cloud.draw(self.rng, 8, 1.0), cloud.scale)
        return descent.points[usable]

    def penalised(self, scale: np.ndarray, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each width, narrowed by the penalties of these rows."""
        if not len(rows):
            return scale
        _, jacobians, scales = self.probe.rows(points[:8])
        precision = ((jacobians[:, rows] / scales[:, rows, None]) ** 2).sum(axis=1)
        return (scale**-2 + np.median(precision, axis=0)) ** -0.5

    def _has_density(self, points: np.ndarray) -> np.ndarray:
        return (
            np.isfinite(self.probe.log_density(points)[0])
            & self.probe.is_defined(points)
            & (self.probe.rows(points)[2][:, self.soft] > 0).all(axis=1)
        )

    def _no_start(self, descent: Descent, origin: str) -> Exception:
        density = self.density
        if descent.feasible.any():
            names = ", ".join(dict.fromkeys(repr(c.name) for c in density.constraints))
            return (InfeasibleError if len(self.rigid) else ModelError)(
                f"The density is zero or NaN at every point found from {origin} that satisfies "
                f"{names or 'the bounds'} (residual 0). Declare the parameters' bounds, or pass "
                "an `init` where the density is positive."
            )
        typical = np.median(np.abs(self.survey.gaps[:, self.rigid]), axis=0)
        misses = np.nan_to_num(np.abs(descent.residuals), nan=np.inf)
        best = np.argmin((misses / typical).max(axis=1))
        in_reach = (misses < 1e-9 * typical).all(axis=1)
        if in_reach.any() and (pinned := self.pinned(descent.points[in_reach])):
            return pinned
        unmet = np.flatnonzero(~(np.abs(descent.distances[best]) < 1e-6))
        listed = ", ".join(
            f"{density.row_label(self.rigid[row])!r} by {misses[best, row]:.3g}"
            for row in unmet[:8]
        )
        return InfeasibleError(
            f"No feasible point was found from {origin}. The smallest residual reached is "
            f"{misses[best].max():.3g}, missing {listed}{' and more' if len(unmet) > 8 else ''}. "
            "Check that the values are within reach of the parameters' bounds and agree with "
            "each other; or give the constraint a `scale`; or pass `init` if you know a solution."
        )

    def pinned(self, points: np.ndarray) -> InfeasibleError | None:
        """The error to raise if the search for a solution always ran into a bound."""
        layout = self.density.layout
        drift = np.abs(points - self.cloud.centres[0]).min(axis=0) * layout.bounded
        if drift.max() < 15:
            return None
        names = ", ".join(dict.fromkeys(repr(layout.label(i)) for i in np.flatnonzero(drift >= 15)))
        return InfeasibleError(
            f"The constraints hold only with {names} on the bound of its support, where the "
            "residual tends to 0 but no density is left. Fix it at that value in the model and "
            "drop the equation that pins it, or widen its bounds."
        )


@dataclass(frozen=True)
class Starts:
    """Points that satisfy the constraints."""

    landscape: Landscape
    points: np.ndarray
    scale: np.ndarray
    n_given: int
    """How many of the first points come from `init`."""

    def choose_rows(self, candidates: np.ndarray) -> Rows:
        probe, points = self.landscape.probe, self.points[:8]
        nudges = 0.01 * self.scale * self.landscape.rng.standard_normal(points.shape)
        on_set, nearby = (probe.rows(x)[1] * self.scale for x in (points, points + nudges))
        return choose_rows(on_set, chosen(are_finite(nearby), nearby, on_set), candidates)

    def rounding(self) -> np.ndarray:
        """A bound for each row, from the size of its inputs and from how ragged it is."""
        probe, points = self.landscape.probe, self.points[np.arange(8) % len(self.points)]
        nudges = 1e-7 * self.scale * self.landscape.rng.standard_normal(points.shape)
        gaps, jacobians, _ = probe.rows(points)
        ahead, behind = (probe.rows(points + sign * nudges)[0] for sign in (1, -1))
        # A start on a corner looks ragged, so the worst points do not count.
        ragged = np.quantile(np.nan_to_num(np.abs(ahead + behind - 2 * gaps)), 0.5, axis=0)
        inputs = (abs(jacobians) @ np.abs(points)[..., None])[..., 0]
        values = np.concatenate([[], *(c.value for c in self.landscape.density.constraints)])
        return 10 * ragged + 1e-15 * (np.median(inputs, axis=0) + np.abs(values))

    def degeneracy(self) -> Exception | None:
        """The error to raise if the rigid rows have no gradient to follow on their level set."""
        landscape, rigid = self.landscape, self.landscape.rigid
        if not len(rigid):
            return None
        linearise = landscape.probe.linearise(rigid)
        row = degenerate_row(linearise, self.points, self.scale, landscape.rng)
        if row is None:
            return None
        return landscape.pinned(self.points) or ModelError(
            f"The Jacobian of {landscape.density.row_label(rigid[row])!r} vanishes or loses rank "
            "all over the level set: the quantity only touches its value, as a square, a norm or "
            "an absolute value does at 0. Constrain what is inside instead: f = 0, not f**2 = 0."
        )


def _narrow(scale: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The level set may be far thinner than the cloud. One that pins a coordinate says nothing."""
    spread = np.ptp(points, axis=0)
    informative = spread > 1e-11 * (scale + np.abs(points).max(axis=0))
    return np.where(informative & (len(points) > 3), np.minimum(scale, spread), scale)
