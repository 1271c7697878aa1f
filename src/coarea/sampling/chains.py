"""Run the chains: side by side on threads, or as one vectorised batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, PriorityQueue
from threading import Event
from typing import Any, NamedTuple

import jax
import numpy as np

from coarea.compilation import Rowwise, cores, jit
from coarea.errors import ModelError
from coarea.mcmc.adaptation import Phase, tuning_left
from coarea.mcmc.batch import Batch, on_device
from coarea.mcmc.chain import Chain, Kernel, Settings, recall_strays
from coarea.planning.reduce import Reduction
from coarea.sampling.checkpoint import Keeper
from coarea.sampling.draws import Draws, memory, record
from coarea.sampling.pieces import Pieces
from coarea.sampling.remote import chunks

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
    keeper: Keeper
    started: Event
    """Set once the search for starts is over."""

    def resume(self, samplers: list[Any]) -> tuple[bool, list[int]]:
        """Whether warm-up is over, and how many iterations of its phase each sampler has run."""
        self.started.set()
        plan = {x: self.draws.attrs[x] for x in ("lifted", "solver")}
        if not (progress := self.keeper.resume(plan | {"size": self.reduction.target.size})):
            self.keeper.start(samplers, is_warm=False)
            return False, [0] * len(samplers)
        for sampler, (snapshot, is_warm, done) in zip(samplers, progress, strict=True):
            sampler.restore(snapshot)
            chains = len(self.draws.done) // len(samplers)
            self.report("Resuming", chains * (is_warm * self.warmup + done))
        return progress[0].is_warm, [x.done for x in progress]


def run_on_threads(job: Job, recorder: Future[Rowwise], executor: Executor | None) -> None:
    target, scale, draws = job.reduction.target, job.reduction.scale, job.draws
    kernel = Kernel(target, target.size, job.settings)
    pieces = job.pieces.result()
    atlas, starts = pieces.prepare(job.settings, len(draws.stats))
    kernel = kernel.with_atlas(atlas)
    seeds = job.seed.spawn(len(starts))
    chains = [Chain(kernel, x, scale, seed) for x, seed in zip(starts, seeds, strict=True)]
    is_warm, done = job.resume(chains)
    # With an executor, threads only wait.
    threads = len(chains) if executor else min(len(chains), cores())

    def warm_up(index: int, cancelled: Event) -> Iterator[int]:
        count = done[index]
        for chunk in chunks(executor, chains[index], job.warmup, 0, count, cancelled):
            count += len(chunk.stats)
            job.keeper.note(index, chains[index], count)
            job.report("Warming up", len(chunk.stats))
            yield count

    def collect(index: int, cancelled: Event) -> Iterator[int]:
        count = done[index] * is_warm
        for chunk in chunks(executor, chains[index], 0, draws.iterations, count, cancelled):
            kept, places = draws.note(slice(index, index + 1), count, chunk.stats[None])
            if places.stop > places.start:
                draws.store((index, places), *recorder.result()(chunk.positions[kept]))
            draws.done[index] = count = count + len(chunk.stats)
            job.keeper.note(index, chains[index], count)
            job.report("Sampling", len(chunk.stats))
            yield count

    if not is_warm:
        _side_by_side(warm_up, len(chains), threads, job.keeper)
        recall_strays(chains)
    bridges = None
    if atlas is None and chains[0].recent:
        recent = [chain.recent.positions for chain in chains if chain.recent]
        bridges = pieces.bridge_bottlenecks(recent, chains[0].metric.scale)
    kernel = kernel.with_atlas(bridges)
    for chain in chains:
        # A run that resumes builds the same bridges from the same draws.
        chain.kernel, chain.recent = kernel, chain.recent if bridges else None
    if not is_warm:
        job.keeper.start(chains, is_warm=True)
    _side_by_side(collect, len(chains), threads, job.keeper)


def run_in_batch(job: Job) -> None:
    target, draws, count = job.reduction.target, job.draws, len(job.draws.stats)
    _check_batch_size(job, count)
    pieces = job.pieces.result()
    atlas, starts = pieces.prepare(job.settings, count)
    batch = Batch(target, job.settings, atlas, starts, job.reduction.scale, job.seed)
    is_warm, (done,) = job.resume([batch])

    def advanced(phase: str) -> None:
        nonlocal done
        done += 1
        job.keeper.note(0, batch, done)
        job.keeper.save_if_due()
        job.report(phase, count)

    for _ in batch.fit_metric(0 if is_warm else job.warmup, done):
        advanced("Warming up")
    if atlas is None and len(batch.recent):
        batch.atlas = pieces.bridge_bottlenecks(list(batch.recent), batch.metric.scale)
    if batch.atlas is atlas:
        batch.recent = batch.recent[:0]
    if not is_warm:
        for _ in batch.advance(tuning_left(job.warmup, done), Phase.STEP_SIZE):
            advanced("Warming up")
        job.keeper.start([batch], is_warm=True)
        done = 0

    context = on_device((target, draws.wanted))
    for positions, _, stats in batch.advance(draws.iterations - done, Phase.SAMPLING):
        _, places = draws.note(slice(None), done, np.asarray(stats)[:, None])
        if places.stop > places.start:
            draws.store((slice(None), places.start), *_record_all(context, positions))
        draws.done[:] = done + 1
        advanced("Sampling")


_record_all = jit(jax.vmap(record, in_axes=(None, 0)))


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


def _side_by_side(
    run: Callable[[int, Event], Iterator[int]], count: int, threads: int, keeper: Keeper
) -> None:
    """Compiled code releases the GIL, so threads use all cores. An error or Ctrl-C stops all.

    The chain that is furthest behind goes next, so that all are as long whenever they stop.
    """
    cancelled, waiting = Event(), PriorityQueue[tuple[int, int, Iterator[int]]]()
    for index in range(count):
        waiting.put((0, index, run(index, cancelled)))

    def work() -> None:
        with suppress(Empty):
            while not cancelled.is_set():
                _, index, steps = waiting.get_nowait()
                if (done := next(steps, None)) is not None:
                    waiting.put((done, index, steps))

    pool = ThreadPoolExecutor(threads)
    try:
        working = {pool.submit(work) for _ in range(threads)}
        while working:
            finished, working = wait(working, 0.05, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            keeper.save_if_due()
    finally:
        cancelled.set()
        pool.shutdown(wait=False)  # One iteration may take longer than Ctrl-C should.
