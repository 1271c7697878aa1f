"""Problems that NUTS can sample too, each as a coarea model and as a Stan program.

The soil, BYM2 and lynx-hare data are read from the folder that COAREA_DATA names.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import coarea
from benchmarks import problems
from examples import milk

DATA_VARIABLE = "COAREA_DATA"


class Problem(NamedTuple):
    model: coarea.Model
    draws: int
    stan_code: str
    stan_data: dict
    for_numpyro: coarea.Model | None = None
    """Where NUTS cannot take `model` with its constraints as penalties."""


def data_file(name):
    if DATA_VARIABLE not in os.environ:
        raise SystemExit(f"Set {DATA_VARIABLE} to the folder with {name}: see docs/benchmarks.md.")
    return Path(os.environ[DATA_VARIABLE], name)


def stan(name):
    return Path(__file__).with_name("stan").joinpath(f"{name}.stan").read_text()


def curve(scale):
    return Problem(problems.curve(scale), 10_000, stan("curve"), {"scale": scale})


def two_pools(days):
    """Carbon that has left two connected pools, in closed form."""
    k1 = numpyro.sample("k1", dist.HalfNormal())
    k2 = numpyro.sample("k2", dist.ImproperUniform(constraints.interval(0, k1), (), ()))
    numpyro.factor("k2_prior", -0.5 * k2**2)
    a12, share, gamma = (numpyro.sample(x, dist.Uniform()) for x in ("a12", "share", "gamma"))
    carbon = numpyro.sample("carbon", dist.LogNormal(1, 2))
    numpyro.sample("sigma", dist.HalfNormal())
    a21 = share * (1 - a12)
    split = jnp.sqrt((k1 - k2) ** 2 + 4 * a12 * a21 * k1 * k2)
    fast = -(k1 + k2 + split) / 2
    weight = (-k1 * gamma * (1 - a21) - k2 * (1 - gamma) * (1 - a12) - fast) / split
    left = weight * jnp.exp((fast + split) * days) + (1 - weight) * jnp.exp(fast * days)
    numpyro.deterministic("evolved", carbon * (1 - left))


def soil():
    days, evolved, _ = np.loadtxt(data_file("soil/evolved_co2.csv"), delimiter=",", skiprows=1).T
    model = coarea.from_numpyro(two_pools, days).constrain("evolved", evolved, scale="sigma")
    return Problem(model, 10_000, stan("soil"), {"N": len(days), "days": days, "evolved": evolved})


def bym2(data, support):
    n, prior_scale = data["N"], data["prior_scale"]
    offsets = data["log_exposure"] + numpyro.sample("b0", dist.Normal(0, prior_scale))
    if data["K"]:
        b1 = numpyro.sample("b1", dist.Normal(0, prior_scale).expand([data["K"]]))
        offsets += data["covariates"] @ b1
    sigma = numpyro.sample("sigma", dist.HalfNormal(prior_scale))
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    theta = numpyro.sample("theta", dist.Normal().expand([n]))
    phi = numpyro.sample("phi", dist.ImproperUniform(support, (), (n,)))
    numpyro.factor("icar", -0.5 * jnp.sum((phi[data["first"] - 1] - phi[data["second"] - 1]) ** 2))
    numpyro.deterministic("total", phi.sum())
    offsets += sigma * (jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / data["scaling"]) * phi)
    numpyro.sample("counts", dist.Poisson(jnp.exp(offsets)), obs=data["counts"])


def spatial(counts, exposure, covariates, edges, scaling, prior_scale, draws, soft=False):
    """NUTS gets its own zero-sum type, or the soft form that was published."""
    data = {
        "N": len(counts),
        "edges": len(edges[0]),
        "K": covariates.shape[1],
        "first": np.array(edges[0]),
        "second": np.array(edges[1]),
        "counts": np.array(counts, int),
        "log_exposure": np.log(exposure),
        "covariates": covariates,
        "scaling": scaling,
        "prior_scale": prior_scale,
    }
    free = coarea.from_numpyro(bym2, data, constraints.real_vector)
    code = stan("bym2").replace("PHI_TYPE", "vector" if soft else "sum_to_zero_vector")
    code = code.replace("PENALTY", "sum(phi) ~ normal(0, 0.001 * N);" if soft else "")
    if soft:
        return Problem(free.constrain("total", scale=0.001 * len(counts)), draws, code, data)
    zero_sum = coarea.from_numpyro(bym2, data, constraints.zero_sum(1))
    return Problem(free.constrain("total"), draws, code, data, zero_sum)


def scotland():
    read = partial(np.loadtxt, delimiter=",", skiprows=1)
    _, cases, expected, outdoors = read(data_file("bym2/scotland_areas.csv")).T
    edges = read(data_file("bym2/scotland_edges.csv"), dtype=int).T
    return spatial(cases, expected, outdoors[:, None] / 10, edges, 0.485318, 5.0, 10_000)


def new_york(soft=False):
    city = json.loads(data_file("bym2/nyc_traffic.json").read_bytes())
    exposure, none = np.maximum(city["E"], 10.0), np.zeros((city["N"], 0))
    edges = city["node1"], city["node2"]
    return spatial(city["y"], exposure, none, edges, city["scaling_factor"], 1.0, 3000, soft)


def predation(log_pelts):
    """Lotka-Volterra in logs, by two Runge-Kutta steps a year."""
    means, sds = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
    rates = numpyro.sample("rates", dist.TruncatedNormal(means, sds, low=0))
    initial = numpyro.sample("initial", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def growth(logs):
        hare, lynx = jnp.exp(logs)
        return jnp.stack([rates[0] - rates[1] * lynx, rates[3] * hare - rates[2]])

    def half_year(logs, _):
        a = growth(logs)
        b = growth(logs + 0.25 * a)
        c = growth(logs + 0.25 * b)
        return logs + (a + 2 * (b + c) + growth(logs + 0.5 * c)) / 12, logs

    _, path = jax.lax.scan(half_year, jnp.log(initial), length=2 * len(log_pelts) - 1)
    numpyro.sample("log_pelts", dist.Normal(path[::2], sigma), obs=log_pelts)


def lynx_hare():
    path = data_file("lynx_hare/hudson-bay-lynx-hare.csv")
    log_pelts = np.log(np.loadtxt(path, delimiter=",", skiprows=3, usecols=(2, 1)))
    data = {"N": len(log_pelts), "log_pelts": log_pelts}
    return Problem(coarea.from_numpyro(predation, log_pelts), 5000, stan("lynx_hare"), data)


def small_areas(scale):
    data = {
        "N": len(milk.DATA),
        "region": milk.REGION + 1,
        "direct": milk.DATA["direct_est"],
        "error": milk.DATA["std_error"],
        "weights": milk.WEIGHTS,
        "benchmarks": milk.BENCHMARKS,
        "scale": scale,
    }
    return Problem(problems.milk_model(scale), 10_000, stan("milk"), data)


def logistic(rows=1000, columns=25):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)) + 0.5 * rng.standard_normal((rows, 1))
    y = (rng.logistic(size=rows) < x @ rng.normal(0, 0.3, columns)).astype(int)

    def regression():
        b = numpyro.sample("b", dist.Normal().expand([columns]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)

    data = {"N": rows, "K": columns, "x": x, "y": y}
    return Problem(coarea.from_numpyro(regression), 10_000, stan("logistic"), data)


def table(size=8):
    """Positive cells, with margins known to a thousandth."""
    truth = np.random.default_rng(0).gamma(3.0, size=(size, size))
    data = {"N": size, "by_row": truth.sum(axis=1), "by_column": truth.sum(axis=0)}

    def cells():
        x = numpyro.sample("x", dist.Gamma(3.0).expand([size, size]))
        numpyro.deterministic("margins", jnp.append(x.sum(axis=1), x.sum(axis=0)))

    margins = np.append(data["by_row"], data["by_column"])
    model = coarea.from_numpyro(cells).constrain("margins", margins, scale=1e-3 * margins)
    return Problem(model, 3000, stan("table"), data)


def decay():
    """Three exponentials behind a curve that shows two, measured with little noise."""
    times = np.linspace(0.1, 6, 40)
    noise = 0.003 * np.random.default_rng(0).standard_normal(40)
    data = {"N": 40, "times": times, "y": np.exp(-0.4 * times) + np.exp(-2 * times) + noise}

    def curve():
        amounts = numpyro.sample("amounts", dist.LogNormal(-0.5, 0.7).expand([3]))
        rates = numpyro.sample("rates", dist.LogNormal(np.log([0.3, 1.5, 3.0]), 0.25))
        numpyro.sample("sigma", dist.HalfNormal(0.1))
        numpyro.deterministic("fit", jnp.exp(-times[:, None] * rates) @ amounts)

    model = coarea.from_numpyro(curve).constrain("fit", data["y"], scale="sigma")
    return Problem(model, 5000, stan("decay"), data)


def directions(count=100):
    """A field of unit vectors, each pulled to its neighbour and to a noisy reading."""
    angles = np.linspace(0, 6, count)[:, None] + np.array([0, 1.5, 3])
    pulls = 3 * np.cos(angles) + np.random.default_rng(0).standard_normal((count, 3))

    def log_density(u):
        return 5 * jnp.sum(u[1:] * u[:-1]) + jnp.sum(pulls * u)

    def normalised(p):
        return p["raw"] / jnp.linalg.norm(p["raw"], axis=1, keepdims=True)

    model = coarea.from_log_density(lambda p: log_density(p["u"]), {"u": (count, 3)})
    model = model.constrain(lambda p: jnp.sum(p["u"] ** 2, axis=1), 1.0)
    by_hand = coarea.from_log_density(
        lambda p: log_density(p["u"]) - 0.5 * jnp.sum(p["raw"] ** 2),
        {"raw": (count, 3)},
        derived={"u": normalised},
    )
    return Problem(model, 3000, stan("directions"), {"N": count, "pulls": pulls}, by_hand)


PROBLEMS = {
    "curve": partial(curve, 1e-3),
    "soil": soil,
    "scotland": scotland,
    "new_york": new_york,
    "new_york_soft": partial(new_york, soft=True),
    "lynx_hare": lynx_hare,
    "loose_curve": partial(curve, 1.0),
    "loose_milk": partial(small_areas, 0.1),
    "logistic": logistic,
    "table": table,
    "decay": decay,
    "directions": directions,
}
