"""Find points that satisfy the constraints, or say why there are none."""

from dataclasses import dataclass

import numpy as np

from coarea.errors import CoareaError, InfeasibleError, ModelError, SearchError
from coarea.geometry.feasible import descend, equilibrate
from coarea.geometry.rank import NoRankError, Rows, choose_rows
from coarea.geometry.singular import degenerate_row
from coarea.geometry.sparse import are_finite, chosen
from coarea.planning.landscape import Landscape

# Falls in a log or a logit, which leave a parameter within 1e-3 and 3e-7 of its bound.
_NEAR, _ON = 7.0, 15.0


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
        try:
            return choose_rows(on_set, chosen(are_finite(nearby), nearby, on_set), candidates)
        except NoRankError:
            raise self.ill_conditioned(candidates) from None

    def ill_conditioned(self, rows: np.ndarray) -> ModelError:
        names = self.landscape.density.names_of(rows)
        return ModelError(
            f"The equations of {', '.join(map(repr, dict.fromkeys(names)))} are so nearly "
            "dependent that rounding would decide their level set, as for high differences of a "
            "long series. Write the solutions in a basis by hand, or give them a `scale`.",
            names,
        )

    def rounding(self) -> np.ndarray:
        """A bound for each row, from the size of its inputs and from how ragged it is."""
        probe, points = self.landscape.probe, self.points[np.arange(8) % len(self.points)]
        nudges = 1e-7 * self.scale * self.landscape.rng.standard_normal(points.shape)
        residuals, jacobians, _ = probe.rows(points)
        ahead, behind = (probe.rows(points + sign * nudges)[0] for sign in (1, -1))
        # A start on a corner looks ragged, so the worst points do not count.
        ragged = np.quantile(np.nan_to_num(np.abs(ahead + behind - 2 * residuals)), 0.5, axis=0)
        inputs = (abs(jacobians) @ np.abs(points)[..., None])[..., 0]
        values = np.concatenate([[], *(c.value for c in self.landscape.density.constraints)])
        return 10 * ragged + 1e-15 * (np.median(inputs, axis=0) + np.abs(values))

    def degeneracy(self) -> CoareaError | None:
        """The error to raise if the rigid rows have no gradient to follow on their level set."""
        landscape, rigid = self.landscape, self.landscape.rigid
        if not len(rigid):
            return None
        linearise = landscape.probe.linearise(rigid)
        row = degenerate_row(linearise, self.points, self.scale, landscape.rng)
        if row is None:
            return None
        return _pinned(landscape, self.points) or ModelError(
            f"The Jacobian of {landscape.density.row_label(rigid[row])!r} vanishes or loses rank "
            "all over the level set: the quantity only touches its value, as a square, a norm or "
            "an absolute value does at 0. Constrain what is inside instead: f = 0, not f**2 = 0.",
            landscape.density.names_of(rigid[row]),
        )


