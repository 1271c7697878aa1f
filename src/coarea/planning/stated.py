"""Restate as bounds the walls that a model's own terms put in the way of its mass."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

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

    limits, opened = dict[Any, tuple[str, list[Any]]](), defaultdict[Any, list[Wall]](list)
    for wall in walls:
        sides, (lower, upper) = _as_limits(run, wall)
        _, ends = limits.setdefault(sides, (wall.term, [-np.inf, np.inf]))
        ends[:] = np.maximum(ends[0], lower), np.minimum(ends[1], upper)
        opened[wall.comparison].append(wall)
    keys = {sides: f"limited value {i}" for i, sides in enumerate(limits, len(model.bounds))}
    both = run.intermediates((run.variables, list(limits)))

    def widened(free: Values) -> Evaluation:
        # A density that ignores the walls leads the search into a region of any size.
        changes = {comparison: partial(_within, own) for comparison, own in opened.items()}
        evaluation, arrays = both.overridden(free, changes)
        added = (jnp.squeeze(x[0] - x[1] if len(x) == 2 else x[0]) for x in arrays)
        values = evaluation.values | dict(zip(keys.values(), added, strict=True))
        return evaluation._replace(values=values)

    bounded = with_run(model, widened)
    for sides, (term, ends) in limits.items():
        bounded = bounded.bound(keys[sides], *map(np.squeeze, ends), name=term)
    # Without these walls the Gaussian is wider, and may reach others.
    return with_stated_bounds(bounded)


def _within(walls: list[Wall], comparison: Array) -> Array:
    """What a comparison gives within its walls."""
    for wall in walls:
        is_whole = wall.where.all()
        inside = jnp.full(comparison.shape, wall.holds)
        comparison = inside if is_whole else jnp.where(wall.where, inside, comparison)
    return comparison


def _within_reach(model: Problem, run: Traced, walls: list[Wall]) -> list[Wall]:
    layout, rng = model.program.layout, np.random.default_rng(0)
    try:
        gaussian = fit_gaussian(Probe(replace(Density.of(model), constraints=())), rng)
    except SearchError:  # The walls may be all that hides the mass.
        return walls
    points = _points(gaussian, rng, bool(model.constraints or model.bounds))
    context = (
        layout,
        run.intermediates([(x.lesser, x.greater) for x in walls]),
        [x.where for x in walls],
    )
    is_crossed = Rowwise(_crossed, context, layout.size, layout.size, 8, in_turn=True)(points)
    terms = {wall.term for wall in compress(walls, is_crossed.any(axis=0))}
    return [wall for wall in walls if wall.term in terms]


def _points(gaussian: Gaussian, rng: np.random.Generator, is_constrained: bool) -> np.ndarray:
    """A flat direction may go on to any distance, and a constraint may move the mass."""
    points = gaussian.draw(rng, _POINTS, _SPREAD * (1 + is_constrained))
    return points * np.where(gaussian.loose, 10 ** rng.uniform(-2, 8, (_POINTS, 1)), 1.0)


def _crossed(context: tuple[Layout, Traced, list[np.ndarray]], point: Array) -> Array:
    layout, sides, masks = context
    pairs = zip(sides(layout.unravel(point)), masks, strict=True)
    return jnp.stack([jnp.any((x > y) & mask) for (x, y), mask in pairs])


def _as_limits(run: Traced, wall: Wall) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
    """The side that varies, or both if their difference is limited; and the limits."""
    for own, other, none in (
        (wall.lesser, wall.greater, np.inf),
        (wall.greater, wall.lesser, -np.inf),
    ):
        if not run.intermediates(other).reads():
            limit = np.where(wall.where, run.intermediates(other).given({}), none)
            # Many data may limit one value, as for the end of a uniform likelihood.
            if own.aval.size == 1:
                limit = limit.min() if none > 0 else limit.max()
            elif limit.shape != own.aval.shape:
                break
            return (own,), (-np.inf, limit) if none > 0 else (limit, np.inf)
    return (wall.greater, wall.lesser), (np.where(wall.where, 0.0, -np.inf), np.inf)
