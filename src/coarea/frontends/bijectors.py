"""Bijectors whose values stay inside their bounds, and are marked with their exact distances.

They have NumPyro's coordinates. `logarithms.py` says what the marks are for.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import StickBreakingTransform, Transform

from coarea.frontends.distances import SMALLEST, log_shares
from coarea.frontends.logarithms import mark_between, mark_beyond, mark_share

_EPSILON = float(np.finfo(float).eps)


@dataclass(eq=False)
class HalfLine(Transform):
    """Maps x to bound + sign × exp(x)."""

    bound: Any
    sign: float = 1.0  # type: ignore[assignment]
    domain = codomain = constraints.real  # Only their event dimension is ever read.

    def __call__(self, x: Any) -> Array:
        return mark_beyond(_beyond(self.bound, self.sign, x), self.bound, self.sign, x)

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
        return mark_between(_between(self.lower, self.upper, x), self.lower, self.upper, x)

    def _inverse(self, y: Any) -> Array:
        return jnp.log((y - self.lower) / (self.upper - y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.log(self.upper - self.lower) + sum(log_shares(x))


class Simplex(StickBreakingTransform):
    """Breaks the stick in logarithms, where what is left of it cannot round to nothing."""

    def __call__(self, x: Any) -> Array:
        return shares(self.logs(x))

    def _inverse(self, y: Any) -> Array:
        left = jnp.cumsum(y[..., ::-1], axis=-1)[..., -2::-1]
        return jnp.log(y[..., :-1] / left) + self._offsets(left)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self.logs(x).sum(axis=-1)

    @classmethod
    def logs(cls, x: Any) -> Array:
        taken, spared = log_shares(x - cls._offsets(x))
        zero = jnp.zeros((*x.shape[:-1], 1))
        left = jnp.concatenate([zero, jnp.cumsum(spared, axis=-1)], axis=-1)
        return left + jnp.concatenate([taken, zero], axis=-1)

    @staticmethod
    def _offsets(x: Any) -> np.ndarray:
        return np.log(np.arange(x.shape[-1], 0, -1.0))


def shares(logs: Array) -> Array:
    """The elements of a simplex, from their logs."""
    return mark_share(_beyond(0.0, 1.0, logs), logs)


def _beyond(bound: Any, sign: float, log: Array) -> Array:
    return bound + sign * _at_least(jnp.exp(log), _margin(bound))


def _between(lower: Any, upper: Any, logit: Array) -> Array:
    width = upper - lower
    above = _at_least(width * jax.nn.sigmoid(logit), _margin(lower))
    most = width - _margin(abs(lower) + abs(upper))
    return lower + jnp.where(above > most, most, above)


def _margin(bound: Any) -> Any:
    """The least distance from a bound that rounding leaves."""
    return _EPSILON * abs(bound) + SMALLEST


def _at_least(x: Array, least: Any) -> Array:
    # The derivative of `maximum` multiplies by 0, which turns an overflow further on into NaN.
    return jnp.where(x < least, least, x)