def find_starts(landscape: Landscape, init: np.ndarray | None = None) -> Starts:
    """`init` holds coordinates to start from, with NaN for those that are left open."""
    landscape.survey.require_constants_met()
    scale, given = landscape.gaussian.scale, np.zeros((0, landscape.probe.size))
    if init is not None:
        is_open = np.isnan(init)
        points = np.where(is_open, landscape.gaussian.draw(landscape.rng, len(init), 1.0), init)
        # The parameters that were left open give way first.
        yielding = np.where(is_open.any(axis=0) | ~is_open.any(), 1.0, 1e-4)
        descent, usable = landscape.settle(points, scale * yielding)
        if not usable.all():
            raise no_start(landscape, points[~usable], scale * yielding, "`init`")
        given = descent.points

    scattered = dispersed(landscape)
    descent, usable = landscape.settle(scattered, scale)
    points = descent.points[usable]
    if usable.sum() < min(4, len(usable) // 2) and init is None:
        wider = landscape.scatter(256, (0.3, 3.0, 10.0, 30.0))
        descent, usable = landscape.settle(np.vstack([landscape.survey.points, wider]), scale)
        if not len(points := np.vstack([points, descent.points[usable]])):
            raise no_start(landscape, scattered, scale, f"{len(scattered) + len(usable)} starts")
    points = np.vstack([given, points])
    narrow = _narrow(scale, points)
    if len(landscape.tight) > landscape.probe.size:
        # These all lead to one best fit, but leave room around it.
        narrow = np.maximum(narrow, landscape.penalised(scale, points, landscape.tight))
    if (narrow < 1e-3 * scale).any():
        descent, usable = landscape.settle(points, narrow)
        # A degenerate set looks narrow too, but shrinks again or is too thin to resolve.
        holds = np.ptp(descent.points, axis=0) > 0.1 * narrow
        rows = equilibrate(landscape.probe.rows(points[:8])[1] * narrow)[0]
        shares = abs(rows).sum(axis=1).max(axis=0)
        if usable.all() and (holds & (shares > 1e-9))[narrow < 1e-3 * scale].all():
            return Starts(landscape, descent.points, narrow, len(given))
        narrow = np.where(narrow < 1e-3 * scale, scale, narrow)
    return Starts(landscape, points, narrow, len(given))


def dispersed(landscape: Landscape) -> np.ndarray:
    """Up to 64 points to search from, those near the mass first."""
    near = landscape.scatter(48)
    return near if landscape.probe.is_sparse else np.vstack([near, landscape.far(len(near) // 3)])


def no_start(
    landscape: Landscape, points: np.ndarray, scale: np.ndarray, origin: str
) -> CoareaError:
    """The error to raise when none of these points led to a start.

    It says that the constraints cannot be met only if most lead down to one least residual.
    """
    density, rigid = landscape.density, landscape.rigid
    descent, _ = landscape.settle(points, scale)
    if descent.feasible.any():
        names = [c.name for c in density.constraints]
        return SearchError(
            f"The density is zero or NaN at every point found from {origin} that satisfies "
            f"{', '.join(map(repr, dict.fromkeys(names))) or 'the bounds'} (residual 0). Declare "
            "the parameters' bounds, or pass an `init` where the density is positive.",
            names,
        )
    linearise = landscape.probe.linearise(rigid)
    typical = np.median(np.abs(landscape.survey.residuals[:, rigid]), axis=0)
    in_reach = (np.abs(descent.residuals) < 1e-9 * typical).all(axis=1)
    has_slacks = any(p.slack_of for p in density.layout)
    if (
        in_reach.any()
        and not has_slacks
        and (pinned := _pinned(landscape, descent.points[in_reach]))
    ):
        return pinned

    least = descend(linearise, descent.points, scale, sizes=typical)
    misses = np.nan_to_num(np.abs(least.residuals), nan=np.inf)
    before, after = (np.linalg.norm(x / typical, axis=1) for x in (linearise(points)[0], misses))
    best = np.argmin(after)
    agreeing = np.sum((after < (1 + 1e-4) * after[best]) & (after < before))
    unmet = np.flatnonzero(~(misses[best] / typical < 1e-4 * after[best]))
    listed = ", ".join(
        f"{density.row_label(rigid[x])!r} by {misses[best, x]:.3g}" for x in unmet[:8]
    )
    facts = (
        f"No feasible point was found from {origin}. The smallest residual reached is "
        f"{misses[best].max():.3g}, missing {listed}{' and more' if len(unmet) > 8 else ''}."
    )
    if limits := _at_limits(landscape, least.points[[best]], _NEAR):
        facts += f" There {limits} reach{'es' * (',' not in limits)} a limit."
    if agreeing > max(len(points) / 2, 4):
        return InfeasibleError(
            f"{facts} {agreeing} of {len(points)} dispersed starts fall to that same minimum. "
            "Check that the values are within reach of the parameters' bounds and agree with "
            "each other; or give the constraint a `scale`; or pass `init` if you know a solution.",
            density.names_of(rigid[unmet]),
        )
    return SearchError(
        f"{facts} Only the search has failed: there may be a solution. Pass an `init` near one, "
        "or give the constraint a `scale`.",
        density.names_of(rigid[unmet]),
    )


def _pinned(landscape: Landscape, points: np.ndarray) -> InfeasibleError | None:
    """The error to raise if the search for a solution always ran into a bound."""
    if not (names := _at_limits(landscape, points, _ON)):
        return None
    return InfeasibleError(
        f"The constraints hold only with {names} on the bound of its support, where the "
        "residual tends to 0 but no density is left. Fix it at that value in the model, and "
        "drop the equation that pins it.",
        landscape.density.names_of(landscape.rigid),
    )


def _at_limits(landscape: Landscape, points: np.ndarray, depth: float) -> str:
    """The bounded parameters and slacks whose coordinates have gone so far at all the points."""
    layout = landscape.density.layout
    drift = np.abs(points - landscape.gaussian.centres[0]).min(axis=0) * layout.bounded
    return ", ".join(dict.fromkeys(repr(layout.label(i)) for i in np.flatnonzero(drift >= depth)))


def _narrow(scale: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The scale, cut to the spread of the starts, unless the set pins the coordinate."""
    spread = np.ptp(points, axis=0)
    informative = spread > 1e-11 * (scale + np.abs(points).max(axis=0))
    return np.where(informative & (len(points) > 3), np.minimum(scale, spread), scale)
