"""A transition in which all chains take the same number of steps, as a vectorised batch must.

A tree, or a halved step, would make every chain wait for the slowest one.
"""

import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.adaptation import fall_tolerance
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import Integrator
from coarea.mcmc.nuts import Draw, Info, judge
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome
from coarea.mcmc.target import Point

# This share of the chains takes shorter steps each time, which gets them through sharp bends.
_CAUTIOUS = 0.2


def hmc(
    integrator: Integrator,
    step_size: Array,
    n_steps: Array,
    max_halvings: Array,
    is_falling: Array,
    position: Array,
    noise: Array,
    seed: Array,
) -> tuple[Draw, Info]:
    """Hamiltonian Monte Carlo for one chain, with a Metropolis test at the trajectory's end."""
    # Each further halving is half as likely. The choice ignores the state, so it is exact.
    halvings = jnp.clip(jnp.ceil(jnp.log2(_CAUTIOUS / uniform(seed, 0))), 0, max_halvings)

    def error(start: Draw, end: Point) -> Array:
        rise = end.log_density - start.log_density
        return (end.energy - start.energy) / fall_tolerance(is_falling, rise, len(position))

    def advance(i: Array, state: tuple[Draw, Point, Array]) -> tuple[Draw, Point, Array]:
        start, point, outcome = state
        is_moving = (i > 0) & (outcome == Outcome.OK.value)
        end, result = integrator.step(is_moving * step_size * 0.5**halvings, point)
        start = select(i == 0, Draw.at(end), start)
        outcome = jnp.where(is_moving, judge(result, error(start, end)), outcome)
        # A chain that has failed idles at its last good point.
        return start, select(outcome == Outcome.OK.value, end, point), outcome

    blank = integrator.blank(position, noise)
    first = Draw.at(blank), blank, jnp.array(Outcome.OK.value)
    start, end, outcome = lax.fori_loop(0, n_steps + 1, advance, first)
    acceptance = jnp.exp(-jnp.maximum(error(start, end), 0))
    acceptance = jnp.where(outcome == Outcome.OK.value, acceptance, 0.0)
    zero = jnp.zeros_like(n_steps)
    info = Info(n_steps, zero, acceptance, halvings, outcome, zero > 0)
    return select(uniform(seed, 1) < acceptance, Draw.at(end), start), info
