"""Choose the Gram solver for some of a model's rows."""

import numpy as np
from scipy import sparse

from coarea.geometry.frame import Redundancy
from coarea.geometry.gram import Dense, GramSolver
from coarea.geometry.jacobian import without_columns
from coarea.geometry.ordering import MAX_DENSE, Ordering, best_ordering, dense_cost
from coarea.geometry.rank import rank
from coarea.geometry.sparse import MAX_ENTRIES, check_size, matrices, row_norms
from coarea.geometry.sparse_gram import is_ill_conditioned, weak_pivots
from coarea.planning.starts import Starts

# A dense solver allows a metric with directions, which is worth about this factor.
_HANDICAP = 2.0


def choose_solver(
    starts: Starts, rows: np.ndarray, n_lifted: int, redundancy: Redundancy | None
) -> GramSolver:
    """The last `n_lifted` rows each have a coordinate of their own, after the model's."""
    m, n = len(rows), starts.landscape.probe.size + n_lifted
    ordering = _ordering(starts, rows, n_lifted) if redundancy is None and m else None
    if ordering is not None and _HANDICAP * ordering.cost <= dense_cost(m, n):
        ordering = _well_conditioned(ordering, starts, rows, n_lifted)
        if ordering is not None and _HANDICAP * ordering.cost <= dense_cost(m, n):
            check_size(ordering.entries, m, n)
            return ordering.solver()
        _require_resolvable(starts, rows[: m - n_lifted], m * n)
    check_size(m * n, m, n)
    return Dense(redundancy)


def _ordering(starts: Starts, rows: np.ndarray, n_lifted: int) -> Ordering | None:
    probe = starts.landscape.probe
    if probe.pattern is not None:
        pattern = probe.pattern[rows]
    elif probe.size < min(n_lifted, MAX_DENSE):
        pattern = sparse.csr_array(np.ones((len(rows), probe.size), bool))
    else:
        return None
    return best_ordering(sparse.hstack([pattern, _noise(len(rows), n_lifted)], format="csr"))


def _noise(m: int, n_lifted: int) -> sparse.sparray:
    return sparse.eye_array(m, n_lifted, k=n_lifted - m, dtype=bool)


def _well_conditioned(
    ordering: Ordering, starts: Starts, rows: np.ndarray, n_lifted: int
) -> Ordering | None:
    """The band squares its condition number. Rows that nearly depend on it join the dense ones."""
    _, jacobians, scales = starts.landscape.probe.rows(starts.points[:2])
    cores = []
    for jacobian, scale in zip(matrices(jacobians * starts.scale), scales, strict=True):
        parts = jacobian[rows], _noise(len(rows), n_lifted) * scale[rows, None]
        cores.append(without_columns(sparse.hstack(parts, format="csr"), ordering.columns))
    inner = np.setdiff1d(np.arange(len(rows)), ordering.border)
    weak = np.concatenate([inner[weak_pivots(core[inner])] for core in cores])
    if any(is_ill_conditioned(core[np.setdiff1d(inner, weak)]) for core in cores):
        return None
    return ordering.with_border(weak) if len(weak) else ordering


def _require_resolvable(starts: Starts, rigid: np.ndarray, entries: int) -> None:
    """Rows too nearly dependent for a band may be so for the dense solver too."""
    if not len(rigid):
        return
    if entries <= MAX_ENTRIES:
        slopes = np.asarray(starts.landscape.probe.linearise(rigid)(starts.points[:1])[1])
        slopes = slopes * starts.scale
        if rank(slopes, row_norms(slopes)) == len(rigid):
            return
    raise starts.ill_conditioned(rigid)
