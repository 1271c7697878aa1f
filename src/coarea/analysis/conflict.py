"""Whether the constraints' values are ones that the prior expects."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import ndtri_exp

from coarea.analysis.evidence import Ladder
from coarea.analysis.predictive import Predictive, Sample
from coarea.analysis.region import region_of
from coarea.analysis.report import Report
from coarea.analysis.surprise import log_p_value
from coarea.arguments import seed_sequence
from coarea.compilation import one_blas_thread
from coarea.errors import InfeasibleError, ModelError, SamplingWarning
from coarea.model.problem import Problem, require_model
from coarea.planning.stages import reduce, simplified, survey
from coarea.planning.stated import with_stated_bounds
from coarea.target.normals import normal_terms, restated

if TYPE_CHECKING:
    from pandas import DataFrame

SIGNIFICANT = 1e-3


class Verdict(NamedTuple):
    """On one constraint. A p-value is NaN if flat priors leave it without a prediction."""

    equations: int
    p_value: float
    """Under the reference alone."""
    p_value_given_others: float
    """With all other constraints in force."""


@dataclass(frozen=True, repr=False)
class Conflict(Report):
    log_evidence: float
    """The log density of the constraints' values under the prior, with the bounds holding.

    It is NaN if the prior is improper.
    """
    log_evidence_se: float
    log_p_value: float
    constraints: dict[str, Verdict]
    notes: tuple[str, ...] = ()
    log_probability: float = 0.0
    """Of the region that the bounds leave, under the prior without the constraints."""
    log_probability_se: float = 0.0

    @property
    def probability(self) -> float:
        """The chance that the prior gives to the region that the bounds leave."""
        return float(np.exp(self.log_probability))

    @property
    def p_value(self) -> float:
        """The chance that the prior predicts values as unusual as those that were stated."""
        return float(np.exp(self.log_p_value))

    @property
    def z_score(self) -> float:
        """The number of standard deviations at which a normal has this two-sided p-value."""
        return abs(float(ndtri_exp(self.log_p_value - np.log(2))))

    def to_dataframe(self) -> "DataFrame":
        from pandas import DataFrame

        table = DataFrame(self.constraints.values(), index=list(self.constraints))
        return table.rename_axis("constraint")

    def _paragraphs(self) -> list[str]:
        lines = list(self.notes)
        if -np.inf < self.log_probability < 0:
            lines.append(
                f"The prior gives the region of the bounds a probability of {self.probability:.3g} "
                f"(its log is {self.log_probability:.3f} ± {self.log_probability_se:.3f})."
            )
        if not self.constraints:
            return [" ".join(lines) or "No draw from the prior broke a bound."]
        if np.isfinite(self.log_evidence):
            lines.append(
                f"The log evidence is {self.log_evidence:.3f} ± {self.log_evidence_se:.3f}."
            )
        figures = f"p = {self.p_value:.2g}, or {self.z_score:.3g} standard deviations"
        if self.p_value >= SIGNIFICANT:
            strength = "No sign" if self.p_value > 0.05 else "A weak sign"
            lines.append(f"{strength} of conflict: {figures}.")
        elif not np.isnan(self.p_value):
            lines.append(f"There is a conflict: {figures}.{self._suspect()}")
        return [" ".join(lines)]

    def _suspect(self) -> str:
        known = {x: v[2] for x, v in self.constraints.items() if not np.isnan(v[2])}
        if len(known) < 2:
            return ""
        names = [repr(x) for x, p in known.items() if p <= 30 * min(known.values())]
        return f" The others agree least with {' and '.join(names)}."


@np.errstate(all="ignore")
def conflict(model: Problem, *, seed: int | None = None) -> Conflict:
    """Test the constraints' values against what the prior predicts for them.

    A sampler cannot show such a conflict: it settles on a compromise, and mixes well. With flat
    priors the evidence is undefined, and the test is the classical one of a balance.

    Returns
    -------
    Conflict
        A report. `log_evidence` and `p_value` are of all constraints together, and `probability`
        is that of the region within the bounds. With only bounds, that is the p-value too.
    """
    require_model(model, "conflict")
    sequence = seed_sequence(seed)
    with one_blas_thread():
        region = region_of(model, sequence)
        is_empty = region.log_probability == -np.inf
        predictive = None if is_empty else predict(model, sequence)
        # Limits that a model states are part of its prior, unless they are all there is to test.
        if not (predictive or model.bounds):
            region = region_of(model := with_stated_bounds(model.prior()), sequence)
        if not (predictive or model.bounds):
            raise ModelError(
                "There is nothing to test: the model has no constraint. Add one with `constrain` "
                "or `bound`."
            )
        report = _test(predictive) if predictive else Conflict(0.0, 0.0, region.log_probability, {})
    if region.problems or (predictive and predictive.problems):
        warnings.warn(
            "A run for `conflict` did not mix well, so the figures are rough. Look for very heavy "
            "tails, a flat direction, or a hierarchical prior that could be written non-centred.",
            SamplingWarning,
            stacklevel=3,
        )
    return replace(
        report,
        log_evidence=report.log_evidence + region.log_probability,
        log_evidence_se=float(np.hypot(report.log_evidence_se, region.error)),
        notes=(*region.notes, *report.notes),
        log_probability=region.log_probability,
        log_probability_se=region.error,
    )


def _test(predictive: Predictive) -> Conflict:
    """Of the constraints, with the prior held within any bounds."""
    reference, notes = predictive.draw(predictive.given), _on_reference(predictive)
    overall, alone = log_p_values(predictive, reference)
    others = dict.fromkeys(alone, np.nan)
    evidence = np.nan, np.nan
    try:
        # A degenerate level set still has an evidence, if only an infinite one.
        with suppress(ModelError):
            simple, _ = simplified(predictive.model, substitutes=False)
            is_same = simple is predictive.model
            reduce(predictive.landscape if is_same else survey(simple, predictive.rng), "penalty")
    except InfeasibleError as error:
        overall, notes = -np.inf, [*notes, f"The rigid constraints cannot be met. {error}"]
        evidence = (-np.inf, 0.0) if predictive.has_proper_prior else evidence
    else:
        if predictive.has_proper_prior or _is_scalar(predictive):
            ladder = Ladder(predictive, reference)
            overall = ladder.log_p_value() if _is_scalar(predictive) else overall
            evidence = ladder.log_evidence if predictive.has_proper_prior else evidence
        if len(alone) > 1:
            others = {name: _given_others(predictive, name) for name in alone}
    if evidence[0] == np.inf:
        notes.append("The evidence is infinite: the prior piles up at these very values.")
    if len(alone) == 1:
        alone = others = dict.fromkeys(alone, overall)
    verdicts = {
        name: Verdict(
            int(_rows(predictive, name).sum()), *np.exp([alone[name], others[name]]).tolist()
        )
        for name in alone
    }
    return Conflict(float(evidence[0]), float(evidence[1]), overall, verdicts, tuple(notes))


def predict(model: Problem, seed: np.random.SeedSequence) -> Predictive | None:
    """For the constraints, if there are any.

    A normal statement on a derived quantity counts as one, unless the prior needs it to be proper,
    or parameters in its scale make it a level of a hierarchical prior.
    """
    statements = model.program.statements
    terms = [x for x in normal_terms(model) if x.name in statements and not x.has_free_scale]
    if terms and (predictive := Predictive(restated(model, terms), seed)).has_proper_prior:
        return predictive
    return Predictive(model, seed) if model.constraints else None


def log_p_values(predictive: Predictive, reference: Sample) -> tuple[float, dict[str, float]]:
    """Of all constraints, and of each by name, from the reference's draws."""
    is_free, tested = not predictive.given.any(), predictive.tested
    overall = log_p_value(predictive, reference, tested, is_free) if tested.any() else np.nan
    results = {}
    for name in dict.fromkeys(c.name for c in predictive.model.constraints):
        rows = _rows(predictive, name) & predictive.used
        if (rows == predictive.used).all():
            results[name] = overall
        else:
            results[name] = (
                log_p_value(predictive, reference, rows, True) if is_free and rows.any() else np.nan
            )
    return overall, results


