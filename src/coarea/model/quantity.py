"""Resolve what users pass for a quantity or for a number."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.errors import ModelError
from coarea.model.program import Values

Quantity = str | Callable[[Values], Any]
"""The name of a parameter or derived quantity, or a function of the dict that holds them."""


@jax.tree_util.register_pytree_node_class
class Lookup(dict[str, Array]):
    """The `p` that user functions receive: an unknown name lists the known ones."""

    def __missing__(self, name: str) -> Array:
        raise unknown_name(name, self)

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple[Array, ...]) -> "Lookup":
        return cls(zip(names, values, strict=True))


def unknown_name(name: object, known: Iterable[str]) -> ModelError:
    names = sorted(known)
    guess = "".join(f" Did you mean {x!r}?" for x in get_close_matches(str(name), names, n=1))
    return ModelError(f"Unknown name {name!r}.{guess} Known names: {', '.join(names)}.")


def evaluate_quantity(quantity: Quantity, values: Values, what: str) -> Array:
    p = Lookup(values)
    result = p[quantity] if isinstance(quantity, str) else quantity(p)
    if result is None or isinstance(result, dict):
        raise ModelError(f"{what} must return an array, not {type(result).__name__}.")
    return jnp.asarray(result)


def real_array(numbers: Any, what: str) -> np.ndarray:
    """A float64 copy of a number, a list, or a NumPy, JAX, pandas or xarray array."""
    try:
        if np.iscomplexobj(numbers) or np.asarray(numbers).dtype.kind in "US":
            raise TypeError
        return np.ma.filled(np.ma.array(numbers, dtype=np.float64, copy=True), np.nan)
    except TypeError, ValueError:
        raise ModelError(f"{what} must be a real number or an array, not {numbers!r}.") from None


def finite_array(numbers: Any, what: str) -> np.ndarray:
    if not np.isfinite(array := real_array(numbers, what)).all():
        cause = "NaN" if np.isnan(array).any() else "infinite"
        raise ModelError(f"{what} is {cause}{' in places' if array.ndim else ''}: make it finite.")
    return array


def check_broadcast(shape: tuple[int, ...], target: tuple[int, ...], what: str) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, full) for size, full in pairs):
        raise ModelError(
            f"{what} has shape {shape}, which does not broadcast to the quantity's shape {target}."
        )
