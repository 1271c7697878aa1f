"""The result of `compare`: moments with their errors, and what they say."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from coarea.analysis.report import Report
from coarea.errors import ModelError
from coarea.model.constraint import Measure
from coarea.model.problem import Problem
from coarea.model.program import Program, element_label
from coarea.sampling.mixing import error_of_mean
from coarea.sampling.trace import trace_name

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataTree

# A shift under this many posterior sds is of no practical account.
NEGLIGIBLE = 0.1
# A shift is resolved if it exceeds this many standard errors.
_RESOLVED = 4.0
_STATISTICS = ("mean", "sd")


class Moments(NamedTuple):
    """Arrays of shape (2, elements): the means, and then the standard deviations."""

    values: np.ndarray
    errors: np.ndarray


class Run(NamedTuple):
    scale: float
    """0 if rigid."""
    measure: Measure
    trace: "DataTree | None"
    """None if this distribution does not exist; `problems` then says why."""
    moments: Moments | None
    problems: tuple[str, ...]

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        program: Program,
        scale: float,
        measure: Measure,
        trace: "DataTree",
        problems: list[str],
    ) -> "Run":
        arrays = [np.asarray(trace["posterior"][trace_name(name)]) for name in program.parameters]
        draws = np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays], axis=2)
        mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
        standard = np.nan_to_num((draws - mean) / sd)
        errors = sd * np.nan_to_num([error_of_mean(standard), error_of_mean(standard**2) / 2])
        return cls(scale, measure, trace, Moments(np.stack([mean, sd]), errors), tuple(problems))

    @property
    def label(self) -> str:
        return f"{self.measure}, {f'scale {self.scale:g}' if self.scale else 'rigid'}"


class Shift(NamedTuple):
    """The differences between two runs' moments, in posterior sds."""

    sizes: np.ndarray
    errors: np.ndarray

    @classmethod
    def between(cls, moments: Moments, reference: Moments) -> "Shift":
        sd = reference.values[1]
        # An element that the rigid constraint pins has no sd to be measured in.
        is_pinned = sd <= 1e-7 * moments.values[1] + 1e-13 * np.abs(reference.values[0])
        # Its mean is measured in the other run's sd, which shows a constraint that is an outlier.
        is_free = moments.values[1] > 1e7 * sd + 1e-13 * np.abs(reference.values[0])
        unit = np.where(is_pinned, np.inf, sd) * np.ones_like(moments.values)
        unit[0] = np.where(is_pinned & is_free, moments.values[1], unit[0])
        errors = np.hypot(moments.errors, reference.errors) / unit
        return cls((moments.values - reference.values) / unit, errors)

    @property
    def resolved(self) -> np.ndarray:
        """The absolute size of each shift that is more than noise, and 0 for the others."""
        return np.abs(self.sizes) * (np.abs(self.sizes) > _RESOLVED * self.errors)

    @property
    def largest(self) -> tuple[int, int]:
        sizes = self.resolved if self.resolved.any() else np.abs(self.sizes)
        statistic, element = np.unravel_index(np.argmax(sizes), sizes.shape)
        return int(statistic), int(element)

    @property
    def bound(self) -> float:
        return float(np.max(np.abs(self.sizes) + 2 * self.errors))

    @property
    def is_negligible(self) -> bool:
        """Too few draws resolve nothing, and must not pass for a small shift."""
        return bool(self.resolved.max() < NEGLIGIBLE and self.bound < 1.5 * NEGLIGIBLE)


