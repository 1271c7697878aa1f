"""Choose the Gram solver for some of a model's rows."""

import numpy as np
from scipy import sparse

from coarea.geometry.frame import Redundancy
from coarea.geometry.gram import Dense, GramSolver
from coarea.geometry.jacobian import without_columns
from coarea.geometry.ordering import MAX_DENSE, Ordering, best_ordering, dense_cost
from coarea.geometry.sparse import check_size, matrices
from coarea.geometry.sparse_gram import weak_pivots
from coarea.reduction.starts import Starts

# A dense solver allows a metric with directions, which is worth about this factor.
_HANDICAP = 2.0


def choose_solver(
    starts: Starts, rows: np.ndarray, n_lifted: int, redundancy: Redundancy | None
) -> GramSolver:
    """The last `n_lifted` rows each have a coordinate of their own, after the model's."""
    m, n = len(rows), starts.landscape.probe.size + n_lifted
    ordering = _ordering(starts, rows, n_lifted) if redundancy is None and m else None
    if ordering is None or dense_cost(m, n) < _HANDICAP * ordering.cost:
        check_size(m * n, m, n)
        return Dense(redundancy)
    check_size(ordering.entries, m, n)
    return ordering.solver()


def _ordering(starts: Starts, rows: np.ndarray, n_lifted: int) -> Ordering | None:
    probe = starts.landscape.probe
    if probe.pattern is not None:
        pattern = probe.pattern[rows]
    elif probe.size < min(n_lifted, MAX_DENSE):
        pattern = sparse.csr_array(np.ones((len(rows), probe.size), bool))
    else:
        return None
    noise = sparse.eye_array(len(rows), n_lifted, k=n_lifted - len(rows), dtype=bool)
    ordering = best_ordering(sparse.hstack([pattern, noise], format="csr"))
    if ordering is None:
        return None

    # The band squares its condition number, so rows that nearly depend on it join the dense ones.
    _, jacobians, scales = probe.rows(starts.points[:2])
    inner, weak = np.setdiff1d(np.arange(len(rows)), ordering.border), []
    for jacobian, scale in zip(matrices(jacobians * starts.scale), scales, strict=True):
        whole = sparse.hstack([jacobian[rows], noise * scale[rows, None]], format="csr")
        weak.append(inner[weak_pivots(without_columns(whole, ordering.columns)[inner])])
    return ordering.with_border(np.concatenate(weak)) if any(map(len, weak)) else ordering
