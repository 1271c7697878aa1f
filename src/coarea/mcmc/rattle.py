"""One reversible, volume-preserving step on the level set."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array

from coarea.geometry.projection import ROUNDING_LIMIT, TOLERANCE, Projection, project
from coarea.mcmc.metric import Metric
from coarea.mcmc.target import Point, Target, evaluate, is_on_set

_STEEPEST = 3.0


class Outcome(IntEnum):
    """How a step ended. Anything but `OK` ends the trajectory."""

    OK = 0
    PROJECTION_FAILED = 1
    IRREVERSIBLE = 2
    DIVERGED = 3


def rattle(target: Target, metric: Metric, step_size: Array, start: Point) -> tuple[Point, Array]:
    """A RATTLE step with its reverse check; with no constraint, a leapfrog step.

    Returns the new point and an `Outcome`.
    """

    def drift(point: Point, velocity: Array) -> tuple[Projection, Array, Array]:
        free, frame = point.position + metric.push(step_size * velocity), point.frame
        length = step_size * jnp.linalg.norm(velocity)
        # However short a step is, rounding must not be able to pass for it.
        slack = jnp.clip(1e-3 * length, 10 * TOLERANCE, ROUNDING_LIMIT)
        solve = None if target.needs_full_newton else frame.solve
        landing = project(target.residual, free, point.normal_moves, solve, frame.weights, slack)
        # A landing far to the side has left the stretch of the set that the step was on.
        is_near = jnp.sum(landing.multipliers**2) <= (_STEEPEST * length + slack) ** 2
        arriving = velocity - rate * (landing.multipliers @ frame.normals)
        return landing._replace(converged=landing.converged & is_near), arriving, slack

    rate = jnp.where(step_size == 0, 0.0, 1 / step_size)
    forward, arriving, _ = drift(start, start.momentum + 0.5 * step_size * start.force)
    end = evaluate(target, metric, forward.position)
    velocity = end.frame.tangent(arriving)
    end = end._replace(
        momentum=velocity + 0.5 * step_size * end.force,
        acceleration=end.force + 2 * rate * (velocity - arriving),
    )
    if not target.rank:
        return end, jnp.array(Outcome.OK.value)

    # The set may cross the normals more than once: the way back must find the same crossing.
    backward, returning, slack = drift(end, -velocity)
    miss = step_size**2 * jnp.sum((arriving + returning) ** 2)
    returned = backward.converged & (miss <= slack**2)
    outcome = jnp.where(returned, Outcome.OK.value, Outcome.IRREVERSIBLE.value)
    arrived = forward.converged & is_on_set(target, end.position)
    return end, jnp.where(arrived, outcome, Outcome.PROJECTION_FAILED.value)
