"""Read a checkpoint of format 1, which names its model only by a hash of the program's text.

It does hold the sampler's log density at each draw. That is computed again here, from the model
in the form that was sampled.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import CoareaError
from coarea.mcmc.chain import STATS, Snapshot
from coarea.model.problem import Problem
from coarea.model.program import Arrays, Layout, Values
from coarea.planning.reduction import Reduction
from coarea.planning.stages import Options, make_plan
from coarea.sampling.identity import (
    COORDINATES,
    DENSITY,
    ESTIMATES,
    RESIDUALS,
    Identity,
    Picks,
    rows_of,
    value_name,
    with_errors,
)
from coarea.target.density import join

_LP, _SLOPE = STATS.index("lp"), "the slope of the log density in the lifted residuals"
_SATURATION = "how far rounding is magnified near an upper bound"
# A log density that is known only to more than this confirms nothing.
_VAGUE = 0.05
_UNCONFIRMED = (
    "The checkpoint was written in format 1, and holds too little to confirm that its draws are of "
    "this density and these data. All that could be compared agrees. If the model or the data "
    "have changed, use a new folder."
)


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """The header as format 2 has it, with nothing in place of what format 1 lacks."""
    old, plan = header["identity"], header["plan"] or {}
    same = "warmup", "chains", "thin", "seed", "method", "target_accept", "vectorize"
    settings = {name: old[name] for name in (*same, "log_likelihood")}
    settings |= {"var_names": sorted(old["var_names"]), "max_treedepth": 10, "search": True}
    return {name: header[name] for name in ("format", "seed", "length", "checksum")} | {
        "settings": settings | {"init": old["init"] != hashlib.sha256().hexdigest()},
        "structure": {},
        "summaries": {},
        "variables": old["var_names"],
        "plan": plan,
        "attrs": {name: plan[name] for name in ("lifted", "solver") if name in plan},
        "warnings": [],
        "generator": 2 if old["vectorize"] else 2 + old["chains"],
    }


@np.errstate(all="ignore")
def difference(
    header: dict[str, Any], identity: Identity, snapshots: list[Snapshot], done: np.ndarray
) -> str | None:
    """The name of something that the model computes otherwise than the run did.

    If the run gives no means to compare the log density, the header gains a warning.
    """
    draws = identity.draws
    if picks := identity.picks(done // draws.thin):
        # Values and rigid constraints do not depend on the form that was sampled.
        results, errors = with_errors(identity.of, identity.points(picks))
        stored = {x: y for x, y in _stored(identity, picks).items() if x != DENSITY}
        if found := _compared(identity, stored, results, errors):
            return found

    is_confirmed, form = False, None
    with suppress(CoareaError), one_blas_thread():
        options = Options(
            normals="penalty", init=identity.init, search=False, allow_improper=True, presolve=False
        )
        plan = make_plan(identity.settled, np.random.SeedSequence(0), options)
        form = _Form(identity, plan.reduction, header["plan"])
    if form and not (form.fits or form.may_have_changed):
        return "the number of equations"
    if form and (evidence := form.evidence(picks, snapshots, done)):
        evaluate, rows, stored = evidence
        results, errors = with_errors(evaluate, rows)
        errors[DENSITY] += 2 * results[_SLOPE] * np.nan_to_num(stored[RESIDUALS], nan=1e-9)
        errors[DENSITY] += 1e-12 * results[_SATURATION]
        if found := _compared(identity, stored, results, errors):
            return found
        is_sharp = (errors[DENSITY] < _VAGUE) & np.isfinite(stored[DENSITY])
        is_confirmed = bool(is_sharp.sum() > 1) and not _has_estimate(identity)
    if not is_confirmed and (done >= draws.thin).any():
        header["warnings"].append(_UNCONFIRMED)
    return None


class _Form:
    """A model as the sampler of format 1 saw it, under the plan that was stored."""

    def __init__(self, identity: Identity, reduction: Reduction, plan: dict[str, Any]) -> None:
        self._identity, self._reduction, self._plan = identity, reduction, plan
        program, target = reduction.model.program, reduction.target

        def is_lifted(name: str) -> bool:
            return f", {name}, " in f", {plan['lifted']}, "

        terms = [x for x in program.run.types.normals if is_lifted(program.sources.get(x, x))]
        normals = program.run.select(lambda run: {x: run.normals[x] for x in terms})
        lifted = tuple(c for c in target.density.constraints if c.is_soft and is_lifted(c.name))
        rows = sum(c.size for c in lifted) + sum(
            residual.size for residual, _ in normals.types.values()
        )
        size, has_equations = _old_layout(reduction.model).size + rows, rows + target.rigid.rank > 0
        self.fits = size == plan["size"] and has_equations == (plan["solver"] != "none")
        """Whether the stored positions have the coordinates that are expected."""
        recording, angles = identity.draws.recording(program), _angles(reduction.model)
        constraints = identity.model.constraints
        context = target.unlifted(), recording, constraints, lifted, normals, dict.fromkeys(angles)
        self._evaluate = Rowwise(_evaluate, context, program.layout.size, size, 16, in_turn=True)

    @property
    def may_have_changed(self) -> bool:
        """Whether the same model could have had other coordinates, or other names for its terms."""
        constraints = self._identity.model.constraints
        is_solved = self._reduction.target.solved or self._plan["solver"] == "none"
        by_choice = constraints and is_solved and not any(c.keep for c in constraints)
        return bool(by_choice or self._plan["lifted"])

    def evidence(
        self, picks: Picks | None, snapshots: list[Snapshot], done: np.ndarray
    ) -> tuple[Callable[[np.ndarray], Arrays], np.ndarray, Arrays] | None:
        """A function, some rows, and what the run stored of its results there."""
        identity = self._identity
        if picks and self._is_plain and (self.fits or self._plan["lifted"]):
            return self._at_points, identity.points(picks), _stored(identity, picks)
        return (self._at_positions, *_visits(identity, snapshots, done)) if self.fits else None

    @property
    def _is_plain(self) -> bool:
        """Whether the parameters' values give the coordinates."""
        model, layout = self._identity.model, self._reduction.model.program.layout
        has_radius = any(x.radial and x.name not in _angles(model) for x in layout)
        return layout == model.program.layout and not (self._reduction.target.solved or has_radius)

    def _at_points(self, points: np.ndarray) -> Arrays:
        coordinates = self._identity.of(points)[COORDINATES]
        return self._evaluate(np.nan_to_num(coordinates)) | {COORDINATES: coordinates}

    def _at_positions(self, positions: np.ndarray) -> Arrays:
        model = self._reduction.model
        parts = {x: positions[:, where] for x, where in _old_layout(model).slices.items()}
        for name in _angles(model):
            angles = np.pi * (2 * expit(parts[name]) - 1)
            parts[name] = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(len(angles), -1)
        coordinates = np.hstack(list(parts.values()))
        return self._evaluate(coordinates) | {COORDINATES: coordinates}


