"""Models with an observed normal site: `auto` beside the model as it is written.

COAREA_DATA=... python -m benchmarks.low_noise
"""

import time
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, sample

import coarea
from benchmarks import nuts_problems
from benchmarks.against_mici import effective_draws
from benchmarks.samplers import stacked

SEEDS = (1, 2, 3)


def parabola(scale):
    x, y = sample("x", dist.Normal()), sample("y", dist.Normal())
    sample("seen", dist.Normal(y - x**2, scale), obs=0.0)


def total(scale):
    sample("seen", dist.Normal(sample("x", dist.Normal().expand([100])).sum(), scale), obs=1.0)


def soil(days, evolved):
    sites = handlers.trace(nuts_problems.two_pools).get_trace(days)
    sample("seen", dist.Normal(sites["evolved"]["value"], sites["sigma"]["value"]), obs=evolved)


def regression(design, y):
    b = sample("b", dist.Normal().expand(design.shape[1:]))
    sample("seen", dist.Normal(design @ b, sample("sigma", dist.HalfNormal())), obs=y)


def groups(group, y):
    tau, sigma = (sample(x, dist.HalfNormal(2)) for x in ("tau", "sigma"))
    effects = sample("mu", dist.Normal(0, 5)) + tau * sample("z", dist.Normal().expand([8]))
    sample("seen", dist.Normal(jnp.take(effects, group), sigma), obs=y)


def models():
    rng, build = np.random.default_rng(0), coarea.from_numpyro
    design, group = rng.standard_normal((5000, 20)), np.arange(160) % 8
    path = nuts_problems.data_file("soil/evolved_co2.csv")
    return {
        "y = x² at scale 0.001": build(parabola, 1e-3),
        "a sum of 100 at scale 0.001": build(total, 1e-3),
        "soil carbon, unknown scale": build(
            soil, *np.loadtxt(path, delimiter=",", skiprows=1).T[:2]
        ),
        "lynx and hare": nuts_problems.lynx_hare().model,
        "8 groups of 20": build(groups, group, rng.normal(rng.normal(size=8)[group])),
        "regression, 5,000 × 20": build(regression, design, rng.normal(design[:, 0])),
    }


def measure(model, method):
    """Median seconds and effective draws once compiled, and in how many runs it was lifted."""
    coarea.sample(model, method=method, draws=2, warmup=2, seed=SEEDS[0])
    rows = []
    for seed in SEEDS:
        began = time.perf_counter()
        posterior = coarea.sample(model, method=method, seed=seed).posterior
        seconds = time.perf_counter() - began
        kept = stacked(posterior[x].values for x in model.program.parameters)
        rows.append((seconds, effective_draws(kept), bool(posterior.attrs["lifted"])))
    return *np.median(rows, axis=0)[:2], sum(row[2] for row in rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| model | runs lifted | `auto`: s | effective draws | `penalty`: s | effective draws |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, model in models().items():
        *auto, lifted = measure(model, "auto")
        cells = " | ".join(f"{x[0]:.2f} | {x[1]:,.0f}" for x in (auto, measure(model, "penalty")))
        print(f"| {name} | {lifted} of {len(SEEDS)} | {cells} |", flush=True)
