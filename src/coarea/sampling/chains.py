"""Run the chains: side by side on threads, or as one vectorised batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import jax
import numpy as np

from coarea.compilation import Rowwise, cores
from coarea.errors import ModelError
from coarea.mcmc.adaptation import Phase, warmup_windows
from coarea.mcmc.batch import Batch, on_device
from coarea.mcmc.chain import Chain, Kernel, Settings, recall_strays
from coarea.reduction.reduce import Reduction
from coarea.sampling.draws import Draws, memory, record
from coarea.sampling.pieces import Pieces

Report = Callable[[str, int], None]
# About how many arrays the size of a point's factors a step holds at once.
_COPIES = 12


class Job(NamedTuple):
    reduction: Reduction
    settings: Settings
    pieces: Future[Pieces]
    warmup: int
    seed: np.random.SeedSequence
    report: Report
    draws: Draws
    """To be filled."""


def run_on_threads(job: Job, recorder: Future[Rowwise]) -> None:
    target, scale, draws = job.reduction.target, job.reduction.scale, job.draws
    kernel = Kernel(target, target.size, job.settings)
    pieces = job.pieces.result()
    atlas, starts = pieces.prepare(job.settings, len(draws.stats))
    kernel = kernel.with_atlas(atlas)
    seeds = job.seed.spawn(len(starts))
    chains = [Chain(kernel, x, scale, seed) for x, seed in zip(starts, seeds, strict=True)]

    def warm_up(index: int) -> Iterator[None]:
        for chunk in chains[index].warm_up(job.warmup):
            job.report("Warming up", len(chunk.stats))
            yield

    def collect(index: int) -> Iterator[None]:
        done = 0
        for chunk in chains[index].advance(draws.iterations):
            kept, places = draws.note(slice(index, index + 1), done, chunk.stats[None])
            if places.stop > places.start:
                draws.store((index, places), *recorder.result()(chunk.positions[kept]))
            draws.done[index] = done = done + len(chunk.stats)
            job.report("Sampling", len(chunk.stats))
            yield

    _side_by_side(warm_up, len(chains))
    recall_strays(chains)
    if atlas is None and chains[0].recent:
        recent = [chain.recent.positions for chain in chains if chain.recent]
        kernel = kernel.with_atlas(pieces.bridge_bottlenecks(recent, chains[0].metric.scale))
        for chain in chains:
            chain.kernel = kernel
    _side_by_side(collect, len(chains))


def run_in_batch(job: Job) -> None:
    target, draws, count = job.reduction.target, job.draws, len(job.draws.stats)
    _check_batch_size(job, count)
    pieces = job.pieces.result()
    atlas, starts = pieces.prepare(job.settings, count)
    batch = Batch(target, job.settings, atlas, starts, job.reduction.scale, job.seed)
    for _ in batch.fit_metric(job.warmup):
        job.report("Warming up", count)
    if atlas is None and len(batch.recent):
        batch.atlas = pieces.bridge_bottlenecks(list(batch.recent), batch.metric.scale)
    for _ in batch.advance(job.warmup - sum(warmup_windows(job.warmup)), Phase.STEP_SIZE):
        job.report("Warming up", count)

    context = on_device((target, draws.wanted))
    for done, (positions, _, stats) in enumerate(batch.advance(draws.iterations, Phase.SAMPLING)):
        _, places = draws.note(slice(None), done, np.asarray(stats)[:, None])
        if places.stop > places.start:
            draws.store((slice(None), places.start), *_record_all(context, positions))
        draws.done[:] = done + 1
        job.report("Sampling", count)


_record_all = jax.jit(jax.vmap(record, in_axes=(None, 0)))


def _check_batch_size(job: Job, count: int) -> None:
    target, device = job.reduction.target, jax.devices()[0]
    factors = jax.eval_shape(lambda: target.gram.blank(target.n_rows, target.size))
    entries = 4 * target.size + (not target.is_flat) * sum(x.size for x in jax.tree.leaves(factors))
    needed = 8 * _COPIES * count * entries
    if needed > (available := (device.memory_stats() or {}).get("bytes_limit", memory())):
        raise ModelError(
            f"A batch of {count:,} chains takes about {needed / 1e9:,.1f} GB, and the device has "
            f"{available / 1e9:,.1f} GB. Use at most {int(count * available / needed):,} chains."
        )


def _side_by_side(run: Callable[[int], Iterator[None]], count: int) -> None:
    """Compiled code releases the GIL, so threads use all cores. An error or Ctrl-C stops all."""
    cancelled = Event()

    def exhaust(index: int) -> None:
        for _ in run(index):
            if cancelled.is_set():
                return

    with ThreadPoolExecutor(min(count, cores())) as pool:
        try:
            list(pool.map(exhaust, range(count)))
        finally:
            cancelled.set()
