"""The exact moves that carry a chain between components and modes, before each trajectory."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.jumps import Atlas, jump
from coarea.mcmc.loosening import Excursions, excursion
from coarea.mcmc.nuts import Limits
from coarea.mcmc.randomness import stream
from coarea.mcmc.symmetries import Symmetries, symmetric_move
from coarea.mcmc.target import Target

# A jump costs about as much as a step, and is accepted about one time in three.
_JUMPS = 4


class Moves(NamedTuple):
    """Only those that are present are compiled."""

    symmetries: Symmetries | None = None
    jumps: Atlas | None = None
    loosening: Excursions | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, move in self._asdict().items() if move is not None]

    def apply(
        self, target: Target, limits: Limits, is_on: Array, position: Array, seed: Array
    ) -> tuple[Array, Array]:
        """The new position, and the integrator steps that it took."""
        (symmetries, atlas, tuning), steps = self, jnp.array(0)
        if symmetries is not None:
            position = lax.fori_loop(
                0,
                symmetries.turns * is_on,
                lambda i, x: symmetric_move(target, symmetries, x, stream(stream(seed, 0), i)),
                position,
            )
        if atlas is not None:
            position = lax.fori_loop(
                0,
                _JUMPS * is_on,
                lambda i, x: jump(target, atlas, x, stream(stream(seed, 1), i)),
                position,
            )
        if tuning is not None:
            position, steps = excursion(target, tuning, limits, position, stream(seed, 2), is_on)
        return position, steps
