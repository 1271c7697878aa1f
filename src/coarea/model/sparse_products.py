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

# A scattered sum costs about as much as this many terms of a dense product.
_SPARSE_COST = 30
_FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")

_lock, _users = Lock(), list[None]()


def product(matrix: Any, x: Any) -> Array:
    """matrix @ x, for a vector or a matrix x."""
    if x.ndim not in (1, 2) or len(x) != matrix.shape[1]:
        raise ValueError(f"A sparse matrix of shape {matrix.shape} cannot multiply {x.shape}.")
    rows = sparse.csr_array(matrix, dtype=float)
    counts, entries = np.diff(rows.indptr), rows.data.reshape(-1, *[1] * (x.ndim - 1))
    if (counts == 1).all():
        return entries * x[rows.indices]
    if np.prod(rows.shape) <= _SPARSE_COST * rows.nnz:
        return jnp.asarray(rows.toarray()) @ x
    owners = np.repeat(np.arange(len(counts)), counts)
    terms = entries * x[rows.indices]
    return jax.ops.segment_sum(terms, owners, len(counts), indices_are_sorted=True)


@contextmanager
def sparse_products() -> Iterator[None]:
    """Within it, `S @ x`, `x @ S` and `S.dot(x)` can be traced.

    SciPy would turn x into a NumPy array, and offers no hook against that. So its classes get
    methods of their own for as long as any thread is tracing. Other operands pass through them.
    """
    with _lock:
        for kind, name, method in () if _users else _METHODS:
            setattr(kind, name, method)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            for kind, name, _ in () if _users else _METHODS:
                delattr(kind, name)


def _methods() -> Iterator[tuple[type, str, Callable[[Any, Any], Any]]]:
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
            for name in (f"__{side}{x}__" for x in operators for side in ("", "r")):
                if name not in vars(kind):
                    yield kind, name, traceable(kind, name)


_METHODS = list(_methods())
