"""Fluxes through a small fermenting cell, before and after two of them are measured.

The network and the measurements are made up. Each metabolite is made as fast as it is used, and
each flux has limits, so the fluxes lie in a polytope.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse

import coarea

# What each reaction makes, and its least and greatest flux.
REACTIONS = {
    "uptake": ({"glucose": 1}, 0, 10),
    "glycolysis": ({"glucose": -1, "pyruvate": 2, "ATP": 2, "NADH": 2}, 0, 1000),
    "pentose shunt": ({"glucose": -1, "ribose": 1, "NADH": 2}, 0, 1000),
    "lactate": ({"pyruvate": -1, "NADH": -1}, -2, 1000),
    "decarboxylation": ({"pyruvate": -1, "acetyl": 1, "NADH": 1}, 0, 1000),
    "ethanol": ({"acetyl": -1, "NADH": -2}, 0, 1000),
    "acetate": ({"acetyl": -1, "ATP": 1}, 0, 1000),
    "respiration": ({"NADH": -1, "ATP": 2}, 0, 8),
    "maintenance": ({"ATP": -1}, 5, 1000),
    "growth": ({"ribose": -1, "pyruvate": -2, "acetyl": -1, "ATP": -12}, 0, 1000),
    "storage": ({"glucose": -1, "ATP": -1, "glycogen": 1}, 0, 1000),  # Nothing uses glycogen.
}
NAMES, (MADE, LOWER, UPPER) = list(REACTIONS), zip(*REACTIONS.values(), strict=True)
STOICHIOMETRY = sparse.csr_array(pd.DataFrame(MADE).fillna(0).T.to_numpy())
MEASURED = {"uptake": (9.0, 0.3), "ethanol": (4.0, 0.5)}


def cell():
    flux = numpyro.sample("flux", dist.Uniform(np.array(LOWER, float), np.array(UPPER, float)))
    numpyro.deterministic("balance", STOICHIOMETRY @ flux)
    for name, (value, error) in MEASURED.items():
        numpyro.sample(name, dist.Normal(flux[NAMES.index(name)], error), obs=value)


def plot(fluxes, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    ax, rows = figure.subplots(), np.arange(len(NAMES))
    for (label, draws), shift in zip(fluxes.items(), (-0.15, 0.15), strict=True):
        low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=0)
        ax.errorbar(middle, rows + shift, xerr=[middle - low, high - middle], fmt="o", label=label)
    ax.set_yticks(rows, NAMES)
    ax.invert_yaxis()
    ax.set(xlabel="flux", title="Medians and 90% intervals")
    ax.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main():
    model = coarea.from_numpyro(cell).constrain("balance")
    plan = coarea.prepare(model, seed=1)
    print(plan)
    traces = {
        "uniform": coarea.sample(model.prior(), seed=1),
        "measured": coarea.sample(plan, seed=1),
    }
    fluxes = {label: np.concatenate(x.posterior["flux"].values) for label, x in traces.items()}
    print(pd.DataFrame({label: x.mean(axis=0) for label, x in fluxes.items()}, NAMES).round(2))
    plot(fluxes, "fluxes.png")
    print("Saved fluxes.png.")
    return traces["measured"]


if __name__ == "__main__":
    main()
