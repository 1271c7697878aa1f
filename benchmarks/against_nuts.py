"""coarea beside the best NUTS.

python -m benchmarks.against_nuts [once] [problem ...]

With `once`, peers get one seed.
"""

import multiprocessing
import sys
import time
import warnings
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.samplers import CHAINS, PEERS, SAMPLERS

WARMUP, SEEDS, MAX_RHAT = 1000, (1, 2, 3), 1.01
# Of a large array, about this many elements are diagnosed.
MAX_ELEMENTS = 200
# A peer is stopped after this many times coarea's time, and at least a few seconds.
PATIENCE, LEAST_SECONDS = {"new_york": 2.5, "new_york_soft": 5}, 15
# A peer that gets less than this share of the best on the first seed is not run again.
CONTENDER = 0.5


class Result(NamedTuple):
    rate: float
    """Effective draws per second; 0 if the run failed or was stopped."""
    seconds: float = np.nan
    divergences: int = 0


@cache
def prepared(problem, sampler):
    import numpyro

    numpyro.set_host_device_count(CHAINS if sampler.startswith("NumPyro") else 1)
    warnings.simplefilter("ignore")
    from benchmarks.nuts_problems import PROBLEMS

    posed = PROBLEMS[problem]()
    began = time.perf_counter()
    run = SAMPLERS[sampler](posed)
    run(0, 2, 2)
    return run, posed.draws, time.perf_counter() - began


def compile_seconds(problem, sampler):
    return prepared(problem, sampler)[2]


def measure(problem, sampler, seed):
    from arviz_stats.base import array_stats

    from benchmarks.against_mici import effective_draws

    run, draws, _ = prepared(problem, sampler)
    began = time.perf_counter()
    read = run(seed, WARMUP, draws)
    seconds = time.perf_counter() - began
    draws, divergences = read()
    size = draws.shape[2]
    draws = draws[..., np.union1d(range(min(size, 8)), range(0, size, -(-size // MAX_ELEMENTS)))]
    rhat, ess = array_stats.rhat(np.moveaxis(draws, -1, 0)).max(), effective_draws(draws)
    print(f"  {sampler}, seed {seed}: {seconds:.2f} s, ESS {ess:.0f}, R-hat {rhat:.3f}, "
          f"{divergences} divergences", file=sys.stderr)  # fmt: skip
    return Result(ess / seconds * (rhat <= MAX_RHAT), seconds, divergences)


def runs(problem, sampler, seeds, limit=None):
    """The seconds to compile and the results, from a process that has the cores to itself."""
    results = []
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        compiling = pool.apply(compile_seconds, (problem, sampler))
        for seed in seeds:
            try:
                results.append(pool.apply_async(measure, (problem, sampler, seed)).get(limit))
            except multiprocessing.TimeoutError:
                print(f"  {sampler}: stopped after {limit:.0f} s", file=sys.stderr)
                return compiling, results + [Result(0.0)] * (len(seeds) - len(results))
    return compiling, results


def median(results):
    return sorted(results, key=lambda result: result.rate)[len(results) // 2]


def best_peer(problem, is_large, limit, seeds):
    peers = [x for x in PEERS if not (is_large and x.endswith("dense"))]
    first = {peer: runs(problem, peer, SEEDS[:1], limit) for peer in peers}
    best = max(results[0].rate for _, results in first.values())
    medians = [
        (median(results + runs(problem, peer, seeds[1:], limit)[1]), peer, compiling)
        for peer, (compiling, results) in first.items()
        if results[0].rate >= CONTENDER * best and np.isfinite(results[0].seconds)
    ]
    return max(medians, key=lambda x: x[0].rate, default=(Result(0.0), "", 0.0))


def row(problem, seeds):
    from benchmarks.nuts_problems import PROBLEMS

    print(problem, file=sys.stderr)
    model = PROBLEMS[problem]().model
    is_large = model.program.layout.size > 1000
    compiling, results = runs(problem, "coarea", SEEDS)
    ours = median(results)
    limit = max(LEAST_SECONDS, ours.seconds * PATIENCE.get(problem, 15))
    theirs, peer, their_compiling = best_peer(problem, is_large, limit, seeds)
    cells = [problem, f"{ours.rate:,.0f}" if ours.rate else "failed"]
    if theirs.rate:
        cells += [f"{theirs.rate:,.1f}", peer, f"{ours.rate / theirs.rate:,.1f}"]
        cells += [f"{ours.divergences} / {theirs.divergences}"]
        cells += [f"{compiling:.1f} / {their_compiling:.1f}"]
    else:
        cells += ["all failed", "", "", f"{ours.divergences}", f"{compiling:.1f}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    from benchmarks.nuts_problems import PROBLEMS

    print("| problem | coarea | best NUTS | which | ratio | divergences | compiling, s |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name in [word for word in sys.argv[1:] if word != "once"] or PROBLEMS:
        print(row(name, SEEDS[:1] if "once" in sys.argv else SEEDS), flush=True)
