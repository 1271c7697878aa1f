"""Multiply traced arrays by SciPy's sparse matrices, at a cost that follows their entries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

# A gathered term, with its derivative, costs about as much as this many of a dense product.
_GATHER_COST = 25
_FEW_SLICES = 8
_FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")

_lock, _users = Lock(), list[None]()


def product(matrix: Any, x: Any) -> Array:
    """matrix @ x, for a vector or a matrix x."""
    if matrix.ndim == 1:
        return product(matrix.reshape(1, -1), x)[0]
    if x.ndim not in (1, 2) or len(x) != matrix.shape[1]:
        raise ValueError(f"A sparse matrix of shape {matrix.shape} cannot multiply {x.shape}.")
    rows = sparse.csr_array(matrix, dtype=float)
    counts = np.diff(rows.indptr)
    # Rows of like lengths are padded to one, since XLA gathers far faster than it scatters.
    kinds = np.where(counts > 1, 1 + np.ceil(np.log2(np.maximum(counts, 1)) / 2), counts)
    if (several := counts[counts > 1]).sum() * _GATHER_COST >= len(several) * len(x):
        kinds = np.minimum(counts, 2)
    groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    parts = [_padded_product(rows[group], x) for group in groups]
    return take(jnp.concatenate(parts), np.argsort(np.concatenate(groups)))


def _padded_product(rows: sparse.csr_array, x: Any) -> Array:
    counts = np.diff(rows.indptr)[:, None]
    if (longest := counts.max()) > 1 and counts.mean() * _GATHER_COST >= len(x):
        return jnp.asarray(rows.toarray()) @ x
    places = rows.indptr[:-1, None] + np.minimum(np.arange(longest), counts - 1)
    entries = rows.data[places] * (np.arange(longest) < counts)
    picked = take(x, rows.indices[places].ravel()).reshape(*places.shape, *x.shape[1:])
    return jnp.sum(entries.reshape(*places.shape, *[1] * (x.ndim - 1)) * picked, axis=1)


def take(x: Any, indices: np.ndarray) -> Array:
    """x[indices]. A few slices are faster than a gather, and far faster to differentiate."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    if len(runs) > _FEW_SLICES or not len(indices):
        return x[indices]
    return jnp.concatenate([x[int(run[0]) : int(run[-1]) + 1] for run in runs])


@contextmanager
def sparse_products() -> Iterator[None]:
    """Within it, `S @ x`, `x @ S` and `S.dot(x)` can be traced.

    SciPy would turn x into a NumPy array, and offers no hook against that. So its classes get
    methods of their own for as long as any thread is tracing. Other operands pass through them.
    """
    with _lock:
        for kind, name, method, _ in () if _users else _METHODS:
            setattr(kind, name, method)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            for kind, name, _, own in () if _users else _METHODS:
                setattr(kind, name, own) if own else delattr(kind, name)


def _methods() -> Iterator[tuple[type, str, Callable[[Any, Any], Any], Any]]:
    """Each with the one that it hides, unless that is inherited."""

    def traceable(kind: type, name: str) -> Callable[[Any, Any], Any]:
        usual = getattr(kind, name)

        def method(matrix: Any, x: Any) -> Any:
            if not (isinstance(x, jax.core.Tracer) and x.ndim):
                return usual(matrix, x)
            return product(matrix.T, x.T).T if name.startswith("__r") else product(matrix, x)

        return method

    for form in _FORMATS:
        # The older classes take `*` for the matrix product too.
        for suffix, operators in ("array", ["matmul"]), ("matrix", ["matmul", "mul"]):
            kind = getattr(sparse, f"{form}_{suffix}")
            for name in ["dot", *(f"__{side}{x}__" for x in operators for side in ("", "r"))]:
                yield kind, name, traceable(kind, name), vars(kind).get(name)


_METHODS = list(_methods())
