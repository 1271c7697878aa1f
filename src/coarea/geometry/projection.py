"""Return a point to the level set along fixed normal directions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coarea.geometry.frame import factor

# Distances are in the metric, that is, in posterior standard deviations: no units enter.
TOLERANCE = 1e-9
# An iteration that has come this close and then stalls has met the rounding of the residual.
ROUNDING_LIMIT = 1e-4
_MAX_ITERATIONS = 40
# An iteration must shrink a squared error to this share of the best.
_PROGRESS = 0.9


class Projection(NamedTuple):
    position: Array
    multipliers: Array
    """The displacement that was taken off, along each normal."""
    converged: Array


class _Iterate(NamedTuple):
    multipliers: Array
    """The next to try."""
    corrected: Array
    """The best so far, after its own Newton step."""
    misfit: Array
    """The best residual, with rows of unit gradient."""
    square: Array
    """Of the Newton step from there."""
    setbacks: Array
    count: Array


def project(
    residual: Callable[[Array], Array],
    start: Array,
    normals: Array,
    solve: Array | None,
    weights: Array,
    limit: Array | float = ROUNDING_LIMIT,
) -> Projection:
    """Solve residual(start - normalsᵀ λ) = 0 for the Lagrange multipliers λ.

    This is Newton's method with the inverse Jacobian frozen at `solve` and a secant correction
    (Anderson mixing of depth one); with no `solve`, it is Newton's method in full. It gives up
    as soon as it gets worse, and puts a stall within `limit` of the solution down to rounding.
    The outcome is a function of the arguments alone, which is what the reverse check relies on.
    """

    def locate(multipliers: Array) -> Array:
        return start - multipliers @ normals

    def newton_step(position: Array) -> tuple[Array, Array]:
        if solve is not None:
            value = residual(position)
            return value, solve @ value
        value, slope = jax.linearize(residual, position)
        frame = factor(jax.vmap(slope, out_axes=1)(normals))
        return value, frame.solve @ value @ frame.normals

    def unfinished(best: _Iterate) -> Array:
        # Near the solution a setback may be the secant's fault, so a plain step gets a try.
        patience = jnp.where(best.square <= limit**2, 2, 1)
        hopeful = (best.setbacks < patience) & (best.count < _MAX_ITERATIONS)
        return hopeful & (best.square > TOLERANCE**2)

    def iterate(best: _Iterate) -> _Iterate:
        value, error = newton_step(locate(best.multipliers))
        misfit = weights * value
        # Beside nearly dependent rows the step can grow for a while as the residual falls.
        improved = (misfit @ misfit < _PROGRESS * best.misfit @ best.misfit) | (
            error @ error < _PROGRESS * best.square
        )
        change = misfit - best.misfit
        corrected = jnp.where(improved, best.multipliers + error, best.corrected)
        mix = jnp.where(
            improved & (best.count > 0) & (solve is not None),
            change @ misfit / (change @ change),
            0.0,
        )
        return _Iterate(
            corrected - mix * (corrected - best.corrected),
            corrected,
            jnp.where(improved, misfit, best.misfit),
            jnp.where(improved, error @ error, best.square),
            jnp.where(improved, 0, best.setbacks + 1),
            best.count + 1,
        )

    zeros, zero = jnp.zeros(len(normals)), jnp.array(0)
    if not len(zeros):
        return Projection(start, zeros, jnp.array(True))
    first = _Iterate(zeros, zeros, jnp.zeros_like(weights), jnp.array(jnp.inf), zero, zero)
    best = lax.while_loop(unfinished, iterate, first)
    converged = (best.square <= TOLERANCE**2) | (best.setbacks == 2)
    return Projection(locate(best.corrected), best.corrected, converged)
