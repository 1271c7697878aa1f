"""Run many chains as one vectorised program on JAX's default device, and tune them together."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import QUICK, jit
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import WINDOW_NUMBERS, Phase, StepSize
from coarea.mcmc.billiards import billiards
from coarea.mcmc.chain import STATS, Settings, Snapshot, statistics
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import integrator_for
from coarea.mcmc.lockstep import hmc
from coarea.mcmc.metric import estimate_metric, widest
from coarea.mcmc.moves import Moves
from coarea.mcmc.target import Target

# The metric is fitted on the host, to at most this many of the chains.
_MAX_TRACKED = 64


class _State(NamedTuple):
    positions: Any
    step_size: StepSize
    key: Any


class Batch:
    """The step size, the metric and the length of the trajectories are shared by all chains."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        moves: Moves,
        positions: np.ndarray,
        scale: np.ndarray,
        seed: np.random.SeedSequence,
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._context = on_device((target, settings, moves))
        self._state = _State(positions, StepSize.first(), jax.random.key(self._rng.integers(2**63)))
        self.metric = Metric.of(scale, target.gram.takes_low_rank)
        self._duration, self.has_own_metric = np.pi, target.walls is not None
        self._least_scale = target.least_scale
        self._window: list[np.ndarray] = []
        """All positions at its start, and then what is tracked of each iteration."""
        self.moved = np.zeros(len(positions), bool)
        """The chains that were frozen in warm-up, and went on from another's position."""

    @property
    def snapshot(self) -> Snapshot:
        """It is whole between any two iterations."""
        positions, step_size, key = self._state
        return {
            "state": [positions, *step_size],
            "metric": [*self.metric, self._duration],
            "random": [json.dumps(self._rng.bit_generator.state), jax.random.key_data(key)],
            "window": list(self._window),
            "moved": [self.moved],
        }

    def restore(self, snapshot: Snapshot) -> None:
        (positions, *step_size), (rng, key) = snapshot["state"], snapshot["random"]
        self._state = _State(positions, StepSize(*step_size), jax.random.wrap_key_data(key))
        self._rng.bit_generator.state = json.loads(str(rng))
        *metric, duration = snapshot["metric"]
        self.metric, self._duration = Metric(*metric), float(duration)
        self._window = list(snapshot.get("window", ()))
        (self.moved,) = snapshot.get("moved", [self.moved])

    def track(self, result: tuple[Array, Array, Array], length: int, seen: int) -> int:
        self._window = self._window or [np.asarray(result[0])]
        self._window.append(np.stack([x[:: self._stride(length)] for x in result[:2]]))
        return 1

    def end_window(self, length: int) -> None:
        (first, *kept), self._window = self._window, []
        draws, forces = np.stack(kept, axis=2)
        is_healthy = self._thaw(first)[:: self._stride(length)]
        self._fit(*(x[is_healthy] if is_healthy.any() else x for x in (draws, forces)))
        self._state = self._state._replace(step_size=self._state.step_size.restarted(length))

    def _stride(self, length: int) -> int:
        """Between the chains that a window of this length tracks."""
        count, size = self._state.positions.shape
        return -(-count // int(np.clip(WINDOW_NUMBERS // (length * size), 2, _MAX_TRACKED)))

    def advance(self, iterations: int, phase: Phase) -> Iterator[tuple[Array, Array, Array]]:
        """The positions, accelerations and statistics of each iteration, on the device."""
        tuning = on_device((self.metric, self._duration, phase.value))
        for _ in range(iterations):
            self._state, accelerations, stats = _advance(*self._context, *tuning, self._state)
            yield self._state.positions, accelerations, stats

    def _fit(self, draws: np.ndarray, forces: np.ndarray) -> None:
        # About each chain's own mean, since the metric must fit a component.
        draws, forces = (
            np.vstack(list(x - x.mean(axis=1, keepdims=True))) for x in (draws, forces)
        )
        self.metric = estimate_metric(self.metric, draws, forces, self._least_scale)
        # Up to half a period makes successive draws of the widest direction uncorrelated.
        self._duration = np.pi * widest(self.metric, draws)

    def _thaw(self, first: np.ndarray) -> np.ndarray:
        """A step that suits the others cannot free a frozen chain. Returns which were healthy."""
        positions = np.array(self._state.positions)
        is_healthy = (np.abs(positions - first) > 1e-6 * self.metric.scale).any(axis=1)
        if is_healthy.any():
            positions[~is_healthy] = self._rng.choice(positions[is_healthy], (~is_healthy).sum())
            self._state = self._state._replace(positions=positions)
            self.moved = self.moved | ~is_healthy
        return is_healthy


def on_device(tree: Any) -> Any:
    return jax.device_put(tree, jax.devices()[0])


@partial(jit, options=QUICK)
def _advance(
    target: Target,
    settings: Settings,
    moves: Moves,
    metric: Metric,
    duration: Array,
    phase: Array,
    state: _State,
) -> tuple[_State, Array, Array]:
    target, (count, size) = target.folded(), state.positions.shape
    key, *keys = jax.random.split(state.key, 4)
    noise, seeds = jax.random.normal(keys[0], (count, size)), jax.random.bits(keys[1], (count,))
    step_size, limits = (
        jnp.exp(state.step_size.log_value),
        settings.limits(phase, target.rank < size),
    )
    most = (1 << limits.depth) - 1
    longest = jnp.minimum(duration / step_size, most)
    n_steps = jnp.ceil(jax.random.uniform(keys[2]) * longest).astype(int)
    integrator = integrator_for(target, metric)

    def transition(position: Array, noise: Array, seed: Array) -> tuple[Array, Array, Array]:
        is_on = phase >= settings.moves_from
        position, _ = moves.apply(target, settings.limits(phase), is_on, position, seed)
        tuning = step_size, n_steps, limits.halvings, limits.is_falling
        if target.walls is None:
            draw, info = hmc(integrator, *tuning, position, noise, seed)
            info = info._replace(reached_max_treedepth=(longest == most) & (most > 0))
        else:
            draw, info = billiards(target.walls, step_size, limits, position, noise, seed)
        return draw.position, draw.acceleration, statistics(integrator, draw, info, step_size)

    positions, accelerations, stats = jax.vmap(transition)(state.positions, noise, seeds)
    column = dict(zip(STATS, stats.T, strict=True))
    is_whole = column["step_halvings"] == 0
    acceptance = column["acceptance_rate"] @ is_whole / jnp.maximum(is_whole.sum(), 1)
    tuned = state.step_size.update(acceptance, settings.target_accept)
    tuned = select((phase < Phase.SAMPLING.value) & is_whole.any(), tuned, state.step_size)
    return _State(positions, tuned, key), accelerations, stats
