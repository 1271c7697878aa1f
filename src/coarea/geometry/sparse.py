"""Jacobians at several points that share a sparsity pattern, in NumPy."""

from typing import Any

import numpy as np
from scipy import sparse

from coarea.errors import ModelError

# A dense Jacobian of this many entries takes 200 MB, and a chain holds about ten.
MAX_ENTRIES = 25_000_000


def check_size(entries: int, m: int, n: int, ignores_sparsity: bool = False) -> None:
    if entries <= MAX_ENTRIES:
        return
    remedy = (
        "Only `sample` makes use of sparsity, without `keep` or a redundancy that varies."
        if ignores_sparsity
        else "Let each row depend on few parameters, or write soft rows as a likelihood."
    )
    raise ModelError(
        f"{m:,} constraint rows on {n:,} coordinates need a Jacobian of {8e-9 * entries:.1f} GB, "
        f"and about ten such arrays for each core; the limit is {MAX_ENTRIES:,} entries. {remedy}"
    )


class SparseJacobians(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as an array of shape (points, m, n). Elementwise operations must keep zeros zero.

    Any NumPy function that it does not support makes it dense, within the size limit.
    """

    def __init__(self, values: np.ndarray, pattern: sparse.csr_array) -> None:
        """`values` has a row for each point, in the order of the pattern's entries."""
        self.values, self.pattern = values, pattern
        self.shape = (len(values), *pattern.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        _, m, n = self.shape
        check_size(m * n, m, n, ignores_sparsity=True)
        dense = np.zeros(self.shape, self.values.dtype)
        dense[:, self._rows, self.pattern.indices] = self.values
        return dense

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate:
            return SparseJacobians(np.concatenate([x.values for x in args[0]]), self.pattern)
        return function(np.asarray(self), *args[1:], **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        if ufunc is np.matmul:
            return (self * np.swapaxes(inputs[1], -1, -2)).sum(axis=2)[..., None]
        return SparseJacobians(getattr(ufunc, method)(*map(self._entries, inputs)), self.pattern)

    def __getitem__(self, index: Any) -> "SparseJacobians":
        """Points, or points and rows."""
        if not isinstance(index, tuple):
            return SparseJacobians(self.values[index], self.pattern)
        points, rows = index
        if np.array_equal(rows, np.arange(self.shape[1])):
            return self[points]
        chosen = self._matrix(np.arange(self.pattern.nnz) + 1)[rows]
        return SparseJacobians(self.values[points][:, chosen.data - 1], chosen.astype(bool))

    def __setitem__(self, points: Any, other: "SparseJacobians") -> None:
        self.values[points] = other.values

    def sum(self, axis: int) -> np.ndarray:
        """Over rows (1) or over columns (2)."""
        keys = self.pattern.indices if axis == 1 else self._rows
        sums = [np.bincount(keys, x, self.shape[3 - axis]) for x in self.values]
        return np.reshape(sums, (len(self), self.shape[3 - axis]))

    def matrices(self) -> list[sparse.csr_array]:
        return list(map(self._matrix, self.values))

    @property
    def _rows(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[1]), np.diff(self.pattern.indptr))

    def _matrix(self, values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, self.pattern.indices, self.pattern.indptr), self.shape[1:])

    def _entries(self, operand: Any) -> np.ndarray:
        if isinstance(operand, SparseJacobians):
            return operand.values
        return np.broadcast_to(operand, self.shape)[:, self._rows, self.pattern.indices]


Jacobians = Any
"""An array of shape (points, m, n), or `SparseJacobians`."""


def matrices(jacobians: Jacobians) -> list[sparse.csr_array]:
    if isinstance(jacobians, SparseJacobians):
        return jacobians.matrices()
    return list(map(sparse.csr_array, jacobians))


def dense_columns(matrix: sparse.csr_array) -> np.ndarray:
    return np.flatnonzero(np.bincount(matrix.indices) > np.sqrt(matrix.shape[0]) + 8)


def row_norms(jacobians: Jacobians) -> np.ndarray:
    return np.sqrt((jacobians * jacobians).sum(axis=2))


def typical(jacobians: Jacobians) -> Jacobians:
    """The median size of each entry, as one point."""
    if isinstance(jacobians, SparseJacobians):
        return SparseJacobians(typical(jacobians.values), jacobians.pattern)
    return np.median(np.abs(jacobians), axis=0, keepdims=True)


def are_finite(jacobians: Jacobians) -> np.ndarray:
    return np.isfinite(jacobians.sum(axis=2)).all(axis=1)


def chosen(condition: np.ndarray, first: Jacobians, otherwise: Jacobians) -> Jacobians:
    """`first` at the points where the condition holds."""
    result = otherwise * 1.0
    result[condition] = first[condition]
    return result
