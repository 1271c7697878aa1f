"""Simulation-based calibration of `sample`: is the truth's rank among the draws uniform?

python -m benchmarks.calibration [problem ...]

Ranks are kept in build/calibration, and docs/calibration.png is drawn once every problem has run.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import coarea
from tests.support import independent

ROOT = Path(__file__).parents[1]
REPLICATES, THINNED = 300, 99
SETTINGS = {"chains": 2, "warmup": 400, "draws": 1000, "progress": False}
TIMES = np.array([0.0, 0.5, 1.0, 2.0])
SHAPES = np.array([[1.0, 2.0, 0.8], [3.0, 1.0, 1.5], [0.8, 1.5, 1.0]])


@dataclass(frozen=True)
class Problem:
    priors: dict[str, dist.Distribution]
    quantity: Callable
    statistics: Callable
    fault: Callable
    """Weights that give the draws the fault that this problem is there to catch."""
    scale: str | None = None
    method: str = "auto"
    room: Callable | None = None
    """A quantity that a bound keeps positive."""


def root_gram(function, points):
    """√pdet JJᵀ. Weighting by it takes the Fixman term out."""
    jacobians = np.asarray(jax.vmap(jax.jacfwd(function))(points))
    values = np.linalg.svdvals(jacobians.reshape(len(points), -1, points.shape[1]))
    return np.prod(values, axis=1, where=values > 1e-12 * values[:, :1])


def saddle(p):
    return p["x"][2] - 3 * p["x"][0] * p["x"][1]


def decay(p):
    return p["x"][0] * jnp.exp(-jnp.exp(p["x"][1]) * TIMES)


def margins(p):
    return jnp.concatenate([p["x"].sum(axis=0), p["x"].sum(axis=1)])


def branches(p):
    """Each level has a branch on either side of x0 = 0, and they are not mirror images."""
    return p["x"][0] * (p["x"][1] + 0.5 * jnp.exp(p["x"][0] / 2))


def without_lifted_term(p):
    def equation(q):
        return decay({"x": q[:2]}) - jnp.exp(q[2]) * q[3:]

    noise = (jax.vmap(decay)({"x": p["x"]}) - p["value"]) / p["sigma"][:, None]
    return root_gram(equation, np.column_stack([p["x"], np.log(p["sigma"]), noise]))


def without_table_term(p):
    logits = special.logit(p["x"]).reshape(-1, SHAPES.size)
    return root_gram(lambda u: margins({"x": jax.nn.sigmoid(u).reshape(SHAPES.shape)}), logits)


def equal_components(p):
    side = (p["x"][:, 0] > 0).astype(int)
    return 1 / np.bincount(side)[side]


def rises(p):
    return jnp.diff(p["x"])


def outside(p):
    return jnp.sum(p["x"][..., :2] ** 2, axis=-1, keepdims=True) - 0.5


def with_slack_term(room):
    """As if the Jacobian of the slack's bijector were counted twice."""
    return lambda p: np.prod(np.asarray(room(p)), axis=1)


PROBLEMS = {
    "curved": Problem(
        {"x": dist.Normal(np.array([0.3, 0.0, 0.0]))},
        saddle,
        lambda x: {"x0": x[:, 0], "x2": x[:, 2], "x0² + x1²": x[:, 0] ** 2 + x[:, 1] ** 2},
        lambda p: root_gram(lambda x: saddle({"x": x}), p["x"]),
    ),
    "lifted": Problem(
        {"x": dist.Normal(np.array([2.0, 0.0]), 0.5), "sigma": dist.LogNormal(-4.0, 1.0)},
        decay,
        lambda x, sigma: {"x0": x[:, 0], "x1": x[:, 1], "σ": sigma},
        without_lifted_term,
        scale="sigma",
        method="manifold",
    ),
    "table": Problem(
        {"x": dist.Beta(SHAPES, 1.5)},
        margins,
        lambda x: {
            "x00": x[:, 0, 0],
            "x12": x[:, 1, 2],
            "Σ log x(1 − x)": np.log(x * (1 - x)).sum(axis=(1, 2)),
        },
        without_table_term,
    ),
    "disconnected": Problem(
        {"x": dist.Normal(np.array([0.8, 0.0]))},
        branches,
        lambda x: {"x0": x[:, 0], "x1": x[:, 1], "x0² + x1²": np.sum(x**2, axis=1)},
        equal_components,
    ),
    "polytope": Problem(
        {"x": dist.Logistic(np.array([0.5, 0.0, 0.0, 1.0]), 1.0)},
        lambda p: p["x"].sum(),
        lambda x: {"x0": x[:, 0], "x2": x[:, 2], "least rise": np.diff(x).min(axis=1)},
        with_slack_term(rises),
        room=rises,
    ),
    "curved_bound": Problem(
        {"x": dist.Normal(np.array([0.3, 0.0, 0.0]))},
        lambda p: p["x"][2] - p["x"][0] * p["x"][1],
        lambda x: {"x0": x[:, 0], "x2": x[:, 2], "x0² + x1²": x[:, 0] ** 2 + x[:, 1] ** 2},
        with_slack_term(outside),
        room=outside,
    ),
}


