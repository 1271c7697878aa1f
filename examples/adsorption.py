"""Fit a saturation curve to measurements whose noise is a few parts in a thousand, and unknown.

The data are from a study of monomolecular adsorption at NIST (Misra 1978). They are Misra1a of its
Statistical Reference Datasets, a work of the US government, and come from the source distribution
of the package lmfit 1.3.4 (BSD 3-clause licence).
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import coarea

DATA = pd.read_csv(Path(__file__).with_name("adsorption.csv"))


def curve(pressure, capacity, affinity):
    return -capacity * jnp.expm1(-affinity * pressure)


def adsorption(pressure, volume):
    capacity = numpyro.sample("capacity", dist.LogNormal(np.log(100), 2.0))
    affinity = numpyro.sample("affinity", dist.LogNormal(np.log(0.001), 2.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 3.0))
    with numpyro.plate("reading", len(pressure)):
        fitted = numpyro.deterministic("fitted", curve(pressure, capacity, affinity))
        numpyro.sample("volume", dist.Normal(fitted, noise), obs=volume)


def plot(posterior, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    fit, misfit, ridge = figure.subplots(1, 3)
    low, middle, high = posterior["fitted"].quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
    fit.plot(DATA["pressure"], middle)
    fit.plot(DATA["pressure"], DATA["volume"], "k.")
    fit.set(xlabel="pressure", ylabel="volume")
    misfit.fill_between(DATA["pressure"], low - middle, high - middle, alpha=0.3, lw=0)
    misfit.plot(DATA["pressure"], DATA["volume"] - middle, "k.")
    misfit.set(xlabel="pressure", ylabel="residual, and 90% band of the curve")
    ridge.scatter(posterior["capacity"], 1000 * posterior["affinity"], s=2, alpha=0.3)
    ridge.set(xlabel="capacity", ylabel="1,000 × affinity")
    figure.savefig(path, dpi=150)


def main():
    model = coarea.from_numpyro(adsorption, DATA["pressure"], DATA["volume"])
    trace = coarea.sample(model, seed=1)
    for name in ("capacity", "affinity", "noise"):
        draws = trace.posterior[name].values
        print(f"{name:10}{draws.mean():.4g} ± {draws.std():.2g}")
    plot(trace.posterior, "adsorption.png")
    print("Saved adsorption.png.")
    return trace


if __name__ == "__main__":
    main()