def _rows(predictive: Predictive, name: str) -> np.ndarray:
    density = predictive.landscape.density
    own = density.rows_where([c.name == name for c in density.constraints])
    return np.isin(np.arange(len(predictive.used)), own)


def _is_scalar(predictive: Predictive) -> bool:
    """Whether one row is tested, and any noise that it has is normal."""
    (rows,) = np.nonzero(predictive.tested)
    density = predictive.landscape.density
    return len(rows) == 1 and rows[0] in density.rows_where(
        [c.noise is None for c in density.constraints]
    )


def _given_others(predictive: Predictive, name: str) -> float:
    rows = _rows(predictive, name) & predictive.used
    others = predictive.used & ~rows
    if not (rows.any() and predictive.is_confined_by(others)):
        return np.nan
    return log_p_value(predictive, predictive.draw(others, effort=0.4), rows, False)


def _on_reference(predictive: Predictive) -> list[str]:
    if predictive.has_proper_prior:
        return []
    opening = "The prior is improper, so the evidence is undefined."
    if not predictive.tested.any():
        return [
            f"{opening} It takes every equation to pin the parameters down: none can be tested."
        ]
    source = "the data" if predictive.uses_data and not predictive.given.any() else "each other"
    return [f"{opening} This is the classical test of whether the constraints agree with {source}."]
