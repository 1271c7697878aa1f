"""How a step, compiling and memory grow with the size of a structured problem.

python -m benchmarks.scaling
"""

import resource
import time
import warnings
from multiprocessing import get_context
from unittest import mock

CASES = [
    *((name, n) for name in ("chain", "state_space") for n in (100, 1000, 10_000)),
    *(("observations", n) for n in (1000, 10_000, 100_000)),
]
# Long enough to adapt the step size, and for the observations the metric.
WARMUP = {"chain": 12, "state_space": 30, "observations": 80}
STEPS_TIMES_SIZE = 3_000_000


def measure(name, n):
    """One chain through `sample`, with a clock on its compiled kernel."""
    import coarea
    from benchmarks import large_problems
    from coarea.mcmc import chain

    warnings.simplefilter("ignore")
    clock, advance, compiled = {}, chain.Chain.advance, chain.compiled

    def timed_compile(*arguments):
        began = time.perf_counter()
        executable = compiled(*arguments)
        clock.setdefault("compiling", time.perf_counter() - began)
        return executable

    def timed_advance(self, iterations, phase=chain.Phase.SAMPLING):
        if phase == chain.Phase.SAMPLING:
            steps, began = 0, time.perf_counter()
            while steps * n < STEPS_TIMES_SIZE:
                steps += sum((x.stats[:, 0] + 1).sum() for x in advance(self, 1 + 1000 // n))
            clock["step"] = (time.perf_counter() - began) / steps
        clock.setdefault("first", time.perf_counter())
        return advance(self, iterations, phase)

    began = time.perf_counter()
    with (
        mock.patch.object(chain, "compiled", timed_compile),
        mock.patch.object(chain.Chain, "advance", timed_advance),
    ):
        model = getattr(large_problems, name)(n)
        options = {"draws": 1, "warmup": WARMUP[name], "chains": 1, "method": "manifold"}
        solver = coarea.sample(model, seed=1, **options).posterior.attrs["solver"]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return solver, clock["step"], clock["compiling"], clock["first"] - began, memory


if __name__ == "__main__":
    print("| problem | n | solver | µs a step | growth | compiling, s | set-up, s | peak MiB |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    last = {}
    for name, n in CASES:
        with get_context("spawn").Pool(1) as pool:
            solver, step, compiling, start, memory = pool.apply(measure, (name, n))
        growth, last[name] = f"{step / last[name]:.1f}" if name in last else "", step
        cells = [name, f"{n:,}", solver, f"{1e6 * step:,.0f}", growth, f"{compiling:.1f}"]
        print(f"| {' | '.join(cells)} | {start:.1f} | {memory:,.0f} |", flush=True)
