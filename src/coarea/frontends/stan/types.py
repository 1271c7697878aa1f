"""Declared types: their shapes, their conditions, and their unconstrained coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from coarea.frontends.logarithms import mark_between, mark_beyond
from coarea.frontends.stan.language.syntax import Node, parts, word
from coarea.frontends.stan.library.matrices import diagonal, is_symmetric
from coarea.frontends.stan.library.multivariate import is_simplex
from coarea.frontends.stan.values import Function, StanError, xp
from coarea.frontends.supports import bijector

MAX_ELEMENTS = 200_000_000
_AXES = {"void": "", "int": "", "real": "", "vector": "r", "row_vector": "c", "matrix": "rc"}


def _is_zero(x: Any) -> Any:
    return abs(x) <= 1e-8


def _is_factor(x: Any) -> Any:
    return (xp.triu(x, 1) == 0).all(axis=(-1, -2)) & (diagonal(x) > 0).all(axis=-1)


def _is_covariance(x: Any) -> Any:
    return is_symmetric(x) & (xp.linalg("eigvalsh", x) > 0).all(axis=-1)


def _is_ordered(x: Any) -> Any:
    return (xp.diff(x) > 0).all(axis=-1)


# The axes, the support and the test of each constrained type.
STRUCTURED: dict[str, tuple[str, Any, Function]] = {
    "simplex": ("r", constraints.simplex, is_simplex),
    "ordered": ("r", constraints.ordered_vector, _is_ordered),
    "positive_ordered": (
        "r",
        constraints.positive_ordered_vector,
        lambda x: _is_ordered(x) & (x >= 0).all(axis=-1),
    ),
    "unit_vector": ("r", None, lambda x: _is_zero((x**2).sum(axis=-1) - 1)),
    "sum_to_zero_vector": ("r", constraints.zero_sum(1), lambda x: _is_zero(x.sum(axis=-1))),
    "sum_to_zero_matrix": (
        "rc",
        constraints.zero_sum(2),
        lambda x: _is_zero(x.sum(axis=-1)).all(axis=-1) & _is_zero(x.sum(axis=-2)).all(axis=-1),
    ),
    "row_stochastic_matrix": ("rc", constraints.simplex, lambda x: is_simplex(x).all(axis=-1)),
    "column_stochastic_matrix": (
        "rc",
        constraints.simplex,
        lambda x: is_simplex(xp.swapaxes(x, -1, -2)).all(axis=-1),
    ),
    "cholesky_factor_cov": ("rc", constraints.lower_cholesky, _is_factor),
    "cholesky_factor_corr": (
        "rc",
        constraints.corr_cholesky,
        lambda x: _is_factor(x) & _is_zero((x**2).sum(axis=-1) - 1).all(axis=-1),
    ),
    "cov_matrix": ("rc", constraints.positive_definite, _is_covariance),
    "corr_matrix": (
        "rc",
        constraints.corr_matrix,
        lambda x: _is_covariance(x) & _is_zero(diagonal(x) - 1).all(axis=-1),
    ),
}


def signature(node: Node) -> tuple[str, bool]:
    """The axes of a type, and whether it holds integers."""
    dimensions, base = parts(node)[0], word(parts(node)[1])
    inner = _AXES[base] if base in _AXES else STRUCTURED[base][0]
    return "a" * (len(parts(dimensions)) if dimensions else 0) + inner, base == "int"


@dataclass(frozen=True)
class Type:
    base: str
    axes: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, size: Callable[[Node], int]) -> "Type":
        dimensions, base, _, sizes = parts(node)
        shape = [size(x) for group in (dimensions, sizes) if group for x in parts(group)]
        axes = signature(node)[0]
        shape += shape[-1:] * (len(axes) - len(shape))
        if prod(shape) > MAX_ELEMENTS:
            raise StanError(f"the size {shape} is over the limit of {MAX_ELEMENTS:,} elements.")
        return cls(word(base), axes, tuple(shape))

    @property
    def is_int(self) -> bool:
        return self.base == "int"

    @property
    def is_structured(self) -> bool:
        return self.base in STRUCTURED

    @property
    def free_shape(self) -> tuple[int, ...]:
        if not self.is_structured or self.base == "unit_vector" or not prod(self.shape):
            return self.shape
        if self.base == "cholesky_factor_cov":
            return (*self.shape[:-2], len(np.tril_indices(self.shape[-2], m=self.shape[-1])[0]))
        shape = self._turned(np.broadcast_to(0.0, self.shape)).shape
        return tuple(self._bijector.inverse_shape(shape))

    @property
    def only_value(self) -> Any:
        """Of a type with no freedom, such as an empty vector or a simplex of one element."""
        return np.full(self.shape, float("sum_to_zero" not in self.base))

    def constrain(self, free: Any, bounds: dict[str, Any]) -> tuple[Array, Array]:
        """The value, and the log of the Jacobian determinant."""
        if not self.is_structured:
            return _bounded(free, **bounds)
        if self.base == "unit_vector":
            # As in Stan, a standard normal vector whose length is ignored.
            squares = (free**2).sum(axis=-1, keepdims=True)
            return free / jnp.sqrt(squares), -0.5 * squares
        if self.base == "cholesky_factor_cov":
            rows, columns = np.tril_indices(self.shape[-2], m=self.shape[-1])
            entries = jnp.where(rows == columns, jnp.exp(jnp.where(rows == columns, free, 0)), free)
            return jnp.zeros(self.shape).at[..., rows, columns].set(entries), free[
                ..., rows == columns
            ]
        if self.base == "positive_ordered":
            # NumPyro's bijector nests two exponentials, which overflow from dispersed starts.
            return jnp.cumsum(jnp.exp(free), axis=-1), free
        transform = self._bijector
        value = transform(free)
        return self._turned(value), transform.log_abs_det_jacobian(free, value)

    def unconstrain(self, value: Any, bounds: dict[str, Any]) -> Any:
        if not self.is_structured:
            return _unbounded(value, **bounds)
        if self.base == "unit_vector":
            return value
        if self.base == "cholesky_factor_cov":
            rows, columns = np.tril_indices(self.shape[-2], m=self.shape[-1])
            entries = value[..., rows, columns]
            return jnp.where(
                rows == columns, jnp.log(jnp.where(rows == columns, entries, 1)), entries
            )
        if self.base == "positive_ordered":
            return jnp.log(jnp.diff(value, prepend=0.0))
        return self._bijector.inv(self._turned(value))

    @property
    def _bijector(self) -> Any:
        return bijector(self.base, STRUCTURED[self.base][1])

    def _turned(self, x: Any) -> Any:
        return xp.swapaxes(x, -1, -2) if self.base == "column_stochastic_matrix" else x


def _cases(lower: Any, upper: Any, both: Function, one: Function, neither: Any) -> Any:
    """An infinite bound is no bound. `one` takes the bound, and the direction away from it."""
    has_lower, has_upper = (
        np.isfinite(x) if isinstance(x, float | np.ndarray) else np.True_ for x in (lower, upper)
    )
    lower = lower if has_lower.all() else np.where(has_lower, lower, 0.0)
    upper = upper if has_upper.all() else np.where(has_upper, upper, 1.0)
    result = neither
    for applies, function in (
        (has_lower & has_upper, lambda: both(lower, upper)),
        (has_lower & ~has_upper, lambda: one(lower, 1.0)),
        (~has_lower & has_upper, lambda: one(upper, -1.0)),
    ):
        if applies.any():
            result = function() if applies.all() else xp.where(applies, function(), result)
    return result


def _bounded(
    x: Any, lower: Any = -np.inf, upper: Any = np.inf, offset: Any = None, multiplier: Any = None
) -> tuple[Array, Array]:
    value, log_slope = x, jnp.zeros(x.shape)
    if multiplier is not None:
        value, log_slope = x * multiplier, log_slope + xp.log(multiplier)
    value = value if offset is None else value + offset
    return (
        _cases(
            lower,
            upper,
            lambda a, b: mark_between(a + (b - a) * xp.expit(x), a, b, x),
            lambda end, sign: mark_beyond(end + sign * xp.exp(x), end, sign, x),
            value,
        ),
        _cases(
            lower,
            upper,
            lambda a, b: xp.log(b - a) + x - 2 * jnp.logaddexp(x, 0.0),
            lambda end, sign: x,
            log_slope,
        ),
    )


def _unbounded(
    y: Any, lower: Any = -np.inf, upper: Any = np.inf, offset: Any = 0.0, multiplier: Any = 1.0
) -> Any:
    return _cases(
        lower,
        upper,
        lambda a, b: xp.log(y - a) - xp.log(b - y),
        lambda end, sign: xp.log(sign * (y - end)),
        (y - offset) / multiplier,
    )
