"""Run one chain in chunks of a single compiled program, through warm-up and sampling."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import BUFFER_SIZE, compiled, on_cpu
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import StepSize, warmup_windows
from coarea.mcmc.halving import select
from coarea.mcmc.integrator import integrator_for
from coarea.mcmc.jumps import Atlas, jump
from coarea.mcmc.metric import estimate_metric
from coarea.mcmc.nuts import MAX_DEPTH, Info, nuts
from coarea.mcmc.target import Target

# Chunks return this often, for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.1
_JUMPS = 4
STATS = (*Info._fields, "lp", "energy", "step_size")


class Settings(NamedTuple):
    target_accept: Any
    max_halvings: Any
    confined: Any = False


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
        self.has_jumps = atlas is not None
        self.low_rank = target.gram.takes_low_rank
        self._recipe = target, size, settings
        self._context = on_cpu((target, settings, atlas))
        self.capacity = int(np.clip(BUFFER_SIZE // (2 * size + len(STATS)), 1, 2048))
        noise, seeds = np.zeros((self.capacity, size)), np.zeros(self.capacity, np.uint64)
        example = (
            Metric.of(np.ones(size), self.low_rank),
            initial_state(np.ones(size)),
            True,
            True,
            noise,
            seeds,
            0,
        )
        self._executable = compiled(_advance, *self._context, *example)

    def confined(self) -> "Kernel":
        """For exploring one piece of the set. It shares this kernel's executable."""
        target, size, settings = self._recipe
        return Kernel(target, size, settings._replace(confined=True))

    def with_atlas(self, atlas: Atlas) -> "Kernel":
        return Kernel(*self._recipe, atlas)

    def __call__(self, *arguments: Any) -> tuple[State, Array]:
        return self._executable(*self._context, *arguments)


class Chain:
    """The draws depend on the seed alone, not on how the work is cut into chunks."""

    def __init__(
        self, kernel: Kernel, position: np.ndarray, scale: np.ndarray, seed: np.random.SeedSequence
    ) -> None:
        self.state, self.metric = initial_state(position), Metric.of(scale, kernel.low_rank)
        self.kernel = kernel
        self.recent: Chunk | None = None
        """The last window of warm-up."""
        self._noise_rng, self._seed_rng = map(np.random.default_rng, seed.spawn(2))
        self._noise = np.zeros((kernel.capacity, len(position)))
        self._seeds = np.zeros(kernel.capacity, np.uint64)
        self._chunk_length = 4

    def warm_up(self, iterations: int) -> Iterator[Chunk]:
        windows = warmup_windows(iterations)
        # The metric must fit a piece, not the distances between pieces.
        for length in windows:
            chunks = []
            for chunk in self.advance(length, adapt=True, jumps=False):
                chunks.append(chunk)
                yield chunk
            self.recent = Chunk.join(chunks)
            self.metric = estimate_metric(self.metric, *self.recent[:2])
            # The longer the window, the less its metric moves the step size.
            step_size = self.state.step_size._replace(age=np.array(length // 10, float))
            self.state = self.state._replace(step_size=step_size)
        yield from self.advance(iterations - sum(windows), adapt=True)

    def log_mass(self, chunk: Chunk) -> float:
        """Roughly, of the region that these draws fill, as if it were Gaussian."""
        energy = chunk.stats[:, STATS.index("energy")].mean()
        return self.metric.log_volume - np.nan_to_num(energy, nan=np.inf)

    def advance(self, iterations: int, adapt: bool = False, jumps: bool = True) -> Iterator[Chunk]:
        while iterations:
            count = min(iterations, self._chunk_length)
            self._noise_rng.standard_normal(out=self._noise[:count])
            self._seeds[:count] = self._seed_rng.bit_generator.random_raw(count)
            began = time.perf_counter()
            self.state, output = self.kernel(
                self.metric, self.state, adapt, jumps, self._noise, self._seeds, count
            )
            rows = np.asarray(output).reshape(len(self._noise), -1)[:count].copy()
            chunk = Chunk(*np.hsplit(rows, self._noise.shape[1] * np.array([1, 2])))
            rate = count / max(time.perf_counter() - began, 1e-6)
            self._chunk_length = int(np.clip(rate * _CHUNK_SECONDS, 1, self.kernel.capacity))
            iterations -= count
            yield chunk


def initial_state(position: np.ndarray) -> State:
    step_size = StepSize(np.array(np.log(0.4)), np.zeros(()))
    return State(position, step_size)


def _advance(
    target: Target,
    settings: Settings,
    atlas: Atlas | None,
    metric: Metric,
    state: State,
    adapt: Array,
    jumps: Array,
    noise: Array,
    seeds: Array,
    count: Array,
) -> tuple[State, Array]:
    def iterate(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, rows = carry
        position = state.position
        if atlas is not None:
            position = lax.fori_loop(
                0,
                _JUMPS * jumps,
                lambda k, q: jump(target, atlas, q, ~seeds[i] + k.astype(np.uint64)),
                position,
            )
        step_size = jnp.exp(state.step_size.log_value)
        draw, info = nuts(
            integrator,
            step_size,
            settings.max_halvings,
            max_depth,
            position,
            noise[i],
            seeds[i],
        )
        tuned = state.step_size.update(info.acceptance_rate, settings.target_accept)
        stats = jnp.array([*info, draw.log_density, draw.energy, step_size], float)
        row = jnp.concatenate([draw.position, draw.acceleration, stats])
        rows = lax.dynamic_update_slice(rows, row, [i * width], allow_negative_indices=False)
        return State(draw.position, select(adapt, tuned, state.step_size)), rows

    target = target.folded()
    integrator = integrator_for(target, metric, settings.confined)
    max_depth = jnp.array(0 if target.rank == noise.shape[1] else MAX_DEPTH)
    width = 2 * noise.shape[1] + len(STATS)
    return lax.fori_loop(0, count, iterate, (state, jnp.zeros(len(noise) * width)))
