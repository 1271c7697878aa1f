"""Cover one step of a trajectory with as many equal substeps as the curvature there needs.

A step takes 2^k substeps for the smallest k that works. The way back must choose the same
k, or the step is irreversible: so every coarser division is tried from the far end too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from coarea.mcmc.rattle import Outcome
from coarea.mcmc.target import Point

# A division works if the energy stays within a band of this width.
ENERGY_BAND = 3.0

Advance = Callable[[Array, Point], tuple[Point, Array]]


class Step(NamedTuple):
    end: Point
    outcome: Array
    halvings: Array
    substeps: Array
    """All integrator steps spent, on the way there and on checks."""


class _Trial(NamedTuple):
    step: Step
    """Trials begin at its `end`: that is the start, until a division works."""
    level: Array
    checking: Array
    done: Array


def select[Tree](condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: lax.select(condition, a, b), chosen, otherwise)


def halving_step(
    integrator: Advance,
    step_size: Array,
    max_halvings: Array,
    start: Point,
    band: Array | float = ENERGY_BAND,
) -> Step:
    """Advance by `step_size`, halving the substep up to `max_halvings` times."""

    def divide(anchor: Point, level: Array) -> tuple[Point, Array, Array, Array]:
        count = 1 << level

        def works(outcome: Array, low: Array, high: Array) -> Array:
            # The finest division is a last resort: the tree judges its energy error.
            accurate = (high - low <= band) | (level == max_halvings)
            return (outcome == Outcome.OK.value) & accurate

        def advance(state: tuple) -> tuple:
            point, _, low, high, taken = state
            point, outcome = integrator(step_size / count, point)
            energy = point.energy
            return point, outcome, jnp.minimum(low, energy), jnp.maximum(high, energy), taken + 1

        energy = anchor.energy
        end, outcome, low, high, taken = lax.while_loop(
            lambda state: (state[4] == 0) | ((state[4] < count) & works(*state[1:4])),
            advance,
            (anchor, jnp.array(Outcome.OK.value), energy, energy, jnp.array(0)),
        )
        return end, outcome, works(outcome, low, high), taken

    def attempt(trial: _Trial) -> _Trial:
        anchor = trial.step.end
        anchor = anchor._replace(momentum=jnp.where(trial.checking, -1, 1) * anchor.momentum)
        end, outcome, worked, taken = divide(anchor, trial.level)
        searching = ~trial.checking
        found = searching & (worked | (trial.level == max_halvings))
        checking = trial.checking | worked
        level = jnp.where(checking, trial.level - 1, trial.level + 1)
        mismatch = trial.checking & worked
        verdict = jnp.where(mismatch, Outcome.IRREVERSIBLE.value, Outcome.OK.value)
        step = Step(
            select(found, end, trial.step.end),
            jnp.where(searching, outcome, verdict),
            jnp.where(searching, trial.level, trial.step.halvings),
            trial.step.substeps + taken,
        )
        return _Trial(step, level, checking, mismatch | (level < 0) | (level > max_halvings))

    zero, no = jnp.array(0), jnp.array(False)
    first = _Trial(Step(start, zero, zero, zero), zero, no, no)
    return lax.while_loop(lambda trial: ~trial.done, attempt, first).step
