"""Restate as bounds the walls that a model's own terms put in the way of its mass."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from coarea.compilation import Rowwise
from coarea.errors import SearchError
from coarea.model.edits import with_run
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Values
from coarea.model.traced import Traced
from coarea.model.walls import Wall, find_walls
from coarea.planning.gaussian import Gaussian, fit_gaussian
from coarea.planning.probe import Probe
from coarea.target.density import Density

# So many points at twice the Gaussian's width find a wall that is up to five widths away.
_POINTS, _SPREAD = 128, 2.0


def with_stated_bounds(model: Problem) -> Problem:
    """The same distribution. Walls far from the mass stay, as a bound would only slow the run."""
    program = model.program
    # The prior that declares a parameter has the support of its bijector. A statement may not.
    terms = model.log_terms.types[0].keys() - (program.proper - program.sources.keys())
    run = program.run.inlined()
    walls = find_walls(run, terms)
    if not (walls := walls and _within_reach(model, run, walls)):
        return model

    limits = dict[Any, tuple[str, list[Any]]]()
    for wall in walls:
        sides, (lower, upper) = _as_limits(run, wall)
        _, ends = limits.setdefault(sides, (wall.term, [-np.inf, np.inf]))
        ends[:] = np.maximum(ends[0], lower), np.minimum(ends[1], upper)
    keys = {sides: f"limited value {i}" for i, sides in enumerate(limits)}
    both = run.intermediates((run.variables, list(limits)))
    # A density that ignores the walls leads the search into a region of any size.
    opened = {x.comparison: lambda old, x=x: jnp.full(old.shape, x.holds) for x in walls}

    def widened(free: Values) -> Evaluation:
        evaluation, arrays = both.overridden(free, opened)
        added = (x[0] - x[1] if len(x) == 2 else x[0] for x in arrays)
        return evaluation._replace(
            values=evaluation.values | dict(zip(keys.values(), added, strict=True))
        )

    bounded = with_run(model, widened)
    for sides, (term, ends) in limits.items():
        bounded = bounded.bound(keys[sides], *ends, name=program.sources.get(term, term))
    return bounded


def _within_reach(model: Problem, run: Traced, walls: list[Wall]) -> list[Wall]:
    layout, rng = model.program.layout, np.random.default_rng(0)
    try:
        gaussian = fit_gaussian(Probe(replace(Density.of(model), constraints=())), rng)
    except SearchError:  # The walls may be all that hides the mass.
        return walls
    points = _points(gaussian, rng, bool(model.constraints or model.bounds))
    context = layout, run.intermediates([(x.lesser, x.greater) for x in walls])
    is_crossed = Rowwise(_crossed, context, layout.size, layout.size, 8, in_turn=True)(points)
    return [wall for wall, seen in zip(walls, is_crossed.any(axis=0), strict=True) if seen]


def _points(gaussian: Gaussian, rng: np.random.Generator, is_constrained: bool) -> np.ndarray:
    """A flat direction may go on to any distance, and a constraint may move the mass."""
    points = gaussian.draw(rng, _POINTS, _SPREAD * (1 + is_constrained))
    return points * np.where(gaussian.loose, 10 ** rng.uniform(-2, 8, (_POINTS, 1)), 1.0)


def _crossed(context: tuple[Layout, Traced], point: Array) -> Array:
    layout, sides = context
    return jnp.stack([jnp.any(x > y) for x, y in sides(layout.unravel(point))])


def _as_limits(run: Traced, wall: Wall) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
    """The side that varies, or both if their difference is limited; and the limits."""
    for index, (own, other) in enumerate([wall[1:3], wall[2:0:-1]]):
        if isinstance(other, Literal) or not run.intermediates(other).reads():
            limit = np.asarray(jax.tree.leaves(run.intermediates(other).given({}))[0], float)
            # Many data may limit one value, as for the end of a uniform likelihood.
            if not own.aval.shape:
                limit = limit.max() if index else limit.min()
            elif np.broadcast_shapes(limit.shape, own.aval.shape) != own.aval.shape:
                break
            return (own,), (limit, np.inf) if index else (-np.inf, limit)
    return (wall.greater, wall.lesser), (0.0, np.inf)
