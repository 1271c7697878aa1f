"""Metropolis moves that change signs or swap two coordinates, where the residual allows it.

They reach mirror images of a component, and the faces that a minimum or a median makes, however
many of those there are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.randomness import uniform
from coarea.mcmc.target import Target

# The residuals are compared this far off the set, relative to each coordinate, and must agree to
# this share of their size there. The product is well above rounding.
_OFFSET, _AGREEMENT = 1e-3, 1e-5


class Symmetries(NamedTuple):
    groups: Any
    """(partitions, n): labels under which coordinates change sign together."""
    choices: Any
    """Rows of a partition, the label to flip in it, and a range in which to swap two coordinates.

    A label that no coordinate has flips nothing, and a range of one swaps nothing.
    """
    turns: Any
    """How many moves are tried before each trajectory."""

    def apply(self, choice: Array, chances: Array, coordinates: Array) -> Array:
        """The image of each row of coordinates. The same arguments undo it."""
        partition, label, start, stop = self.choices[choice]
        first, second = start + (chances * (stop - start)).astype(int)
        index = jnp.arange(coordinates.shape[-1])
        swapped = jnp.where(
            index == first,
            coordinates[:, second, None],
            jnp.where(index == second, coordinates[:, first, None], coordinates),
        )
        return jnp.where(self.groups[partition] == label, -swapped, swapped)


def symmetric_move(target: Target, symmetries: Symmetries, position: Array, seed: Array) -> Array:
    """One move, which is refused unless it maps the level sets around this one onto each other.

    Only then is the Fixman term the same at both ends. That is tested at a random point close by.
    """
    size, count = symmetries.groups.shape[1], len(symmetries.choices)
    chances = uniform(seed, jnp.arange(4 + size))
    own, noise = position[:size], position[size:]
    nearby = own * (1 + _OFFSET * (chances[4:] - 0.5))
    # A third of the turns do nothing, or a move that is always accepted would be periodic.
    choice = (1.5 * count * chances[0]).astype(int)
    image, beside = symmetries.apply(choice % count, chances[1:3], jnp.stack([own, nearby]))
    before, after = lax.map(
        lambda x: target.residual(jnp.append(x, 0 * noise)), jnp.stack([nearby, beside])
    )
    # The noise of a lifted row changes sign with its residual.
    signs = jnp.where(before * after < 0, -1.0, 1.0)[len(before) - len(noise) :]
    both = jnp.stack([position, jnp.append(image, signs * noise)])
    heights, residuals = jax.vmap(lambda q: (target.log_density(q), target.residual(q)))(both)
    misfits = jnp.abs(jnp.abs(after) - jnp.abs(before)) + jnp.abs(
        jnp.diff(jnp.abs(residuals), axis=0)
    )
    is_symmetric = jnp.all(misfits <= _AGREEMENT * (jnp.abs(before) + jnp.abs(after)))
    accept = (choice < count) & is_symmetric & (chances[3] < jnp.exp(heights[1] - heights[0]))
    return jnp.where(accept, both[1], position)
