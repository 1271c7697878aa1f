"""Measure each constraint or statement as a map from the declared parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.analysis.jacobians import Change, Changes
from coarea.compilation import Rowwise
from coarea.geometry.feasible import descend
from coarea.geometry.gram import Dense
from coarea.geometry.rank import Rows, choose_rows, involved_columns
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.model.traced import Traced, trace
from coarea.planning.landscape import Landscape
from coarea.planning.probe import Probe, are_defined
from coarea.planning.starts import Starts
from coarea.target.density import Density
from coarea.target.surface import Surface, coupled_parameters


@dataclass(frozen=True)
class Map:
    constraint: Constraint
    is_statement: bool
    is_named: bool
    inputs: tuple[str, ...]
    n_inputs: int
    n_outputs: int
    rank: int
    is_linear: bool
    is_injective: bool
    gram_sd: float
    """Of ½ log det G, over dispersed points."""
    source: str
    """Where a statement is written, if that is known."""
    change: Change | None = None
    """The change of variables that it is, or is a part of."""

    @property
    def name(self) -> str:
        return self.constraint.name

    @property
    def is_soft(self) -> bool:
        return self.constraint.is_soft

    @property
    def is_surface(self) -> bool:
        return self.constraint.measure == "surface"

    @property
    def variation(self) -> str:
        if not np.isfinite(self.gram_sd):
            return "½ log det G is unbounded."
        if self.gram_sd < 1e-6:
            return "½ log det G is constant, so the two measures agree."
        return (
            f"½ log det G varies with a standard deviation of {self.gram_sd:.2g} over dispersed "
            "points; `compare` shows what that does to the parameters."
        )

    @property
    def as_written(self) -> str:
        if self.is_statement:
            return (
                "As written, the stated density multiplies the prior, as a likelihood does: that "
                f"conditions on a noisy observation of {self.name!r}."
            )
        if self.is_surface:
            how = (
                "spread over the level sets by area"
                if self.is_soft
                else "per unit of area on the level set"
            )
            return f"As written, you have the surface measure: the density {how}."
        how = "a noisy observation" if self.is_soft else "the exact value"
        return f"As written, you have the distribution conditional on {how} of {self.name!r}."

    @property
    def readings(self) -> list[tuple[str, str]]:
        readings = [("conditioning", self._line(""))]
        if self.n_outputs <= self.n_inputs and not self.is_linear:
            readings.append(("a prior on the surface", self._line(', measure="surface"')))
        if self.is_soft and (self.n_outputs <= min(self.n_inputs, 2) or self.is_injective):
            readings.append((f"{self.name!r} has that distribution", self._law_line))
        if self.is_statement:
            return [(f"{meaning}, in place of the statement", line) for meaning, line in readings]
        return readings

    @property
    def jacobian_line(self) -> str:
        if not self.is_statement:
            return self._line(', measure="surface"')
        if self.source:
            return "target += log(abs(determinant(J)));  // J holds the map's derivatives"
        arguments = self.inputs[0] if len(self.inputs) == 1 else f"({', '.join(self.inputs)})"
        return f'numpyro.factor("jacobian", coarea.log_jacobian(fn)({arguments}))'

    @property
    def _law_line(self) -> str:
        value, scale = (
            self._shown(self.constraint.value, "value"),
            self._shown(self.constraint.scale, "scale"),
        )
        is_normal = not (self.is_statement or self.constraint.noise)
        law = f"dist.Normal({value}, {scale})" if is_normal else "distribution"
        return f"model.set_prior({self._quantity}, {law})"

    @property
    def _quantity(self) -> str:
        return f'"{self.name}"' if self.is_named else "quantity"

    def _shown(self, numbers: object, placeholder: str) -> str:
        is_known = isinstance(numbers, np.ndarray) and not self.is_statement
        return f"{numbers[0]:g}" if is_known and np.ptp(numbers) == 0 else placeholder  # type: ignore[index,call-overload]

    def _line(self, measure: str) -> str:
        constraint, quantity, shown = self.constraint, self._quantity, self._shown
        options = f", scale={shown(constraint.scale, 'scale')}" if self.is_soft else ""
        options += ", noise=noise" if constraint.noise else ""
        options += f", keep={constraint.keep}" if constraint.keep else ""
        return f"model.constrain({quantity}, {shown(constraint.value, 'value')}{options}{measure})"


class Maps:
    """Statements join the constraints, so that one program differentiates them all."""

    def __init__(self, model: Problem, landscape: Landscape, starts: Starts | None) -> None:
        self._program = program = model.program
        subjects = program.statements
        # A statement may have the name of a variable, and still differ from it in shape or order.
        keys = {name: f"subject of {name}" for name in subjects}
        run = program.run.select(
            lambda run: run._replace(values=run.values | {keys[x]: run.subjects[x] for x in keys})
        )
        stated = Problem(replace(program, run=run, derived=(*program.derived, *keys.values())))
        for name, key in keys.items():
            stated = stated.constrain(key, scale=1.0, name=name)
        self._statements = stated.constraints
        self._model = replace(stated, constraints=model.constraints + stated.constraints)
        self._density = Density.of(self._model)
        self._probe = Probe(self._density, dense=True)
        self._scale = landscape.gaussian.scale
        self._scattered = self._defined(landscape.scatter(64))
        self._on_set = self._scattered if starts is None else self._defined(starts.points)
        size = self._probe.size
        inverse = trace(
            program.unconstrain,
            {x: program.values.types[x] for x in program.parameters},
            "the model",
        )
        self._between = Rowwise(_residuals_between, (self._density, inverse), 2 * size, size)
        self._maps = [self._measure(c) for c in self._model.constraints]
        if any(one.is_statement or one.is_injective for one in self._maps):
            for change in Changes(program, self._probe, self._scattered).find(
                [self._density.rows_of(one.constraint) for one in self._maps],
                [one.is_statement for one in self._maps],
                self._is_injective,
            ):
                for member in change.members:
                    self._maps[member] = replace(self._maps[member], change=change)

    def __iter__(self) -> Iterator[Map]:
        return iter(self._maps)

    def _defined(self, points: np.ndarray) -> np.ndarray:
        finite = are_defined(*self._probe.rows(points))
        return points[finite] if finite.any() else points

    def _measure(self, constraint: Constraint) -> Map:
        layout, is_statement = self._program.layout, constraint in self._statements
        rows = self._density.rows_of(constraint)
        points = self._scattered if is_statement else self._on_set
        linearise = self._probe.linearise(rows)
        on_set, nearby = (
            np.nan_to_num(linearise(x[:8])[1]) * self._scale for x in (points, self._scattered)
        )
        involved = involved_columns(linearise(self._scattered)[1])
        inputs = tuple(name for name, where in layout.slices.items() if involved[where].any())
        count = min(len(on_set), len(nearby))
        independent = choose_rows(on_set[:count], nearby[:count], np.arange(len(rows)))
        chosen = Rows(tuple(rows[list(independent.kept)].tolist()), independent.redundancy)
        surface = Surface(chosen, Dense(chosen.redundancy), coupled_parameters(self._program))
        gram = Rowwise(
            _half_log_gram, (surface, self._density), layout.size, len(rows) * layout.size
        )
        is_square = len(rows) == involved.sum() == independent.rank
        return Map(
            constraint,
            is_statement,
            constraint.name in self._program.names,
            inputs,
            int(involved.sum()),
            len(rows),
            independent.rank,
            self._is_linear(rows),
            is_square and self._is_injective(rows, involved),
            float(np.std(gram(points))),
            self._program.sources.get(constraint.name, "") if is_statement else "",
        )

    def _is_linear(self, rows: np.ndarray) -> bool:
        """Whether the quantity at a mean of two points is the mean of its values at them."""
        points = self._scattered
        residuals = self._probe.rows(points)[0][:, rows]
        between, is_mean = self._between(np.hstack([points, np.roll(points, 1, axis=0)]))
        ends = np.stack([residuals, np.roll(residuals, 1, axis=0)])
        magnitude = np.abs(ends).sum(axis=0) + np.median(np.abs(residuals), axis=0)
        offsets = np.concatenate([np.abs(c.value) for c in self._model.constraints])[rows]
        agrees = np.abs(between[:, rows] - ends.mean(axis=0)) <= 1e-9 * magnitude + 1e-13 * offsets
        return bool(is_mean.any() and agrees[is_mean].all())

    def _is_injective(self, rows: np.ndarray, involved: np.ndarray) -> bool:
        """Whether the determinant keeps its sign, and every search for a value finds one point."""
        points, linearise = self._scattered, self._probe.linearise(rows)
        residuals, jacobians = linearise(points)
        signs = np.linalg.slogdet(jacobians[:, :, involved])[0]
        # The other inputs are held, so their values may decide the sign.
        is_partial = jacobians[:, :, ~involved].any()
        if not signs.any() or (signs.min() < 0 < signs.max() and not is_partial):
            return False
        for point, level in zip(points[:3], residuals[:3], strict=True):

            def shifted(x: np.ndarray, level: np.ndarray = level) -> tuple[np.ndarray, np.ndarray]:
                residuals, jacobians = linearise(x)
                return residuals - level, jacobians * involved

            found = descend(shifted, np.where(involved, points, point), self._scale)
            distances = np.abs(found.points[found.feasible] - point) / self._scale
            if distances[:, involved].max(initial=0) > 1e-2:
                return False
        return True


def _half_log_gram(context: tuple[Surface, Density], point: Array) -> Array:
    return context[0].half_log_gram(context[1], point)


def _residuals_between(context: tuple[Density, Traced], pair: Array) -> tuple[Array, Array]:
    """The residuals halfway between two points' parameters, and whether those are valid."""
    density, unconstrain = context
    first, second = (density.values(point) for point in pair.reshape(2, -1))
    middle = {p.name: (first[p.name] + second[p.name]) / 2 for p in density.layout}
    point = density.layout.ravel(unconstrain(middle))
    again = density.values(point)
    is_mean = jnp.array([jnp.allclose(again[x], middle[x], rtol=1e-11, atol=0) for x in middle])
    return density.residuals(point), is_mean.all()
