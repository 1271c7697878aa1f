"""Benchmark small-area estimates of spending on milk, so that they add up to regional means.

The data are mean expenditures on fresh milk in 43 small areas in 1989 (Arora and Lahiri 1997;
You and Chapman 2006), from the package samplics 0.6.1 (MIT licence). They come with no outside
total, so each region's benchmark is the weighted mean of its own direct estimates.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import coarea

DATA = np.genfromtxt(Path(__file__).with_name("expenditure_on_milk.csv"), delimiter=",", names=True)
REGION = DATA["major_area"].astype(int) - 1
WEIGHTS = (np.arange(4)[:, None] == REGION) * DATA["samp_size"]
WEIGHTS /= WEIGHTS.sum(axis=1, keepdims=True)
BENCHMARKS = WEIGHTS @ DATA["direct_est"]


def spending(direct, std_error):
    s = numpyro.sample("s", dist.HalfNormal(1.0))
    with numpyro.plate("region", 4):
        m = numpyro.sample("m", dist.Normal(0.0, 1.0))
    with numpyro.plate("area", len(direct)):
        u = numpyro.sample("u", dist.Normal(m[REGION], s))
        estimate = numpyro.deterministic("estimate", jnp.exp(u))
        numpyro.sample("direct", dist.Normal(estimate, std_error), obs=direct)
    numpyro.deterministic("regional_mean", WEIGHTS @ estimate)


def benchmarked_model():
    model = coarea.from_numpyro(spending, DATA["direct_est"], DATA["std_error"])
    return model.constrain("regional_mean", BENCHMARKS)


def plot(estimates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    ax = figure.subplots()
    area = DATA["small_area"]
    low, middle, high = np.quantile(estimates, [0.05, 0.5, 0.95], axis=0)
    ax.plot(area, DATA["direct_est"], "x", color="0.45", label="direct estimate")
    ax.errorbar(
        area, middle, [middle - low, high - middle], fmt="o", ms=4, label="benchmarked, 90%"
    )
    edges = np.searchsorted(REGION, np.arange(5)) + 0.5
    ax.hlines(BENCHMARKS, edges[:-1], edges[1:], color="C1", label="regional benchmark")
    ax.set(xlabel="small area", ylabel="mean expenditure on fresh milk")
    ax.legend(frameon=False)
    figure.savefig(path, dpi=150)


def main():
    trace = coarea.sample(benchmarked_model(), draws=2000, seed=1)
    estimates = trace.posterior["estimate"].values.reshape(-1, len(DATA))
    print("area  region  direct  benchmarked     sd")
    for area, draws in enumerate(estimates.T):
        direct = DATA["direct_est"][area]
        print(
            f"{area + 1:4}{REGION[area] + 1:8}{direct:8.3f}{draws.mean():13.3f}{draws.std():7.3f}"
        )
    miss = np.abs(estimates @ WEIGHTS.T - BENCHMARKS).max()
    print(f"Every draw meets the four benchmarks to within {miss:.0e}.")
    plot(estimates, "milk.png")
    print("Saved milk.png.")


if __name__ == "__main__":
    main()
