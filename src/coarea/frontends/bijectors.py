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
from numpyro.distributions.transforms import (
    CorrCholeskyTransform,
    StickBreakingTransform,
    Transform,
)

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
        distance = _at_least(jnp.exp(x), _margin(self.bound))
        return mark_beyond(self.bound + self.sign * distance, self.bound, self.sign, x)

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
        value = lower + _at_most(above, width - _margin(abs(lower) + abs(upper)))
        return mark_between(value, lower, upper, x)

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


class CorrelationFactor(CorrCholeskyTransform):
    """Keeps the length that is left in each row as a logarithm, where it cannot round to nothing.

    The partial correlations are the hyperbolic tangents of the coordinates.
    """

    def __call__(self, x: Any) -> Array:
        angles, _, logs = self._parts(x)
        lengths = HalfLine(0.0)(logs)
        return jnp.where(np.eye(logs.shape[-1], dtype=bool), lengths, jnp.tanh(angles) * lengths)

    def _inverse(self, y: Any) -> Array:
        rows, columns = np.tril_indices(y.shape[-1], -1)
        rest = jnp.cumsum(y[..., ::-1] ** 2, axis=-1)[..., ::-1]
        return jnp.arcsinh(y[..., rows, columns] / jnp.sqrt(rest[..., rows, columns + 1]))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        _, shrinkages, logs = self._parts(x)
        return jnp.tril(2 * shrinkages + logs, -1).sum(axis=(-2, -1))

    def _parts(self, x: Any) -> tuple[Array, Array, Array]:
        """The coordinates, the logs of their hyperbolic secants, and the logs of the lengths."""
        shape = self.forward_shape(x.shape)
        angles = jnp.zeros(shape).at[..., *np.tril_indices(shape[-1], -1)].set(x)
        shrinkages = np.log(2) + sum(log_shares(2 * angles)) / 2
        return angles, shrinkages, shrinkages @ np.triu(np.ones(shape[-2:]), 1)


def shares(logs: Array) -> Array:
    """The elements of a simplex, from their logs."""
    value = _at_most(_at_least(jnp.exp(logs), SMALLEST), 1 - _EPSILON)
    return mark_share(value, _at_most(logs, -SMALLEST))


def _margin(bound: Any) -> Any:
    """The least distance from a bound that rounding leaves."""
    return _EPSILON * abs(bound) + SMALLEST


def _at_least(x: Array, least: Any) -> Array:
    # The derivative of `maximum` multiplies by 0, which turns an overflow further on into NaN.
    return jnp.where(x < least, least, x)


def _at_most(x: Array, most: Any) -> Array:
    return jnp.where(x > most, most, x)
