"""Return a point to the level set along fixed normal directions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Distances are in the metric, that is, in posterior standard deviations: no units enter.
TOLERANCE = 1e-9
# An iteration that has come this close and then stalls has met the rounding of the residual.
ROUNDING_LIMIT = 1e-4
_MAX_ITERATIONS = 40


class Projection(NamedTuple):
    position: Array
    multipliers: Array
    """The displacement that was taken off, along each normal."""
    converged: Array


class _Iterate(NamedTuple):
    multipliers: Array
    image: Array
    error: Array
    square: Array
    improving: Array
    count: Array


def project(
    residual: Callable[[Array], Array], start: Array, normals: Array, solve: Array
) -> Projection:
    """Solve residual(start - normalsᵀ λ) = 0 for the Lagrange multipliers λ.

    This is Newton's method with the inverse Jacobian frozen at `solve` and a secant correction
    (Anderson mixing of depth one). It gives up as soon as the error grows. The outcome is a
    function of the arguments alone, which is what the reverse check relies on.
    """

    def locate(multipliers: Array) -> Array:
        return start - multipliers @ normals

    def unfinished(last: _Iterate) -> Array:
        return last.improving & (last.square > TOLERANCE**2) & (last.count < _MAX_ITERATIONS)

    def iterate(last: _Iterate) -> _Iterate:
        error = solve @ residual(locate(last.multipliers))
        square, image, change = jnp.sum(error**2), last.multipliers + error, error - last.error
        improving = square < last.square
        secant = improving & (last.count > 0) & (square > TOLERANCE**2)
        mix = jnp.where(secant, jnp.sum(change * error) / jnp.sum(change**2), 0.0)
        multipliers = image - mix * (image - last.image)
        return _Iterate(multipliers, image, error, square, improving, last.count + 1)

    zeros = jnp.zeros(len(normals))
    if not len(zeros):
        return Projection(start, zeros, jnp.array(True))
    first = _Iterate(zeros, zeros, zeros, jnp.array(jnp.inf), jnp.array(True), jnp.array(0))
    last = lax.while_loop(unfinished, iterate, first)
    converged = last.square <= jnp.where(last.improving, TOLERANCE, ROUNDING_LIMIT) ** 2
    return Projection(locate(last.multipliers), last.multipliers, converged)
