"""Return a point to the level set along fixed normal directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coarea.geometry.frame import factor
from coarea.geometry.jacobian import Function

# Distances are in the metric, that is, in posterior standard deviations: no units enter.
TOLERANCE = 1e-9
# Rounding may make the tolerance larger, but not beyond this.
ROUNDING_LIMIT = 1e-4
_MAX_ITERATIONS = 40
# An iteration must shrink a squared error to this share of the last.
_PROGRESS = 0.9


class Projector(NamedTuple):
    """The linearisation that a projection works with."""

    solve: Function
    """Maps a residual to multipliers, whose norm is the length of the move."""
    move: Function
    """Maps multipliers to a displacement in position."""
    displacement: Function
    """Maps them to that displacement in the metric's coordinates."""
    weights: Array
    """(m,): the reciprocal length of each row."""
    tolerance: Array
    """For each multiplier."""

    @classmethod
    def along(cls, moves: Array, solve: Array, weights: Array, rounding: Array) -> "Projector":
        """From matrices, and how much rounding each row of the residual may have."""
        bound = tolerance(jnp.abs(solve) @ rounding)
        return cls(lambda x: solve @ x, lambda x: x @ moves, lambda x: x, weights, bound)


def tolerance(rounding: Array) -> Array:
    return TOLERANCE + jnp.minimum(rounding, ROUNDING_LIMIT)


class Projection(NamedTuple):
    position: Array
    multipliers: Array
    """The displacement that was taken off, along each normal."""
    converged: Array


class _Iterate(NamedTuple):
    multipliers: Array
    """The next to try."""
    corrected: Array
    """The last that were tried, after their Newton step."""
    error: Array
    """That step."""
    misfit: Array
    """The residual, with rows of unit gradient."""
    is_improving: Array
    iteration: Array


def project(
    residual: Function,
    start: Array,
    projector: Projector,
    reach: Array | float,
    full_newton: bool = False,
) -> Projection:
    """Solve residual(start - move(λ)) = 0 for the Lagrange multipliers λ.

    Unless it is Newton's method in full, the Jacobian stays frozen and a secant makes up for it
    (Anderson mixing of depth one). It gives up as soon as it makes no progress, or would move
    beyond `reach`, where the residual may be slow to evaluate. The outcome is a
    function of the arguments alone, which is what the reverse check relies on.
    """
    solve, move, _, weights, bound = projector

    def newton_step(multipliers: Array) -> tuple[Array, Array]:
        position = start - move(multipliers)
        if not full_newton:
            value = residual(position)
            return value, solve(value)
        value, slope = jax.linearize(residual, position)
        frame = factor(jax.vmap(slope, out_axes=1)(jax.vmap(move)(jnp.eye(len(bound)))))
        return value, frame.solve @ value @ frame.normals

    def has_converged(last: _Iterate) -> Array:
        return jnp.all(jnp.abs(last.error) <= bound)

    def iterate(last: _Iterate) -> _Iterate:
        value, error = newton_step(last.multipliers)
        misfit, corrected = weights * value, last.multipliers + error
        # Beside nearly dependent rows the step can grow for a while as the residual falls.
        is_improving = (misfit @ misfit < _PROGRESS * last.misfit @ last.misfit) | (
            error @ error < _PROGRESS * last.error @ last.error
        )
        change = misfit - last.misfit
        use_secant = (last.iteration > 0) & (not full_newton)
        mix = jnp.where(use_secant, change @ misfit / (change @ change), 0.0)
        multipliers = corrected - mix * (corrected - last.corrected)
        if not full_newton:
            is_improving &= multipliers @ multipliers <= (2 * reach) ** 2
        return _Iterate(multipliers, corrected, error, misfit, is_improving, last.iteration + 1)

    zeros, yes = jnp.zeros(len(bound)), jnp.array(True)
    if not len(zeros):
        return Projection(start, zeros, yes)
    last = lax.while_loop(
        lambda last: last.is_improving & ~has_converged(last) & (last.iteration < _MAX_ITERATIONS),
        iterate,
        _Iterate(zeros, zeros, zeros + jnp.inf, jnp.zeros_like(weights), yes, jnp.array(0)),
    )
    converged = has_converged(last) & (last.corrected @ last.corrected <= reach**2)
    multipliers = jnp.where(converged, last.corrected, 0.0)
    return Projection(start - move(multipliers), multipliers, converged)
