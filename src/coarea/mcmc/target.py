"""What the sampler samples, and the one term of it that depends on the metric."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from coarea.geometry.frame import Frame, Redundancy, factor
from coarea.geometry.jacobian import linearise
from coarea.geometry.projection import ROUNDING_LIMIT
from coarea.mcmc.metric import Metric


class Target(Protocol):
    """A log density on Rⁿ, conditioned on residual(q) = 0. It must be a pytree."""

    @property
    def n_rows(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def redundancy(self) -> Redundancy | None: ...

    @property
    def rounding(self) -> Any:
        """A bound on the rounding error in each row of the residual."""

    @property
    def needs_full_newton(self) -> bool:
        """Whether the rows are so nearly dependent that a frozen Jacobian is of no use."""

    def log_density(self, position: Array) -> Array: ...

    def residual(self, position: Array) -> Array: ...


class Point(NamedTuple):
    """A point of phase space. Vectors and the frame belong to the metric's coordinates."""

    position: Array
    momentum: Array
    force: Array
    """The tangential gradient of `log_density` less the Fixman term."""
    acceleration: Array
    """The force, and that of the constraint, on the way here."""
    log_density: Array
    frame: Frame
    normal_moves: Array
    """The frame's normals as displacements in position."""

    @classmethod
    def blank(cls, target: Target, position: Array, momentum: Array) -> "Point":
        """A point with no force and no normals: a step of length zero from it fills them in."""
        normals, zeros = jnp.zeros((target.rank, len(position))), jnp.zeros(len(position))
        solve = jnp.zeros((target.rank, target.n_rows))
        frame = Frame(normals, solve, jnp.zeros(target.n_rows), jnp.array(0.0))
        return cls(position, momentum, zeros, zeros, jnp.array(0.0), frame, normals)

    @property
    def energy(self) -> Array:
        return 0.5 * jnp.sum(self.momentum**2) - self.log_density + self.frame.half_log_det

    def reverse(self) -> "Point":
        return self._replace(momentum=-self.momentum)


def is_on_set(target: Target, position: Array) -> Array:
    """With more rows than normals, a projection that converges may zero only a part of them."""
    if target.redundancy is None:
        return jnp.array(True)
    distances = target.residual(position) / target.redundancy.row_sizes
    return jnp.sum(distances**2) <= ROUNDING_LIMIT**2


def evaluate(target: Target, metric: Metric, position: Array) -> Point:
    """The point at rest at `position`.

    RATTLE preserves area in its metric, not δ(residual). The Fixman term
    -½ log det(J M⁻¹ Jᵀ) in the energy and the force makes up the difference.
    """
    log_density, gradient = jax.value_and_grad(target.log_density)(position)
    jacobian, pull_back = jax.vjp(lambda q: linearise(target.residual, q)[1], position)
    frame = factor(metric.pull(jacobian), target.redundancy)
    normal_moves = metric.push(frame.normals)
    (fixman_gradient,) = pull_back(frame.solve.T @ normal_moves)
    force = frame.tangent(metric.pull(gradient - fixman_gradient))
    return Point(position, jnp.zeros_like(force), force, force, log_density, frame, normal_moves)
