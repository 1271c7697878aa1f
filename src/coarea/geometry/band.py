"""LDLᵀ of banded matrices, many side by side. Arrays end with the axis of these lanes.

Independent blocks are short lanes, and a chain of constraints is one long lane.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Band(NamedTuple):
    lower: Array
    """(length, width, lanes): the entries of L below the diagonal, column by column."""
    reciprocals: Array
    """(length, lanes): of the pivots."""

    @classmethod
    def factor(cls, diagonal: Array, below: Array) -> "Band":
        """`below` holds each column's entries under the diagonal."""
        _, width, lanes = below.shape
        if not width:
            return cls(below, 1 / diagonal)

        def eliminate(update: Array, column: tuple[Array, Array]) -> tuple[Array, Band]:
            """`update` is what earlier columns take from the next `width` rows and columns."""
            rest = jnp.pad(update[1:], [(0, 1), (0, 1), (0, 0)])
            reciprocal, entries = 1 / (column[0] - update[0, 0]), column[1] - rest[:, 0]
            lower = entries * reciprocal
            return rest[:, 1:] + lower[:, None] * entries, cls(lower, reciprocal)

        return lax.scan(eliminate, jnp.zeros((width, width, lanes)), (diagonal, below))[1]

    @property
    def half_log_det(self) -> Array:
        return -0.5 * jnp.log(self.reciprocals).sum()

    def solve(self, right: Array) -> Array:
        _, width, lanes = self.lower.shape
        if not width:
            return right * self.reciprocals

        def forward(update: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            value = row[1] - update[0]
            return jnp.pad(update[1:], [(0, 1), (0, 0)]) + row[0] * value, value

        def backward(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            value = row[1] - jnp.sum(row[0] * later, axis=0)
            return jnp.concatenate([value[None], later[:-1]]), value

        zeros = jnp.zeros((width, lanes))
        _, half = lax.scan(forward, zeros, (self.lower, right))
        return lax.scan(backward, zeros, (self.lower, half * self.reciprocals), reverse=True)[1]
