"""Hamiltonian Monte Carlo that reflects at the walls of a polytope (Neal 2011, section 5.1).

A position z has unit mass, and stands for the variables x = centre + axes @ z, each of which lies
between two limits. A trajectory is followed in x, where a bounce reads one row of the covariance
axes @ axesᵀ and so costs O(n). Its duration is random: in a polytope that is round, a search for
U-turns would cost more than the bounces do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.mcmc.adaptation import fall_tolerance
from coarea.mcmc.halving import select
from coarea.mcmc.nuts import Draw, Info, Limits, judge
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome

# In widths. A Gaussian's period is 2π, and a polytope is crossed in about 3.
_DURATIONS = (1.0, 4.0)
# A trajectory meets each wall about once. One that needs far more is rejected.
_BOUNCES_PER_WALL, _SPARE_BOUNCES = 50, 5000


class Walls(NamedTuple):
    """A density on a polytope. It is a pytree."""

    density: Any
    """Has the `log_density` of x."""
    centre: np.ndarray
    axes: np.ndarray
    inverse: np.ndarray
    """Leads from x - centre back to z."""
    covariance: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    """The limits of x - centre."""
    pushed: np.ndarray
    """The variables on which the force acts. Any choice is exact, as the test sees all of them."""

    @classmethod
    def of(
        cls,
        density: Any,
        centre: np.ndarray,
        axes: np.ndarray,
        limits: tuple[np.ndarray, np.ndarray],
        pushed: np.ndarray,
    ) -> "Walls":
        # Widths may span many decades, so each variable is first put in its own units.
        widths = np.linalg.norm(axes, axis=1)
        basis, triangle = np.linalg.qr(axes / widths[:, None])
        inverse = np.linalg.solve(triangle, basis.T) / widths
        lower, upper = (x - centre for x in limits)
        return cls(density, centre, axes, inverse, axes @ axes.T, lower, upper, pushed)

    def holds(self, offset: Any) -> Any:
        """Whether x - centre lies within the walls, along its last axis."""
        return ((self.lower <= offset) & (offset <= self.upper)).all(axis=-1)


class _Flight(NamedTuple):
    offset: Array
    velocity: Array
    bounces: Array
    """How many more it may take."""


class _Path(NamedTuple):
    flight: _Flight
    kinetic: Array
    log_density: Array
    force: Array


def billiards(
    walls: Walls, step_size: Array, limits: Limits, position: Array, noise: Array, seed: Array
) -> tuple[Draw, Info]:
    """One transition from `position`, given standard normal `noise` and a 64-bit `seed`."""
    duration = _DURATIONS[0] + np.ptp(_DURATIONS) * uniform(seed, 0)
    step_size = step_size if len(walls.pushed) else duration  # With no force, one step is exact.
    wanted, most = jnp.ceil(duration / step_size).astype(int), (1 << limits.depth) - 1
    n_steps, step = jnp.minimum(wanted, most), duration / wanted
    response = walls.covariance[walls.pushed]

    def advance(i: Array, state: tuple[_Path, _Path]) -> tuple[_Path, _Path]:
        """A drift, and the half kicks on either side of its end. The first drift is empty."""
        start, (flight, kinetic, _, _) = state
        flight = _fly(walls, flight, step * (i > 0))
        log_density, gradient = jax.value_and_grad(walls.density.log_density)(
            walls.centre + flight.offset
        )
        force = gradient[walls.pushed]
        impulse = step * jnp.where((i == 0) | (i == n_steps), 0.5, 1.0) * force
        change = impulse @ response
        gain = impulse @ (flight.velocity + 0.5 * change)[walls.pushed]
        start = select(i == 0, _Path(flight, kinetic, log_density, force), start)
        flight = flight._replace(velocity=flight.velocity + change)
        return start, _Path(flight, kinetic + gain, log_density, force)

    def draw(path: _Path, position: Array) -> Draw:
        acceleration = path.force @ walls.axes[walls.pushed]
        return Draw(position, acceleration, path.log_density, path.kinetic - path.log_density)

    bounces = jnp.array(_SPARE_BOUNCES + _BOUNCES_PER_WALL * len(walls.centre))
    flight = _Flight(walls.axes @ position, walls.axes @ noise, bounces)
    blank = _Path(flight, 0.5 * noise @ noise, jnp.zeros(()), jnp.zeros(len(walls.pushed)))
    start, end = lax.fori_loop(0, n_steps + 1, advance, (blank, blank))

    error = (end.kinetic - end.log_density) - (start.kinetic - start.log_density)
    error /= fall_tolerance(limits.is_falling, end.log_density - start.log_density, len(noise))
    outcome = judge(jnp.array(Outcome.OK.value), error)
    is_valid = (outcome == Outcome.OK.value) & ((end.flight.bounces > 0) | limits.is_falling)
    acceptance = jnp.where(is_valid, jnp.exp(-jnp.maximum(error, 0)), 0.0)
    is_accepted, zero = uniform(seed, 1) < acceptance, jnp.zeros_like(n_steps)
    position = jnp.where(is_accepted, walls.inverse @ end.flight.offset, position)
    info = Info(n_steps, zero, acceptance, zero, outcome, wanted > most)
    return draw(select(is_accepted, end, start), position), info


def _fly(walls: Walls, flight: _Flight, time: Array) -> _Flight:
    """In a straight line from each wall to the next."""

    def to_next_wall(state: tuple[_Flight, Array]) -> tuple[_Flight, Array]:
        (offset, velocity, bounces), left = state
        room = jnp.where(velocity > 0, walls.upper - offset, offset - walls.lower)
        # Rounding may leave a variable just beyond a wall, from which it must still come back.
        rates = jnp.abs(velocity) / jnp.maximum(room, 1e-150)
        # As integers, positive floats keep their order, and their maximum is vectorised.
        order = lax.bitcast_convert_type(rates, np.int64)
        wall = jnp.max((order & -places) | np.arange(len(rates))) & (places - 1)
        rate, speed, row = (
            lax.dynamic_index_in_dim(x, wall, 0, False, allow_negative_indices=False)
            for x in (rates, velocity, walls.covariance)
        )
        hits = rate * left > 1
        span = jnp.where(hits, 1 / rate, left)
        variance = lax.dynamic_index_in_dim(row, wall, 0, False, allow_negative_indices=False)
        turn = jnp.where(hits, 2 * speed / variance, 0.0)
        return _Flight(offset + span * velocity, velocity - turn * row, bounces - 1), left - span

    places = 1 << len(walls.centre).bit_length()
    is_flying = lambda state: (state[1] > 0) & (state[0].bounces > 0)  # noqa: E731
    return lax.while_loop(is_flying, to_next_wall, (flight, time))[0]
