"""A model whose linear constraints are seen as such: in its declared parameters, within limits.

A bijector makes a linear constraint on a bounded parameter curved. So the *variables* here are the
values of such parameters, and the coordinates of all others. They lie as the coordinates do.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from coarea.compilation import Rowwise
from coarea.errors import InfeasibleError
from coarea.model.constraint import Constraint
from coarea.model.edits import inverse_among, with_run
from coarea.model.linearity import is_affine
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Program, Values
from coarea.model.traced import RESHAPES, Traced, trace

# A coordinate this large puts any bijector on its limit, and one of the second size nearly so.
_ON_LIMIT, _NEAR_LIMIT = 1e4, 690.0
# In nats. A term that changes by less between two such depths has a limit.
_REGULAR = 1e-6
_EPSILON = np.finfo(float).eps


class Face(NamedTuple):
    """Where some variables are fixed on a limit."""

    is_fixed: np.ndarray
    dropped: dict[str, np.ndarray]
    """By parameter, the fixed elements whose own prior is zero or infinite there."""
    depth: Any = _NEAR_LIMIT
    """The size of their coordinates, which exact logarithms read."""


class Declared:
    def __init__(self, model: Problem, names: set[str], linear: tuple[Constraint, ...]) -> None:
        """The `linear` constraints are rigid, and affine once these parameters are variables."""
        self.model, self.names, self.linear = model, names, linear
        self.layout = model.program.layout
        self.is_value = self.layout.per_coordinate([p.name in names for p in self.layout])
        """For each variable, whether it is a parameter's value and not its coordinate."""

    @classmethod
    def of(cls, model: Problem) -> "Declared | None":
        """None unless a rigid constraint is linear in a parameter that has fixed limits.

        A curved surface measure and `keep` are defined in the model's own parameters, so a model
        that has either stays as it is.
        """
        program, constraints = model.program, model.constraints
        read = set().union(*(c.quantity.reads() for c in constraints if not c.is_soft))
        boxed = {x for x in program.parameters_behind(read) if _has_fixed_limits(program, x)}
        if not boxed or any(c.keep for c in constraints):
            return None
        inputs = {c: program.parameters_behind(c.quantity.reads()) for c in constraints}
        plain = {p.name for p in program.layout if not p.bounded}

        def is_linear(constraint: Constraint) -> bool:
            def residual(variables: Values) -> Array:
                free = {x: jnp.sin(y) if x in boxed else y for x, y in variables.items()}
                return constraint.residual(
                    _blank(program) | run_at(run, {x: variables[x] for x in own}, free).values
                )

            own = boxed & inputs[constraint]
            read = own | constraint.quantity.reads()
            run = program.run.select(lambda run: _only_values(run, read))
            return is_affine(trace(residual, program.layout.types, "the model").select(lambda x: x))

        for c in constraints:
            if c.measure == "surface" and not (inputs[c] <= boxed | plain and is_linear(c)):
                return None
        linear = tuple(c for c in constraints if not c.is_soft and is_linear(c))
        names = boxed & set().union(*(inputs[c] for c in linear))
        return cls(model, names, linear) if names else None

    @cached_property
    @np.errstate(invalid="ignore")
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each variable."""
        ends = self.variables(np.outer([-_ON_LIMIT, _ON_LIMIT], np.ones(self.layout.size)))
        ends = np.where(self.is_value, np.sort(ends, axis=0), [[-np.inf], [np.inf]])
        # A bijector stops a rounding error short of its limit, which is mostly a short number.
        margins = 1e-15 * np.abs(np.nan_to_num(ends, posinf=0, neginf=0)).sum(axis=0) + 1e-299
        short = np.char.mod("%.12g", np.where(np.abs(ends) < margins, 0.0, ends)).astype(float)
        lower, upper = np.where(np.abs(short - ends) < margins, short, ends)
        return lower, upper

    @cached_property
    def variables(self) -> Rowwise:
        """At each of some points in the model's coordinates."""
        example = jax.ShapeDtypeStruct((self.layout.size,), np.float64)
        traced = trace(self.variables_at, example, "the model").select(lambda x: x)
        return Rowwise(Traced.__call__, traced, self.layout.size, self.layout.size, 4)

    def variables_at(self, coordinates: Array) -> Array:
        values = self.model.program.values(free := self.layout.unravel(coordinates))
        return self.layout.ravel(free | {name: values[name] for name in self.names})

    def evaluate(self, variables: Array, face: Face, known: Any = None) -> Evaluation:
        """The model at these variables, on a face of their limits.

        `known` holds coordinates, and a mask of those that need not be found from the values.
        """
        program, exact = self.model.program, self.layout.unravel(variables)
        if face.is_fixed.any():  # A support may be open, so the density is taken just inside.
            lower, upper = self.limits
            ways = face.is_fixed * (1.0 * (variables == lower) - 1.0 * (variables == upper))
            least = lax.stop_gradient(jnp.exp(-face.depth) + _EPSILON * jnp.abs(variables))
            variables = variables + ways * least
        parts = self.layout.unravel(variables)
        own = {name: parts[name] for name in self.names}
        found = self._unconstrain(program.values(parts) | own)
        coordinates = self.layout.ravel(parts | {name: found[name] for name in self.names})
        if face.is_fixed.any():
            near = jnp.where(ways < 0, jnp.sign(coordinates), -1) * face.depth
            coordinates = jnp.where(face.is_fixed & self.is_value, near, coordinates)
        if known is not None:
            coordinates = jnp.where(known[1], known[0], coordinates)
        run = run_at(program.run, own, self.layout.unravel(coordinates))
        dropped = {x: jnp.where(mask, 0.0, run.terms[x]) for x, mask in face.dropped.items()}
        values = run.values | {name: exact[name] for name in self.names}
        return run._replace(values=values, terms=run.terms | dropped)

    @np.errstate(invalid="ignore")
    def face(self, point: np.ndarray, is_fixed: np.ndarray) -> Face:
        """The face on which these variables are as at this point.

        A term that is zero or infinite there is a power of the distance from it. That is only a
        constant factor if the power is constant, and otherwise leaves no distribution.
        """
        if not is_fixed.any():
            return Face(is_fixed, {})
        lower, upper = self.limits
        shift = 0.3 * ~is_fixed * np.minimum(np.minimum(point - lower, upper - point), 1)
        points = point, point + shift * ~self.is_value, point + shift
        names, fixed = self.model.log_terms.types[0].keys(), self.layout.unravel(is_fixed)

        def terms(row: Array) -> Values:
            run = self.evaluate(row[1:], Face(is_fixed, {}, row[0]))
            return {name: run.terms[name] for name in names}

        rows = np.array([[depth, *x] for depth in (_NEAR_LIMIT, 100) for x in points])
        traced = trace(terms, rows[0], "the model").select(lambda x: x)
        dropped = {}
        for name, x in Rowwise(Traced.__call__, traced, rows.shape[1], 1, 4)(rows).items():
            rises = np.subtract(*np.split(x, 2))
            if name in self.names and x.shape[1:] == fixed[name].shape:
                dropped[name] = fixed[name] & ~(np.abs(rises[0]) < _REGULAR)
                continue
            rises = np.where(np.isfinite(rises), rises, np.nan)
            is_impossible = name in self.model.program.likelihood and (rises < -_REGULAR).any()
            if is_impossible or (np.abs(rises - rises[0]) > _REGULAR).any():
                raise self._no_density(name, bool(is_impossible), point, is_fixed)
        return Face(is_fixed, {name: mask for name, mask in dropped.items() if mask.any()})

    def settings(self, point: np.ndarray, is_fixed: np.ndarray) -> list[str]:
        """As "v[3] = 0", for each variable or bound that is held on a limit."""
        held = (f"{self.layout.label(i)} = {point[i]:g}" for i in np.flatnonzero(is_fixed))
        return list(dict.fromkeys(held))

    def _no_density(
        self, term: str, is_impossible: bool, point: np.ndarray, is_fixed: np.ndarray
    ) -> InfeasibleError:
        held = self.settings(point, is_fixed)
        cause = (
            f"the data of {term!r} are impossible. Check them against the constraints"
            if is_impossible
            else f"the density of {term!r} is zero or infinite, by a power that depends on other "
            "parameters. Leave those elements out of the model"
        )
        listed = ", ".join(held[:8]) + ", and more" * (len(held) > 8)
        return InfeasibleError(f"The constraints force {listed}. There {cause}.", [term])

    def restated(
        self, layout: Layout, run: Callable[[Values], Evaluation], left: list[Constraint]
    ) -> Problem:
        """The model in other coordinates, with only what is `left` of its linear constraints."""
        others = [replace(c, measure="conditional") for c in self.others + left]
        inverse = inverse_among(self.model.program)
        model = with_run(self.model, run, layout=layout, unconstrain=inverse, proper=frozenset())
        program = replace(model.program, run=model.program.run.select(lambda x: x))
        return replace(model, program=program, constraints=tuple(others))

    @property
    def others(self) -> list[Constraint]:
        return [c for c in self.model.constraints if c not in self.linear]

    def equations(self) -> Problem:
        """The linear constraints alone, with the variables as coordinates."""
        program = self.model.program
        read = set().union(*(c.quantity.reads() for c in self.linear))
        needed = program.run.select(lambda run: _only_values(run, read | self.names))

        def run(variables: Values) -> Evaluation:
            values = run_at(needed, {x: variables[x] for x in self.names}, variables).values
            return Evaluation(_blank(program) | values, {}, {}, {})

        model = with_run(self.model, run, likelihood=frozenset())
        return replace(model, constraints=self.linear)

    @cached_property
    def _unconstrain(self) -> Traced:
        program = self.model.program
        types = {name: program.values.types[name] for name in program.parameters}
        return trace(program.unconstrain, types, "the inverse of the bijectors")


