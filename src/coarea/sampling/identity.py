"""Recognise a model and its data by what they compute, in any process and on any release.

A program's text changes with every release, and does not show all that the program does. So the
model is evaluated at values of its declared parameters, which no change of bijectors affects.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.model.law import Law
from coarea.model.problem import Problem
from coarea.model.program import Arrays, Layout, Parameter, Program, Values
from coarea.model.traced import Traced, trace
from coarea.sampling.draws import Draws
from coarea.target.density import Density, join

type Picks = tuple[np.ndarray, np.ndarray]
"""The chains and the places of some draws."""

# A record holds results under their names, so renaming one needs a migration.
POINTS, COORDINATES = "the parameters", "the coordinates"
DENSITY, ESTIMATES, RESIDUALS = "the log density", "the estimate of a prior", "a constraint"

# At most this many draws are evaluated, and this many numbers kept of them.
_MAX_DRAWS, _MAX_NUMBERS = 64, 100_000
# What a log density and a value may be off by. No run is long enough to show as little.
_LOG_ERROR, _RELATIVE_ERROR = 1e-5, 1e-7
# Adaptive solvers agree only to their tolerances, and estimates to their Monte Carlo errors.
_SOLVER_FACTOR, _ESTIMATE_ERROR = 1e3, 0.1


class Identity:
    """What a model computes at points, which are rows of the values of all its parameters."""

    def __init__(
        self, model: Problem, settled: Problem, draws: Draws, init: np.ndarray | None
    ) -> None:
        """`model` is as the user gave it; `settled` has the estimates that are sampled with."""
        self.model, self.settled, self.draws, self.init = model, settled, draws, init
        self.declared = declared(model.program)
        self._width = 2 * self.declared.size + 2 * sum(c.size for c in model.constraints)
        self._width += sum(x[0, 0].size for x in draws.recorded.values())
        self.count = int(np.clip(_MAX_NUMBERS // self._width, 2, _MAX_DRAWS))
        """How many draws are evaluated."""

    @property
    def structure(self) -> dict[str, Any]:
        """What no number shows."""
        return {
            "parameters": [[x.name, x.free_shape] for x in self.declared],
            "constraints": [[c.size, c.is_soft, c.measure, c.keep] for c in self.model.constraints]
            + [[x.rows.size, "bound"] for x in self.model.bounds],
        }

    @cached_property
    def summaries(self) -> dict[str, float]:
        """One number for each observed variable, and for each parameter that `init` gives."""
        program = self.model.program
        observed = program.observed if self.model.has_likelihood else {}
        arrays = {f"other data for {name!r}": x for name, x in observed.items()}
        if self.init is not None:
            _, firsts = np.unique(np.nan_to_num(self.init), axis=0, return_index=True)
            rows = self.init[np.sort(firsts)]
            points = self._at(np.nan_to_num(rows))[POINTS]
            for name, where in program.layout.slices.items():
                is_given = ~np.isnan(rows[:, where]).any(axis=1, keepdims=True)
                values = points[:, self.declared.slices[name]]
                arrays[f"another `init` for {name!r}"] = np.where(is_given, values, 0.0)
        return {name: _weighted_sum(x) for name, x in arrays.items()}

    def picks(self, counts: np.ndarray) -> Picks | None:
        """Of the draws that each chain has, evenly spread ones and the most extreme.

        None if there are no draws, or they lack a parameter.
        """
        draws, parameters = self.draws, self.model.program.parameters
        chains, places = np.nonzero(np.arange(draws.stats.shape[1]) < counts[:, None])
        if not (len(chains) and draws.values.keys() >= set(parameters)):
            return None
        arrays = (draws.values[x].reshape(*draws.stats.shape[:2], -1) for x in parameters)
        columns = [x[..., i] for x in arrays for i in range(min(x.shape[2], 4))][: self.count // 4]
        extremes = [f(x[chains, places]) for x in columns for f in (np.argmin, np.argmax)]
        even = np.linspace(0, len(chains) - 1, self.count - len(extremes))
        chosen = np.unique([*extremes, *even.astype(int)])
        return chains[chosen], places[chosen]

    def points(self, picks: Picks) -> np.ndarray:
        return np.hstack([rows_of(self.draws.values[x.name], picks) for x in self.declared])

    @np.errstate(all="ignore")
    def record(self, points: np.ndarray) -> Arrays:
        """What the model computes at these points, and nearby.

        Points off the level set tell apart constraints that share it, but not their distribution.
        """
        on = np.nan_to_num(self.of(points)[COORDINATES])
        noise = np.random.default_rng(0).standard_normal((self.count, on.shape[1]))
        width = 0.5 * on.std(axis=0) + 1e-3 * np.abs(on).max(axis=0) + 1e-9
        points = self._at(np.vstack([on, np.resize(on, noise.shape) + width * noise]))[POINTS]
        results = self.of(points) | {POINTS: points}
        del results[COORDINATES]
        return results

    @np.errstate(all="ignore")
    def difference(self, record: Arrays) -> str | None:
        """The name of something that this model computes otherwise than in the record."""
        results, errors = with_errors(self.of, record[POINTS])
        names = (x for x in record if x in results and x != POINTS)
        return next((x for x in names if self.differs(x, record[x], results[x], errors[x])), None)

    def differs(self, name: str, stored: np.ndarray, found: np.ndarray, errors: np.ndarray) -> bool:
        """Whether two results disagree, where `errors` is not NaN. A log density may be shifted."""
        if stored.shape != found.shape:
            return True
        is_known = ~np.isnan(errors)
        if name != ESTIMATES and (np.isfinite(stored) != np.isfinite(found))[is_known].any():
            return True
        if not (is_known := is_known & np.isfinite(stored) & np.isfinite(found)).any():
            return False
        misses, slack = found - stored, _SOLVER_FACTOR if self._has_solver else 1.0
        if name not in (DENSITY, ESTIMATES):
            sizes = np.where(is_known, np.abs(stored), 0.0).max(axis=0)
            return bool((np.abs(misses) > slack * _RELATIVE_ERROR * sizes + errors)[is_known].any())
        misses, errors = misses[is_known], errors[is_known] + 1e-12 * np.abs(stored[is_known])
        if name == ESTIMATES:
            return bool(np.median(np.abs(misses - np.median(misses)) - errors) > _ESTIMATE_ERROR)
        errors = errors + slack * _LOG_ERROR
        return bool((misses - errors).max() > (misses + errors).min())

    def of(self, points: np.ndarray) -> Arrays:
        """The results at these points. On a bound they are NaN, as are the coordinates at fault."""
        coordinates = self._unconstrain(points)
        is_inside = np.isfinite(coordinates).all(axis=1, keepdims=True)
        results = self._at(np.where(is_inside, coordinates, 0.0))
        results = {name: np.where(is_inside, x, np.nan) for name, x in results.items()}
        return results | {COORDINATES: np.where(np.isfinite(coordinates), coordinates, np.nan)}

    @cached_property
    def _at(self) -> Rowwise:
        """The results at unconstrained coordinates."""
        model, program = self.model, self.model.program
        laws = {
            law.term: trace(partial(_of_law, law), program.values.types, law.name)
            for law in model.laws
            if law.reach and law.distribution is not None
        }
        context = (
            Density.of(model),
            self.draws.recording(program),
            self.declared,
            laws,
            model.bounds,
        )
        return Rowwise(_evaluate, context, program.layout.size, self._width, 16, in_turn=True)

    @cached_property
    def _unconstrain(self) -> Rowwise:
        program, layout = self.model.program, self.declared
        inverse = trace(
            lambda row: program.layout.ravel(program.unconstrain(layout.unravel(row))),
            jax.ShapeDtypeStruct((layout.size,), np.float64),
            "the inverse of the bijectors",
        ).select(lambda x: x)
        return Rowwise(Traced.__call__, inverse, layout.size, layout.size, in_turn=True)

    @cached_property
    def _has_solver(self) -> bool:
        return Density.of(self.model).has_open_loop


def declared(program: Program) -> Layout:
    """Where each parameter's value lies in a point."""
    types = program.values.types
    return Layout(Parameter(x, types[x].shape, True, False) for x in sorted(program.parameters))


