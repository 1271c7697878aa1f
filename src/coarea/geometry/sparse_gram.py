"""Solves, determinants and dependent rows of one sparse Jacobian, before sampling begins."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from coarea.geometry.jacobian import without_columns
from coarea.geometry.sparse import dense_columns

# For rows of unit length: keeps a singular Gram matrix from stopping the factorisation.
_RIDGE = 1e-14
# A pivot is the squared sine of the angle between a row and the span of the earlier ones.
_WEAK_PIVOT = 1e-8
_PROBES = 64
_MAX_CONDITION = 1e10


class SparseGram:
    """Factors J Jᵀ + ridge × I. Dense columns, which would fill it in, border it instead."""

    def __init__(
        self, rows: sparse.csr_array, ridge: float = _RIDGE, bordered: bool = True
    ) -> None:
        self._rows, m = rows, rows.shape[0]
        dense = dense_columns(rows) if bordered else np.zeros(0, int)
        core, border = without_columns(rows, dense), rows[:, dense]
        gram = core @ core.T + max(ridge, _RIDGE) * sparse.eye_array(m)
        if len(dense):
            gram = sparse.block_array([[gram, border], [border.T, -sparse.eye_array(len(dense))]])
        # The bordered matrix is indefinite, and needs pivoting.
        self._factors = splu(
            sparse.csc_array(gram),
            diag_pivot_thresh=1e-6 * bool(len(dense)),
            options={"SymmetricMode": True},
        )

    def pseudo_solve(self, residuals: np.ndarray) -> np.ndarray:
        return self._rows.T @ self.solve(residuals)

    def solve(self, residuals: np.ndarray) -> np.ndarray:
        extra = self._factors.shape[0] - len(residuals)
        return self._factors.solve(np.pad(residuals, [(0, extra), (0, 0)]))[: len(residuals)]

    @property
    def pivots(self) -> np.ndarray:
        """Their product is the determinant. With no dense column, there is one for each row."""
        return np.abs(self._factors.U.diagonal())[self._factors.perm_c]


def unit_rows(rows: sparse.csr_array) -> sparse.csr_array:
    norms = np.sqrt((rows * rows).sum(axis=1))
    return sparse.csr_array(rows * (1 / np.maximum(norms, 1e-150))[:, None])


def weak_pivots(rows: sparse.csr_array) -> np.ndarray:
    """The rows that depend on others, or nearly."""
    return np.flatnonzero(SparseGram(unit_rows(rows), bordered=False).pivots < _WEAK_PIVOT)


def is_ill_conditioned(rows: sparse.csr_array) -> bool:
    """Whether the Gram matrix loses too many digits, which no pivot need show."""
    gram = SparseGram(unit_rows(rows), bordered=False)
    vector = np.random.default_rng(0).standard_normal((rows.shape[0], 1))
    for _ in range(3):
        vector = gram.solve(vector / np.linalg.norm(vector))
    return bool(np.linalg.norm(vector) > _MAX_CONDITION)


def weak_rows(rows: sparse.csr_array) -> np.ndarray:
    """The same with the dense columns left out, which can only add to them."""
    return weak_pivots(without_columns(rows, dense_columns(rows)))


def dependent_rows(rows: sparse.csr_array, threshold: float) -> np.ndarray | None:
    """Rows whose removal leaves the span as it is; None if that takes a dense method.

    A Gram matrix resolves only half the digits, so weak rows are tried on the others' null space.
    """
    rows, weak = unit_rows(rows), weak_rows(rows)
    if not len(weak):
        return weak
    others = rows[np.setdiff1d(np.arange(rows.shape[0]), weak)]
    gram, count = SparseGram(others), min(len(weak), _PROBES)
    probes = np.random.default_rng(0).standard_normal((rows.shape[1], count))
    for _ in range(3):
        probes -= gram.pseudo_solve(others @ probes)
    upper, order = linalg.qr((rows[weak] @ probes).T / np.sqrt(count), mode="r", pivoting=True)
    independent = np.sum(np.abs(np.diag(upper)) > threshold)
    return None if independent == _PROBES else weak[order[independent:]]
