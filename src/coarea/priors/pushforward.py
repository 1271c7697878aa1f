"""Estimate the density that a model gives a quantity, wherever a wanted distribution has mass."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr, softmax

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.model.traced import Traced, trace
from coarea.planning.stages import centred, simplified
from coarea.profiles.anchors import linked, whole_segments
from coarea.profiles.levels import Levels
from coarea.profiles.plain import affordable_draws, standard_error
from coarea.profiles.profile import Profile, Survey
from coarea.profiles.table import gauss_grid, points_of
from coarea.target.tied import exposed

# The nodes, as normal scores of the wanted law. Draws place the inner ones.
_SCORES = np.array([-6.0, -4.6, -3.2, -2.2, -1.4, -0.7, 0, 0.7, 1.4, 2.2, 3.2, 4.6, 6.0])
# In sds. At the first, the true error is under 2% nearly always; the second is refused.
_GOAL, _LIMIT = 0.006, 0.02
_WORK, _MOST_EFFORT = 2.5e6, 30


class Bijection(NamedTuple):
    """Coordinates of the quantity that have no bounds, in which power laws are straight."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log_det: Callable[[Array], Array]
    """Of `forward`."""


PLAIN = Bijection(lambda x: x, lambda x: x, lambda _: jnp.zeros(()))


def push_forward(
    model: Problem,
    constraint: Constraint,
    chart: Bijection,
    where: np.ndarray,
    log_law: Callable[[Array], Array],
    power: float,
    seed: np.random.SeedSequence,
) -> tuple[Profile, float]:
    """Its free energy in the chart, and the error in sds that dividing by it leaves.

    `where` holds points of the chart that show which region matters, and `log_law` is the wanted
    density there. The result is law^power × old^(1 - power).
    """
    model = centred(exposed(model), np.random.default_rng(seed.spawn(1)[0]))
    model, _ = simplified(model)
    axes, size = tuple(map(_nodes, where.T)), where.shape[1]

    def describe(point: Array) -> tuple[Array, ...]:
        slopes = jax.jacfwd(chart.forward)(point), jax.grad(chart.log_det)(point)
        return chart.forward(point), *slopes, log_law(point)

    at = Rowwise(Traced.__call__, trace(describe, where[0], constraint.name), size, size**2, 256)

    def importance(points: np.ndarray) -> np.ndarray:
        scores = [np.interp(x, axis, _SCORES) for x, axis in zip(points.T, axes, strict=True)]
        return np.exp(-0.35 * np.sum(np.square(scores), axis=0))

    def estimate(effort: int) -> tuple[Profile, float, float]:
        levels = Levels(model, constraint, effort * draws, seed.spawn(1)[0])
        profile = Survey(levels, axes, lambda x: at(x)[:3], importance).profile()
        if len(whole_segments(profile)) > 1:
            profile = _joined(profile, model, constraint, chart, where, seed.spawn(1)[0], effort)
        return profile, *_errors(profile, lambda x: at(x)[3], power)

    draws = affordable_draws(model, _WORK / len(points_of(axes)), 100, 1000, size)
    profile, random, in_gaps = estimate(1)
    if random > _GOAL:
        profile, random, in_gaps = estimate(int(min(2 * (random / _GOAL) ** 2, _MOST_EFFORT)))
    if not (error := float(np.hypot(random, in_gaps))) < _LIMIT:
        raise ModelError(
            f"The density that the prior gives {constraint.name!r} could not be estimated well "
            f"enough: the result would be off by {error:.0%} of an sd, and the limit is "
            f"{_LIMIT:.0%}. Write a hierarchical prior non-centred. With `set_prior`, choose a "
            "distribution that keeps away from the quantity's ends and critical values."
        )
    return profile, error


def covering(where: np.ndarray, far: np.ndarray) -> np.ndarray:
    """With as many points again, spread generously around the far ones."""
    width = np.maximum(2 * far.std(axis=0), np.subtract(*np.quantile(where, [0.7, 0.3], axis=0)))
    noise = np.random.default_rng(0).standard_normal(where.shape)
    return np.vstack([where, far.mean(axis=0) + width * noise])


def _nodes(draws: np.ndarray) -> np.ndarray:
    inner = np.quantile(draws, ndtr(_SCORES[2:-2]))
    steps = (_SCORES[-2:] - _SCORES[-3]) / (_SCORES[-3] - _SCORES[-4])
    below, above = (
        inner[0] - steps * (inner[1] - inner[0]),
        inner[-1] + steps * (inner[-1] - inner[-2]),
    )
    return np.concatenate([below[::-1], inner, above])


def _joined(
    profile: Profile,
    model: Problem,
    constraint: Constraint,
    chart: Bijection,
    where: np.ndarray,
    seed: np.random.SeedSequence,
    effort: int,
) -> Profile:
    """Segments that no draw reaches stay level with their neighbours."""
    low, centre, high = np.quantile(where, [0.16, 0.5, 0.84], axis=0)

    def log_shape(point: Array) -> Array:
        return -2 * jnp.log1p(((point - centre) / (high - low)) ** 2).sum()

    types = model.program.values.types
    place = trace(lambda p: chart.inverse(constraint.quantity(p).ravel()), types, constraint.name)
    offsets = linked(profile, model, place, log_shape, seed, effort)
    return profile.shifted(offsets).levelled()


def _errors(
    profile: Profile, log_law: Callable[[np.ndarray], np.ndarray], power: float
) -> tuple[float, float]:
    """Of the means and the sds in the chart; and a share of the mass in cells that are cut."""
    axes, volumes = gauss_grid(profile.axes)
    points, energies = points_of(axes), profile.table.on_grid(axes).reshape(len(volumes), -1)
    logs = np.log(volumes) + power * np.nan_to_num(log_law(points), nan=-np.inf) - energies[:, 0]
    weights = softmax(logs[:, None] + power * energies, axis=0)
    means = points.T @ weights
    sds = np.sqrt(np.einsum("pkc,pc->kc", (points[..., None] - means) ** 2, weights))
    random = (np.maximum(standard_error(means), standard_error(sds)) / sds[:, 0]).max()
    return random, 0.1 * weights[profile.segment_at(points) < 0, 0].sum()
