"""Recognise a model and its data by what they compute, in any process and on any release.

A program's text changes with every release, and does not show all that the program does.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.model.problem import Problem
from coarea.model.program import Arrays, Layout, Parameter, Values
from coarea.model.traced import Traced, trace
from coarea.sampling.draws import Draws
from coarea.target.density import Density, join

Evaluate = Callable[[np.ndarray], Arrays]
POINTS, DENSITY, ESTIMATES = "the parameters", "the log density", "the estimate of a prior"
RESIDUALS, SCALES, NOISE = "a constraint", "the scale of a constraint", "the noise of a constraint"
JACOBIAN = "the log Jacobian of the bijectors"

# At most this many draws are evaluated, and this many numbers kept of them.
_MAX_DRAWS, _MAX_NUMBERS = 64, 100_000
# What a log density and a value may be off by. No run is long enough to show as little.
_LOG_ERROR, _RELATIVE_ERROR = 1e-5, 1e-7
# Adaptive solvers agree only to their tolerances, and estimates to their Monte Carlo errors.
_SOLVER_FACTOR, _ESTIMATE_ERROR = 1e3, 0.1


class Identity:
    """What a model computes at given values of its parameters, as rows of a matrix."""

    def __init__(self, model: Problem, names: Iterable[str]) -> None:
        """`names` are the values that are compared, apart from the parameters."""
        program = model.program
        self.model, self._names = model, [x for x in names if x in program.derived]
        types = program.values.types
        self._declared = Layout(Parameter(x, types[x].shape, True, False) for x in program.parameters)
        self._width = self._declared.size + sum(types[x].size for x in self._names)
        self._width += 2 * sum(c.size for c in model.constraints)

    @property
    def structure(self) -> dict[str, Any]:
        """What no number shows."""
        return {
            "parameters": [[x.name, x.free_shape] for x in self._declared],
            "constraints": [[c.size, c.is_soft, c.measure, c.keep] for c in self.model.constraints],
        }

    def summaries(self, init: np.ndarray | None) -> dict[str, float]:
        """One number for each observed variable, and for each parameter that `init` gives."""
        program = self.model.program
        observed = program.observed if self.model.has_likelihood else {}
        arrays = {f"other data for {name!r}": x for name, x in observed.items()}
        if init is not None:
            rows = init if np.ptp(np.nan_to_num(init), axis=0).any() else init[:1]
            points = self.at(np.nan_to_num(rows))[POINTS]
            for name, where in program.layout.slices.items():
                is_given = ~np.isnan(rows[:, where]).any(axis=1, keepdims=True)
                values = points[:, self._declared.slices[name]]
                arrays[f"another `init` for {name!r}"] = np.where(is_given, values, 0.0)
        return {name: _weighted_sum(x) for name, x in arrays.items()}

    def picked(self, draws: Draws, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The chains and places of some draws: evenly spread ones, and the most extreme.

        `counts` says how many each chain has. None if there are none, or they lack a parameter.
        """
        parameters = self.model.program.parameters
        chains, places = np.nonzero(np.arange(draws.stats.shape[1]) < counts[:, None])
        if not (len(chains) and draws.values.keys() >= set(parameters)):
            return None
        most = self._count // 2
        arrays = (draws.values[x].reshape(*draws.stats.shape[:2], -1) for x in parameters)
        columns = [x[..., i] for x in arrays for i in range(min(x.shape[2], 4))][: most // 2]
        extremes = [f(x[chains, places]) for x in columns for f in (np.argmin, np.argmax)]
        even = np.linspace(0, len(chains) - 1, self._count - len(extremes))
        chosen = np.unique([*extremes, *even.astype(int)])
        return chains[chosen], places[chosen]

    def points(self, draws: Draws, picked: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        rows = [draws.values[x.name][picked].reshape(len(picked[0]), -1) for x in self._declared]
        return np.hstack(rows)

    @np.errstate(all="ignore")
    def record(self, draws: Draws, counts: np.ndarray, positions: np.ndarray) -> Arrays:
        """What the model computes at some draws, or else at the chains' positions, and nearby.

        Points off the level set tell apart constraints that share it, but not their distribution.
        """
        size = self.model.program.layout.size
        if picked := self.picked(draws, counts):
            on = self._unconstrain(self.points(draws, picked))
        else:  # Whatever a position means, it is as good a point as any other.
            on = np.resize(positions[: self._count].T, (size, len(positions[: self._count]))).T
        on = np.nan_to_num(on, nan=0.0, posinf=0.0, neginf=0.0)
        noise = np.random.default_rng(0).standard_normal((self._count, size))
        width = 0.5 * on.std(axis=0) + 1e-3 * np.abs(on).max(axis=0) + 1e-9
        points = self.at(np.vstack([on, np.resize(on, noise.shape) + width * noise]))[POINTS]
        results = self.of(points) | {POINTS: points}
        del results[JACOBIAN]  # A later release may have other bijectors.
        return results

    @np.errstate(all="ignore")
    def difference(self, record: Arrays) -> str | None:
        """The name of something that this model computes otherwise than in the record."""
        points = record[POINTS]
        results, errors = with_errors(self.of, points, 1e-14 * np.abs(points))
        names = (x for x in record if x in results and x != POINTS)
        return next((x for x in names if self.differs(x, record[x], results[x], errors[x])), None)

    def differs(self, name: str, stored: np.ndarray, found: np.ndarray, errors: np.ndarray) -> bool:
        """Whether two results disagree, where `errors` is not NaN. A log density may be shifted."""
        if stored.shape != found.shape:
            return True
        is_known = ~np.isnan(errors)
        if (is_known & (np.isfinite(stored) != np.isfinite(found))).any():
            return True
        if not (is_known := is_known & np.isfinite(stored)).any():
            return False
        misses, slack = found - stored, _SOLVER_FACTOR if self._has_solver else 1.0
        if name not in (DENSITY, ESTIMATES):
            sizes = np.where(is_known, np.abs(stored), 0.0).max(axis=0)
            return bool((np.abs(misses) > slack * _RELATIVE_ERROR * sizes + errors)[is_known].any())
        misses, errors = misses[is_known], errors[is_known] + 1e-10 * np.abs(stored[is_known])
        if np.ptp(stored[is_known]) or np.ptp(found[is_known]):
            best = np.argmin(errors)
            misses, errors = misses - misses[best], errors + errors[best]
        if name == ESTIMATES:
            return bool(np.median(np.abs(misses - np.median(misses)) - errors) > _ESTIMATE_ERROR)
        return bool((np.abs(misses) > slack * _LOG_ERROR + errors).any())

    def of(self, points: np.ndarray) -> Arrays:
        """The results at these values of the parameters. They are NaN on a bound."""
        coordinates = self._unconstrain(points)
        is_inside = np.isfinite(coordinates).all(axis=1, keepdims=True)
        results = self.at(np.where(is_inside, coordinates, 0.0))
        return {name: np.where(is_inside, x, np.nan) for name, x in results.items()}

    @cached_property
    def at(self) -> Evaluate:
        """The results at these unconstrained coordinates."""
        model, types = self.model, self.model.program.values.types
        estimated = [law for law in model.laws if law.reach]
        wanted = {
            f"the prior of {law.name!r}": trace(partial(_wanted_density, law), types, law.name)
            for law in estimated
            if law.distribution is not None
        }
        names = dict.fromkeys(self._names), dict.fromkeys(law.term for law in estimated)
        context = Density.of(model), self._declared, wanted, *names
        return Rowwise(_evaluate, context, model.program.layout.size, self._width, 16, in_turn=True)

    @cached_property
    def _unconstrain(self) -> Rowwise:
        program, declared = self.model.program, self._declared
        inverse = trace(
            lambda row: program.layout.ravel(program.unconstrain(declared.unravel(row))),
            jax.ShapeDtypeStruct((declared.size,), np.float64),
            "the inverse of the bijectors",
        )
        inverse = inverse.select(lambda x: x)
        return Rowwise(Traced.__call__, inverse, declared.size, declared.size, in_turn=True)

    @property
    def _count(self) -> int:
        return int(np.clip(_MAX_NUMBERS // self._width, 2, _MAX_DRAWS))

    @cached_property
    def _has_solver(self) -> bool:
        return Density.of(self.model).has_open_loop


def with_errors(evaluate: Evaluate, rows: np.ndarray, sizes: np.ndarray) -> tuple[Arrays, Arrays]:
    """The results, and a bound on what errors of these `sizes` in the rows would do to them.

    It is NaN where such an error decides whether a result is finite.
    """
    results = evaluate(rows)
    errors = {name: np.zeros(x.shape) for name, x in results.items()}
    for noise in np.random.default_rng(0).standard_normal((3, *rows.shape)):
        for name, moved in evaluate(rows + sizes * noise).items():
            is_finite = np.isfinite(moved), np.isfinite(results[name])
            change = np.where(is_finite[0] & is_finite[1], np.abs(moved - results[name]), 0.0)
            change[is_finite[0] != is_finite[1]] = np.nan
            errors[name] = np.maximum(errors[name], 100 * change)
    is_lost = ~np.isfinite(results[POINTS]).all(axis=1, keepdims=True)
    return results, {name: np.where(is_lost, np.nan, x) for name, x in errors.items()}


def value_name(name: str) -> str:
    return f"the value of {name!r}"


def _evaluate(context: Any, coordinates: Array) -> Values:
    density, declared, wanted, names, estimated = context
    values, (terms, log_jacobians) = density.values(coordinates), density.log_terms(coordinates)
    results = {
        POINTS: declared.ravel(values),
        DENSITY: sum(x for name, x in terms.items() if name not in estimated),
        ESTIMATES: sum(x for name, x in terms.items() if name in estimated),
        JACOBIAN: sum(log_jacobians.values()),
        RESIDUALS: density.gaps(coordinates),
        SCALES: density.scales(coordinates),
        NOISE: join([_log_noise(c, values) for c in density.constraints if c.is_soft]),
        **{name: function(values) for name, function in wanted.items()},
        **{value_name(name): values[name] for name in names},
    }
    return {name: jnp.ravel(x).astype(float) for name, x in results.items()}


def _log_noise(constraint: Any, values: Values) -> Array:
    return constraint.log_noise(constraint.gap(values) / constraint.scale_at(values))[None]


def _wanted_density(law: Any, values: Values) -> Array:
    return law.distribution.log_prob(law.quantity(values)).sum()


def _weighted_sum(array: np.ndarray) -> float:
    """It changes with any element, and with their order."""
    numbers = np.nan_to_num(np.ravel(array).astype(float), posinf=0.0, neginf=0.0)
    return float(numbers @ (2 + np.sin(np.arange(numbers.size))))
