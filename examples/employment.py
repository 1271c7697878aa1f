"""Reconcile forecasts of US employment, so that each sector is the sum of its parts.

Fifteen series get independent forecasts a year ahead, which are conditioned on adding up. The data
are thousands of jobs at the end of each quarter, from the US Bureau of Labor Statistics. They are
in the public domain, and come from the package vega_datasets 0.9.0 (`us-employment`).
"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import coarea

DATA = pd.read_csv(Path(__file__).with_name("employment.csv"), index_col="month")
PAST, OUTCOME = DATA.loc[:"2014-12"], DATA.loc["2015-12"]
PARTS = {
    "nonfarm": ["private", "government"],
    "private": ["goods", "services"],
    "goods": ["mining", "construction", "manufacturing"],
    "services": DATA.loc[:, "trade":].columns,
}
BALANCE = np.array([1.0 * DATA.columns.isin(v) - (DATA.columns == k) for k, v in PARTS.items()])


def forecast(series):
    """A log-normal law, from a regression of a year's growth on that of the quarter before."""
    logs = np.log(series.to_numpy())
    quarter, year = np.diff(logs), logs[5:] - logs[1:-4]
    line = np.polynomial.Polynomial.fit(quarter[:-4], year, 1)
    error = np.std(year - line(quarter[:-4]), ddof=2)
    return pd.Series({"median": np.exp(logs[-1] + line(quarter[-1])), "error": error})


def sectors(median, error):
    with numpyro.plate("sector", len(median)):
        jobs = numpyro.sample("jobs", dist.LogNormal(np.log(median), error))
    numpyro.deterministic("imbalance", BALANCE @ jobs)


def plot(base, jobs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    ax, rows = figure.subplots(), np.arange(len(base))
    separate = base["median"].values * np.exp(np.outer([-1.645, 0, 1.645], base["error"]))
    reconciled = jobs.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
    for shift, label, levels in (-0.15, "separate", separate), (0.15, "reconciled", reconciled):
        growth = 100 * (levels / PAST.iloc[-1].values - 1)
        ax.errorbar(growth[1], rows + shift, xerr=np.diff(growth, axis=0), fmt=".", label=label)
    ax.plot(100 * (OUTCOME / PAST.iloc[-1] - 1), rows, "kx", label="outcome")
    ax.set(yticks=rows, yticklabels=base.index, xlabel="growth in 2015, %, with 90% intervals")
    ax.invert_yaxis()
    ax.legend(frameon=False)
    figure.savefig(path, dpi=150)


def main():
    base = PAST.apply(forecast).T
    model = coarea.from_numpyro(sectors, base["median"], base["error"])
    trace = coarea.sample(model.constrain("imbalance", 0.0), seed=1)
    jobs = trace.posterior["jobs"]
    reconciled = jobs.mean(("chain", "draw")).to_series()
    table = pd.DataFrame({"separate": base["median"], "reconciled": reconciled, "outcome": OUTCOME})
    print(table.round().astype(int))
    before, after = abs(BALANCE @ base["median"]).max(), abs(jobs.values @ BALANCE.T).max()
    print(f"The separate forecasts miss a total by {before:.0f}, and no draw by over {after:.0e}.")
    plot(base, jobs, "employment.png")
    print("Saved employment.png.")
    return trace


if __name__ == "__main__":
    main()
