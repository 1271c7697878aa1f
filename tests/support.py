"""Models and checks that tests share."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import coarea
from coarea.planning.stages import reduce, survey


def assert_mean(draws, exact, *bugs):
    """Within four Monte Carlo errors of `exact`, with errors small enough to reject `bugs`."""
    draws = np.asarray(draws, float)
    error = float(array_stats.mcse(draws))
    assert abs(draws.mean() - exact) < 4 * error, f"{draws.mean()} ± {error} is not {exact}"
    assert error < 0.05 * draws.std()
    for bug in bugs:
        assert abs(bug - exact) > 8 * error, f"{bug} would pass at an error of {error}"


def posterior(model, draws=5000, seed=1, **options):
    trace = coarea.sample(model, draws=draws, seed=seed, **options)
    return {name: array.values for name, array in trace.posterior.data_vars.items()}


def reduced(model, method="auto", seed=0):
    """The target and its starts, with no kernel compiled."""
    return reduce(survey(model, np.random.default_rng(seed)), method)


def ess(draws):
    draws = np.asarray(draws, float)
    return min(array_stats.ess(draws), array_stats.ess(draws, method="tail", prob=(0.05, 0.95)))


def independent(**priors):
    """A NumPyro model of independent sites."""

    def model():
        for name, prior in priors.items():
            numpyro.sample(name, prior)

    return coarea.from_numpyro(model)


def flat(**shapes):
    return coarea.from_log_density(lambda p: 0.0, shapes)


def normal(**shapes):
    return coarea.from_log_density(lambda p: -0.5 * sum(jnp.sum(p[x] ** 2) for x in shapes), shapes)


def funnel(scale):
    model = independent(v=dist.Normal(0, 3), x=dist.Normal())
    return model.constrain(lambda p: jnp.exp(p["v"] / 2) * p["x"], 1.0, scale=scale)


def ellipse(p):
    return p["x"] ** 2 / 9 + p["y"] ** 2


def margins(p):
    return jnp.concatenate([p["x"].sum(axis=1), p["x"].sum(axis=0)])


def parabola():
    x = numpyro.sample("x", dist.Normal())
    y = numpyro.sample("y", dist.Normal())
    numpyro.deterministic("gap", y - x**2)
