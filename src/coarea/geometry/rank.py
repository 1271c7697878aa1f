"""Decide once which rows of a Jacobian are independent."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from scipy import sparse

from coarea.errors import ModelError
from coarea.geometry.frame import Redundancy
from coarea.geometry.sparse import Jacobians, SparseJacobians, row_norms
from coarea.geometry.sparse_gram import SparseGram, dependent_rows, unit_rows

# Relative to rows of unit length.
_THRESHOLD = 1e-9


class NoRankError(ModelError):
    """The singular values fall past the threshold with no gap, so no row is clearly redundant."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """The rows to work with, and how they depend on each other if they still do."""

    kept: tuple[int, ...] = field(metadata={"static": True})
    redundancy: Redundancy | None = None

    @property
    def rank(self) -> int:
        return len(self.kept if self.redundancy is None else self.redundancy.pivots)

    def take(self, rows: Array) -> Array:
        return rows if len(self.kept) == len(rows) else rows[np.array(self.kept, int)]


def row_sizes(jacobians: Jacobians) -> np.ndarray:
    """The typical norm of each row, over the points where it does not vanish."""
    norms = row_norms(jacobians)
    return np.ma.median(np.ma.masked_equal(norms, 0.0), axis=0).filled(1.0)


def involved_columns(jacobians: Jacobians) -> np.ndarray:
    """The coordinates that some row depends on at some point."""
    return np.asarray(abs(jacobians).sum(axis=1).any(axis=0))


def rank(jacobians: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rank at each point, with rows measured against `sizes`."""
    return np.sum(np.linalg.svd(jacobians / sizes[..., None], compute_uv=False) > _THRESHOLD, -1)


def half_log_dets(jacobians: Jacobians, least: int) -> np.ndarray:
    """Of the Gram matrices, which must have this rank: they are NaN where it is lower."""
    norms = row_norms(jacobians)
    if not np.isfinite(norms).all():
        return np.full(len(jacobians), np.nan)
    if isinstance(jacobians, SparseJacobians) and least == jacobians.shape[1]:
        pivots = np.array([SparseGram(unit_rows(x)).pivots for x in jacobians.matrices()])
        half = 0.5 * np.log(pivots).sum(axis=1) + np.log(norms).sum(axis=1)
        return np.where(pivots.min(axis=1) > 1e-12, half, np.nan)
    half = np.log(np.linalg.svd(jacobians, compute_uv=False)[:, :least]).sum(axis=1)
    found = np.linalg.matrix_rank(jacobians / np.maximum(norms, 1e-150)[..., None])
    return np.where(found >= least, half, np.nan)


def choose_rows(on_set: Jacobians, nearby: Jacobians, candidates: np.ndarray) -> Rows:
    """Choose among `candidates`, from Jacobians at points on the level set and close to it.

    Dropping a row is exact if it is the same combination of the others everywhere. Any other
    dependence needs the pseudo-determinant, and so all the rows.
    """
    if not len(candidates):
        return Rows(())
    on_set, nearby = on_set[:, candidates], nearby[:, candidates]
    if isinstance(on_set, SparseJacobians):
        if (dropped := _constant_dependents(on_set, nearby)) is not None:
            return Rows(tuple(np.delete(candidates, dropped).tolist()))
        on_set, nearby = np.asarray(on_set), np.asarray(nearby)
    local_sizes = np.maximum(np.linalg.norm(nearby, axis=2), 1e-300)
    found = int(rank(on_set, local_sizes).max())
    if found == len(candidates):
        return Rows(tuple(candidates.tolist()))

    sizes = row_sizes(nearby)
    blocks = np.concatenate([on_set, nearby]) / sizes[:, None]
    blocks /= np.linalg.norm(blocks, axis=2).max(axis=1)[:, None, None]
    side_by_side = np.hstack(list(blocks))
    left, singular_values, _ = np.linalg.svd(np.transpose(np.linalg.qr(side_by_side.T, mode="r")))
    if found and singular_values[found - 1] < 100 * _THRESHOLD:
        raise NoRankError("The equations are so nearly dependent that rounding decides their rank.")
    if np.sum(singular_values > _THRESHOLD) > found:
        return Rows(tuple(candidates.tolist()), Redundancy(np.zeros(found), sizes))
    return Rows(tuple(np.delete(candidates, _last_dependent(left[:, found:])).tolist()))


def _constant_dependents(on_set: SparseJacobians, nearby: SparseJacobians) -> np.ndarray | None:
    """None if dependence varies."""
    first = dependent_rows(on_set[:1].matrices()[0], _THRESHOLD)
    if first is None or not len(first):
        return first
    side_by_side = sparse.hstack(on_set[:3].matrices() + nearby[:3].matrices(), format="csr")
    always = dependent_rows(side_by_side, _THRESHOLD)
    return always if always is not None and len(always) == len(first) else None


def _last_dependent(relations: np.ndarray) -> list[int]:
    """One row to drop for each relation. Late rows go first, so seeds agree on the choice."""
    dropped = []
    for _ in range(relations.shape[1]):
        norms = np.linalg.norm(relations, axis=1)
        row = int(np.flatnonzero(norms > 1e-3 * norms.max())[-1])
        direction = relations[row] / norms[row]
        relations = relations - np.outer(relations @ direction, direction)
        dropped.append(row)
    return dropped
