"""Run chains side by side on threads, and collect their draws."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import numpy as np

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.mcmc.chain import STATS, Chain
from coarea.model.program import Program

Report = Callable[[str, int], None]


class Draws(NamedTuple):
    """Arrays whose first two axes are the chain and the draw."""

    values: dict[str, np.ndarray]
    residuals: np.ndarray
    stats: np.ndarray


def allocate(program: Program, chains: int, draws: int) -> Draws:
    types = program.values.types
    needed = 8 * chains * draws * (sum(x.size for x in types.values()) + 2 * len(STATS))
    if needed > _memory():
        raise ModelError(
            f"{chains} chains of {draws:,} draws take {needed / 1e9:,.1f} GB, and this machine has "
            f"{_memory() / 1e9:,.1f} GB. Ask for fewer draws, or record fewer derived quantities."
        )
    values = {
        name: np.empty((chains, draws, *types[name].shape), types[name].dtype)
        for name in program.names
    }
    return Draws(values, np.empty((chains, draws)), np.empty((chains, draws, len(STATS))))


def warm_up(chains: list[Chain], iterations: int, report: Report) -> None:
    def run(index: int) -> Iterator[None]:
        for chunk in chains[index].warm_up(iterations):
            report("Warming up", len(chunk.stats))
            yield

    _side_by_side(run, len(chains))


def collect(chains: list[Chain], record: Rowwise, draws: Draws, report: Report) -> None:
    """Fill `draws`."""

    def run(index: int) -> Iterator[None]:
        done = 0
        for chunk in chains[index].advance(draws.stats.shape[1]):
            where = index, slice(done, done := done + len(chunk.stats))
            values, draws.residuals[where] = record(chunk.positions)
            draws.stats[where] = chunk.stats
            for name, kept in draws.values.items():
                kept[where] = values[name]
            report("Sampling", len(chunk.stats))
            yield

    _side_by_side(run, len(chains))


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