def rows_of(array: np.ndarray, picks: Picks) -> np.ndarray:
    return array[picks].reshape(len(picks[0]), array[0, 0].size).astype(float)


def with_errors(
    evaluate: Callable[[np.ndarray], Arrays], rows: np.ndarray
) -> tuple[Arrays, Arrays]:
    """The results, and a generous bound on what rounding of the rows does to them.

    It is NaN on a bound, and where rounding decides whether a result is finite.
    """
    results = evaluate(rows)
    errors = {name: np.zeros(x.shape) for name, x in results.items()}
    noise = np.random.default_rng(0).standard_normal((2, *rows.shape))
    for shift in 1e-14 * rows * np.concatenate([noise, -noise]):
        for name, moved in evaluate(rows + shift).items():
            is_finite = np.isfinite(moved), np.isfinite(results[name])
            change = np.where(is_finite[0] & is_finite[1], np.abs(moved - results[name]), 0.0)
            change[is_finite[0] != is_finite[1]] = np.nan
            errors[name] = np.maximum(errors[name], 100 * change)
    is_lost = ~np.isfinite(results[COORDINATES]).all(axis=1, keepdims=True)
    return results, {name: np.where(is_lost, np.nan, x) for name, x in errors.items()}


def value_name(name: str) -> str:
    return f"the value of {name!r}"


def _evaluate(context: Any, coordinates: Array) -> Values:
    density, recording, layout, laws, bounds = context
    values, (terms, _) = density.values(coordinates), density.log_terms(coordinates)
    recorded = recording(density.layout.unravel(coordinates))
    soft = [c for c in density.constraints if c.is_soft]
    results = {
        POINTS: layout.ravel(values),
        DENSITY: sum(x for name, x in terms.items() if name not in laws),
        RESIDUALS: density.residuals(coordinates),
        "the scale of a constraint": density.scales(coordinates),
        "the noise of a constraint": join(
            [c.log_noise(c.residual(values) / c.scale_at(values))[None] for c in soft]
        ),
        **{value_name(name): x for name, x in recorded.items()},
        ESTIMATES: 0.0,
    }
    if bounds:
        results["a bound"] = join([x.rows.residual(values) for x in bounds])
        results["a limit"] = join([x.lower for x in bounds] + [x.upper for x in bounds])
    for term, law in laws.items():
        results[f"the {term}"], is_covered = law(values)
        results[ESTIMATES] += jnp.where(is_covered, terms[term], jnp.nan)
    return {name: jnp.ravel(x).astype(float) for name, x in results.items()}


def _of_law(law: Law, values: Values) -> tuple[Array, Array]:
    """The log density that was asked for, and whether the estimate of the old one reaches here."""
    quantity, (low, high) = law.quantity(values), law.reach or (-np.inf, np.inf)
    is_covered = jnp.all((low <= quantity.ravel()) & (quantity.ravel() <= high))
    return law.distribution.log_prob(quantity).sum(), is_covered


def _weighted_sum(array: np.ndarray) -> float:
    """It changes with any element, and with their order."""
    numbers = np.nan_to_num(np.ravel(array).astype(float), posinf=0.0, neginf=0.0)
    return float(numbers @ (2 + np.sin(np.arange(numbers.size))))
