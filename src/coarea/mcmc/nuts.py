"""The multinomial no-U-turn transition, without recursion.

Leaf 0 is the start, and leaves 2^j to 2^(j+1) - 1 are the subtree of doubling j. Both ends
keep their momentum pointing outwards, so time only ever runs forwards.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.halving import halving_step, select
from coarea.mcmc.integrator import Integrator
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome
from coarea.mcmc.target import Point

MAX_DEPTH = 10
_DIVERGENCE = 1000.0


class Draw(NamedTuple):
    position: Array
    acceleration: Array
    log_density: Array
    energy: Array


class Info(NamedTuple):
    n_steps: Array
    tree_depth: Array
    acceptance_rate: Array
    step_halvings: Array
    outcome: Array
    reached_max_treedepth: Array


class _Branch(NamedTuple):
    """The subtree that is growing."""

    leaf: Array
    """The number of the next leaf."""
    tip: Point
    spans: Array
    """Per height, the finished subtree that awaits its sibling: see `_merge`."""
    height: Array
    turned: Array
    initial_energy: Array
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
    other_end: Point
    draw: Draw
    log_weight: Array


def nuts(
    integrator: Integrator,
    step_size: Array,
    max_halvings: Array,
    max_depth: Array,
    position: Array,
    noise: Array,
    seed: Array,
) -> tuple[Draw, Info]:
    """One transition from `position`, given standard normal `noise` and a 64-bit `seed`."""

    def add_leaf(branch: _Branch) -> _Branch:
        leaf, info = branch.leaf, branch.info
        # Leaf 0 is a step of length zero.
        is_start = leaf == 0
        step = halving_step(
            integrator.step,
            jnp.where(is_start, 0.0, step_size),
            jnp.where(is_start, 0, max_halvings),
            branch.tip,
        )
        energy = step.end.energy
        initial_energy = jnp.where(is_start, energy, branch.initial_energy)
        is_stable = jnp.abs(energy - initial_energy) < _DIVERGENCE
        verdict = jnp.where(is_stable, Outcome.OK.value, Outcome.DIVERGED.value)
        outcome = jnp.where(is_start | (step.outcome == Outcome.OK.value), verdict, step.outcome)
        log_weight = jnp.where(outcome == Outcome.OK.value, initial_energy - energy, -jnp.inf)
        total = jnp.logaddexp(branch.log_weight, log_weight)
        is_chosen = is_start | (uniform(seed, leaf) < jnp.exp(log_weight - total))
        spans, height, turned = _merge(branch.spans, leaf, step.end.momentum)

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
        draw = select(is_chosen, _draw(step.end), branch.draw)
        return _Branch(leaf + 1, step.end, spans, height, turned, initial_energy, draw, total, info)

    def double(tree: _Tree) -> _Tree:
        first = tree.branch.leaf
        branch = lax.while_loop(
            lambda branch: (branch.leaf < jnp.maximum(2 * first, 1)) & ~branch.is_stopped,
            add_leaf,
            tree.branch._replace(log_weight=nothing),
        )
        stream = (1 << MAX_DEPTH) + 2 * branch.info.tree_depth
        is_valid = branch.is_whole & (branch.info.outcome == Outcome.OK.value)
        is_heavier = uniform(seed, stream) < jnp.exp(branch.log_weight - tree.log_weight)
        draw = select((first == 0) | (is_valid & is_heavier), branch.draw, tree.draw)

        turn_round = uniform(seed, stream + 1) < 0.5
        ends = branch.tip, select(first == 0, branch.tip.reverse(), tree.other_end)
        tip, other_end = select(turn_round, ends[::-1], ends)
        span = branch.spans[branch.height]
        span = lax.select(turn_round, -jnp.stack([span[1], span[0], span[2]]), span)
        spans = lax.dynamic_update_index_in_dim(branch.spans, span, branch.height, 0)
        log_weight = jnp.logaddexp(tree.log_weight, branch.log_weight)
        return _Tree(branch._replace(tip=tip, spans=spans), other_end, draw, log_weight)

    start = integrator.blank(position, noise)
    zero, no, nothing = jnp.array(0), jnp.array(False), jnp.array(-jnp.inf)
    spans = jnp.zeros((MAX_DEPTH + 1, 3, len(position)))
    info = Info(zero, zero, jnp.array(0.0), zero, zero, no)
    bud = _Branch(zero, start, spans, zero, no, nothing, _draw(start), nothing, info)
    tree = lax.while_loop(
        lambda tree: ~tree.branch.is_stopped & (tree.branch.leaf < 1 << max_depth),
        double,
        _Tree(bud, start, bud.draw, nothing),
    )
    return tree.draw, tree.branch.info


def _draw(point: Point) -> Draw:
    return Draw(point.position, point.acceleration, point.log_density, point.energy)


def _merge(spans: Array, leaf: Array, momentum: Array) -> tuple[Array, Array, Array]:
    """Join a new leaf to every subtree that it completes, up to the first U-turn.

    A span holds a subtree's first momentum, its last, and their sum over all leaves.
    """

    def join(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        right, height, _ = state
        left = lax.dynamic_index_in_dim(spans, height, keepdims=False)
        total = left[2] + right[2]
        # The two checks across the seam catch a turn that neither half nor the whole shows.
        turned = (
            _turns(left[0], right[1], total)
            | _turns(left[0], right[0], left[2] + right[0])
            | _turns(left[1], right[1], left[1] + right[2])
        )
        return jnp.stack([left[0], right[1], total]), height + 1, turned

    span, height, turned = lax.while_loop(
        lambda state: ((leaf >> state[1]) & 1 == 1) & ~state[2],
        join,
        (jnp.stack([momentum] * 3), jnp.array(0), jnp.array(False)),
    )
    return lax.dynamic_update_index_in_dim(spans, span, height, 0), height, turned


def _turns(first: Array, last: Array, total: Array) -> Array:
    displacement = total - 0.5 * (first + last)
    return (jnp.sum(first * displacement) <= 0) | (jnp.sum(last * displacement) <= 0)
