"""Problems of any size n, whose structure coarea has to find by itself."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import coarea
from benchmarks import problems


def chain(n):
    return problems.chain(bonds=n)


def volatile_returns(n):
    """Stochastic volatility with a moving average. The returns have no noise of their own."""
    mean = numpyro.sample("mean", dist.Normal())
    memory = numpyro.sample("memory", dist.Uniform(-0.9, 0.9))
    h = numpyro.sample("h", dist.ImproperUniform(dist.constraints.real, (), (n,)))
    numpyro.factor("h_prior", dist.Normal(0.9 * jnp.append(0.0, h[:-1]), 0.3).log_prob(h))
    shocks = jnp.exp(h / 2) * numpyro.sample("e", dist.Normal().expand([n]))
    numpyro.deterministic("returns", mean + shocks + memory * jnp.append(0.0, shocks[:-1]))


def simulated_returns(n):
    rng, h = np.random.default_rng(0), np.zeros(n + 1)
    for t in range(n):
        h[t + 1] = 0.9 * h[t] + 0.3 * rng.standard_normal()
    shocks = np.exp(h[1:] / 2) * rng.standard_normal(n)
    return 0.2 + shocks + 0.4 * np.append(0.0, shocks[:-1])


def state_space(n):
    return coarea.from_numpyro(volatile_returns, n).constrain("returns", simulated_returns(n))


def observations(n, scale=0.01):
    """A regression with ten parameters."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, 10)) / 3
    y = np.tanh(x @ rng.standard_normal(10)) + scale * rng.standard_normal(n)
    model = coarea.from_log_density(lambda p: -0.5 * p["b"] @ p["b"], {"b": (10,)})
    return model.constrain(lambda p: jnp.tanh(x @ p["b"]), y, scale=scale)
