"""Run one chain in chunks of a single compiled program, through warm-up and sampling."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import BUFFER_SIZE, compiled, on_cpu
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import WINDOW_NUMBERS, Phase, StepSize, is_negligible, warmup_windows
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import integrator_for
from coarea.mcmc.jumps import Atlas, jump
from coarea.mcmc.metric import estimate_metric
from coarea.mcmc.nuts import Draw, Info, Limits, nuts
from coarea.mcmc.target import Target
from coarea.mcmc.u_turns import MAX_DEPTH

# Chunks return this often, for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.1
# Early windows only have to find the mass and a rough metric, which short orbits do.
_EARLY_DEPTH = 6
STATS = (*Info._fields, "lp", "energy", "step_size")


class Settings(NamedTuple):
    target_accept: Any
    max_halvings: Any
    confined: Any = False
    """For exploring one piece of the set."""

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
        self._executable = compiled(_advance, *self._context, *example)
        # Each call factors the linear constraints, which a chunk must be long enough to repay.
        began = time.perf_counter()
        np.asarray(self(*example)[1])
        self.chunk_seconds = max(_CHUNK_SECONDS, 8 * (time.perf_counter() - began))

    def with_atlas(self, atlas: Atlas | None) -> "Kernel":
        return self if atlas is None else Kernel(*self._recipe, atlas)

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
        self._noise_rng, self._seed_rng = map(np.random.default_rng, seed.spawn(2))
        self._noise = np.zeros((kernel.capacity, len(position)))
        self._seeds = np.zeros(kernel.capacity, np.uint64)
        self._chunk_length = min(4, kernel.capacity)

    def warm_up(self, iterations: int) -> Iterator[Chunk]:
        yield from self.fit_metric(iterations)
        yield from self.advance(iterations - sum(warmup_windows(iterations)), Phase.STEP_SIZE)

    def fit_metric(self, warmup: int) -> Iterator[Chunk]:
        """The windows of a warm-up of this length."""
        for length in warmup_windows(warmup):
            stride = min(1 + length * len(self.metric.scale) // WINDOW_NUMBERS, 1 + length // 40)
            chunks, done = [], 0
            for chunk in self.advance(length, Phase.of_window(length)):
                chunks.append(Chunk(*(x[-done % stride :: stride].copy() for x in chunk)))
                done += len(chunk.stats)
                yield chunk
            self.recent = Chunk.join(chunks)
            self.metric = estimate_metric(self.metric, *self.recent[:2])
            self.state = self.state._replace(step_size=self.state.step_size.restarted(length))

    def log_mass(self, chunk: Chunk) -> float:
        """Roughly, of the region that these draws fill, as if it were Gaussian."""
        energy = chunk.stats[:, STATS.index("energy")].mean()
        return self.metric.log_volume - np.nan_to_num(energy, nan=np.inf)

    def advance(self, iterations: int, phase: Phase = Phase.SAMPLING) -> Iterator[Chunk]:
        while iterations:
            count = min(iterations, self._chunk_length)
            self._noise_rng.standard_normal(out=self._noise[:count])
            self._seeds[:count] = self._seed_rng.bit_generator.random_raw(count)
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
        draw, info = nuts(integrator, step_size, limits, position, noise[i], seeds[i])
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
