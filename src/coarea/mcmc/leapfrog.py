"""Steps on a flat level set: that of linear constraints, or of none."""

import jax
import jax.numpy as jnp
from jax import Array

from coarea.geometry.metric import Metric
from coarea.mcmc.rattle import Outcome
from coarea.mcmc.target import Point, Target


class Leapfrog:
    """The constraints are factored once, for the metric. A step then has no equation to solve
    and no Fixman term: its only extra is to project the force."""

    def __init__(self, target: Target, metric: Metric) -> None:
        self._target, self._metric = target, metric
        jacobian = target.gram.jacobian(target.residual, jnp.zeros(len(metric.scale)))
        self._factors, _ = target.gram.factor(jacobian, metric, target.rounding)
        self.constant_energy = self._factors.half_log_det

    def blank(self, position: Array, noise: Array) -> Point:
        target = self._target
        if target.rank:
            # So that rounding does not add up from one transition to the next.
            projector = target.gram.projector(self._factors, self._metric, target.rounding)
            position -= projector.move(projector.solve(target.residual(position)))
        return Point(position, self._tangent(noise), jnp.zeros_like(noise), jnp.zeros(()))

    def step(self, step_size: Array, start: Point) -> tuple[Point, Array]:
        velocity = start.momentum + 0.5 * step_size * start.force
        position = start.position + self._metric.push(step_size * velocity)
        log_density, gradient = jax.value_and_grad(self._target.log_density)(position)
        force = self._tangent(self._metric.pull(gradient))
        end = Point(position, velocity + 0.5 * step_size * force, force, log_density)
        return end, jnp.array(Outcome.OK.value)

    def _tangent(self, vector: Array) -> Array:
        return self._target.gram.tangent(self._factors, vector) if self._target.rank else vector
