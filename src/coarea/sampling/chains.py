"""Run chains side by side on threads, and collect their draws."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import numpy as np

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.mcmc.chain import STATS, Chain
from coarea.model.program import Program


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


def run_chains(
    chains: list[Chain],
    warmup: int,
    record: Rowwise,
    draws: Draws,
    report: Callable[[str, int], None],
) -> None:
    """Fill `draws`. Compiled code releases the GIL, so threads use all cores."""
    cancelled = Event()

    def run(index: int) -> None:
        chain, done = chains[index], 0
        for chunk in chain.warm_up(warmup):
            if cancelled.is_set():
                return
            report("Warming up", len(chunk.stats))
        for chunk in chain.advance(draws.stats.shape[1]):
            if cancelled.is_set():
                return
            where = index, slice(done, done := done + len(chunk.stats))
            values, draws.residuals[where] = record(chunk.positions)
            draws.stats[where] = chunk.stats
            for name, kept in draws.values.items():
                kept[where] = values[name]
            report("Sampling", len(chunk.stats))

    with ThreadPoolExecutor(min(len(chains), cores())) as pool:
        try:
            list(pool.map(run, range(len(chains))))
        finally:
            cancelled.set()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
