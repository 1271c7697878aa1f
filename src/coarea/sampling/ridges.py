"""Choose which normal terms of a density to lift.

Most are ordinary likelihoods, for which even a close look would be a loss of time. So a term is
restated only if the model as it is written shows a thin ridge, and `choose_lifted` then judges it
like any soft constraint. The thresholds come from the problems of `benchmarks/low_noise.py`.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import groupby

import numpy as np

from coarea.errors import CoareaError
from coarea.mcmc.chain import STATS, Chain, Chunk, Kernel, Settings
from coarea.model.problem import Problem
from coarea.planning.lifting import Method, bend
from coarea.planning.reduce import Reduction, reduce
from coarea.target.normals import NormalTerm, normal_terms, restated

# How many times longer than wide a ridge must be, for each gradient that a lifted step costs.
_THIN = 10.0
# A sparse solver costs about this many gradients, whatever the size.
_SPARSE_COST = 12
# A sum of this many coordinates can be tight without narrowing any one of them.
_LONG_SUM = 8
# With more rows than coordinates, a lifted step is dear. So NUTS must be seen to need this many
# gradients for an effective draw and a coordinate, and the fit must bend by this many scales.
_SLOW, _BEND = 20.0, 1.0
_TALL_ENTRIES, _PILOT = 50_000, 150
# The metric learns a straight ridge, unless it is this thin.
_THIN_IF_STRAIGHT, _FEW_ROWS = 1000.0, 100
REFUSALS = CoareaError, np.linalg.LinAlgError
"""These rule out a restated model. The one as written says whether it is at fault."""


def reductions(
    model: Problem,
    method: Method,
    normals: Method,
    rng: np.random.Generator,
    init: np.ndarray | None,
) -> Iterator[Reduction]:
    """Targets with the same law, the fastest first. The last is the model as it is written.

    `method` is for the model's constraints, and `normals` for its normal terms.
    """
    terms = [] if normals == "penalty" else normal_terms(model)

    def lifting(terms: list[NormalTerm]) -> Reduction | None:
        with suppress(*REFUSALS):
            return reduce(restated(model, terms), method, rng.spawn(1)[0], init)
        return None

    if normals == "manifold":
        if terms and (forced := lifting(terms)):
            yield forced
        yield reduce(model, method, rng, init)
        return
    written = reduce(model, method, rng, init)
    best, lifted = _Baseline(written, rng), list[NormalTerm]()
    # The cheapest go first, so that a dear term is not blamed for their ridge.
    for _, tier in groupby(sorted(terms, key=_dearness), _dearness):
        suspects = list(filter(best.suspects, tier))
        while suspects and (rival := lifting(lifted + suspects)):
            paying = []
            with suppress(*REFUSALS):
                paying = [term for term in suspects if best.loses(rival, term)]
            if paying == suspects:
                best, lifted = _Baseline(rival, rng), lifted + suspects
                break
            suspects = paying
    if lifted:
        yield best.reduction
    yield written


def _dearness(term: NormalTerm) -> tuple[bool, ...]:
    m, n = term.rows, term.coordinates
    return m > n, term.has_free_scale, _LONG_SUM * m > n


class _Baseline:
    """How the model fares while some normal terms are left in the density."""

    def __init__(self, reduction: Reduction, rng: np.random.Generator) -> None:
        self.reduction, self._rng, cloud = reduction, rng, reduction.starts.landscape.cloud
        # Rough fits stop where they meet a ridge, and so lie as many widths apart as it is thin.
        self._thinness = np.max(np.ptp(cloud.centres, axis=0) / cloud.scale)

    def suspects(self, term: NormalTerm) -> bool:
        m, n = term.rows, term.coordinates
        if m > n:
            is_thin = m <= _FEW_ROWS and self._thinness > _THIN_IF_STRAIGHT
            may_pay = is_thin if term.is_straight else m * n <= _TALL_ENTRIES
            # Through a solver, short chains take longer than the look that may rule it out.
            return may_pay and (term.has_loop or self._is_slow)
        if term.is_straight and not term.has_free_scale:
            return _LONG_SUM * m <= n or self._thinness > _THIN
        return self._thinness > _THIN * min(m, _SPARSE_COST)

    @np.errstate(all="ignore")
    def loses(self, rival: Reduction, term: NormalTerm) -> bool:
        """To a reduction in which the term is a constraint."""
        target = rival.target
        for constraint, is_lifted in zip(target.density.constraints, target.lifted, strict=True):
            if constraint.quantity.reads() != {term.gap_name}:
                continue
            if term.rows <= term.coordinates:
                return is_lifted and (
                    target.solver != "dense" or self._thinness > _THIN * term.rows
                )
            rows = target.density.rows_of(constraint)
            is_bent = term.is_straight or bend(rival.starts, constraint, rows) > _BEND
            return is_lifted and is_bent and self._is_slow
        return True  # It is met by construction.

    @cached_property
    def _is_slow(self) -> bool:
        reduction, target = self.reduction, self.reduction.target
        kernel = Kernel(target, target.size, Settings.usual(target))
        seed = np.random.SeedSequence(self._rng.spawn(1)[0].integers(2**63))
        starts = reduction.positions(reduction.starts.points[:2])
        pilots = [Chain(kernel, x, reduction.scale, seed.spawn(1)[0]) for x in starts]
        with ThreadPoolExecutor(len(pilots)) as pool:
            return bool(np.mean(list(pool.map(_log_cost, pilots))) > np.log(_SLOW * target.size))


@np.errstate(all="ignore")
def _log_cost(pilot: Chain) -> float:
    """Of an effective draw of the slowest coordinate, in gradients."""
    deque(pilot.warm_up(_PILOT), maxlen=0)
    positions, _, stats = Chunk.join(pilot.advance(_PILOT))
    times = 4 * positions.var(axis=0) / np.mean(np.diff(positions, axis=0) ** 2, axis=0)
    slowest = np.nanmax(times, initial=1.0) if np.ptp(positions, axis=0).any() else np.inf
    return np.log(stats[:, STATS.index("n_steps")].mean() * slowest)
