"""Plan to sample within a polytope by reflection, in a metric that all chains share.

The metric comes from `fit_rounding`. Pilot chains then test it, and their pooled draws correct it.
"""

from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import ImproperError
from coarea.geometry.gram import Dense
from coarea.geometry.metric import Metric
from coarea.geometry.polytope import Affine, Polytope
from coarea.geometry.programmes import Programmes
from coarea.geometry.rank import Rows
from coarea.geometry.rounding import Rounding, fit_rounding, independent_rows
from coarea.mcmc.adaptation import Phase, StepSize
from coarea.mcmc.billiards import Walls
from coarea.mcmc.chain import Chunk, State
from coarea.mcmc.moves import Moves
from coarea.mcmc.rattle import Outcome
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Parameter, Values
from coarea.planning.gaussian import Gaussian
from coarea.planning.landscape import Landscape
from coarea.planning.pilots import Budget, Pilots, stacked
from coarea.planning.presolve import Presolved
from coarea.planning.reduction import Reduction
from coarea.planning.starts import Starts
from coarea.target.density import Density
from coarea.target.target import ReducedTarget

MAX_VARIABLES = 5000
"""After merging. The metric is dense, and at this size its matrices take about 1.5 GB."""
# Multiplications in a step of the fit, which has some 30: about two seconds in all.
_QUICK_FIT = 2e9
_PILOTS, _ROUNDS, _SCATTERED = 4, 6, 32
# NUTS on bijectors would be faster than trajectories of more steps.
_MOST_STEPS = 200
# A variable with no limit on one side may start this far from zero.
_MODEST = 5.0
_NAME = "position in the polytope"