def _evaluate(context: Any, coordinates: Array) -> Values:
    target, recording, constraints, lifted, normals, angles = context
    free, values = target.density.layout.unravel(coordinates), target.density.values(coordinates)
    pairs = [*((c.residual(values), c.scale_at(values)) for c in lifted), *normals(free).values()]
    # A lifted row's density lacks the normaliser, 1 / scale.
    total = target.log_density(coordinates) + sum(jnp.log(scale).sum() for _, scale in pairs)
    total += sum(jnp.log(np.pi**2 - values[name] ** 2).sum() for name in angles)
    # Format 1 took the distance to an upper bound by subtraction. There a value lags exp(free).
    bounded = [x.name for x in target.density.layout if x.bounded and free[x.name].size]
    results = {
        DENSITY: total,
        _SATURATION: sum(jnp.exp(free[x].max()) / (1 + jnp.abs(values[x]).max()) for x in bounded),
        _SLOPE: sum(((1 + jnp.abs(residual) / scale) / scale).sum() for residual, scale in pairs),
        RESIDUALS: join([c.residual(values) for c in constraints]),
        **{value_name(name): x for name, x in recording(free).items()},
    }
    return {name: jnp.ravel(x).astype(float) for name, x in results.items()}


def _angles(model: Problem) -> list[str]:
    """Format 1 gave an angle one coordinate, its logit between -π and π."""
    types = model.program.values.types
    return [
        x.name for x in model.program.layout if x.radial and x.free_shape != types[x.name].shape
    ]


def _old_layout(model: Problem) -> Layout:
    angles = _angles(model)
    return Layout(
        x._replace(free_shape=x.free_shape[:-1]) if x.name in angles else x
        for x in model.program.layout
    )


def _has_estimate(identity: Identity) -> bool:
    return any(law.reach for law in identity.settled.laws)


def _stored(identity: Identity, picks: Picks) -> Arrays:
    draws = identity.draws
    return {
        RESIDUALS: rows_of(draws.residuals, picks),
        DENSITY: rows_of(draws.stats[..., _LP], picks),
        **{value_name(name): rows_of(x, picks) for name, x in draws.values.items()},
    }


def _visits(
    identity: Identity, snapshots: list[Snapshot], done: np.ndarray
) -> tuple[np.ndarray, Arrays]:
    """Positions that the chains visited, and what was stored of each; NaN where nothing was."""
    draws = identity.draws
    positions = np.vstack([x["state"][0] for x in snapshots])[: identity.count]
    places, rests = np.divmod(done[: len(positions)], draws.thin)
    is_draw = (rests == 0) & (places > 0) & (places <= draws.stats.shape[1])
    last = _stored(identity, (np.arange(len(positions)), (places - 1) * is_draw))
    stored = {name: np.where(is_draw[:, None], x, np.nan) for name, x in last.items()}
    # A single chain's window of warm-up has its statistics, after its positions and forces.
    windows = [x["window"] for x in snapshots if "window" in x and x["state"][0].ndim == 1]
    for window in windows[: identity.count // 4]:
        visited, stats = (np.vstack(window[i::3])[-4:] for i in (0, 2))
        positions = np.vstack([positions, visited])
        pad = partial(np.pad, pad_width=[(0, len(stats)), (0, 0)], constant_values=np.nan)
        stored = {name: pad(x) for name, x in stored.items()}
        stored[DENSITY][len(positions) - len(stats) :, 0] = stats[:, _LP]
    return positions, stored


def _compared(identity: Identity, stored: Arrays, results: Arrays, errors: Arrays) -> str | None:
    constraints = identity.model.constraints
    is_rigid = np.repeat([not c.is_soft for c in constraints], [c.size for c in constraints] or 0)
    allowed = 1e4 * errors[RESIDUALS] + 2 * np.nan_to_num(stored[RESIDUALS], nan=1e-6)
    if (np.abs(results[RESIDUALS]) > allowed)[:, is_rigid.astype(bool)].any():
        return RESIDUALS
    for name in sorted(stored.keys() - {RESIDUALS}):
        known = np.where(np.isnan(stored[name]), np.nan, errors[name])
        kind = ESTIMATES if name == DENSITY and _has_estimate(identity) else name
        if identity.differs(kind, stored[name], results[name], known):
            return name
    return None
