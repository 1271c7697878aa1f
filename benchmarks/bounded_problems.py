"""Models with inequalities, and linear equations within limits."""

import gzip
import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import sparse
from scipy.interpolate import BSpline

import coarea


class Network(NamedTuple):
    stoichiometry: sparse.csr_array
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def read(cls, name):
        """One of the SBML models in the package cobra, which is not imported."""
        folder = Path(find_spec("cobra").origin).with_name("data")
        root = ElementTree.fromstring(gzip.decompress((folder / f"{name}.xml.gz").read_bytes()))
        numbers = {x.get("id"): float(x.get("value")) for x in root.iterfind(".//{*}parameter")}
        species = {x.get("id"): i for i, x in enumerate(root.iterfind(".//{*}species"))}
        entries, limits = [], []
        for column, reaction in enumerate(root.iterfind(".//{*}reaction")):
            given = {key.rpartition("}")[2]: x for key, x in reaction.items()}
            limits.append([numbers[given[f"{side}FluxBound"]] for side in ("lower", "upper")])
            for side, sign in ("listOfReactants", -1), ("listOfProducts", 1):
                for x in reaction.iterfind(f"{{*}}{side}/*"):
                    entries.append(
                        (sign * float(x.get("stoichiometry")), species[x.get("species")], column)
                    )
        values, rows, columns = zip(*entries, strict=True)
        return cls(sparse.csr_array((values, (rows, columns))), *np.transpose(limits))

    def model(self, measurements=None):
        def fluxes():
            v = numpyro.sample("v", dist.Uniform(self.lower, self.upper))
            if measurements:
                which, values, sds = measurements
                numpyro.sample("measured", dist.Normal(v[which], sds), obs=values)

        model = coarea.from_numpyro(fluxes)
        return model.constrain(lambda p: self.stoichiometry @ p["v"], name="balance")

    def measure(self, count):
        """Of random fluxes, at one uniform draw, each with a fifth of its uniform sd."""
        trace = coarea.sample(self.model(), warmup=0, draws=1000, seed=0, progress=False)
        draws = np.concatenate(trace.posterior["v"].values)
        varying = np.flatnonzero(draws.std(axis=0) > 1e-3)
        which = np.random.default_rng(0).choice(varying, count, replace=False)
        return which, draws[-1, which], 0.2 * draws[:, which].std(axis=0)


def tourism(horizon, by_hand=False):
    data = np.load(Path(os.environ["COAREA_DATA"]) / "tourism" / "forecasts.npz")
    sums, mean, sd = data["sums"].astype(float), data["mean"][horizon], data["sd"][horizon]
    spread = np.sqrt(np.log1p((sd / mean) ** 2))
    centre, count = np.log(mean) - spread**2 / 2, len(sums)

    def substituted():
        parts = numpyro.sample("parts", dist.LogNormal(centre[count:], spread[count:]))
        totals = sums @ parts
        numpyro.factor("totals", dist.LogNormal(centre[:count], spread[:count]).log_prob(totals))
        numpyro.deterministic("trips", jnp.append(totals, parts))

    if by_hand:
        return coarea.from_numpyro(substituted)
    model = coarea.from_numpyro(lambda: numpyro.sample("trips", dist.LogNormal(centre, spread)))
    return model.constrain(lambda p: sums @ p["trips"][count:] - p["trips"][:count], name="sums")


def not_negative(program, name, size, by_hand):
    """A NumPyro program with one deterministic site bounded, or tied to a slack of its own."""
    if not by_hand:
        return coarea.from_numpyro(program).bound(name, lower=0)

    def with_slack():
        program()
        numpyro.sample("slack", dist.ImproperUniform(dist.constraints.positive, (), (size,)))

    return coarea.from_numpyro(with_slack).constrain(lambda p: p[name] - p["slack"])


def spline(by_hand=False, size=20):
    """A rising curve with long level stretches, and unknown noise."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.random(100))
    y = np.tanh(12 * (t - 0.5)) + 0.2 * rng.standard_normal(100)
    knots = np.pad(np.linspace(0, 1, size - 2), 3, mode="edge")
    basis = BSpline.design_matrix(t, knots, 3).toarray()

    def program():
        weights = numpyro.sample("weights", dist.Normal(0, 2).expand((size,)))
        numpyro.deterministic("rise", jnp.diff(weights))
        noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        numpyro.sample("y", dist.Normal(basis @ weights, noise), obs=y)

    return not_negative(program, "rise", size - 1, by_hand)


def process(by_hand=False, size=200):
    """A Matérn 3/2 process, seen with noise at every tenth point, and often near zero."""
    t = np.linspace(0, 10, size)
    lags = np.sqrt(3) * np.abs(t[:, None] - t)
    root = np.linalg.cholesky((1 + lags) * np.exp(-lags) + 1e-8 * np.eye(size))
    y = np.maximum(np.sin(t[::10]), 0) + 0.2 * np.random.default_rng(0).standard_normal(size // 10)

    def program():
        f = root @ numpyro.sample("z", dist.Normal().expand((size,)))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("f", f)[::10], 0.2), obs=y)

    return not_negative(program, "f", size, by_hand)


def concave(by_hand=False, size=40):
    """Counts whose log rate is concave in time."""
    t = np.linspace(-1, 1, size)
    y = np.random.default_rng(0).poisson(np.exp(3 - 2 * np.abs(t)))

    def program():
        log_rate = numpyro.sample("log_rate", dist.Normal(2, 2).expand((size,)))
        numpyro.deterministic("bend", -jnp.diff(log_rate, 2))
        numpyro.sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)

    return not_negative(program, "bend", size - 2, by_hand)
