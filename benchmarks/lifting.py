"""`method="auto"` beside both forced methods, and the cost of a curved constraint by its scale.

python -m benchmarks.lifting
"""

import time
import warnings
from functools import partial

import numpy as np

import coarea
from benchmarks import large_problems, nuts_problems, problems
from benchmarks.against_mici import effective_draws
from benchmarks.samplers import CHAINS, stacked

SEEDS = (1, 2, 3)
# For each family: the model by scale, the scales, and the draws of each chain.
FAMILIES = {
    "curve": (problems.curve, (1.0, 0.1, 0.001), 20_000),
    "torus": (problems.torus, (0.3, 0.03), 20_000),
    "sphere": (problems.sphere, (0.1, 0.003), 5000),
    "stiefel": (problems.stiefel, (0.1, 0.003), 1500),
    "chain": (problems.chain, (0.1, 0.01), 1000),
    "milk": (problems.milk_model, (0.1, 0.01, 0.0001), 5000),
    "observations": (partial(large_problems.observations, 200), (0.01,), 3000),
    "soil": (lambda _: nuts_problems.soil().model, (None,), 10_000),
}


def rate(model, method, draws):
    """Effective draws per second once compiled, as a median; and whether anything was lifted."""
    run = partial(coarea.sample, model, chains=CHAINS, method=method)
    run(draws=2, warmup=2, seed=0)
    rates = []
    for seed in SEEDS:
        began = time.perf_counter()
        posterior = run(draws=draws, seed=seed).posterior
        seconds = time.perf_counter() - began
        kept = stacked(posterior[x].values for x in model.program.parameters)
        rates.append(effective_draws(kept) / seconds)
    return np.median(rates), bool(posterior.attrs["lifted"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| problem | scale | manifold | penalty | `auto` lifts | best / `auto` |")
    print("|---|--:|--:|--:|---|--:|")
    for name, (family, scales, draws) in FAMILIES.items():
        for scale in scales:
            model = family(scale)
            forced = {x: rate(model, x, draws)[0] for x in ("manifold", "penalty")}
            auto, lifts = rate(model, "auto", draws)
            cells = [
                name,
                f"{scale:g}" if scale else "unknown",
                *(f"{x:,.0f}" for x in forced.values()),
            ]
            cells += ["yes" if lifts else "no", f"{max(forced.values()) / auto:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print("\n| scale of the curve | effective draws per second |\n|--:|--:|")
    for scale in 10.0 ** -np.arange(2, 9, 2):
        print(f"| {scale:g} | {rate(problems.curve(scale), 'auto', 20_000)[0]:,.0f} |", flush=True)
