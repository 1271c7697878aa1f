"""Run one chain in chunks of a single compiled program, through warm-up and sampling."""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import BUFFER_SIZE, compiled, on_cpu
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import (
    WINDOW_NUMBERS,
    Phase,
    StepSize,
    is_negligible,
    tuning_left,
    windows_left,
)
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import integrator_for
from coarea.mcmc.jumps import Atlas, jump
from coarea.mcmc.metric import estimate_metric
from coarea.mcmc.nuts import Draw, Info, Limits, nuts
from coarea.mcmc.randomness import uniform
from coarea.mcmc.target import Target
from coarea.mcmc.u_turns import MAX_DEPTH

# Chunks return this often, for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.1
# Early windows only have to find the mass and a rough metric, which short orbits do.
_EARLY_DEPTH, BRIEF_DEPTH = 6, 3
# A step on a curved set can also fail to land, so it pays to keep it shorter.
_ACCEPT_IF_FLAT, _ACCEPT_IF_CURVED = 0.8, 0.9
_MAX_HALVINGS = 8
STATS = (*Info._fields, "lp", "energy", "step_size")

Snapshot = dict[str, list[Any]]
"""All that decides a sampler's later draws, as groups of arrays that it will not change."""


class Settings(NamedTuple):
    target_accept: Any
    max_halvings: Any
    confined: Any = False
    """For exploring one piece of the set."""
    brief: Any = 0.0
    """The share of orbits that are cut short: they sample stiff motions for less."""

    @classmethod
    def usual(
        cls, target: Target, target_accept: float | None = None, is_batch: bool = False
    ) -> "Settings":
        usual = _ACCEPT_IF_FLAT if target.is_flat or is_batch else _ACCEPT_IF_CURVED
        return cls(float(target_accept or usual), _MAX_HALVINGS)

    def limits(self, phase: Array, target: Target, size: int) -> Limits:
        is_early = phase == Phase.EARLY.value
        depth = jnp.where(is_early, _EARLY_DEPTH, MAX_DEPTH) * (target.rank < size)
        return Limits(self.max_halvings, depth, is_early)


class State(NamedTuple):
    position: Any
    step_size: StepSize


class Chunk(NamedTuple):
    positions: np.ndarray
    accelerations: np.ndarray
    stats: np.ndarray
    """One column for each of `STATS`."""

    @classmethod
    def join(cls, chunks: Iterable["Chunk"]) -> "Chunk":
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))


