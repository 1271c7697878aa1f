"""Jacobians of residuals."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def linearise(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """The value and the Jacobian, by whichever mode of differentiation takes fewer passes."""
    value, push_forward = jax.linearize(function, point)
    if len(value) > len(point):
        return value, jax.vmap(push_forward, out_axes=1)(jnp.eye(len(point)))
    (rows,) = jax.vmap(jax.linear_transpose(push_forward, point))(jnp.eye(len(value)))
    return value, rows
