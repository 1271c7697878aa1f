"""The multinomial no-U-turn transition, without recursion.

Leaf 0 is the start, and leaves 2^j to 2^(j+1) - 1 are the subtree of doubling j. Both ends
keep their momentum pointing outwards, so time only ever runs forwards.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.adaptation import fall_tolerance
from coarea.mcmc.halving import ENERGY_BAND, halving_step, select
from coarea.mcmc.integrator import Integrator
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome
from coarea.mcmc.target import Point
from coarea.mcmc.u_turns import Leaves

_DIVERGENCE = 1000.0


class Limits(NamedTuple):
    halvings: Any
    depth: Any
    is_falling: Any
    """For the start of warm-up only, as it is not exact: see `fall_tolerance`."""
    room: int
    """The greatest `depth` that the compiled program has memory for."""


class Draw(NamedTuple):
    position: Array
    acceleration: Array
    log_density: Array
    energy: Array

    @classmethod
    def at(cls, point: Point) -> "Draw":
        return cls(point.position, point.acceleration, point.log_density, point.energy)


class Info(NamedTuple):
    n_steps: Array
    tree_depth: Array
    acceptance_rate: Array
    step_halvings: Array
    outcome: Array
    reached_max_treedepth: Array


class _End(NamedTuple):
    point: Point
    place: Array

    def reverse(self) -> "_End":
        return _End(self.point.reverse(), self.place)


class _Branch(NamedTuple):
    """The subtree that is growing."""

    leaf: Array
    """The number of the next leaf."""
    tip: _End
    leaves: Leaves
    height: Array
    turned: Array
    initial: Array
    """The energy and the log density at leaf 0."""
    draw: Draw
    log_weight: Array
    info: Info

    @property
    def is_whole(self) -> Array:
        """Whether it has joined the tree: a U-turn in that last merge does not spoil it."""
        return self.leaf == 1 << self.height

    @property
    def is_stopped(self) -> Array:
        return self.turned | (self.info.outcome != Outcome.OK.value)


class _Tree(NamedTuple):
    branch: _Branch
    other_end: _End
    draw: Draw
    log_weight: Array


def nuts(
    integrator: Integrator,
    step_size: Array,
    limits: Limits,
    position: Array,
    noise: Array,
    seed: Array,
) -> tuple[Draw, Info]:
    """One transition from `position`, given standard normal `noise` and a 64-bit `seed`."""

    max_halvings, max_depth, is_falling, room = limits

    def add_leaf(branch: _Branch) -> _Branch:
        leaf, info = branch.leaf, branch.info
        # Leaf 0 is a step of length zero.
        is_start = leaf == 0
        step = halving_step(
            integrator.step,
            jnp.where(is_start, 0.0, step_size),
            jnp.where(is_start, 0, max_halvings),
            branch.tip.point,
            jnp.where(is_falling, jnp.inf, ENERGY_BAND),
        )
        here = jnp.stack([step.end.energy, step.end.log_density])
        initial = jnp.where(is_start, here, branch.initial)
        error, rise = here - initial
        error /= fall_tolerance(is_falling, rise, len(position))
        outcome = judge(jnp.where(is_start, Outcome.OK.value, step.outcome), error)
        log_weight = jnp.where(outcome == Outcome.OK.value, -error, -jnp.inf)
        total = jnp.logaddexp(branch.log_weight, log_weight)
        is_chosen = is_start | (uniform(seed, leaf) < jnp.exp(log_weight - total))
        place = branch.tip.place + 0.5 * (branch.tip.point.momentum + step.end.momentum)
        leaves = branch.leaves.put(leaf, step.end.momentum, place)
        height, turned = leaves.check(leaf)

        # A halved step counts as rejected, so that warm-up makes halving the exception.
        acceptance = jnp.where(step.halvings > 0, 0.0, jnp.exp(jnp.minimum(log_weight, 0.0)))
        mean = info.acceptance_rate + (acceptance - info.acceptance_rate) / jnp.maximum(leaf, 1)
        info = Info(
            n_steps=jnp.where(is_start, 0, info.n_steps + step.substeps),
            tree_depth=64 - lax.clz(leaf),
            acceptance_rate=mean,
            step_halvings=jnp.maximum(info.step_halvings, step.halvings),
            outcome=outcome,
            reached_max_treedepth=(height == max_depth) & (max_depth > 0) & ~turned,
        )
        draw = select(is_chosen, Draw.at(step.end), branch.draw)
        tip = _End(step.end, place)
        return _Branch(leaf + 1, tip, leaves, height, turned, initial, draw, total, info)

    def double(tree: _Tree) -> _Tree:
        first = tree.branch.leaf
        branch = lax.while_loop(
            lambda branch: (branch.leaf < jnp.maximum(2 * first, 1)) & ~branch.is_stopped,
            add_leaf,
            tree.branch._replace(log_weight=nothing),
        )
        stream = (1 << room) + 2 * branch.info.tree_depth
        is_valid = branch.is_whole & (branch.info.outcome == Outcome.OK.value)
        is_heavier = uniform(seed, stream) < jnp.exp(branch.log_weight - tree.log_weight)
        draw = select((first == 0) | (is_valid & is_heavier), branch.draw, tree.draw)

        turn_round = uniform(seed, stream + 1) < 0.5
        ends = branch.tip, select(first == 0, branch.tip.reverse(), tree.other_end)
        tip, other_end = select(turn_round, ends[::-1], ends)
        leaves = branch.leaves.put(0 * first, -other_end.point.momentum, other_end.place)
        leaves = leaves.put(branch.leaf - 1, tip.point.momentum, tip.place)
        log_weight = jnp.logaddexp(tree.log_weight, branch.log_weight)
        return _Tree(branch._replace(tip=tip, leaves=leaves), other_end, draw, log_weight)

    start = _End(integrator.blank(position, noise), jnp.zeros_like(noise))
    zero, no, nothing = jnp.array(0), jnp.array(False), jnp.array(-jnp.inf)
    leaves = Leaves.empty(len(position), room)
    info = Info(zero, zero, jnp.array(0.0), zero, zero, no)
    bud = _Branch(zero, start, leaves, zero, no, jnp.zeros(2), Draw.at(start.point), nothing, info)
    tree = lax.while_loop(
        lambda tree: ~tree.branch.is_stopped & (tree.branch.leaf < 1 << max_depth),
        double,
        _Tree(bud, start, bud.draw, nothing),
    )
    return tree.draw, tree.branch.info


def judge(outcome: Array, energy_error: Array) -> Array:
    """The `Outcome` of a step, with divergence counted in."""
    verdict = jnp.where(
        jnp.abs(energy_error) < _DIVERGENCE, Outcome.OK.value, Outcome.DIVERGED.value
    )
    return jnp.where(outcome == Outcome.OK.value, verdict, outcome)
