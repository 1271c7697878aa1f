"""Audit a model's constraints and density statements, without fitting it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from coarea.analysis.conflict import SIGNIFICANT, log_p_values, predict
from coarea.analysis.findings import Finding, Kind, describe
from coarea.analysis.maps import Maps
from coarea.analysis.report import Report
from coarea.arguments import seed_sequence
from coarea.compilation import one_blas_thread
from coarea.errors import CoareaError, InfeasibleError, ModelError, SearchError
from coarea.geometry.feasible import descend
from coarea.geometry.rank import involved_columns
from coarea.model.bound import Bound
from coarea.model.problem import Problem, require_model
from coarea.planning.landscape import Landscape
from coarea.planning.stages import reduce, simplified, survey
from coarea.planning.starts import Starts, find_starts
from coarea.planning.stated import with_stated_bounds
from coarea.priors.keep import settled

if TYPE_CHECKING:
    from pandas import DataFrame

# A soft constraint whose nearest point is this many scales away is not met in any sense.
_OUT_OF_REACH = 5.0
# With flat priors the test for conflict is a fit, which is left to `conflict` on larger models.
_MAX_FITTED = 100
_KINDS: dict[str, Kind] = {"node": "singular", "tilt": "tilted_prior"}


@dataclass(frozen=True, repr=False)
class Audit(Report):
    findings: tuple[Finding, ...]
    """Faults first."""

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.is_fault)

    def to_dataframe(self) -> "DataFrame":
        from pandas import DataFrame

        rows = [(x.quantity, x.kind, x.is_fault, x.source, x.message) for x in self.findings]
        table = DataFrame(rows, columns=["quantity", "kind", "fault", "source", "message"])
        return table if any(x.source for x in self.findings) else table.drop(columns="source")

    def _table(self) -> "DataFrame":
        return self.to_dataframe().drop(columns="message").set_index("quantity")

    def _paragraphs(self) -> list[str]:
        return [f"{x.kind}: {x.message}" for x in self.findings] or [
            "No findings: the model has no constraint, and no density statement on a derived "
            "quantity that coarea can see."
        ]


@np.errstate(all="ignore")
def check(model: Problem, *, seed: int | None = None) -> Audit:
    """Say what distribution a model's constraints and statements give, and what is wrong.

    A statement is a density whose left side depends on parameters, such as NumPyro's
    `sample("z", dist, obs=f(x))`. Each finding has a `kind`, a `quantity` and a `message`.
    """
    require_model(model, "check")
    sequence = seed_sequence(seed)
    rng = np.random.default_rng(sequence)
    with one_blas_thread():
        landscape = survey(whole := with_stated_bounds(settled(model)), rng)
        starts, findings = _level_set(whole, landscape)
        maps = Maps(model, landscape, starts)
        faulty = {x.quantity for x in findings if x.kind == "infeasible"}
        for one in maps:
            findings += describe(one, maps, model.program.sources, one.name in faulty)
        findings += _shared_redundancy(maps, starts, findings)
        findings += map(_describe_bound, whole.bounds)
        if starts is not None and not faulty:
            findings += _conflicts(model, sequence)
    return Audit(tuple(sorted(findings, key=lambda finding: not finding.is_fault)))


def _describe_bound(bound: Bound) -> Finding:
    message = (
        f"{bound.name!r} is {bound.kind}. That only cuts the density off, so no Jacobian or Gram "
        "term is due. `conflict` gives the prior probability of the region."
    )
    return Finding("bound", bound.name, message)


def _level_set(model: Problem, own: Landscape) -> tuple[Starts | None, list[Finding]]:
    """The faults of all the constraints and bounds together, and points that meet the constraints.

    The points are in the model's `own` coordinates.
    """
    try:
        simple, _ = simplified(model, substitutes=False)
        landscape = own if simple is model else survey(simple, own.rng)
        reduction = reduce(landscape, "penalty")
    except InfeasibleError as error:
        message = f"{error} As written, there is no distribution."
        return None, [Finding("infeasible", name, message) for name in error.quantities]
    except ModelError as error:
        if not error.quantities:
            raise
        kind: Kind = "infeasible" if isinstance(error, SearchError) else "singular"
        return None, [Finding(kind, name, str(error)) for name in error.quantities]

    findings = list(_unmet_soft_constraints(reduction.starts))
    if witness := reduction.propriety.witness():
        kind = _KINDS.get(witness.cause, "improper")
        findings.append(Finding(kind, witness.subject, str(witness.error)))
    elif singularity := reduction.propriety.singularity():
        row, density = landscape.rigid[singularity.row], landscape.density
        message = (
            f"The level set of {density.row_label(row)!r} has a singular point, where its Jacobian "
            "loses rank. As written the distribution exists, but it is sensitive there: soft "
            "versions converge to it slowly, and weights between the measures are heavy-tailed."
        )
        findings += [Finding("singular", name, message) for name in density.names_of(row)]
    if landscape is own:
        return reduction.starts, findings
    with suppress(CoareaError):  # Only a limit may meet them, which no coordinate reaches.
        return find_starts(own), findings
    return None, findings


def _unmet_soft_constraints(starts: Starts) -> Iterator[Finding]:
    landscape = starts.landscape
    density, probe = landscape.density, landscape.probe
    for constraint in density.constraints:
        rows = landscape.varying_rows([c is constraint for c in density.constraints])
        inputs = involved_columns(landscape.survey.jacobians[:, rows]).sum()
        if not constraint.is_soft or constraint.has_free_scale or not 0 < len(rows) <= inputs:
            continue
        nearest = descend(probe.linearise(rows), starts.points, starts.scale)
        misses = np.nanmin(np.abs(nearest.residuals / landscape.survey.scales[0, rows]).max(axis=1))
        if misses > _OUT_OF_REACH:
            yield Finding(
                "infeasible",
                constraint.name,
                f"No parameters bring {constraint.name!r} within {misses:.3g} scales of its value. "
                "As written, the distribution collapses on the points that miss it least, and "
                "there is no rigid limit. Correct the value, or widen the scale.",
            )


def _conflicts(model: Problem, seed: np.random.SeedSequence) -> Iterator[Finding]:
    try:
        if model.program.unclassified or not (predictive := predict(model, seed)):
            return
        is_dear = not predictive.has_proper_prior and predictive.landscape.probe.size > _MAX_FITTED
        if is_dear or not predictive.tested.any():
            return
        overall, logs = log_p_values(predictive, predictive.draw(predictive.given))
    except CoareaError:  # It is a finding of its own, or a size that `conflict` refuses.
        return
    threshold = np.log(SIGNIFICANT)
    culprits = {x: log for x, log in logs.items() if log < threshold - np.log(len(logs))}
    if not culprits and overall < threshold:
        culprits = {", ".join(logs): overall}
    source = "prior" if predictive.has_proper_prior else "rest of the model"
    for name, log in culprits.items():
        finding = Finding(
            "conflict",
            name,
            f"The {source} does not expect the value of {name!r}: p = {np.exp(log):.2g}. As "
            "written, the distribution is a compromise that neither supports, and it may mix "
            "well. Check the value and the scale, and see `conflict`. To have the statement "
            "replace what the prior says of the quantity, use `set_prior`.",
        )
        # The constraint that a Stan statement stands for is named by its place.
        yield replace(finding, source=name) if name in model.program.sources.values() else finding


def _shared_redundancy(maps: Maps, starts: Starts | None, findings: list[Finding]) -> list[Finding]:
    """Equations that repeat those of another constraint, as the two margins of a table do."""
    rigid = [one for one in maps if not one.is_soft]
    if starts is None or len(rigid) < 2 or any(x.kind == "singular" for x in findings):
        return []
    rank = starts.choose_rows(starts.landscape.rigid).rank
    if rank >= sum(one.rank for one in rigid):
        return []
    names, last = ", ".join(repr(one.name) for one in rigid), rigid[-1]
    count = sum(one.n_outputs for one in rigid)
    message = (
        f"Together, {names} have {count} equations, of which {rank} are independent. "
        f"The others can stay. {last.as_written}"
    )
    return [Finding("redundant", last.name, message)]
