"""The multinomial no-U-turn transition, as one flat loop over the leaves of its tree.

Leaf 0 is the start, and leaves 2^j to 2^(j+1) - 1 are the subtree of doubling j. Both ends
keep their momentum pointing outwards, so time only ever runs forwards.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.halving import halving_step, select
from coarea.mcmc.metric import Metric
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome, rattle
from coarea.mcmc.target import Point, Target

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


class _Tree(NamedTuple):
    leaf: Array
    tip: Point
    other_end: Point
    spans: Array
    """Per height, the finished subtree that awaits its sibling: see `_merge`."""
    initial_energy: Array
    draw: Draw
    weight: Array
    subtree_draw: Draw
    subtree_weight: Array
    info: Info
    done: Array


def nuts(
    target: Target,
    metric: Metric,
    step_size: Array,
    max_halvings: Array,
    position: Array,
    noise: Array,
    seed: Array,
) -> tuple[Draw, Info]:
    """One transition from `position`, given standard normal `noise` and a 64-bit `seed`."""
    integrator = partial(rattle, target, metric)

    def grow(tree: _Tree) -> _Tree:
        leaf = tree.leaf
        # Leaf 0 is a step of length zero. It evaluates the start and projects the noise,
        # and spares the program a second copy of the model.
        is_start = leaf == 0
        step = halving_step(
            integrator,
            jnp.where(is_start, 0.0, step_size),
            jnp.where(is_start, 0, max_halvings),
            tree.tip,
        )
        tip, energy = step.end, step.end.energy
        initial_energy = jnp.where(is_start, energy, tree.initial_energy)
        error = energy - initial_energy
        diverged = ~(jnp.abs(error) < _DIVERGENCE)
        outcome = jnp.where(
            (step.outcome == Outcome.OK.value) & diverged, Outcome.DIVERGED.value, step.outcome
        )
        failed = outcome != Outcome.OK.value
        log_weight = jnp.where(failed, -jnp.inf, -error)

        chance = uniform(seed, 2 * leaf)
        subtree_weight = jnp.logaddexp(tree.subtree_weight, log_weight)
        replace = is_start | (chance < jnp.exp(log_weight - subtree_weight))
        subtree_draw = select(replace, _draw(tip), tree.subtree_draw)

        span, height, turned = _merge(tree.spans, leaf, tip.momentum)
        # Only the last merge of a doubling may turn without spoiling the new subtree.
        doubled = leaf + 1 == 1 << height
        accept = uniform(seed, 2 * leaf + 1)
        replace = is_start | (doubled & ~failed & (accept < jnp.exp(subtree_weight - tree.weight)))
        draw = select(replace, subtree_draw, tree.draw)

        swap = doubled & (uniform(seed, (2 << MAX_DEPTH) + height) < 0.5)
        span = lax.select(swap, -jnp.stack([span[1], span[0], span[2]]), span)
        other_end = select(is_start, tip.reverse(), tree.other_end)
        acceptance = jnp.where(step.halvings > 0, 0.0, jnp.exp(jnp.minimum(log_weight, 0.0)))
        full = (height == MAX_DEPTH) & ~turned & ~failed
        info = Info(
            n_steps=jnp.where(is_start, 0, tree.info.n_steps + step.substeps),
            tree_depth=64 - lax.clz(leaf),
            acceptance_rate=tree.info.acceptance_rate
            + (acceptance - tree.info.acceptance_rate) / jnp.maximum(leaf, 1),
            step_halvings=jnp.maximum(tree.info.step_halvings, step.halvings),
            outcome=outcome,
            reached_max_treedepth=full,
        )
        return _Tree(
            leaf=leaf + 1,
            tip=select(swap, other_end, tip),
            other_end=select(swap, tip, other_end),
            spans=lax.dynamic_update_index_in_dim(tree.spans, span, height, 0),
            initial_energy=initial_energy,
            draw=draw,
            weight=jnp.where(doubled, jnp.logaddexp(tree.weight, subtree_weight), tree.weight),
            subtree_draw=subtree_draw,
            subtree_weight=jnp.where(doubled, -jnp.inf, subtree_weight),
            info=info,
            done=failed | turned | full,
        )

    start = Point.blank(target, position, noise)
    zero, no, nothing = jnp.array(0), jnp.array(False), jnp.array(-jnp.inf)
    seedling = _Tree(
        leaf=zero,
        tip=start,
        other_end=start,
        spans=jnp.zeros((MAX_DEPTH + 1, 3, len(position))),
        initial_energy=nothing,
        draw=_draw(start),
        weight=nothing,
        subtree_draw=_draw(start),
        subtree_weight=nothing,
        info=Info(zero, zero, jnp.array(0.0), zero, zero, no),
        done=no,
    )
    tree = lax.while_loop(lambda tree: ~tree.done, grow, seedling)
    return tree.draw, tree.info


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

    return lax.while_loop(
        lambda state: ((leaf >> state[1]) & 1 == 1) & ~state[2],
        join,
        (jnp.stack([momentum] * 3), jnp.array(0), jnp.array(False)),
    )


def _turns(first: Array, last: Array, total: Array) -> Array:
    return (jnp.sum(first * total) <= 0) | (jnp.sum(last * total) <= 0)
