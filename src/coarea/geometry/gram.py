"""What the integrator needs of the Gram matrix J M⁻¹ Jᵀ, and the solver for a dense one."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from coarea.geometry.frame import Frame, Redundancy, factor
from coarea.geometry.jacobian import Function, linearise
from coarea.geometry.metric import Metric
from coarea.geometry.projection import Projector


class Factors(Protocol):
    """What a solver keeps of one point."""

    @property
    def half_log_det(self) -> Array: ...


class GramSolver(Protocol):
    """A pytree that holds what all points share. Vectors are in the metric's coordinates."""

    @property
    def name(self) -> str: ...

    @property
    def takes_low_rank(self) -> bool:
        """Whether the metric may have directions, which would fill in a sparse Jacobian."""

    def jacobian(self, residual: Function, position: Array) -> Any:
        """In any form that is a pytree, whose first array has a column for each coordinate."""

    def scaled(self, jacobian: Any, scale: Array) -> Any:
        """With each column multiplied by its scale."""

    def factor(self, jacobian: Any, metric: Metric, rounding: Array) -> tuple[Factors, Any]:
        """Also the derivative of `half_log_det` in the Jacobian."""

    def blank(self, m: int, n: int) -> Factors:
        """Factors of the right shapes, whose projector moves nothing."""

    def tangent(self, factors: Any, vector: Array) -> Array: ...

    def projector(self, factors: Any, metric: Metric, rounding: Array) -> Projector: ...


class DenseFactors(NamedTuple):
    frame: Frame
    moves: Array
    """The frame's normals as displacements in position."""

    @property
    def half_log_det(self) -> Array:
        return self.frame.half_log_det


class Dense(NamedTuple):
    """Takes m²n operations, and any metric."""

    redundancy: Redundancy | None = None

    @property
    def name(self) -> str:
        return "dense"

    @property
    def takes_low_rank(self) -> bool:
        return True

    def jacobian(self, residual: Function, position: Array) -> Array:
        return linearise(residual, position)[1]

    def scaled(self, jacobian: Array, scale: Array) -> Array:
        return jacobian * scale

    def factor(self, jacobian: Array, metric: Metric, rounding: Array) -> tuple[Factors, Array]:
        frame = factor(metric.pull(jacobian), self.redundancy)
        moves = metric.push(frame.normals)
        return DenseFactors(frame, moves), frame.solve.T @ moves

    def blank(self, m: int, n: int) -> Factors:
        rank = m if self.redundancy is None else len(self.redundancy.pivots)
        normals = jnp.zeros((rank, n))
        frame = Frame(normals, jnp.zeros((rank, m)), jnp.zeros(m), jnp.array(0.0))
        return DenseFactors(frame, normals)

    def tangent(self, factors: DenseFactors, vector: Array) -> Array:
        return factors.frame.tangent(vector)

    def projector(self, factors: DenseFactors, metric: Metric, rounding: Array) -> Projector:
        frame, moves = factors
        return Projector.along(moves, frame.solve, frame.weights, rounding)._replace(
            displacement=lambda multipliers: multipliers @ frame.normals
        )


@jax.custom_jvp
def half_log_gram(jacobian: Any, solver: GramSolver = Dense()) -> Array:  # noqa: B008
    """½ log det J Jᵀ, with a derivative that reuses the factorisation."""
    return _euclidean(jacobian, solver)[0].half_log_det


@half_log_gram.defjvp
def _half_log_gram_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    factors, slope = _euclidean(*primals)
    return factors.half_log_det, jax.tree.reduce(
        jnp.add, jax.tree.map(jnp.vdot, slope, tangents[0])
    )


def _euclidean(jacobian: Any, solver: GramSolver) -> tuple[Factors, Any]:
    n = jax.tree.leaves(jacobian)[0].shape[1]
    return solver.factor(jacobian, Metric.of(jnp.ones(n), low_rank=False), jnp.zeros(()))
