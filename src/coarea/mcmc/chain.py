"""Run one chain in chunks of a single compiled program, through warm-up and sampling."""

import json
import time
from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import BUFFER_SIZE, compiled, on_cpu
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import WINDOW_NUMBERS, Phase, StepSize, warm_up
from coarea.mcmc.billiards import billiards
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import Integrator, integrator_for
from coarea.mcmc.metric import estimate_metric
from coarea.mcmc.moves import Moves
from coarea.mcmc.nuts import Draw, Info, Limits, nuts
from coarea.mcmc.randomness import uniform
from coarea.mcmc.target import Target

# Chunks return this often, for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.1
# Quicker calls are joined, since storing a chunk takes about half a millisecond.
_LEAST_SECONDS = 0.01
# Early windows only have to find the mass and a rough metric, which short trajectories do.
_EARLY_DEPTH, BRIEF_DEPTH = 6, 3
# A step on a curved set can also fail to land, so it pays to keep it shorter.
_ACCEPT_IF_FLAT, _ACCEPT_IF_CURVED = 0.8, 0.9
MAX_HALVINGS = 8
USUAL_DEPTH = 10
# One call can run this many short chains, which spares small models most of their overhead.
_MAX_RESTARTS = 64
STATS = (*Info._fields, "lp", "energy", "step_size")

Snapshot = dict[str, list[Any]]
"""All that decides a sampler's later draws, as groups of arrays that it will not change."""


class Settings(NamedTuple):
    target_accept: Any
    max_halvings: Any
    max_depth: Any = USUAL_DEPTH
    room: Any = np.zeros(USUAL_DEPTH)
    """Any array whose length bounds `max_depth`: a shape is static under `jit`."""
    brief: Any = 0.0
    """The share of trajectories that are cut short: they sample stiff motions for less."""
    repeats: Any = 1
    """How many transitions make one of a chain's draws, once it is warm."""
    moves_from: Any = Phase.STEP_SIZE.value
    """Moves wait for the metric, which must fit a component and not the distances between them."""

    @classmethod
    def usual(
        cls,
        target: Target,
        target_accept: float | None = None,
        is_batch: bool = False,
        max_depth: int = USUAL_DEPTH,
    ) -> "Settings":
        usual = _ACCEPT_IF_FLAT if target.is_flat or is_batch else _ACCEPT_IF_CURVED
        room = np.zeros(max(max_depth, USUAL_DEPTH))
        return cls(float(target_accept or usual), MAX_HALVINGS, int(max_depth), room)

    def limits(self, phase: Array, has_freedom: bool = True) -> Limits:
        is_early = phase == Phase.EARLY.value
        depth = jnp.where(is_early, jnp.minimum(_EARLY_DEPTH, self.max_depth), self.max_depth)
        return Limits(self.max_halvings, depth * has_freedom, is_early, len(self.room))


class State(NamedTuple):
    position: Any
    step_size: StepSize

    @classmethod
    def at(cls, position: np.ndarray) -> "State":
        return cls(position, StepSize.first())

    @classmethod
    def after(cls, chunk: "Chunk", age: np.ndarray) -> "State":
        """Stacked, at the ends of several chains whose step sizes have been tuned for so long."""
        return cls(chunk.positions[:, -1], StepSize(np.log(chunk.stat("step_size")[:, -1]), age))


class Chunk(NamedTuple):
    positions: np.ndarray
    accelerations: np.ndarray
    stats: np.ndarray
    """One column for each of `STATS`."""

    @classmethod
    def join(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., STATS.index(name)]

    def merged(self, length: int) -> "Chunk":
        """The last draw of each stretch, with the stretch's steps and its worst outcome."""
        last = Chunk(*(x[length - 1 :: length].copy() for x in self))
        last.stat("n_steps")[:] = self.stat("n_steps").reshape(-1, length).sum(axis=1)
        last.stat("outcome")[:] = self.stat("outcome").reshape(-1, length).max(axis=1)
        return last

    def pooled(self) -> "Chunk":
        """The draws of stacked chains, one after another."""
        return Chunk(*(x.reshape(-1, x.shape[-1]) for x in self))

    def take(self, index: Any) -> "Chunk":
        return Chunk(*(x[index] for x in self))


