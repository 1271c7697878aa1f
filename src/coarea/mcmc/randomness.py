"""Uniform variates inside a transition, from one 64-bit seed.

This is SplitMix64. `jax.random` would add a large share to the time it takes to compile.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


def uniform(seed: Array, index: Array | int) -> Array:
    """The variate at `index` of the stream `seed`, in [0, 1)."""
    return (_bits(seed, index) >> 11) * 2.0**-53


def stream(seed: Array, index: Array | int) -> Array:
    """The seed of another stream, which is independent of this one and of its other offshoots."""
    return _bits(~seed, index)


def _bits(seed: Array, index: Array | int) -> Array:
    bits = seed + jnp.asarray(index + 1).astype(jnp.uint64) * _GOLDEN_GAMMA
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits ^ (bits >> 31)
