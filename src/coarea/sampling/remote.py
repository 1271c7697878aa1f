"""Run a chain on an executor, a short segment at a time.

A segment is a pure function of the compiled kernel and the chain's state. So an executor may run
it anywhere, and again if a worker dies, and the draws are the same.
"""

import os
import pickle
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from threading import Event, Thread
from typing import Any

import numpy as np

from coarea.compilation import is_forked, one_blas_thread
from coarea.errors import ModelError
from coarea.mcmc.chain import Chain, Chunk, Kernel, Snapshot

# A segment is this long, or this large: enough to repay its journey, and little to lose.
_SECONDS, _NUMBERS = 1.0, 2_000_000
# After this many seconds with no result, the executor is asked whether it is still open.
_PATIENCE = 2.0


def check_executor(executor: object) -> None:
    if not isinstance(executor, Executor | None):
        raise ModelError(
            f"`executor` must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass `client.get_executor()`."
        )


def run_chain(
    executor: Executor | None, chain: Chain, warmup: int, draws: int
) -> tuple[Chain, Chunk]:
    """Warm the chain up, and draw. It waits, so call it from a thread for each chain."""
    deque(chunks(executor, chain, warmup, 0), maxlen=0)
    return chain, Chunk.join(chunks(executor, chain, 0, draws))


def chunks(
    executor: Executor | None,
    chain: Chain,
    warmup: int,
    draws: int,
    done: int = 0,
    cancelled: Event | None = None,
) -> Iterator[Chunk]:
    """Those of `chain.run`, from wherever the executor runs it. Warm-up sends back no positions."""
    while executor is not None and done < warmup + draws:
        is_here = isinstance(executor, ThreadPoolExecutor)
        kernel = chain.kernel if is_here else chain.kernel.portable()
        try:
            future = executor.submit(partial(_segment, kernel, chain.snapshot, warmup, draws, done))
            if not _completes(executor, future, cancelled):
                return
            snapshot, chunk = future.result()
        except Exception as error:  # Executors differ in what they raise. The model's own recur.
            message = "The executor is closed or broken, so the chains go on in this process"
            warnings.warn(f"{message}: {error!r}", stacklevel=1)
            break
        chain.restore(snapshot)
        done += len(chunk.stats)
        yield chunk
    yield from chain.run(warmup, draws, done)


def _completes(executor: Executor, future: Future[Any], cancelled: Event | None) -> bool:
    """Wait for a task. It raises what the executor raises once that takes no more tasks."""
    asked, patience = time.monotonic(), _PATIENCE
    try:
        while not (future.done() or (cancelled and cancelled.is_set())):
            wait([future], 0.1)
            # A Dask client that closes may leave its futures pending for ever.
            if not future.done() and time.monotonic() > asked + patience:
                asked, patience = time.monotonic(), min(2 * patience, 8 * _PATIENCE)
                executor.submit(abs, asked)  # Dask would not send a task that it has seen.
        return future.done()
    finally:
        if not future.done():  # Cancelling waits on that client too.
            Thread(target=future.cancel, daemon=True).start()


def _segment(
    kernel: Kernel, snapshot: Snapshot, warmup: int, draws: int, done: int
) -> tuple[Snapshot, Chunk]:
    if is_forked():
        return _relay(partial(_segment, kernel, snapshot, warmup, draws, done))
    position, kept, numbers = snapshot["state"][0], [], 0
    chain = Chain(kernel, position, position, np.random.SeedSequence(0))
    chain.restore(snapshot)
    width = len(position) if draws else 0
    with one_blas_thread():
        began = time.perf_counter()
        for positions, accelerations, stats in chain.run(warmup, draws, done):
            kept.append(Chunk(positions[:, :width].copy(), accelerations[:, :width].copy(), stats))
            numbers += 2 * positions.size + stats.size
            if numbers > _NUMBERS or time.perf_counter() - began > _SECONDS:
                break
    return chain.snapshot, Chunk.join(kept)


def _relay(task: Callable[[], Any]) -> Any:
    """JAX deadlocks in a forked worker, so that hands its tasks to a process of its own."""
    process = _server(os.getpid())
    try:
        pickle.dump(task, process.stdin)
        process.stdin.flush()
        result = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise BrokenExecutor("The process of a worker has died.") from error
    if isinstance(result, Exception):
        raise result
    return result


@cache
def _server(client: int) -> Any:
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever is printed must stay out of the results.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            task = pickle.load(sys.stdin.buffer)
            try:
                result = task()
            except Exception as error:
                result = error
            pickle.dump(result, results)
            results.flush()
