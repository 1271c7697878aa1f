"""A smooth function through values and gradients on a grid of one or two dimensions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.profiles.quadrature import Axes

_PLACES, _WEIGHTS = (x / 2 for x in np.polynomial.legendre.leggauss(7))


class Table(NamedTuple):
    """Cubic Hermite pieces."""

    axes: Axes
    coefficients: Any
    """Along each axis, the values and then the slopes. Further axes are columns."""

    @classmethod
    def of(cls, axes: Axes, values: np.ndarray, gradients: np.ndarray) -> "Table":
        """From (nodes, ...) and (nodes, k, ...)."""
        shape = (*map(len, axes), *values.shape[1:])
        parts = [x.reshape(shape) for x in (values, *np.moveaxis(gradients, 1, 0))]
        if len(axes) == 1:
            return cls(axes, np.concatenate(parts))
        mixed = np.gradient(parts[1], axes[1], axis=1) + np.gradient(parts[2], axes[0], axis=0)
        halves = np.concatenate(parts[:2]), np.concatenate([parts[2], mixed / 2])
        return cls(axes, np.concatenate(halves, axis=1))

    @property
    def corners(self) -> np.ndarray:
        """The lowest point of the grid, and the highest."""
        return np.array([x[[0, -1]] for x in self.axes]).T

    def on_grid(self, axes: Axes) -> np.ndarray:
        result = self.coefficients
        for index, (nodes, places) in enumerate(zip(self.axes, axes, strict=True)):
            basis = _basis(np, nodes, places[:, None])
            result = np.moveaxis(np.tensordot(basis, result, (1, index)), 0, index)
        return result

    def __call__(self, point: Array) -> Array:
        """Beyond the grid it goes straight on and then bends down, so it adds no mass far away."""

        def inside(point: Array) -> Array:
            result = self.coefficients
            for nodes, place in zip(self.axes, point, strict=True):
                result = _basis(jnp, nodes, place) @ result
            return result

        low, high = self.corners
        nearest = jnp.where(point < low, low, jnp.where(point > high, high, point))
        excess = point - nearest
        value, change = jax.jvp(inside, (nearest,), (excess,))
        return value + change - jnp.sum((4 * excess / (high - low)) ** 2)


def gauss_grid(axes: Axes) -> tuple[Axes, np.ndarray]:
    """Some places in each interval of each axis, and the volume that each point stands for."""
    places = tuple(
        ((x[1:] + x[:-1])[:, None] / 2 + np.outer(np.diff(x), _PLACES)).ravel() for x in axes
    )
    widths = [np.outer(np.diff(x), _WEIGHTS).ravel() for x in axes]
    return places, points_of(tuple(widths)).prod(axis=1)


def points_of(axes: Axes) -> np.ndarray:
    return np.stack([x.ravel() for x in np.meshgrid(*axes, indexing="ij")], axis=1)


def _basis(xp: Any, nodes: np.ndarray, place: Any) -> Any:
    widths = np.diff(nodes)
    s = (place - nodes[:-1]) / widths
    is_last = np.arange(len(widths)) == len(widths) - 1
    here = (place >= nodes[:-1]) & ((place < nodes[1:]) | is_last)

    def at_nodes(left: Any, right: Any) -> Any:
        none = xp.zeros_like(s[..., :1])
        left, right = xp.where(here, left, 0.0), xp.where(here, right, 0.0)
        return xp.concatenate([left, none], axis=-1) + xp.concatenate([none, right], axis=-1)

    step, bump = s * s * (3 - 2 * s), widths * s * (1 - s)
    return xp.concatenate([at_nodes(1 - step, step), at_nodes(bump * (1 - s), -bump * s)], axis=-1)
