"""One reversible, volume-preserving step on the level set."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array

from coarea.geometry.projection import ROUNDING_LIMIT, Projection, Projector, project
from coarea.mcmc.metric import Metric
from coarea.mcmc.target import Point, Target, evaluate, is_on_set

# How many tolerances apart two solutions may be and still be the same.
_SLACK = 30.0
_STEEPEST = 3.0


class Outcome(IntEnum):
    """How a step ended. Anything but `OK` ends the trajectory."""

    OK = 0
    PROJECTION_FAILED = 1
    IRREVERSIBLE = 2
    DIVERGED = 3


def rattle(
    target: Target, metric: Metric, step_size: Array, start: Point, confined: Array | bool = False
) -> tuple[Point, Array]:
    """A RATTLE step with its reverse check; with no constraint, a leapfrog step.

    Returns the new point and an `Outcome`. A `confined` step does not hop across a gap in the set.
    """

    def drift(point: Point, velocity: Array) -> tuple[Projection, Array, Array]:
        free = point.position + metric.push(step_size * velocity)
        projector = Projector(point.normal_moves, point.frame.solve, point.frame.weights)
        tolerance = projector.tolerance(target.rounding)
        slack = _SLACK * jnp.linalg.norm(tolerance)
        # A landing far to the side has left the stretch of the set that the step was on.
        reach = _STEEPEST * step_size * jnp.linalg.norm(velocity) + ROUNDING_LIMIT
        landing = project(
            target.residual, free, projector, tolerance, reach, target.needs_full_newton
        )
        return landing, velocity - rate * (landing.multipliers @ point.frame.normals), slack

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
    # A bend displaces both ends of a step to the same side, and a gap to opposite sides.
    twist = jnp.linalg.norm(forward.multipliers - backward.multipliers)
    returned &= jnp.logical_not(confined) | (
        twist <= 0.1 * step_size * jnp.linalg.norm(velocity) + slack
    )
    outcome = jnp.where(returned, Outcome.OK.value, Outcome.IRREVERSIBLE.value)
    # A start may be a little off the set, and no step could lead back to it: move it on.
    end = end._replace(position=jnp.where(step_size == 0, backward.position, end.position))
    arrived = forward.converged & is_on_set(target, end.position)
    return end, jnp.where(arrived, outcome, Outcome.PROJECTION_FAILED.value)
