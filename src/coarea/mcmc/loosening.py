"""Cross between components and modes by loosening the target (Graham and Storkey 2017).

One more coordinate, the looseness, widens every equation and blends the density into a Gaussian.
Where it is negative the target is as it was, so draws there have the right distribution whatever
bias the looseness is given. Nothing needs to be known of the components, or to be smooth.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from coarea.geometry.gram import Dense
from coarea.geometry.metric import Metric
from coarea.mcmc.integrator import integrator_for
from coarea.mcmc.nuts import Limits, nuts
from coarea.mcmc.randomness import stream, uniform
from coarea.mcmc.target import Target

TAIL = 0.2
"""The sd of the looseness beyond 0 and beyond 1. A chain spends a sixth of its time in each."""


class Path(NamedTuple):
    """From the target, at a looseness of 0, to a Gaussian with loose equations, at 1."""

    centre: Any
    whitening: Any
    log_peak: Any
    """Of the Gaussian, which puts it level with the target."""
    spreads: Any
    """The scale of each equation at the loose end."""
    slopes: Any
    """Of the bias, on equal stretches of the looseness."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Loosened:
    """A target whose position is that of another, a noise for each row, and the looseness."""

    inner: Any
    path: Path

    redundancy = walls = None
    gram, least_scale = Dense(), 0.0

    @property
    def n_rows(self) -> int:
        return self.inner.n_rows

    @property
    def rank(self) -> int:
        return self.inner.n_rows

    @property
    def is_flat(self) -> bool:
        return not self.inner.n_rows

    @property
    def rounding(self) -> Any:
        return self.inner.rounding

    @property
    def needs_full_newton(self) -> bool:
        return self.inner.needs_full_newton

    def folded(self) -> "Loosened":
        return replace(self, inner=self.inner.folded())

    def log_density(self, position: Array) -> Array:
        own, noise, looseness = self._parts(position)
        path, progress = self.path, jnp.clip(looseness, 0, 1)
        # Narrow modes take over from the Gaussian at a tiny weight, so the path slows down there.
        weight = (1 - progress**2) ** 3
        gaussian = path.log_peak - 0.5 * jnp.sum((path.whitening @ (own - path.centre)) ** 2)
        count = len(path.slopes)
        bias = path.slopes @ jnp.clip(count * progress - np.arange(count), 0, 1)
        blend = weight * self.inner.log_density(own) + (1 - weight) * gaussian
        return blend + bias - 0.5 * (noise @ noise + ((looseness - progress) / TAIL) ** 2)

    def residual(self, position: Array) -> Array:
        own, noise, looseness = self._parts(position)
        return self.inner.residual(own) - jnp.clip(looseness, 0, 1) ** 2 * self.path.spreads * noise

    def _parts(self, position: Array) -> tuple[Array, Array, Array]:
        size = len(self.path.centre)
        return position[:size], position[size:-1], position[-1]


class Excursions(NamedTuple):
    """The tuning of a move that runs NUTS on the loosened target, until it is tight again."""

    path: Path
    metric: Metric
    step_size: Any
    returns: Any
    """How many times it must be tight for the move to end."""
    longest: Any
    """After this many transitions the move is refused, which keeps it reversible."""


def excursion(
    target: Target, tuning: Excursions, limits: Limits, position: Array, seed: Array, is_on: Array
) -> tuple[Array, Array]:
    """The new position, and the steps that it took."""
    loosened: Any = Loosened(target, tuning.path)
    integrator, size = integrator_for(loosened, tuning.metric), len(tuning.metric.scale)

    def normals(seed: Array, count: int) -> Array:
        return ndtri(uniform(stream(seed, 0), jnp.arange(count)) + 2.0**-54)

    def advance(state: tuple) -> tuple:
        here, count, returns, steps = state
        own = stream(seed, count + 1)
        draw, info = nuts(integrator, tuning.step_size, limits, here, normals(own, size), own)
        return draw.position, count + 1, returns + (draw.position[-1] <= 0), steps + info.n_steps

    extra, zero = normals(seed, size - len(position)), jnp.array(0)
    start = jnp.concatenate([position, extra[:-1], -TAIL * jnp.abs(extra[-1:])])
    end, _, returns, steps = lax.while_loop(
        lambda state: is_on & (state[2] < tuning.returns) & (state[1] < tuning.longest),
        advance,
        (start, zero, zero, zero),
    )
    return jnp.where(returns == tuning.returns, end[: len(position)], position), steps
