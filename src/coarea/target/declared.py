"""A model whose linear constraints are seen as such: in its declared parameters, within limits.

A bijector makes a linear constraint on a bounded parameter curved. So the *variables* here are the
values of such parameters, and the coordinates of all others. They lie as the coordinates do.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.model.constraint import Constraint
from coarea.model.edits import inverse_among, with_run
from coarea.model.linearity import is_affine
from coarea.model.problem import Problem
from coarea.model.program import Evaluation, Layout, Program, Values
from coarea.model.traced import RESHAPES, Traced, trace

# A coordinate this large puts any bijector on its limit, and one of the second size nearly so.
_ON_LIMIT, _NEAR_LIMIT = 1e4, 690.0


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

    def evaluate(self, variables: Array, is_fixed: np.ndarray, known: Any = None) -> Evaluation:
        """The model at these variables, with no Jacobian for those that are values.

        A fixed variable drops out of its own prior. `known` holds some of the coordinates, and
        NaN for the rest, which are then found from the values.
        """
        program, parts = self.model.program, self.layout.unravel(variables)
        own = {name: parts[name] for name in self.names}
        found = self._unconstrain(program.values(parts) | own)
        coordinates = self.layout.ravel(parts | {name: found[name] for name in self.names})
        if is_fixed.any():
            near = jnp.clip(jnp.nan_to_num(coordinates), -_NEAR_LIMIT, _NEAR_LIMIT)
            coordinates = jnp.where(is_fixed & self.is_value, near, coordinates)
        if known is not None:
            coordinates = jnp.where(known[1], known[0], coordinates)
        run = run_at(program.run, own, self.layout.unravel(coordinates))
        terms, dropped = dict(run.terms), self.layout.unravel(is_fixed & self.is_value)
        for name in self.names & terms.keys():
            if dropped[name].any() and terms[name].shape == dropped[name].shape:
                terms[name] = jnp.where(dropped[name], 0.0, terms[name])
        return run._replace(terms=terms)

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
