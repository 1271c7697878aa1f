"""Bijectors whose values stay inside their bounds, and are marked with their exact distances.

They have NumPyro's coordinates. `distances.py` says what the marks are for.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import StickBreakingTransform, Transform

from coarea.frontends.distances import SMALLEST, mark_above, mark_below

_EPSILON = float(np.finfo(float).eps)


@dataclass(eq=False)
class HalfLine(Transform):
    """Maps x to bound + sign × exp(x)."""

    bound: Any
    sign: float = 1.0  # type: ignore[assignment]
    domain = codomain = constraints.real  # Only their event dimension is ever read.

    def __call__(self, x: Any) -> Array:
        distance = _at_least(jnp.exp(x), _margin(self.bound))
        if self.sign > 0:
            return mark_above(self.bound + distance, self.bound, x)
        return mark_below(self.bound - distance, self.bound, x)

    def _inverse(self, y: Any) -> Array:
        return jnp.log(self.sign * (y - self.bound))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.broadcast_to(x, jnp.shape(y))


@dataclass(eq=False)
class Interval(Transform):
    """Maps x to lower + (upper - lower) × expit(x)."""

    lower: Any
    upper: Any
    domain = codomain = constraints.real

    def __call__(self, x: Any) -> Array:
        lower, upper, width = self.lower, self.upper, self.upper - self.lower
        above = _at_least(width * jax.nn.sigmoid(x), _margin(lower))
        most = width - _margin(abs(lower) + abs(upper))
        value = lower + jnp.where(above > most, most, above)
        log_above, log_below = (jnp.log(width) + part for part in _log_shares(x))
        return mark_below(mark_above(value, lower, log_above), upper, log_below)

    def _inverse(self, y: Any) -> Array:
        return jnp.log((y - self.lower) / (self.upper - y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(self.upper - self.lower) + sum(_log_shares(x))


class Simplex(StickBreakingTransform):
    """Breaks the stick in logarithms, where what is left of it cannot round to nothing."""

    def __call__(self, x: Any) -> Array:
        return HalfLine(0.0)(self._logs(x))

    def _inverse(self, y: Any) -> Array:
        left = jnp.cumsum(y[..., ::-1], axis=-1)[..., -2::-1]
        return jnp.log(y[..., :-1] / left) + self._offsets(left)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self._logs(x).sum(axis=-1)

    def _logs(self, x: Any) -> Array:
        taken, spared = _log_shares(x - self._offsets(x))
        zero = jnp.zeros((*x.shape[:-1], 1))
        left = jnp.concatenate([zero, jnp.cumsum(spared, axis=-1)], axis=-1)
        return left + jnp.concatenate([taken, zero], axis=-1)

    @staticmethod
    def _offsets(x: Any) -> np.ndarray:
        return np.log(np.arange(x.shape[-1], 0, -1.0))


def _log_shares(x: Array) -> tuple[Array, Array]:
    """log expit(x) and log expit(-x), from one exponential."""
    is_positive = x > 0
    positive, negative = jnp.where(is_positive, x, 0.0), jnp.where(is_positive, 0.0, x)
    tail = jnp.log1p(jnp.exp(negative - positive))
    return negative - tail, -positive - tail


def _margin(bound: Any) -> Any:
    """The least distance from a bound that rounding leaves."""
    return _EPSILON * abs(bound) + SMALLEST


def _at_least(x: Array, least: Any) -> Array:
    # The derivative of `maximum` multiplies by 0, which turns an overflow further on into NaN.
    return jnp.where(x < least, least, x)
