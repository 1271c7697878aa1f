"""The two log-determinants, as plain JAX functions for use with any sampler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from coarea.errors import ModelError
from coarea.geometry.gram import half_log_gram
from coarea.geometry.jacobian import linearise

Function = Callable[[Any], Any]


def log_gram(fn: Function) -> Callable[[Any], Array]:
    """The function x ↦ ½ log det G, where G = J Jᵀ and J is the Jacobian of `fn`.

    Added to the log density of a soft constraint on `fn`, it changes the limit from the
    conditional measure to the surface measure. `fn` maps a pytree to a pytree, and its outputs
    must be independent.
    """

    def term(x: Any) -> Array:
        rows = _jacobian(fn, x)
        m, n = rows.shape
        if m > n:
            raise ModelError(
                f"{_name(fn)} maps {n} numbers to {m}, so det G is zero everywhere. "
                "Leave out the outputs that the others determine."
            )
        return half_log_gram(rows)

    return term


def log_jacobian(fn: Function, auxiliary: Any = None) -> Callable[[Any], Array]:
    """The function x ↦ log abs det J, where J is the Jacobian of `fn`.

    Parameters
    ----------
    fn
        Maps a pytree to a pytree.
    auxiliary
        Spare coordinates that make the map square: a function of x, or an index or key of x,
        or a list of those. The distribution that results depends on this choice.
    """
    keys = auxiliary if isinstance(auxiliary, list | tuple) else [auxiliary]

    def padded(x: Any) -> Any:
        return fn(x), [_spare(x, key) for key in keys if key is not None]

    def term(x: Any) -> Array:
        rows = _jacobian(padded, x)
        m, n = rows.shape
        if m == n:
            return half_log_gram(rows)
        problem = (
            f"{_name(fn)}{'' if auxiliary is None else ' with `auxiliary`'} maps {n} numbers to {m}"
        )
        if m > n:
            raise ModelError(f"{problem}, so it has no Jacobian determinant: drop {m - n}.")
        raise ModelError(
            f"{problem}, so it has no Jacobian determinant. To condition on the quantity, add no "
            "term at all. For the surface measure, add `log_gram`. To make the quantity and "
            f"some spare coordinates the variables, give {n - m} more with `auxiliary`; the "
            "result then depends on which you choose."
        )

    return term


def _spare(x: Any, key: Any) -> Any:
    if callable(key):
        return key(x)
    try:
        np.empty(x.shape, bool)[key] if isinstance(x, Array) else x[key]  # JAX would clamp it.
    except IndexError, KeyError:
        raise ModelError(f"`auxiliary` has {key!r}, which is not an index or key of x.") from None
    return x[key]


def _jacobian(fn: Function, x: Any) -> Array:
    point, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), x))
    return linearise(lambda point: ravel_pytree(fn(unravel(point)))[0], point)[1]


def _name(fn: Function) -> str:
    name = getattr(fn, "__name__", "<lambda>")
    return "The function" if name == "<lambda>" else repr(name)
