"""Factor a constraint Jacobian once, for both projections and the log-determinant."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# Below this many rows a loop of plain arithmetic beats a call into LAPACK.
_LAPACK_ROWS = 48
# Between equilibrated rows, a smaller coefficient is rounding and not a dependence.
_NEGLIGIBLE = 1e-11


class Frame(NamedTuple):
    """The normal space of a level set at one point.

    The Jacobian J is factored, never the Gram matrix J Jᵀ, whose rounding would swamp
    a tiny soft scale beside redundant rows.
    """

    normals: Array
    """(rank, n): orthonormal rows that span those of J."""
    solve: Array
    """(rank, m): maps a residual to the displacement along `normals` that causes it."""
    weights: Array
    """(m,): the reciprocal length of each row."""
    half_log_det: Array
    """½ log det J Jᵀ, or of the pseudo-determinant where rows are redundant."""

    def tangent(self, vector: Array) -> Array:
        return vector - (self.normals @ vector) @ self.normals

    def half_log_det_gradient(self) -> Array:
        """The derivative of `half_log_det` in J: the transposed pseudo-inverse."""
        return self.solve.T @ self.normals


class Redundancy(NamedTuple):
    """Describes rows that depend on each other in a way that varies over the set."""

    pivots: Any
    """Any array whose length is the rank: a shape is static under `jit`."""
    row_sizes: Any
    """Typical norm of each row, so that units do not decide which rows lead."""


def factor(jacobian: Array, redundancy: Redundancy | None = None) -> Frame:
    """Orthonormalise the rows of a Jacobian."""
    if redundancy is not None:
        return _factor_redundant(jacobian, redundancy)
    weights = lax.rsqrt(jnp.sum(jacobian**2, axis=1))
    if len(jacobian) <= 1:
        return Frame(
            jacobian * weights[:, None], jnp.diag(weights), weights, -jnp.log(weights).sum()
        )
    if len(jacobian) >= _LAPACK_ROWS:
        normals, upper = jnp.linalg.qr(jacobian.T)
        solve = jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper)), trans="T")
        return Frame(normals.T, solve, weights, jnp.log(jnp.abs(jnp.diag(upper))).sum())
    return _gram_schmidt(jacobian, weights)


def _gram_schmidt(jacobian: Array, weights: Array) -> Frame:
    """Modified Gram-Schmidt on [J, I], which leaves [normals, solve]."""
    m, n = jacobian.shape
    index = jnp.arange(m)
    in_jacobian = jnp.arange(n + m) < n

    def eliminate(k: Array, rows: Array) -> Array:
        row = lax.dynamic_index_in_dim(rows, k, keepdims=False, allow_negative_indices=False)
        overlaps = rows @ jnp.where(in_jacobian, row, 0.0)
        square = lax.dynamic_index_in_dim(overlaps, k, keepdims=False, allow_negative_indices=False)
        return rows - jnp.where((index > k) & (square != 0), overlaps / square, 0.0)[:, None] * row

    rows = lax.fori_loop(0, m - 1, eliminate, jnp.hstack([jacobian, jnp.eye(m)]))
    norms = jnp.sqrt(jnp.sum(rows[:, :n] ** 2, axis=1))
    rows = rows * (1 / norms)[:, None]
    return Frame(rows[:, :n], rows[:, n:], weights, jnp.log(norms).sum())


def _factor_redundant(jacobian: Array, redundancy: Redundancy) -> Frame:
    """Write J = B J_K for the best rows K here; then pdet G = det BᵀB det G_K."""
    sizes = redundancy.row_sizes
    balanced = jacobian / sizes[:, None]

    def pick(rest: Array, _: Array) -> tuple[Array, Array]:
        squares = jnp.sum(rest**2, axis=1)
        k = jnp.argmax(squares)
        return rest - jnp.outer(rest @ rest[k] / squares[k], rest[k]), k

    _, kept = lax.scan(pick, balanced, redundancy.pivots)
    leading = factor(balanced[kept])
    mixing = balanced @ leading.half_log_det_gradient().T
    mixing = jnp.where(jnp.abs(mixing) < _NEGLIGIBLE, 0.0, mixing) * sizes[:, None]
    columns = factor(mixing.T)
    return Frame(
        leading.normals,
        leading.solve @ columns.half_log_det_gradient(),
        1 / sizes,
        leading.half_log_det + columns.half_log_det,
    )
