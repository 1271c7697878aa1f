"""What checkpoints and executors cost, how soon Ctrl-C returns, and what 100 fits do to memory.

python -m benchmarks.long_runs [checkpoint] [interrupt] [memory] [executor]
"""

import signal
import sys
import tempfile
import time
import warnings
from threading import Timer

import numpy as np
import numpyro
import numpyro.distributions as dist

import coarea
from benchmarks import problems

# Cheap wide draws are the worst case for a checkpoint, and dear steps for Ctrl-C.
RUNS = {
    "torus": (problems.torus, 100_000),
    "sphere": (problems.sphere, 40_000),
    "stiefel": (problems.stiefel, 5000),
}


def seconds(model, **options):
    began = time.perf_counter()
    coarea.sample(model, seed=1, progress=False, **options)
    return time.perf_counter() - began


def compiled_runs():
    for name, (family, draws) in RUNS.items():
        model = family(None)
        seconds(model)
        yield name, model, draws


def checkpoint():
    for name, model, draws in compiled_runs():
        pairs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                pairs.append([seconds(model, draws=draws, checkpoint=x) for x in (None, folder)])
        plain, saved = np.median(pairs, axis=0)
        print(f"{name}: {plain:.2f} s, with a checkpoint {saved:.2f} s ({saved / plain - 1:+.1%})")


def interrupt(delay=2.0):
    for name, model, draws in compiled_runs():
        with tempfile.TemporaryDirectory() as folder:
            Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
            late = seconds(model, draws=10 * draws, checkpoint=folder) - delay
        print(f"{name}: the trace returns {late:.2f} s after Ctrl-C, with its checkpoint saved")


def memory():
    import psutil

    def model(y):
        x = numpyro.sample("x", dist.Normal().expand([20]))
        numpyro.sample("y", dist.Normal(x), obs=y)

    for fit in range(1, 111):
        y = np.random.default_rng(fit).standard_normal(20)
        seconds(coarea.from_numpyro(model, y).constrain(lambda p: p["x"] @ p["x"], 10.0))
        if fit in (10, 60, 110):
            print(f"after {fit} fits: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


def executor():
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        for name, model, draws in compiled_runs():
            first = seconds(model, executor=client.get_executor())
            here, there = (
                seconds(model, draws=draws, executor=x) for x in (None, client.get_executor())
            )
            print(f"{name}: {here:.2f} s, on two workers {there:.2f} s; {first:.1f} s to compile")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (checkpoint, interrupt, memory, executor):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
