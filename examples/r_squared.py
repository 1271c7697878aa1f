"""Put a prior on R² in a regression of violent crime in the US states in 2009.

Standard normal priors on standardised coefficients look weak, but say that R² is close to 1.
`set_prior` replaces that, and keeps all else that they say. The data are in the public domain, and
come from the package statsmodels 0.15.0 (`statecrime`), which took them from the Statistical
Abstract of the United States.
"""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from matplotlib.figure import Figure

import coarea

DATA = pd.read_csv(Path(__file__).with_name("state_crime.csv"), index_col="state")
DATA = (DATA - DATA.mean()) / DATA.std(ddof=0)


def regression(predictors, response):
    beta = numpyro.sample("beta", dist.Normal().expand(predictors.shape[1:]))
    sigma = numpyro.sample("sigma", dist.Exponential())
    explained = beta @ np.corrcoef(predictors.T) @ beta
    numpyro.deterministic("r_squared", explained / (explained + sigma**2))
    numpyro.sample("violent", dist.Normal(predictors @ beta, sigma), obs=response)


def main():
    model = coarea.from_numpyro(
        regression, DATA.drop(columns="violent").values, DATA["violent"].values
    )
    sceptical = model.set_prior("r_squared", dist.Beta(2.0, 4.0))
    print(sceptical)
    for name, one in (("as written", model), ("with R² ~ Beta(2, 4)", sceptical)):
        draws = coarea.sample(one, seed=1).posterior["r_squared"]
        print(f"Posterior R², {name}: {draws.mean():.3f} ± {draws.std():.3f}")
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    coarea.plots.prior(sceptical, seed=1, ax=figure.subplots())
    figure.savefig("r_squared.png", dpi=150)
    print("Saved r_squared.png.")


if __name__ == "__main__":
    main()
