"""The U-turn checks of a growing tree, from the few leaves that they still need.

A leaf is kept as its momentum and its place: the trapezoid sum of the momenta on the way to it.
An even leaf begins subtrees and an odd one ends them. Its slot is the height of the largest, so
it is overwritten only when all its checks are done.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Leaves(NamedTuple):
    momenta: Array
    places: Array

    @classmethod
    def empty(cls, size: int, depth: int) -> "Leaves":
        return cls(*jnp.zeros((2, 2 * depth + 2, size)))

    def put(self, leaf: Array, momentum: Array, place: Array) -> "Leaves":
        write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return Leaves(
            write(self.momenta, momentum, _slot(leaf)), write(self.places, place, _slot(leaf))
        )

    def check(self, leaf: Array) -> tuple[Array, Array]:
        """Join the newest leaf to every subtree that it completes, up to the first U-turn.

        Returns the height reached and whether it turned. Beside the check of the whole, two
        across the seam catch a turn that neither half nor the whole shows.
        """

        def height(count: Array) -> Array:
            """Two single leaves need one check, and larger halves three."""
            return (count + 2) // 3

        def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
            count, half = state[0], 1 << height(state[0])
            first, seam = leaf + 1 - 2 * half, leaf - half
            start, origin = self._get(jnp.where(count % 3 == 2, seam, first))
            end, place = self._get(jnp.where(count % 3 == 1, seam + 1, leaf))
            along = jnp.sum(start * (place - origin)), jnp.sum(end * (place - origin))
            return count + 1, (along[0] <= 0) | (along[1] <= 0)

        count, turned = lax.while_loop(
            lambda state: ((leaf >> height(state[0])) & 1 == 1) & ~state[1],
            advance,
            (jnp.array(0), jnp.array(False)),
        )
        return jnp.where(count == 0, 0, height(count - 1) + 1), turned

    def _get(self, leaf: Array) -> tuple[Array, Array]:
        momentum, place = (
            lax.dynamic_index_in_dim(x, _slot(leaf), keepdims=False, allow_negative_indices=False)
            for x in self
        )
        return momentum, place


def _slot(leaf: Array) -> Array:
    """The count of equal trailing bits, apart for even and odd leaves; 0 for leaf 0."""
    odd = leaf & 1
    even = leaf + odd
    return jnp.where(leaf == 0, 0, 2 * (63 - lax.clz(even & -even)) + odd)