class Reflection:
    """Its methods stray into overflow and NaN: call them under `numpy.errstate`."""

    def __init__(self, presolved: Presolved, rng: np.random.Generator) -> None:
        self._presolved, self._rng = presolved, rng
        self._merged, self._merging, self._kept = presolved.polytope.merged()
        self.is_settled = False
        """Whether the pilots of the last `reduction` found its metric good."""

    @property
    def is_possible(self) -> bool:
        others, size = self._presolved.declared.others, len(self._kept)
        has_walls = self._merged.is_walled.any()
        return all(c.is_soft for c in others) and bool(has_walls) and size <= MAX_VARIABLES

    @property
    def is_promising(self) -> bool:
        """Whether walls are much of the model, the fit repays itself, and they are not singular.

        Among many equations no other way is quick either.
        """
        polytope, (rows, size) = self._presolved.polytope, self._merged.matrix.shape
        is_involved = polytope.is_walled | (abs(polytope.matrix).sum(axis=0) > 0)
        is_affordable = size * (size - rows) ** 2 <= _QUICK_FIT or 5 * rows >= size
        return is_involved.mean() >= 0.25 and is_affordable and self._has_smooth_walls()

    def reduction(
        self, seed: np.random.SeedSequence, budget: Budget, init: np.ndarray | None
    ) -> Reduction | None:
        """None if no metric was found. `init` is in the coordinates of the model with slacks."""
        if not len(self._start):
            return None
        if not (fit := fit_rounding(self._polytope, self._start, self._slope, self._pushed)):
            return None
        size = fit.axes.shape[1]
        # A flat density needs no tuning, and its fit is good.
        length = int(np.clip(2 * size, 100, 200)) if len(self._pushed) else 10
        states = stacked(np.zeros((_PILOTS, size)), StepSize.first())
        for _ in range(_ROUNDS):
            model, target = self._target(fit)
            pilots = Pilots(target, size, Moves(), seed, budget)
            draws = pilots.follow(states, Metric.of(np.ones(size)), Phase.STEP_SIZE, length)
            states, draws = (
                State.after(draws, np.zeros(_PILOTS)),
                draws.take(np.s_[:, length // 5 :]),
            )
            stretch = _correction(draws.positions) if len(self._pushed) else None
            if stretch is None:
                self.is_settled = _is_healthy(draws) and self._has_light_tails(fit, target.walls)
                break
            fit = fit._replace(axes=fit.axes @ stretch)
            states = states._replace(position=np.linalg.solve(stretch, states.position.T).T)
        else:
            model, target = self._target(fit)
        given = np.zeros((0, size)) if init is None else self._given(init, fit, target.walls)
        points = np.vstack([given, states.position, self._scattered(fit, target.walls)])
        gaussian = Gaussian(np.zeros((1, size)), np.ones(size), np.zeros(size, bool))
        landscape = Landscape(model, self._rng, gaussian=gaussian)
        return Reduction(target, Starts(landscape, points, np.ones(size), len(given)))

    def level_way_out(self) -> ImproperError | None:
        """The error to raise if the density stays the same along a ray within the walls."""
        polytope, start = self._polytope, self._start
        is_held = np.isin(np.arange(len(start)), self._pushed)
        limits = (np.where(is_held | np.isfinite(x), 0.0, x) for x in polytope[2:])
        cone = len(start) and Programmes(Polytope(polytope.matrix, 0 * polytope.right, *limits))
        if not (cone and (ray := cone.interior()) and ray.point.any()):
            return None
        heights, _ = self._slope(start + np.outer([0, 1e3, 1e6, 1e12, 1e24], ray.point))
        if not np.ptp(heights) < 1e-6:
            return None
        presolved = self._presolved
        moves = presolved.filling.after(self._moving[1]).matrix @ ray.point
        name = presolved.declared.layout.label(np.flatnonzero(moves)[0])
        return ImproperError(
            f"Nothing confines {name!r}: the density stays the same along a ray that no limit "
            "stops, so the posterior is improper. Give it a proper prior, or limits on both sides.",
            [name.partition("[")[0]],
        )

    def has_one_mode(self, reduction: Reduction) -> bool:
        """Whether its log density is a concave quadratic, up to a thousand widths out."""
        walls = reduction.target.walls
        reach = np.outer(np.geomspace(1, 1e3, 128), np.sqrt(np.diag(walls.covariance)))
        ends = np.maximum(walls.lower, -reach), np.minimum(walls.upper, reach)
        points = walls.centre + self._rng.uniform(*ends)
        (heights, slopes), others = self._slope(points), np.roll(np.arange(len(points)), 1)
        steps = points[others] - points
        ahead, behind = np.vecdot(slopes, steps), np.vecdot(slopes[others], steps)
        errors = 1e-7 * (1 + np.abs(ahead) + np.abs(behind))
        is_quadratic = np.abs(heights[others] - heights - (ahead + behind) / 2) < errors
        return bool((is_quadratic & (behind < ahead + errors)).all())

    @cached_property
    def _moving(self) -> tuple[Polytope, Affine, np.ndarray]:
        """The polytope of the merged variables that can move, with independent rows.

        Also the map from them to the presolved ones, and a point within it.
        """
        polytope, back = self._merged, self._merging
        point = self._presolved.point[~self._presolved.is_fixed][self._kept]
        rows, is_held = independent_rows(polytope)
        if is_held.any():
            filling = Affine.filling(np.where(is_held, point, np.nan))
            polytope, back = polytope.through(filling), back.after(filling)
            rows, _ = independent_rows(polytope)
        polytope = polytope._replace(matrix=polytope.matrix[rows], right=polytope.right[rows])
        return polytope, back, point[~is_held]

    @property
    def _polytope(self) -> Polytope:
        return self._moving[0]

    @cached_property
    def _start(self) -> np.ndarray:
        """A programme may leave open variables anywhere, and a density may overflow there."""
        polytope, _, point = self._moving
        is_open = np.isinf(polytope.upper - polytope.lower)
        origin = np.clip(0.0, polytope.lower, polytope.upper)

        def standard(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            offsets = (points - origin) * is_open
            return -0.5 * np.vecdot(offsets, offsets), -offsets

        if np.abs(point - origin)[is_open].max(initial=0) < _MODEST:
            return point
        fit = fit_rounding(polytope, point, standard, np.flatnonzero(is_open))
        points = np.array([point, fit.centre if fit else point])
        return points[np.argmax(np.nan_to_num(self._slope(points)[0], nan=-np.inf))]

    def _evaluate(self, x: Array) -> Evaluation:
        presolved, back = self._presolved, self._moving[1]
        run = presolved.declared.evaluate(presolved.expanded(back, x), presolved.face)
        names = presolved.declared.names
        return run._replace(
            log_jacobians={x: y for x, y in run.log_jacobians.items() if x not in names}
        )

    @cached_property
    def _inner(self) -> tuple[Problem, ReducedTarget]:
        """The model in the variables of the polytope, with no regard to its walls."""
        layout = Layout([Parameter(_NAME, self._polytope.lower.shape, True, False)])
        model = self._presolved.declared.restated(layout, lambda x: self._evaluate(x[_NAME]), [])
        return model, _unconstrained(model)

    @cached_property
    def _slope(self) -> Rowwise:
        size = len(self._polytope.lower)
        return Rowwise(_slope, self._inner[1], size, size, 16)

    @cached_property
    def _pushed(self) -> np.ndarray:
        """The variables on which the density is seen to depend."""
        polytope, start = self._polytope, self._start
        shares = self._rng.random((8, len(start)))
        lower, upper = np.maximum(polytope.lower, start - 1), np.minimum(polytope.upper, start + 1)
        return np.flatnonzero((self._slope(lower + shares * (upper - lower))[1] != 0).any(axis=0))

    def _has_smooth_walls(self) -> bool:
        """Where the density is a power of the distance from a wall, its slope keeps growing."""
        if not len(start := self._start):
            return False
        for limit in self._polytope.lower, self._polytope.upper:
            wall = np.where(np.isfinite(limit), limit, start)
            heights, (far, near) = self._slope(wall + np.outer([1e-6, 1e-9], start - wall))
            is_steep = np.abs(near) > 30 * np.abs(far) + 1 / np.abs(start - wall)
            if is_steep.any() or not np.isfinite(heights).all():
                return False
        return True

    def _has_light_tails(self, fit: Rounding, walls: Walls) -> bool:
        """Trajectories of a few widths are slow to explore a tail that falls like a power."""
        ways = (walls.covariance / fit.widths[:, None])[self._pushed]
        ways = np.vstack([ways, -ways, 0 * fit.centre])
        near, far = (
            self._slope(fit.centre + x * ways[walls.holds(100 * ways)])[0] for x in (10, 100)
        )
        # From 10 widths to 100, an exponential tail falls by 90, and one of degree n by 2.3 n.
        return not (far > near - 30)[:-1].any()

    def _target(self, fit: Rounding) -> tuple[Problem, ReducedTarget]:
        (inner, density), polytope = self._inner, self._polytope
        walls = Walls.of(density, *fit, (polytope.lower, polytope.upper), self._pushed)

        def run(free: Values) -> Evaluation:
            offset = jnp.asarray(walls.axes) @ free[_NAME]
            evaluation = inner.program.run({_NAME: walls.centre + offset})
            terms = evaluation.terms | {_NAME: jnp.where(walls.holds(offset), 0.0, -jnp.inf)}
            return evaluation._replace(values=evaluation.values | free, terms=terms)

        layout = Layout([Parameter(_NAME, fit.axes.shape[1:], True, False)])
        model = self._presolved.declared.restated(layout, run, [])
        return model, replace(
            _unconstrained(model), walls=walls, solved=self._presolved.declared.linear
        )

    def _scattered(self, fit: Rounding, walls: Walls) -> np.ndarray:
        """Points in all directions, at any share of the way to the walls."""
        room = np.minimum(-walls.lower, walls.upper)
        wide = np.outer(np.geomspace(3, 100, _SCATTERED), fit.widths)
        wide = np.where(np.isfinite(span := walls.upper - walls.lower), span, wide)
        spreads = np.where(np.arange(_SCATTERED)[:, None] % 2, np.minimum(room, wide), wide)
        steps = (spreads * self._rng.standard_normal(spreads.shape)) @ walls.inverse.T
        points = _inside(walls, steps) * np.sqrt(self._rng.random((_SCATTERED, 1)))
        heights, _ = self._slope(walls.centre + points @ walls.axes.T)
        return points[np.isfinite(heights)]

    def _given(self, init: np.ndarray, fit: Rounding, walls: Walls) -> np.ndarray:
        """The nearest positions to what `init` gives."""
        variables = self._presolved.declared.variables(np.nan_to_num(init))
        (known,) = np.nonzero(~np.isnan(init[0]) & ~self._presolved.is_fixed)
        back = self._presolved.filling.after(self._moving[1])
        axes, wanted = (back.matrix @ fit.axes)[known], (variables - back(fit.centre))[:, known]
        widths = np.linalg.norm(axes, axis=1) + 1e-300
        return _inside(walls, np.linalg.lstsq(axes / widths[:, None], (wanted / widths).T)[0].T)


def _unconstrained(model: Problem) -> ReducedTarget:
    """With every soft constraint as a penalty."""
    lifted = (False,) * len(model.constraints)
    return ReducedTarget(Density.of(model), Rows(()), None, Dense(), np.zeros(0), lifted, True)


def _slope(target: ReducedTarget, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(target.log_density)(point)


def _inside(walls: Walls, positions: np.ndarray) -> np.ndarray:
    """Each one, drawn in towards the centre if it is beyond a wall."""
    offsets = positions @ walls.axes.T
    reach = np.maximum(offsets / walls.upper, offsets / walls.lower).max(axis=1, keepdims=True)
    return positions / np.maximum(reach / 0.999, 1)


def _correction(positions: np.ndarray) -> np.ndarray | None:
    """What stretches the axes to fit the pilots' draws; None if they fit to within a factor of 2.

    Each pilot counts about its own mean, as the metric must fit a mode. Half of the pilots choose
    directions and the others measure them, or noise would pass for a misfit.
    """
    size = positions.shape[2]
    first, second = (
        x.reshape(-1, size) for x in np.split(positions - positions.mean(1, keepdims=True), 2)
    )
    _, values, directions = np.linalg.svd(first, full_matrices=False)
    directions = directions[values > 1e-8 * values[0]]
    widths = np.clip(np.std(second @ directions.T, axis=0), 0.05, 20)
    if len(widths) and np.abs(np.log(widths)).max() < np.log(2):
        return None
    if not len(widths):  # No pilot has moved.
        return 0.05 * np.eye(size)
    return np.eye(size) + directions.T * (widths - 1) @ directions


def _is_healthy(draws: Chunk) -> bool:
    has_diverged = (draws.stat("outcome") != Outcome.OK).any()
    return not has_diverged and draws.stat("n_steps").mean() < _MOST_STEPS
