"""One reversible, volume-preserving step on a curved level set."""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from coarea.geometry.metric import Metric
from coarea.geometry.projection import ROUNDING_LIMIT, Projection, project
from coarea.mcmc.target import Point, Target, is_on_set

# How many tolerances apart two solutions may be and still be the same.
_SLACK = 30.0
_STEEPEST = 3.0


class Outcome(IntEnum):
    """How a step ended. Anything but `OK` ends the trajectory."""

    OK = 0
    PROJECTION_FAILED = 1
    IRREVERSIBLE = 2
    DIVERGED = 3


class Rattle(NamedTuple):
    target: Target
    metric: Metric

    @property
    def constant_energy(self) -> float:
        return 0.0

    def blank(self, position: Array, noise: Array) -> Point:
        factors, zeros = self.target.gram.blank(self.target.n_rows, len(noise)), 0 * noise
        return Point(position, noise, zeros, jnp.zeros(()), factors, zeros)

    def evaluate(self, position: Array) -> Point:
        """The point at rest at `position`.

        RATTLE preserves area in its metric, not δ(residual). The Fixman term
        -½ log det(J M⁻¹ Jᵀ) in the energy and the force makes up the difference.
        """
        target, gram = self.target, self.target.gram
        log_density, gradient = jax.value_and_grad(target.log_density)(position)
        jacobian, pull_back = jax.vjp(partial(gram.jacobian, target.residual), position)
        factors, slope = gram.factor(jacobian, self.metric, target.rounding)
        force = gram.tangent(factors, self.metric.pull(gradient - pull_back(slope)[0]))
        zeros = jnp.zeros_like(force)
        return Point(position, zeros, force, log_density, factors, zeros)

    def step(self, step_size: Array, start: Point) -> tuple[Point, Array]:
        """With its reverse check."""
        target, metric = self

        def drift(point: Point, velocity: Array) -> tuple[Projection, Array, Array]:
            free = point.position + metric.push(step_size * velocity)
            projector = target.gram.projector(point.factors, metric, target.rounding)
            slack = _SLACK * jnp.linalg.norm(projector.tolerance)
            # A landing far to the side has left the stretch of the set that the step was on.
            reach = _STEEPEST * step_size * jnp.linalg.norm(velocity) + ROUNDING_LIMIT
            landing = project(target.residual, free, projector, reach, target.needs_full_newton)
            return landing, velocity - rate * projector.displacement(landing.multipliers), slack

        rate = jnp.where(step_size == 0, 0.0, 1 / step_size)
        forward, arriving, _ = drift(start, start.momentum + 0.5 * step_size * start.force)
        end = self.evaluate(forward.position)
        velocity = target.gram.tangent(end.factors, arriving)
        end = end._replace(
            momentum=velocity + 0.5 * step_size * end.force, bend=2 * rate * (velocity - arriving)
        )

        # The set may cross the normals more than once: the way back must find the same crossing.
        backward, returning, slack = drift(end, -velocity)
        miss = step_size**2 * jnp.sum((arriving + returning) ** 2)
        returned = backward.converged & (miss <= slack**2)
        outcome = jnp.where(returned, Outcome.OK.value, Outcome.IRREVERSIBLE.value)
        # A start may be a little off the set, and no step could lead back to it: move it on.
        end = end._replace(position=jnp.where(step_size == 0, backward.position, end.position))
        arrived = forward.converged & is_on_set(target, end.position)
        return end, jnp.where(arrived, outcome, Outcome.PROJECTION_FAILED.value)
