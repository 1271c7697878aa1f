"""Jacobians of residuals: whole, or compressed by colouring."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Function = Callable[[Array], Array]


def linearise(function: Function, point: Array) -> tuple[Array, Array]:
    """The value and the Jacobian, by whichever mode of differentiation takes fewer passes."""
    value, push_forward = jax.linearize(function, point)
    if len(value) > len(point):
        return value, jax.vmap(push_forward, out_axes=1)(jnp.eye(len(point)))
    (rows,) = jax.vmap(jax.linear_transpose(push_forward, point))(jnp.eye(len(value)))
    return value, rows


class Compressed(NamedTuple):
    sums: Any
    """(colours, n): the sum of the rows of each colour. It is zero in the dense columns."""
    columns: Any
    """(k, m): the dense columns."""


class Colouring(NamedTuple):
    """A sparse Jacobian takes a forward pass for each dense column, and a reverse pass for each
    colour. Rows of one colour share none of the other columns."""

    members: Any
    """(colours, m): 1 for the rows of each colour."""
    owners: Any
    """(colours, n): the row that each entry of a sum comes from, or m for none."""
    basis: Any
    """(k, n): the unit vectors of the dense columns."""

    @classmethod
    def of(cls, pattern: "csr_array", dense_columns: np.ndarray, alone: Any = ()) -> "Colouring":
        """The rows in `alone` get the last colours, one each."""
        m, n = pattern.shape
        rest = without_columns(pattern, dense_columns)
        shared = np.setdiff1d(np.arange(m), alone)
        colours = np.zeros(m, int)
        colours[shared] = _greedy_colours(rest[shared])
        colours[np.array(alone, int)] = colours.max() + 1 + np.arange(len(alone))
        rows, columns = rest.nonzero()
        owners = np.full((colours.max() + 1, n), m, np.int32)
        owners[colours[rows], columns] = rows
        members = np.arange(len(owners))[:, None] == colours
        return cls(members.astype(float), owners, 1.0 * (dense_columns[:, None] == np.arange(n)))

    @property
    def entries(self) -> int:
        return self.owners.size + len(self.basis) * self.members.shape[1]

    def places(self, pattern: Any) -> np.ndarray:
        """Of the pattern's entries, in the sums and the columns laid end to end."""
        (m, n), columns = pattern.shape, pattern.indices
        rows = np.repeat(np.arange(m), np.diff(pattern.indptr))
        dense = (np.arange(1, len(self.basis) + 1) @ self.basis).astype(int)[columns] - 1
        in_sums = self.members.argmax(axis=0)[rows] * n + columns
        return np.where(dense < 0, in_sums, self.owners.size + dense * m + rows)

    def linearise(self, function: Function, point: Array) -> tuple[Array, Compressed]:
        value, push_forward = jax.linearize(function, point)
        (sums,) = jax.vmap(jax.linear_transpose(push_forward, point))(self.members)
        sums = jnp.where(self.owners < len(value), sums, 0.0)
        if not len(self.basis):
            return value, Compressed(sums, jnp.zeros((0, len(value))))
        return value, Compressed(sums, jax.vmap(push_forward)(self.basis))


def without_columns(matrix: "csr_array", columns: np.ndarray) -> "csr_array":
    """With these columns emptied."""
    matrix = matrix.copy()
    matrix.data[np.isin(matrix.indices, columns)] = 0
    matrix.eliminate_zeros()
    return matrix


def _greedy_colours(pattern: "csr_array") -> list[int]:
    """Each column keeps the colours of its rows as the bits of an integer."""
    taken, colours = [0] * pattern.shape[1], []
    columns, ends = pattern.indices.tolist(), pattern.indptr.tolist()
    for row in map(columns.__getitem__, map(slice, ends, ends[1:])):
        forbidden = 0
        for column in row:
            forbidden |= taken[column]
        lowest_free = ~forbidden & (forbidden + 1)
        for column in row:
            taken[column] |= lowest_free
        colours.append(lowest_free.bit_length() - 1)
    return colours
