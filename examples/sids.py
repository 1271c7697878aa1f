"""Map the risk of sudden infant death in North Carolina, with spatial effects that sum to zero.

The data are births and deaths in 100 counties from 1974 to 1978 (Cressie 1993, prepared by Luc
Anselin), from the package libpysal 4.14.1 (BSD 3-clause licence, © 2007-2015 PySAL Developers).
A county's neighbours are given as row numbers, and its position is the middle of its bounds.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints

import coarea

DATA = pd.read_csv(Path(__file__).with_name("sids.csv"), index_col="county")
BORDERS = np.array(
    [(i, j) for i, row in enumerate(DATA["neighbours"]) for j in map(int, row.split()) if i < j]
)


def risk(births, deaths):
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("county", len(births)):
        effect = numpyro.sample("effect", dist.ImproperUniform(constraints.real, (), ()))
        rate = numpyro.deterministic("rate", jnp.exp(level + spread * effect))
        numpyro.sample("deaths", dist.Poisson(rate * births / 1000), obs=deaths)
    # This intrinsic autoregression says nothing of the effects' mean, so a constraint fixes it.
    numpyro.factor("smooth", -0.5 * jnp.sum(jnp.diff(effect[BORDERS]) ** 2))
    numpyro.deterministic("total", effect.sum())


def plot(rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots(2, sharex=True)
    places = DATA[["longitude", "latitude"]].to_numpy()
    maps = {"observed": 1000 * DATA["deaths"] / DATA["births"], "posterior mean": rates}
    for ax, (title, values) in zip(axes, maps.items(), strict=True):
        ax.plot(*places[BORDERS].T, color="0.8", lw=0.6, zorder=0)
        dots = ax.scatter(*places.T, c=values, s=90, vmin=0, vmax=6, cmap="magma_r", ec="0.5")
        ax.set(title=title, aspect=1.23, ylabel="latitude")
    axes[1].set_xlabel("longitude")
    figure.colorbar(dots, ax=axes, label="deaths per 1,000 births", extend="max", shrink=0.7)
    figure.savefig(path, dpi=150)


def main():
    model = coarea.from_numpyro(risk, DATA["births"], DATA["deaths"])
    trace = coarea.sample(model.constrain("total", 0.0), seed=1)
    rates = trace.posterior["rate"].to_series().groupby("county").agg(["mean", "std"])
    print("The highest rates, in deaths per 1,000 births:")
    print(rates.nlargest(5, "mean").round(2))
    plot(rates["mean"][DATA.index], "sids.png")
    print("Saved sids.png.")
    return trace


if __name__ == "__main__":
    main()