class Order(NamedTuple):
    """The power of the scale at which the bias vanishes."""

    value: float
    error: float
    of: str


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    model: Problem
    runs: tuple[Run, ...]
    scale_note: str
    own_scale: float | None

    @property
    def scales(self) -> list[float]:
        return sorted({run.scale for run in self.runs if run.scale}, reverse=True)

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(run.measure for run in self.runs))

    @property
    def labels(self) -> list[str]:
        """Of the parameters' elements."""
        program = self.model.program
        types = program.values.types
        return [
            element_label(trace_name(name), types[name].shape, index)
            for name in program.parameters
            for index in range(types[name].size)
        ]

    def run(self, measure: Measure, scale: float = 0.0) -> Run:
        for run in self.runs:
            if (run.measure, run.scale) == (measure, scale):
                return run
        raise ModelError(
            f"There is no {measure!r} run at scale {scale!r}. The measures are {self.measures}, "
            f"and the scales are 0 (rigid) and {self.scales}."
        )

    @property
    def has_rigid_limit(self) -> bool:
        return any(self.run(measure).moments for measure in self.measures)

    def bias(self, measure: Measure, scale: float) -> Shift | None:
        """Soft less rigid, if the rigid distribution exists."""
        soft, rigid = self.run(measure, scale).moments, self.run(measure).moments
        return Shift.between(soft, rigid) if soft and rigid else None

    def measure_shift(self, scale: float = 0.0) -> Shift | None:
        """Surface less conditional, if both exist."""
        moments = [self.run(measure, scale).moments for measure in self.measures]
        if len(moments) < 2 or moments[0] is None or moments[1] is None:
            return None
        return Shift.between(moments[1], moments[0])

    def is_small_at(self, scale: float) -> bool:
        biases = [self.bias(measure, scale) for measure in self.measures]
        return all(bias.resolved.max() < NEGLIGIBLE for bias in biases if bias)

    @property
    def measure_matters(self) -> bool | None:
        """At the model's own scale. None if only one of the measures exists."""
        shift = self.measure_shift(self.own_scale or 0.0)
        return None if shift is None else bool(shift.resolved.max() >= NEGLIGIBLE)

    def largest_safe_scale(self, measure: Measure = "conditional") -> float | None:
        """The largest scale tried at and below which any bias is shown to be negligible."""
        safe = None
        for scale in reversed(self.scales):
            bias = self.bias(measure, scale)
            if bias is None or not bias.is_negligible:
                break
            safe = scale
        return safe

    def order(self, measure: Measure = "conditional") -> Order | None:
        """From the two smallest scales with a resolved bias; None if there are not two."""
        biases = [(scale, self.bias(measure, scale)) for scale in reversed(self.scales)]
        resolved = [(scale, bias) for scale, bias in biases if bias and bias.resolved.any()]
        if len(resolved) < 2:
            return None
        (small, near), (large, far) = resolved[:2]
        where = near.largest
        if not far.resolved[where] or near.sizes[where] * far.sizes[where] < 0:
            return None
        span = np.log(large / small)
        error = np.hypot(*(bias.errors[where] / bias.sizes[where] for bias in (near, far)))
        return Order(
            np.log(far.sizes[where] / near.sizes[where]) / span, error / span, self._name(where)
        )

    def to_dataframe(self) -> "DataFrame":
        """One row for each parameter, measure and scale. A scale of 0 is rigid."""
        import pandas

        frames = []
        for run in self.runs:
            if run.moments is not None:
                (mean, sd), (mean_error, sd_error) = run.moments
                columns = {"mean": mean, "mean_mcse": mean_error, "sd": sd, "sd_mcse": sd_error}
                keys = {"parameter": self.labels, "measure": run.measure, "scale": run.scale}
                bias = self.bias(run.measure, run.scale) if run.scale else None
                shift = self.measure_shift(run.scale) if run.measure == "surface" else None
                for prefix, one in (("bias", bias), ("shift", shift)):
                    sizes = np.full((2, len(mean)), np.nan) if one is None else one.sizes
                    columns |= {
                        f"{prefix}_{x}": row for x, row in zip(_STATISTICS, sizes, strict=True)
                    }
                frames.append(pandas.DataFrame(keys | columns))
        table = pandas.concat(frames).rename_axis("order")
        table = table.sort_values(["order", "measure", "scale"], ascending=[True, True, False])
        return table.set_index(["parameter", "measure", "scale"])

    def _table(self) -> "DataFrame":
        """The parameters that change most."""
        shifts = [self.measure_shift(run.scale) for run in self.runs]
        shifts += [self.bias(run.measure, run.scale) for run in self.runs]
        change = sum((x.resolved.max(axis=0) for x in shifts if x), np.zeros(len(self.labels)))
        shown = [self.labels[index] for index in np.sort(np.argsort(-change, kind="stable")[:4])]
        table = self.to_dataframe().loc[shown]
        rounded = table.round({x: 2 for x in table if x.startswith(("bias", "shift"))}) + 0.0
        return rounded.rename(index={0.0: "rigid"}, level="scale")

    def _paragraphs(self) -> list[str]:
        legend = "Bias is soft less rigid, and shift is surface less conditional, in posterior sds."
        if len(self.labels) > 4:
            legend += (
                f" The table shows 4 of {len(self.labels)} parameters; `to_dataframe()` has all."
            )
        return [f"{legend} {self.scale_note}".strip(), *self.verdict.split("\n")]

    @property
    def verdict(self) -> str:
        """The conclusions, in plain words."""
        lines = [self._convergence(measure) for measure in self.measures]
        if self.own_scale and self.measure_shift():
            lines.append(f"In the rigid limit {self._difference(self.measure_shift())}.")
        return "\n".join([*lines, self._choice()])

    def _name(self, where: tuple[int, int]) -> str:
        return f"the {_STATISTICS[where[0]]} of {self.labels[where[1]]!r}"

    def _difference(self, shift: Shift | None) -> str:
        assert shift is not None
        if not shift.resolved.any():
            return f"any difference between the measures is under {shift.bound:.2g} posterior sds"
        where = shift.largest
        return (
            f"the measures differ most in {self._name(where)}, by {abs(shift.sizes[where]):.2f} ± "
            f"{shift.errors[where]:.1g} posterior sds"
        )

    def _choice(self) -> str:
        shift = self.measure_shift(self.own_scale or 0.0)
        if len(self.measures) == 1:
            return "With more equations than parameters, only the conditional measure exists."
        if shift is None:
            smallest = self._difference(self.measure_shift(self.scales[-1]))
            return (
                f"The rigid measures cannot be compared. At scale {self.scales[-1]:g}, {smallest}."
            )
        where = f"at your scale of {self.own_scale:g}, " if self.own_scale else ""
        if self.measure_matters:
            return (
                f"The choice of measure matters here: {where}{self._difference(shift)}. Use the "
                "conditional measure if the value was observed or is the limit of a soft "
                "constraint, and the surface measure for a prior by area on the set."
            )
        verdict = (
            "does not matter here"
            if shift.is_negligible
            else "is not seen to matter; more `draws` would tell"
        )
        return f"The choice of measure {verdict}: {where}{self._difference(shift)}."

    def _convergence(self, measure: Measure) -> str:
        subject, smallest = f"Under the {measure} measure", self.bias(measure, self.scales[-1])
        if smallest is None:
            return f"{subject} there is no rigid limit. {self.run(measure).problems[0]}"
        order, safe = self.order(measure), self.largest_safe_scale(measure)
        if order:
            rate = f"the bias in {order.of} falls with order {order.value:.1f} ± {order.error:.1f}"
        else:
            rate = (
                f"the order of convergence is not resolved: at scale {self.scales[-1]:g} any bias "
                f"is under {smallest.bound:.2g} posterior sds"
            )
        if safe is None:
            verb = (
                "has"
                if smallest.resolved.max() >= NEGLIGIBLE
                else "is shown by these `draws` to have"
            )
            return (
                f"{subject} {rate}. No scale tried {verb} a bias under a tenth of a posterior sd."
            )
        advice = (
            f"The largest scale tried whose bias is under a tenth of a posterior sd is {safe:g}"
        )
        if self.own_scale:
            advice += (
                f"; yours {'passes' if self.own_scale <= safe else 'is not seen to pass'} for rigid"
            )
        return f"{subject} {rate}. {advice}."
