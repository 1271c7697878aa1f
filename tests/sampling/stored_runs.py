"""The calls that wrote the checkpoints in format_1/; the first also wrote format_2/.

Each model takes one number, which is 1 in the stored run. Beside a checkpoint, posterior.npz holds
the draws that the call returned.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import coarea


def counts(y):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0).expand([2]))
    numpyro.sample("y", dist.Poisson(rate), obs=y)
    numpyro.deterministic("total", rate.sum())
    numpyro.deterministic("share", rate[0] / rate.sum())


def shares(a):
    """The share is Beta(2 + a, 6)."""
    return coarea.from_numpyro(counts, np.array([a, 4.0])).constrain("total", 5.0)


def lifted(a):
    def model():
        x = numpyro.sample("x", dist.Normal(0.0, a).expand([2]))
        sd = numpyro.sample("sd", dist.LogNormal(-4.0, 0.3))
        numpyro.sample("y", dist.Normal(x @ x, sd), obs=1.0)

    return coarea.from_numpyro(model).constrain(lambda p: p["x"][0] - p["x"][1], scale=0.7)


def by_area(a):
    model = coarea.from_log_density(lambda p: a * p["q"][0], {"q": 2})
    return model.constrain(lambda p: p["q"] ** 2 @ jnp.array([1.0, 4.0]), 1.0, measure="surface")


def kept(a):
    def model():
        sd = numpyro.sample("sd", dist.HalfNormal(1.0))
        effects = numpyro.sample("effects", dist.Normal(0.0, sd).expand([3]))
        numpyro.sample("y", dist.Normal(effects, 1.0), obs=np.array([a, 0.5, -2.0]))

    return coarea.from_numpyro(model).constrain(lambda p: p["effects"].sum(), keep="sd")


def angle(a):
    def model():
        numpyro.sample("angle", dist.VonMises(0.5, a))
        numpyro.sample("share", dist.Beta(0.03, 0.03))

    return coarea.from_numpyro(model)


def sparse(a):
    """The log density that was stored has large rounding errors near the bounds."""
    concentrations = 0.02 * np.array([1.0, a, 1.0, 1.0])
    return coarea.from_numpyro(lambda: numpyro.sample("w", dist.Dirichlet(concentrations)))


USUAL = {"draws": 24, "warmup": 100, "chains": 2, "seed": 1}
# The model, the options, and the phase and count at which Ctrl-C stopped the run, if it did.
RUNS = {
    "finished": (shares, USUAL | {"log_likelihood": True}, None),
    "stopped": (shares, USUAL | {"draws": 3000, "thin": 3}, ("Sampling", 60)),
    "warming": (shares, USUAL | {"draws": 1000}, ("Warming up", 50)),
    "batch": (shares, USUAL | {"draws": 500, "chains": 4, "vectorize": True}, ("Sampling", 40)),
    "derived": (shares, USUAL | {"var_names": "share"}, None),
    "lifted": (lifted, USUAL | {"method": "manifold"}, None),
    "by_area": (by_area, USUAL, None),
    "kept": (kept, USUAL, None),
    "angle": (angle, USUAL, None),
    "sparse": (sparse, USUAL, None),
}