def replicate(problem, model, seed):
    """One row for each statistic: its rank, and its rank among draws that have the fault."""
    rng = np.random.default_rng(seed)
    for attempt in count():
        keys = jax.random.split(jax.random.key(seed + REPLICATES * attempt), len(problem.priors))
        priors = zip(problem.priors.items(), keys, strict=True)
        truth = {name: np.asarray(prior.sample(key)) for (name, prior), key in priors}
        if not problem.room or (problem.room(truth) > 0).all():
            break
    value = np.asarray(problem.quantity(truth))
    if problem.scale:
        value = rng.normal(value, truth[problem.scale])
    model = model.constrain(problem.quantity, value, scale=problem.scale)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", coarea.SamplingWarning)
        try:
            trace = coarea.sample(model, seed=seed, method=problem.method, **SETTINGS)
        except coarea.CoareaError as error:
            return [{"seed": seed, "refusal": str(error)}]
    warning = " ".join(str(w.message) for w in caught if w.category is coarea.SamplingWarning)

    draws = {name: np.concatenate(trace.posterior[name].values) for name in truth}
    weights = problem.fault(draws | {"value": value})
    thinned = np.linspace(0, len(weights) - 1, THINNED).astype(int)
    faulty = rng.choice(len(weights), THINNED, p=weights / weights.sum())
    true = problem.statistics(**{name: x[None] for name, x in truth.items()})
    return [
        {
            "seed": seed,
            "statistic": name,
            # The jitter makes a uniform rank continuous, as the test needs.
            "rank": (np.sum(x[thinned] < true[name]) + rng.random()) / (THINNED + 1),
            "control": (np.sum(x[faulty] < true[name]) + rng.random()) / (THINNED + 1),
            "warning": warning or None,
        }
        for name, x in problem.statistics(**draws).items()
    ]


def calibrate(problem, seeds):
    model = independent(**problem.priors)
    model = model.bound(problem.room, 0) if problem.room else model
    rows = [row for seed in seeds for row in replicate(problem, model, seed)]
    return pd.DataFrame(
        rows, columns=["seed", "statistic", "rank", "control", "warning", "refusal"]
    )


def p_values(ranks, column):
    groups = ranks.groupby("statistic", sort=False)[column]
    return groups.apply(lambda x: stats.kstest(x, "uniform").pvalue)


def report(name, ranks):
    refused, warned = ranks.drop_duplicates("seed")[["refusal", "warning"]].count()
    tests = ", ".join(f"{key}: {p:.2f}" for key, p in p_values(ranks, "rank").items())
    print(f"| {name} | {refused} | {warned} | {tests} | {p_values(ranks, 'control').min():.0e} |")


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    axes = figure.subplots(2, len(results) // 2, sharey=True).ravel()
    for ax, (name, ranks) in zip(axes, results.items(), strict=True):
        groups = ranks.groupby("statistic", sort=False)
        worst = groups.get_group(p_values(ranks, "control").idxmin())["control"]
        band, grid = stats.kstwo(len(worst)).ppf(0.95), np.linspace(0, 1, THINNED + 2)
        ax.axhspan(-band, band, color="0.9")
        lines = [(key, group["rank"], {}) for key, group in groups]
        for label, x, style in [*lines, ("control", worst, {"color": "0.3", "ls": ":"})]:
            ax.plot(grid, stats.ecdf(x).cdf.evaluate(grid) - grid, lw=1.2, label=label, **style)
        ax.set(title=name, xlabel="rank of the truth", xlim=(0, 1))
        ax.legend(frameon=False, fontsize=8)
    figure.supylabel("ECDF − uniform", fontsize="medium")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    folder = ROOT / "build" / "calibration"
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.csv" for name in PROBLEMS}
    print("| problem | refused | warned | p-values | control |\n|---|--:|--:|---|--:|")
    for name in sys.argv[1:] or PROBLEMS:
        ranks = calibrate(PROBLEMS[name], range(REPLICATES))
        ranks.to_csv(files[name], index=False)
        report(name, ranks)
    if all(file.exists() for file in files.values()):
        plot(
            {name: pd.read_csv(file) for name, file in files.items()}, ROOT / "docs/calibration.png"
        )