class Kernel:
    """The compiled transitions of one target, which any number of chains may share."""

    def __init__(
        self, target: Target, size: int, settings: Settings, moves: Moves | None = None
    ) -> None:
        self.low_rank, self.size = target.gram.takes_low_rank, size
        self.least_scale = target.least_scale
        self.repeats, self.has_own_metric = int(settings.repeats), target.walls is not None
        self.capacity = int(np.clip(BUFFER_SIZE // (2 * size + len(STATS)), 1, 2048))
        self._restarts = np.zeros((min(_MAX_RESTARTS, self.capacity), size + 2))
        self._context = on_cpu((target, settings, moves or Moves()))
        self._no_restarts = on_cpu((self._restarts, 0))
        metric, state = Metric.of(np.ones(size), self.low_rank), State.at(np.ones(size))
        example = metric, state, Phase.SAMPLING.value, *self.buffers(), 0, *self._no_restarts
        self._executable: Any = compiled(_advance, *self._context, *example)
        # Each call factors the linear constraints, which a chunk must be long enough to repay.
        began = time.perf_counter()
        np.asarray(self._executable(*self._context, *example)[1])
        self.chunk_seconds = max(_CHUNK_SECONDS, 8 * (time.perf_counter() - began))

    def with_settings(self, settings: Settings) -> "Kernel":
        """It compiles nothing."""
        other, (target, _, moves) = copy(self), self._context
        other._context = target, on_cpu(settings), moves
        return other

    def portable(self) -> "Kernel":
        """A copy that pickles."""
        kernel = copy(self)
        kernel._context = [np.asarray(x) for x in jax.tree.leaves(self._context)]
        kernel._no_restarts = jax.tree.map(np.asarray, self._no_restarts)
        kernel._executable = self._executable.portable()
        return kernel

    def buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """For the normal noise and the seed of each iteration of a call."""
        return np.zeros((self.capacity, self.size)), np.zeros(self.capacity, np.uint64)

    def __call__(
        self,
        metric: Metric,
        state: State,
        phase: Phase,
        buffers: tuple[np.ndarray, np.ndarray],
        count: int,
        restarts: Any = None,
    ) -> tuple[State, Chunk]:
        rest = *buffers, count, *(restarts or self._no_restarts)
        state, output = self._executable(*self._context, metric, state, phase.value, *rest)
        rows = np.asarray(output).reshape(self.capacity, -1)[:count].copy()
        return state, Chunk(*np.hsplit(rows, [self.size, 2 * self.size]))

    def several(
        self, metric: Metric, states: State, phase: Phase, length: int, rng: np.random.Generator
    ) -> Chunk:
        """`length` iterations from each of the stacked states, as (states, length, ...)."""
        if length > self.capacity:
            head = self.several(metric, states, phase, self.capacity, rng)
            states = State.after(head, states.step_size.age + self.capacity)
            tail = self.several(metric, states, phase, length - self.capacity, rng)
            return Chunk(*map(np.hstack, zip(head, tail, strict=True)))
        rows, chunks = np.column_stack([states.position, *states.step_size]), []
        most, (noise, seeds) = min(len(self._restarts), self.capacity // length), self.buffers()
        for some in np.split(rows, range(most, len(rows), most)):
            count, restarts = len(some) * length, np.resize(some, self._restarts.shape)
            rng.standard_normal(out=noise[:count])
            seeds[:count] = rng.bit_generator.random_raw(count)
            state = State.at(some[0, :-2])
            chunks.append(self(metric, state, phase, (noise, seeds), count, (restarts, length))[1])
        return Chunk(*(x.reshape(len(rows), length, -1) for x in Chunk.join(chunks)))


class Chain:
    """The draws depend on the seed alone, not on how the work is cut into chunks."""

    def __init__(
        self, kernel: Kernel, position: np.ndarray, scale: np.ndarray, seed: np.random.SeedSequence
    ) -> None:
        self.state = State.at(position)
        self.metric = Metric.of(scale, kernel.low_rank)
        self.kernel = kernel
        self._window: list[Chunk] = []
        self._rngs = [np.random.default_rng(child) for child in seed.spawn(2)]
        self._buffers = kernel.buffers()
        self._chunk_length = min(4, kernel.capacity)

    @property
    def snapshot(self) -> Snapshot:
        """It is whole between any two chunks."""
        return {
            "state": [np.asarray(x) for x in (self.state.position, *self.state.step_size)],
            "metric": list(self.metric),
            "random": [json.dumps(x.bit_generator.state) for x in self._rngs],
            "window": [array for chunk in self._window for array in chunk],
        }

    def restore(self, snapshot: Snapshot) -> None:
        (position, *step_size), window = snapshot["state"], snapshot.get("window", [])
        self.state, self.metric = State(position, StepSize(*step_size)), Metric(*snapshot["metric"])
        for rng, state in zip(self._rngs, snapshot["random"], strict=True):
            rng.bit_generator.state = json.loads(str(state))
        self._window = [Chunk(*window[i : i + 3]) for i in range(0, len(window), 3)]

    def run(self, warmup: int, draws: int, done: int = 0) -> Iterator[Chunk]:
        """`done` is how many of the iterations have been run already."""
        yield from warm_up(self, warmup, done)
        yield from self.advance(draws - max(done - warmup, 0))

    @property
    def has_own_metric(self) -> bool:
        return self.kernel.has_own_metric

    def track(self, result: Chunk, length: int, seen: int) -> int:
        stride = min(1 + length * len(self.metric.scale) // WINDOW_NUMBERS, 1 + length // 40)
        self._window.append(Chunk(*(x[-seen % stride :: stride].copy() for x in result)))
        return len(result.stats)

    def end_window(self, length: int) -> None:
        window, self._window = Chunk.join(self._window), []
        self.metric = estimate_metric(self.metric, *window[:2], self.kernel.least_scale)
        self.state = State(self.state.position, self.state.step_size.restarted(length))

    def advance(self, iterations: int, phase: Phase = Phase.SAMPLING) -> Iterator[Chunk]:
        (noise_rng, seed_rng), (noise, seeds) = self._rngs, self._buffers
        repeats = min(self.kernel.repeats, len(seeds)) if phase == Phase.SAMPLING else 1
        parts, since = list[Chunk](), time.perf_counter()
        while iterations:
            count = repeats * min(iterations, max(self._chunk_length // repeats, 1))
            noise_rng.standard_normal(out=noise[:count])
            seeds[:count] = seed_rng.bit_generator.random_raw(count)
            began = time.perf_counter()
            self.state, chunk = self.kernel(self.metric, self.state, phase, self._buffers, count)
            rate = count / max(time.perf_counter() - began, 1e-6)
            wanted = rate * self.kernel.chunk_seconds
            self._chunk_length = int(np.clip(wanted, 1, self.kernel.capacity))
            iterations -= count // repeats
            parts.append(chunk)
            if not iterations or time.perf_counter() - since > _LEAST_SECONDS:
                chunk = Chunk.join(parts) if parts[1:] else chunk
                yield chunk.merged(repeats) if repeats > 1 else chunk
                parts, since = [], time.perf_counter()


def statistics(integrator: Integrator, draw: Draw, info: Info, step_size: Array) -> Array:
    energy = draw.energy + integrator.constant_energy
    return jnp.array([*info, draw.log_density, energy, step_size], float)


def _advance(
    target: Target,
    settings: Settings,
    moves: Moves,
    metric: Metric,
    state: State,
    phase: Array,
    noise: Array,
    seeds: Array,
    count: Array,
    restarts: Array,
    period: Array,
) -> tuple[State, Array]:
    """If `period` is positive, the next row of `restarts` replaces the state so often."""

    def iterate(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, rows = carry
        turn = lax.div(i, jnp.maximum(period, 1))
        fresh = lax.dynamic_index_in_dim(restarts, turn, 0, False, allow_negative_indices=False)
        is_due = (period > 0) & (turn * period == i)
        state = select(is_due, State(fresh[:-2], StepSize(fresh[-2], fresh[-1])), state)
        position, steps = moves.apply(
            target, settings.limits(phase), phase >= settings.moves_from, state.position, seeds[i]
        )
        step_size = jnp.exp(state.step_size.log_value)
        is_brief = uniform(seeds[i], -1) < settings.brief
        depth = jnp.where(is_brief, jnp.minimum(limits.depth, BRIEF_DEPTH), limits.depth)
        own = limits._replace(depth=depth)
        draw, info = transition(step_size, own, position, noise[i], seeds[i])
        tuned = state.step_size.update(info.acceptance_rate, settings.target_accept)
        stats = statistics(integrator, draw, info._replace(n_steps=info.n_steps + steps), step_size)
        row = jnp.concatenate([draw.position, draw.acceleration, stats])
        rows = lax.dynamic_update_slice(rows, row, [i * width], allow_negative_indices=False)
        tuned = select(phase < Phase.SAMPLING.value, tuned, state.step_size)
        return State(draw.position, tuned), rows

    target = target.folded()
    integrator = integrator_for(target, metric)
    has_walls = target.walls is not None
    transition = partial(billiards, target.walls) if has_walls else partial(nuts, integrator)
    limits = settings.limits(phase, target.rank < noise.shape[1])
    width = 2 * noise.shape[1] + len(STATS)
    return lax.fori_loop(0, count, iterate, (state, jnp.zeros(len(noise) * width)))
