"""coarea beside Mici, and beside NumPyro's NUTS on the soft version of each problem.

python -m benchmarks.against_mici [sustained|cold] [problem ...]
"""

import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

CORES = os.cpu_count()
# Draws per chain for coarea and for Mici; each takes some seconds.
SUSTAINED_DRAWS = {
    "torus": (100_000, 1000),
    "sphere": (30_000, 1000),
    "stiefel": (15_000, 1000),
    "curve": (200_000, 2000),
    "chain": (10_000, 600),
    "milk": (20_000, 800),
}
MICI_WARMUP = 300
SEEDS = 1, 2, 3
SOFT_SCALE = 0.01
# A peer that is this many times slower from cold is stopped.
PATIENCE = {"mici": 6, "numpyro": 2}


def effective_draws(draws):
    """The least of bulk and tail ESS over the parameters, on the last axis."""
    from arviz_stats.base import array_stats

    draws = np.moveaxis(draws, -1, 0)
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    return min(array_stats.ess(draws).min(), tail.min())


def mici_chain(name, seed, warmup, draws):
    from benchmarks import mici_problems

    return mici_problems.run_chain(mici_problems.PROBLEMS[name](), seed, warmup, draws)


def mici_chains(name, seeds, warmup, draws):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        runs = [pool.submit(mici_chain, name, seed, warmup, draws) for seed in seeds]
        results = [run.result() for run in runs]
    del os.environ["OPENBLAS_NUM_THREADS"]
    return results


def sustained(name, seed):
    """Effective draws per second: all of a second `sample` call, and Mici's sampling phase."""
    import coarea
    from benchmarks.problems import PROBLEMS

    our_draws, their_draws = SUSTAINED_DRAWS[name]
    model = PROBLEMS[name]()
    coarea.sample(model, seed=0, progress=False)
    began = time.perf_counter()
    posterior = coarea.sample(model, draws=our_draws, seed=seed, progress=False).posterior
    seconds = time.perf_counter() - began
    draws = [posterior[x].values.reshape(4, our_draws, -1) for x in model.program.parameters]
    ours = effective_draws(np.concatenate(draws, axis=2)) / seconds

    seeds = range(CORES * seed, CORES * (seed + 1))
    chains, seconds = zip(*mici_chains(name, seeds, MICI_WARMUP, their_draws), strict=True)
    return ours, effective_draws(np.stack(chains)) / np.mean(seconds)


def run_defaults(sampler, name):
    """Four chains of 1,000 + 1,000 iterations, in a process of their own."""
    if sampler == "mici":
        mici_chains(name, range(4), 1000, 1000)
        return
    import numpyro

    if sampler == "numpyro":
        numpyro.set_host_device_count(4)
    import jax

    import coarea
    from benchmarks.problems import PROBLEMS, soft_log_density

    if sampler == "coarea":
        coarea.sample(PROBLEMS[name](), seed=1)
        return
    log_density, size = soft_log_density(PROBLEMS[name](SOFT_SCALE))
    kernel = numpyro.infer.NUTS(potential_fn=lambda q: -log_density(q))
    mcmc = numpyro.infer.MCMC(
        kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
    )
    starts = np.random.default_rng(1).uniform(-2, 2, (4, size))
    mcmc.run(jax.random.key(1), init_params=starts)
    jax.block_until_ready(mcmc.get_samples())


def time_process(*arguments, limit=None):
    """Seconds and peak MiB; the seconds are `limit` if it had to be stopped."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], start_new_session=True)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if limit and time.perf_counter() - began > limit:
            os.killpg(process.pid, 9)
            process.wait()
            return limit, None
        time.sleep(0.01)
    if ended[1]:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - began, ended[2].ru_maxrss / 1024


def print_sustained(names):
    print("| problem | coarea, ESS/s | Mici, ESS/s | ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name in names:
        ours, theirs = np.median([sustained(name, seed) for seed in SEEDS], axis=0)
        ratios.append(ours / theirs)
        print(f"| {name} | {ours:,.0f} | {theirs:.1f} | {ratios[-1]:,.0f} |", flush=True)
    print(f"| geometric mean | | | {np.exp(np.mean(np.log(ratios))):,.0f} |\n")


def print_cold(names):
    print("| problem | coarea, s | MiB | Mici / coarea | NumPyro / coarea |\n|---|--:|--:|--:|--:|")
    for name in names:
        command = "-m", "benchmarks.against_mici", "run"
        ours, memory = time_process(*command, "coarea", name)
        ratios = []
        for peer, patience in PATIENCE.items():
            theirs, finished = time_process(*command, peer, name, limit=patience * ours)
            ratios.append(f"{theirs / ours:.1f}" if finished else f"over {patience}")
        print(f"| {name} | {ours:.1f} | {memory:.0f} | {' | '.join(ratios)} |", flush=True)
    seconds = min(time_process("-c", "import coarea")[0] for _ in range(3))
    print(f"\n`import coarea` takes {seconds:.2f} s.\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    words = sys.argv[1:]
    if words[:1] == ["run"]:
        run_defaults(*words[1:])
    else:
        names = [word for word in words if word in SUSTAINED_DRAWS] or list(SUSTAINED_DRAWS)
        # Cold comes first: a child's peak memory counts that of its parent at the fork.
        if "sustained" not in words:
            print_cold(names)
        if "cold" not in words:
            print_sustained(names)
