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
from coarea.mcmc.adaptation import Phase, warm_up
from coarea.mcmc.batch import Batch, on_device
from coarea.mcmc.chain import Chain, Kernel, Settings
from coarea.planning.plan import Plan
from coarea.progress import Report
from coarea.sampling.checkpoint import Keeper
from coarea.sampling.draws import Draws, memory, record
from coarea.sampling.remote import chunks

# About how many arrays the size of a point's factors a step holds at once.
_COPIES = 12


class Job(NamedTuple):
    plan: Plan
    settings: Settings
    warmup: int
    seed: np.random.SeedSequence
    report: Report
    draws: Draws
    """To be filled."""
    keeper: Keeper

    def note_moved(self, moved: np.ndarray) -> None:
        self.draws.attrs["moved_chains"] = ", ".join(map(str, np.flatnonzero(moved)))

    def resume(self, samplers: list[Any]) -> tuple[bool, list[int]]:
        """Whether warm-up is over, and else how many of its iterations each sampler has run."""
        if stored := int(self.draws.done.sum()):
            self.report("Resuming", stored)
        if not (progress := self.keeper.resume(self.plan, samplers)):
            self.keeper.start(samplers, is_warm=False)
            return False, [0] * len(samplers)
        for sampler, (snapshot, is_warm, done) in zip(samplers, progress, strict=True):
            sampler.restore(snapshot)
            chains = len(self.draws.done) // len(samplers)
            self.report("Resuming", chains * (self.warmup if is_warm else done))
        return progress[0].is_warm, [x.done for x in progress]


def run_on_threads(job: Job, recorder: Future[Rowwise], executor: Executor | None) -> None:
    reduction, draws = job.plan.reduction, job.draws
    kernel = Kernel(reduction.target, reduction.target.size, job.settings, job.plan.moves)
    starts, tunings, moved = job.plan.starts(len(draws.stats))
    job.note_moved(moved)
    chains = [Chain(kernel, x, reduction.scale, job.seed.spawn(1)[0]) for x in starts]
    for chain, pilot in zip(chains, tunings, strict=True):
        if pilot is not None:
            chain.metric, chain.state = (
                pilot.metric,
                chain.state._replace(step_size=pilot.step_size),
            )
    is_warm, done = job.resume(chains)
    # With an executor, threads only wait.
    threads = len(chains) if executor else min(len(chains), cores())

    def tune(index: int, cancelled: Event) -> Iterator[int]:
        count = done[index]
        for chunk in chunks(executor, chains[index], job.warmup, 0, count, cancelled):
            count += len(chunk.stats)
            job.keeper.note(index, chains[index], count)
            job.report("Warming up", len(chunk.stats))
            yield count

    def collect(index: int, cancelled: Event) -> Iterator[int]:
        count = int(draws.done[index])
        for chunk in chunks(executor, chains[index], 0, draws.iterations, count, cancelled):
            kept, places = draws.note(slice(index, index + 1), count, chunk.stats[None])
            if places.stop > places.start:
                draws.store((index, places), *recorder.result()(chunk.positions[kept]))
            draws.done[index] = count = count + len(chunk.stats)
            job.keeper.note(index, chains[index], count)
            job.report("Sampling", len(chunk.stats))
            yield count

    if not is_warm:
        _side_by_side(tune, len(chains), threads, job.keeper)
        job.keeper.start(chains, is_warm=True)
    _side_by_side(collect, len(chains), threads, job.keeper)


def run_in_batch(job: Job) -> None:
    reduction, draws, count = job.plan.reduction, job.draws, len(job.draws.stats)
    _check_batch_size(job, count)
    starts, (pilot, *_), moved = job.plan.starts(count)
    scale = pilot.metric.scale if pilot else reduction.scale
    batch = Batch(reduction.target, job.settings, job.plan.moves, starts, scale, job.seed)
    is_warm, (done,) = job.resume([batch])

    def advanced(phase: str) -> None:
        nonlocal done
        done += 1
        job.keeper.note(0, batch, done)
        job.keeper.save_if_due()
        job.report(phase, count)

    if not is_warm:
        for _ in warm_up(batch, job.warmup, done):
            advanced("Warming up")
        job.keeper.start([batch], is_warm=True)

    done = int(draws.done[0])
    job.note_moved(moved | batch.moved)
    context = on_device((reduction.target, draws.recording(reduction.model.program)))
    for positions, _, stats in batch.advance(draws.iterations - done, Phase.SAMPLING):
        _, places = draws.note(slice(None), done, np.asarray(stats)[:, None])
        if places.stop > places.start:
            draws.store((slice(None), places.start), *_record_all(context, positions))
        draws.done[:] = done + 1
        advanced("Sampling")


_record_all = jit(jax.vmap(record, in_axes=(None, 0)))


def _check_batch_size(job: Job, count: int) -> None:
    target, device = job.plan.reduction.target, jax.devices()[0]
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
