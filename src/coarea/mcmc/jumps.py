"""Exact moves from a chart of one component or mode into a chart of another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coarea.geometry.gram import Dense, half_log_gram
from coarea.geometry.projection import ROUNDING_LIMIT, Projector, project
from coarea.mcmc.randomness import uniform
from coarea.mcmc.target import Target, is_on_set

# How far from its tangent plane a chart looks for the set, in posterior sds.
_REACH = 10.0


class Atlas(NamedTuple):
    """Charts, each of which maps z along its normals to the set, from origin + z @ tangents.

    Near the origin, draws have about standard normal z. Each field is stacked over the charts.
    """

    origin: Any
    tangents: Any
    normals: Any
    solve: Any
    """Maps a residual to a displacement along the normals."""
    weights: Any
    inverse: Any
    """Maps an offset from the origin to z, and then to its normal part in typical widths."""
    log_volume: Any
    """Of the tangents and the normals together."""
    log_peak: Any
    """The log of the weight over the volume that the chart's draws fill."""
    log_weight: Any


def jump(target: Target, atlas: Atlas, position: Array, seed: Array) -> Array:
    """One Metropolis move. The atlas may leave out the lifted coordinates."""
    chances = uniform(seed, jnp.arange(3))
    if (size := atlas.origin.shape[1]) == len(position):
        return _change_chart(target, atlas, position, chances)
    moved = _change_chart(target.unlifted(), atlas, position[:size], chances)
    return jnp.where(jnp.all(moved == position[:size]), position, target.lift(moved))


def _change_chart(target: Target, charts: Atlas, position: Array, chances: Array) -> Array:
    """Keep the coordinates z, and change the chart that they are read in.

    With both charts as auxiliary variables the move is its own inverse, provided that the old
    chart leads back to the start. That is checked, as in a RATTLE step.
    """

    def standardise(position: Array) -> tuple[Array, Array]:
        offsets = jnp.einsum("kij,kj->ki", charts.inverse, position - charts.origin)
        return offsets, jax.nn.log_softmax(charts.log_peak - 0.5 * jnp.sum(offsets**2, axis=1))

    offsets, log_shares = standardise(position)
    old, new = _choose(log_shares, chances[0]), _choose(charts.log_weight, chances[1])
    dimension = charts.tangents.shape[1]
    z = offsets[old, :dimension]

    def visit(index: Array) -> tuple[Array, Array, Array]:
        chart = jax.tree.map(lambda field: field[index], charts)
        projector = Projector.along(chart.normals, chart.solve, chart.weights, target.rounding)
        landing = project(
            target.residual,
            chart.origin + z @ chart.tangents,
            projector,
            _REACH,
            target.needs_full_newton,
        )
        point = landing.position
        _, slope = jax.linearize(target.residual, point)
        across = jax.vmap(slope, out_axes=1)(chart.normals)
        offsets, log_shares = standardise(point)
        log_mass = target.log_density(point) + chart.log_volume
        log_mass -= half_log_gram(across, Dense(target.redundancy))
        log_mass += log_shares[index] - chart.log_weight
        arrived = landing.converged & is_on_set(target, point) & jnp.isfinite(log_mass)
        return point, jnp.where(arrived, log_mass, jnp.nan), offsets[index]

    points, log_masses, landed = lax.map(visit, jnp.stack([old, new]))
    # Normal parts are measured in widths of at least 1e-3.
    returned = jnp.sum((landed[0] - offsets[old]) ** 2) <= (1e3 * ROUNDING_LIMIT) ** 2
    accept = returned & (chances[2] < jnp.exp(log_masses[1] - log_masses[0]))
    return jnp.where(accept, points[1], position)


def _choose(log_probabilities: Array, chance: Array) -> Array:
    probabilities = jnp.exp(log_probabilities)
    cumulative = jnp.tri(len(probabilities)) @ probabilities
    return jnp.sum(cumulative <= chance * cumulative[-1])