class Kernel:
    """The compiled transitions of one target, which any number of chains may share."""

    def __init__(
        self, target: Target, size: int, settings: Settings, atlas: Atlas | None = None
    ) -> None:
        self.low_rank = target.gram.takes_low_rank
        self._recipe = target, size, settings
        self._context = on_cpu((target, settings, atlas))
        self.capacity = int(np.clip(BUFFER_SIZE // (2 * size + len(STATS)), 1, 2048))
        noise, seeds = np.zeros((self.capacity, size)), np.zeros(self.capacity, np.uint64)
        example = (
            Metric.of(np.ones(size), self.low_rank),
            State(np.ones(size), StepSize.first()),
            Phase.SAMPLING.value,
            noise,
            seeds,
            0,
        )
        self._executable: Any = compiled(_advance, *self._context, *example)
        # Each call factors the linear constraints, which a chunk must be long enough to repay.
        began = time.perf_counter()
        np.asarray(self(*example)[1])
        self.chunk_seconds = max(_CHUNK_SECONDS, 8 * (time.perf_counter() - began))

    def with_settings(self, settings: Settings) -> "Kernel":
        """It compiles nothing."""
        other, (target, _, atlas) = copy(self), self._context
        other._context = target, on_cpu(settings), atlas
        return other

    def with_atlas(self, atlas: Atlas | None) -> "Kernel":
        return self if atlas is None else Kernel(*self._recipe, atlas)

    def portable(self) -> "Kernel":
        """A copy that pickles."""
        kernel = copy(self)
        del kernel._recipe
        kernel._context = [np.asarray(x) for x in jax.tree.leaves(self._context)]
        kernel._executable = self._executable.portable()
        return kernel

    def __call__(self, *arguments: Any) -> tuple[State, Array]:
        return self._executable(*self._context, *arguments)


class Chain:
    """The draws depend on the seed alone, not on how the work is cut into chunks."""

    def __init__(
        self, kernel: Kernel, position: np.ndarray, scale: np.ndarray, seed: np.random.SeedSequence
    ) -> None:
        self.state = State(position, StepSize.first())
        self.metric = Metric.of(scale, kernel.low_rank)
        self.kernel = kernel
        self.recent: Chunk | None = None
        """The last window of warm-up, thinned if it is large."""
        self._window: list[Chunk] = []
        self._rngs = [np.random.default_rng(child) for child in seed.spawn(2)]
        self._noise = np.zeros((kernel.capacity, len(position)))
        self._seeds = np.zeros(kernel.capacity, np.uint64)
        self._chunk_length = min(4, kernel.capacity)

    @property
    def snapshot(self) -> Snapshot:
        """It is whole between any two chunks."""
        return {
            "state": [np.asarray(x) for x in (self.state.position, *self.state.step_size)],
            "metric": list(self.metric),
            "random": [json.dumps(x.bit_generator.state) for x in self._rngs],
            "window": [array for chunk in self._window for array in chunk],
            "recent": list(self.recent or ()),
        }

    def restore(self, snapshot: Snapshot) -> None:
        (position, *step_size), window = snapshot["state"], snapshot.get("window", [])
        self.state, self.metric = State(position, StepSize(*step_size)), Metric(*snapshot["metric"])
        for rng, state in zip(self._rngs, snapshot["random"], strict=True):
            rng.bit_generator.state = json.loads(str(state))
        self._window = [Chunk(*window[i : i + 3]) for i in range(0, len(window), 3)]
        self.recent = Chunk(*snapshot["recent"]) if snapshot.get("recent") else None

    def run(self, warmup: int, draws: int, done: int = 0) -> Iterator[Chunk]:
        """Here and in warm-up, `done` is how many of the iterations have been run already."""
        yield from self.warm_up(warmup, done)
        yield from self.advance(draws - max(done - warmup, 0))

    def warm_up(self, iterations: int, done: int = 0) -> Iterator[Chunk]:
        yield from self.fit_metric(iterations, done)
        yield from self.advance(tuning_left(iterations, done), Phase.STEP_SIZE)

    def fit_metric(self, warmup: int, done: int = 0) -> Iterator[Chunk]:
        """The windows of a warm-up of this length."""
        for length, seen in windows_left(warmup, done):
            stride = min(1 + length * len(self.metric.scale) // WINDOW_NUMBERS, 1 + length // 40)
            self.recent = None
            for chunk in self.advance(length - seen, Phase.of_window(length)):
                self._window.append(Chunk(*(x[-seen % stride :: stride].copy() for x in chunk)))
                seen += len(chunk.stats)
                if seen == length:
                    self.recent, self._window = Chunk.join(self._window), []
                    self.metric = estimate_metric(self.metric, *self.recent[:2])
                    self.state = State(self.state.position, self.state.step_size.restarted(length))
                yield chunk

    def log_mass(self, chunk: Chunk) -> float:
        """Roughly, of the region that these draws fill, as if it were Gaussian."""
        energy = chunk.stats[:, STATS.index("energy")].mean()
        return self.metric.log_volume - np.nan_to_num(energy, nan=np.inf)

    def advance(self, iterations: int, phase: Phase = Phase.SAMPLING) -> Iterator[Chunk]:
        noise_rng, seed_rng = self._rngs
        while iterations:
            count = min(iterations, self._chunk_length)
            noise_rng.standard_normal(out=self._noise[:count])
            self._seeds[:count] = seed_rng.bit_generator.random_raw(count)
            began = time.perf_counter()
            self.state, output = self.kernel(
                self.metric, self.state, phase.value, self._noise, self._seeds, count
            )
            rows = np.asarray(output).reshape(len(self._noise), -1)[:count].copy()
            chunk = Chunk(*np.hsplit(rows, self._noise.shape[1] * np.array([1, 2])))
            rate = count / max(time.perf_counter() - began, 1e-6)
            wanted = rate * self.kernel.chunk_seconds
            self._chunk_length = int(np.clip(wanted, 1, self.kernel.capacity))
            iterations -= count
            yield chunk


def recall_strays(chains: list[Chain]) -> None:
    """Move a chain that warm-up left in a local mode with no mass to where the others are."""
    masses = np.array([chain.log_mass(chain.recent) if chain.recent else 0.0 for chain in chains])
    best = chains[np.argmax(masses)]
    for index in np.flatnonzero(is_negligible(masses - masses.max(), len(best.metric.scale))):
        stray = chains[index]
        stray.state, stray.metric, stray.recent = best.state, best.metric, best.recent
        deque(stray.advance(50), maxlen=0)


def statistics(draw: Draw, info: Info, step_size: Array) -> Array:
    return jnp.array([*info, draw.log_density, draw.energy, step_size], float)


def _advance(
    target: Target,
    settings: Settings,
    atlas: Atlas | None,
    metric: Metric,
    state: State,
    phase: Array,
    noise: Array,
    seeds: Array,
    count: Array,
) -> tuple[State, Array]:
    def iterate(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, rows = carry
        position = jump(target, atlas, phase, state.position, seeds[i])
        step_size = jnp.exp(state.step_size.log_value)
        is_brief = uniform(seeds[i], -1) < settings.brief
        own = limits._replace(
            depth=jnp.minimum(limits.depth, jnp.where(is_brief, BRIEF_DEPTH, MAX_DEPTH))
        )
        draw, info = nuts(integrator, step_size, own, position, noise[i], seeds[i])
        tuned = state.step_size.update(info.acceptance_rate, settings.target_accept)
        row = jnp.concatenate([draw.position, draw.acceleration, statistics(draw, info, step_size)])
        rows = lax.dynamic_update_slice(rows, row, [i * width], allow_negative_indices=False)
        tuned = select(phase < Phase.SAMPLING.value, tuned, state.step_size)
        return State(draw.position, tuned), rows

    target = target.folded()
    integrator = integrator_for(target, metric, settings.confined)
    limits = settings.limits(phase, target, noise.shape[1])
    width = 2 * noise.shape[1] + len(STATS)
    return lax.fori_loop(0, count, iterate, (state, jnp.zeros(len(noise) * width)))
