"""Targets given directly, with no model."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from coarea.geometry.gram import Dense
from coarea.geometry.metric import Metric
from coarea.mcmc.chain import STATS, Chain, Kernel, Settings


@jax.tree_util.register_static
@dataclass(frozen=True)
class PlainTarget:
    log_density: Callable
    residual: Callable = lambda q: q[:0]
    n_rows: int = 1
    redundancy = None
    gram = Dense()
    needs_full_newton = False

    def folded(self):
        return self

    walls, least_scale = None, 0.0

    @property
    def is_flat(self):
        return not self.n_rows

    @property
    def rounding(self):
        return np.zeros(self.n_rows)

    @property
    def rank(self):
        return self.n_rows


# The surface measure of y = sin 3x.
SINE = PlainTarget(
    lambda q: jnp.log(jnp.hypot(1, 3 * jnp.cos(3 * q[0]))), lambda q: q[1:] - jnp.sin(3 * q[0])
)
TORUS = PlainTarget(lambda q: 0.0, lambda q: (1 - jnp.hypot(q[0], q[1])) ** 2 + q[2:] ** 2 - 0.25)


def dense_metric(mass):
    masses, directions = np.linalg.eigh(mass)
    metric = Metric.of(np.ones(len(mass))).changed(
        np.ones(len(mass)), directions.T, masses**-0.5 - 1
    )
    return jax.tree.map(jnp.asarray, metric)


def run_untuned(target, start, metric, step_size, draws, halvings=0):
    """The positions and the statistics of one chain with fixed tuning."""
    kernel = Kernel(target, len(start), Settings(0.8, halvings))
    chain = Chain(kernel, np.array(start, float), np.ones(len(start)), np.random.SeedSequence(1))
    tuning = chain.state.step_size._replace(log_value=np.array(np.log(step_size)))
    chain.metric, chain.state = metric, chain.state._replace(step_size=tuning)
    positions, _, stats = (np.concatenate(x) for x in zip(*chain.advance(draws), strict=True))
    return positions[None], dict(zip(STATS, stats.T[:, None], strict=True))
