"""Eigenvectors of a symmetric matrix, with the signs that Stan gives them.

No rule fixes those signs: they are what Householder's reduction and the implicit QR iteration
with Wilkinson's shift leave (Golub and Van Loan, Matrix Computations, section 8.3). So the
vectors come from LAPACK, and that iteration is run on one row only, to read off the signs.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import stanli
from jax import Array

from coarea.frontends.stan.values import by_lane

_EPSILON = np.finfo(float).eps
_MAX_SWEEPS = 30
"""For each eigenvalue."""


def eigenvectors(matrices: Any) -> Any:
    """In each lane. For data they are Stan's own, so also its basis where eigenvalues repeat."""
    if isinstance(matrices, np.ndarray) and matrices.size and np.isfinite(matrices).all():
        return np.stack([_stans()(x=np.tril(x) + np.tril(x, -1).T) for x in matrices])
    return by_lane(_of_one)(matrices)


@cache
def _stans() -> Any:
    code = "functions { matrix vectors(matrix x) { return eigenvectors_sym(x); } }"
    return stanli.Function("vectors", stan_code=code)


def _of_one(matrix: Any) -> Array:
    vectors = jnp.linalg.eigh(matrix)[1]
    if len(matrix) < 2:
        return vectors
    # It is orthogonal to no eigenvector, whatever pattern the matrix has.
    probe = np.random.default_rng(0).normal(size=len(matrix))
    is_turned = _in_eigenbasis(jax.lax.stop_gradient(matrix), probe) * (probe @ vectors) < 0
    return jnp.where(is_turned, -vectors, vectors)


@jax.jit
def _in_eigenbasis(matrix: Array, row: Array) -> Array:
    size, largest = len(matrix), abs(matrix).max()
    reflectors, main, side, factors = jax.lax.linalg.tridiagonal(
        matrix / jnp.where(largest > 0, largest, 1.0), lower=True
    )
    reflectors = jnp.tril(reflectors, -2) + np.eye(size, k=-1)

    def reflect(k: Array, row: Array) -> Array:
        return row - factors[k] * (row @ reflectors[:, k]) * reflectors[:, k]

    def deflated(main: Array, side: Array) -> Array:
        return jnp.where((side / _EPSILON) ** 2 <= abs(main[:-1]) + abs(main[1:]), 0.0, side)

    def sweep(state: Any) -> Any:
        count, *state = state
        main, side, row = _sweep(*state)
        return count + 1, main, deflated(main, side), row

    _, main, _, row = jax.lax.while_loop(
        lambda state: (abs(state[2]) > 0).any() & (state[0] < _MAX_SWEEPS * size),
        sweep,
        (0, main, deflated(main, side), jax.lax.fori_loop(0, size - 1, reflect, row)),
    )
    return row[jnp.argsort(main)]


def _sweep(main: Array, side: Array, row: Array) -> tuple[Array, Array, Array]:
    """Chase a bulge down the last block that is not yet diagonal."""
    ends = np.arange(1, len(main))
    last = jnp.where(side != 0, ends, 0).max()
    first = jnp.where((side == 0) & (ends < last), ends, 0).max()
    half, corner = (main[last - 1] - main[last]) / 2, side[last - 1]
    shift = main[last] - corner**2 / (half + jnp.where(half < 0, -1, 1) * jnp.hypot(half, corner))

    def rotate(k: Array, state: Any) -> Any:
        main, side, row, x, bulge = state
        length = jnp.hypot(x, bulge)
        cos, sin = x / length, bulge / length
        rotation = jnp.array([[cos, -sin], [sin, cos]])
        pair = k + np.arange(2)
        block = rotation.T @ jnp.array([[main[k], side[k]], [side[k], main[k + 1]]]) @ rotation
        above = jnp.where(k > first, length, 0.0)
        below = jnp.where(k + 1 < last, side[jnp.minimum(k + 1, last - 1)], 0.0)
        side = side.at[k - 1 + np.arange(3)].set(
            jnp.array([above, block[1, 0], cos * below]), mode="drop", wrap_negative_indices=False
        )
        main, row = main.at[pair].set(jnp.diag(block)), row.at[pair].set(row[pair] @ rotation)
        return main, side, row, block[1, 0], sin * below

    start = main, side, row, main[first] - shift, side[first]
    return jax.lax.fori_loop(first, last, rotate, start)[:3]
