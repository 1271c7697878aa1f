"""Read a checkpoint of format 1, which names its model only by a hash of the program's text.

It does hold the sampler's log density at each draw. That is computed again here, from the model
in the form that was sampled.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from coarea.compilation import Rowwise
from coarea.errors import CoareaError
from coarea.mcmc.chain import Snapshot
from coarea.model.problem import Problem
from coarea.model.program import Arrays
from coarea.planning.stages import Options, make_plan
from coarea.sampling import identity as keys
from coarea.sampling.draws import Draws
from coarea.sampling.identity import Identity, value_name, with_errors
from coarea.target.normals import normal_terms, restated
from coarea.target.target import ReducedTarget

# The column of the log density among the statistics.
_LP = 6
# A draw meets its constraints to about this share of its size and its spread.
_PROJECTION_ERROR = 1e-10
_UNCONFIRMED = (
    "The checkpoint has format 1, and holds too little to confirm that its draws are of this model "
    "and these data. Only their constraints and shapes agree. If in doubt, use a new folder."
)


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """The header as format 2 has it, with nothing in place of what format 1 lacks."""
    old, plan = header["identity"], header["plan"] or {}
    same = "warmup", "chains", "thin", "seed", "method", "target_accept", "var_names", "vectorize"
    settings = {name: old[name] for name in (*same, "log_likelihood")}
    has_init = old["init"] != hashlib.sha256().hexdigest()
    return header | {
        "settings": settings | {"init": has_init, "max_treedepth": 10, "search": True},
        "structure": {},
        "summaries": {},
        "attrs": {name: plan[name] for name in ("lifted", "solver") if name in plan},
        "warnings": [],
    }


class _Evidence(NamedTuple):
    """Points that the chains visited, and what was stored of each; NaN where nothing was."""

    points: np.ndarray
    stored: Arrays


@np.errstate(all="ignore")
def difference(
    header: dict[str, Any], model: Problem, draws: Draws, snapshots: list[Snapshot], done: np.ndarray
) -> str | None:
    """The name of something that the model computes otherwise than the run did.

    If the run gives no means to compare the log density, the header gains a warning.
    """
    if not snapshots:
        return None
    identity, plan = Identity(model, draws.values), header["plan"]
    visits, at_draws = _visits(draws, snapshots, done), None
    if picked := identity.picked(draws, done // draws.thin):
        at_draws = _Evidence(identity.points(draws, picked), _stored(draws, picked))
        # Values and rigid constraints do not depend on the form.
        if found := _Form(identity, plan, None).difference(at_draws, True, with_density=False):
            return found

    found = keys.DENSITY
    for form in _forms(model, draws, plan):
        checks = [(visits, False)] + [(at_draws, True)] * (at_draws is not None and form.is_plain)
        if found := form.mismatch() or next(
            filter(None, (form.difference(*check) for check in checks)), None
        ):
            continue
        if (done >= draws.thin).any() and not any(
            np.isfinite(x.stored[keys.DENSITY]).any() for x, _ in checks
        ):
            header["warnings"].append(_UNCONFIRMED)
        break
    return found


class _Form:
    """A model as the sampler saw it, with the lifted constraints that the stored plan names."""

    def __init__(
        self, identity: Identity, plan: dict[str, Any], target: ReducedTarget | None
    ) -> None:
        self._identity, self._plan, self._target = identity, plan, target
        constraints = identity.model.constraints
        sizes = [c.size for c in constraints] or 0
        self._is_rigid = np.repeat([not c.is_soft for c in constraints], sizes).astype(bool)
        self._is_lifted = np.repeat([_is_lifted(c.name, plan) for c in constraints], sizes)
        self._is_lifted = self._is_lifted.astype(bool) & ~self._is_rigid
        self.is_plain = False
        """Whether the parameters' values give the coordinates."""

    def mismatch(self) -> str | None:
        size = self._identity.model.program.layout.size
        if size + self._is_lifted.sum() != self._plan["size"]:
            return "the number of coordinates"
        has_rows = self._is_rigid.any() or self._is_lifted.any()
        return keys.RESIDUALS if self._plan["solver"] != "none" and not has_rows else None

    def difference(
        self, evidence: _Evidence, is_declared: bool, with_density: bool = True
    ) -> str | None:
        identity, (points, stored) = self._identity, evidence
        if not is_declared:
            points = points[:, : identity.model.program.layout.size]

        def evaluate(rows: np.ndarray) -> Arrays:
            coordinates = identity.unconstrain(rows) if is_declared else rows
            results = identity.at(coordinates)
            return results | {keys.DENSITY: self._log_density(coordinates, results)}

        sizes = _PROJECTION_ERROR * (np.abs(points) + points.std(axis=0))
        results, errors = with_errors(evaluate, points, sizes)
        allowed = errors[keys.RESIDUALS] + 2 * np.nan_to_num(stored[keys.RESIDUALS])
        if (np.abs(results[keys.RESIDUALS]) > allowed + 1e-12)[:, self._is_rigid].any():
            return keys.RESIDUALS
        has_estimate = any(law.reach for law in identity.model.laws)
        for name in stored:
            if name in results and name != keys.RESIDUALS and (with_density or name != keys.DENSITY):
                known = np.where(np.isnan(stored[name]), np.nan, errors[name])
                kind = keys.ESTIMATES if has_estimate and name == keys.DENSITY else name
                if identity.differs(kind, stored[name], results[name], known):
                    return name
        return None

    def _log_density(self, coordinates: np.ndarray, results: Arrays) -> np.ndarray:
        parts = [results[x] for x in (keys.DENSITY, keys.ESTIMATES, keys.JACOBIAN, keys.NOISE)]
        parts.append(-np.log(results[keys.SCALES][:, ~(self._is_rigid | self._is_lifted)]))
        if self._target and self._target.surface:
            size = coordinates.shape[1]
            term = Rowwise(ReducedTarget.surface_term, self._target, size, size)
            parts.append(term(coordinates)[:, None])
        return np.hstack(parts).sum(axis=1, keepdims=True)