def _only_values(run: Evaluation, names: set[str]) -> Evaluation:
    return Evaluation({name: run.values[name] for name in names}, {}, {}, {})


def _blank(program: Program) -> dict[str, Any]:
    """Stands for the values that a quantity does not read."""
    return {name: jnp.zeros(x.shape, x.dtype) for name, x in program.values.types.items()}


def _has_fixed_limits(program: Program, name: str) -> bool:
    (parameter,) = (p for p in program.layout if p.name == name)
    types = program.run.types
    shapes = {x[name].shape if name in x else None for x in (types.values, types.log_jacobians)}
    return (
        parameter.elementwise
        and parameter.bounded
        and shapes == {parameter.free_shape}
        and program.parameters_behind({name}) == {name}
    )


def run_at(run: Traced, values: Values, free: Values) -> Any:
    """A run at these coordinates, with these values in place of what their bijectors give."""
    makers = {x: equation for equation in run.code.jaxpr.eqns for x in equation.outvars}
    changes = {}
    for name, value in values.items():
        variable = run.variables.values[name]
        while (maker := makers.get(variable)) and maker.primitive.name in RESHAPES:
            if maker.invars[0].aval.size != variable.aval.size:  # type: ignore[attr-defined]
                break
            variable = maker.invars[0]
        changes[variable] = partial(lambda new, old: new.reshape(old.shape), value)
    return run.overridden(free, changes)
