"""A model as functions of one flat vector of unconstrained coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.model.constraint import Constraint
from coarea.model.linearity import is_affine
from coarea.model.problem import Problem
from coarea.model.program import Layout, Values
from coarea.model.traced import Traced, trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Density:
    layout: Layout
    traced_values: Traced
    traced_terms: Traced
    constraints: tuple[Constraint, ...]

    @classmethod
    def of(cls, model: Problem) -> "Density":
        program = model.program
        return cls(program.layout, program.values, model.log_terms, model.constraints)

    @property
    def equations(self) -> "Density":
        """With the constraints, and no terms."""
        return replace(self, traced_terms=self.traced_terms.select(lambda _: ({}, {})))

    @property
    def terms(self) -> "Density":
        """With no values and no constraints."""
        return replace(self, traced_values=self.traced_values.select(lambda _: {}), constraints=())

    @property
    def has_open_loop(self) -> bool:
        """An adaptive solver may never return from extreme parameters."""
        parts = self.traced_values, self.traced_terms, *(c.quantity for c in self.constraints)
        return any(part.has_open_loop for part in parts)

    def values(self, coordinates: Array) -> Values:
        return self.traced_values(self.layout.unravel(coordinates))

    def log_terms(self, coordinates: Array) -> tuple[Values, Values]:
        """By name: the log density of each statement, and each bijector's log Jacobian."""
        return jax.tree.map(jnp.sum, self.traced_terms(self.layout.unravel(coordinates)))

    def log_unconstrained(self, coordinates: Array) -> Array:
        """The log density of the coordinates before any constraint."""
        return sum(jax.tree.leaves(self.log_terms(coordinates)), jnp.zeros(()))

    def residuals(self, coordinates: Array) -> Array:
        """quantity - value, for the rows of all constraints."""
        values = self.values(coordinates)
        return join([constraint.residual(values) for constraint in self.constraints])

    def scales(self, coordinates: Array) -> Array:
        values = self.values(coordinates)
        return join([constraint.scale_at(values) for constraint in self.constraints])

    def traced(self, function: Callable[["Density", Array], Array]) -> Traced:
        """As a program of the coordinates, with only the operations that it needs."""
        example = jax.ShapeDtypeStruct((self.layout.size,), np.float64)
        return trace(lambda x: function(self, x), example, "the model").select(lambda x: x)

    def is_linear(self, constraint: Constraint) -> bool:
        """Whether its equation is, in the coordinates and its noise."""
        if constraint.has_free_scale:
            return False
        return is_affine(self.traced(lambda density, x: constraint.residual(density.values(x))))

    def rows_where(self, by_constraint: list[bool]) -> np.ndarray:
        return np.flatnonzero(np.repeat(by_constraint, [c.size for c in self.constraints] or 0))

    def rows_of(self, constraint: Constraint) -> np.ndarray:
        return self.rows_where([c is constraint for c in self.constraints])

    def names_of(self, rows: Any) -> list[str]:
        """Of the constraints that have any of these rows."""
        return [c.name for c in self.constraints if np.isin(self.rows_of(c), rows).any()]

    def row_label(self, row: int | np.integer) -> str:
        for constraint in self.constraints:
            if row < constraint.size:
                return constraint.label(row)
            row -= constraint.size
        raise IndexError(row)


def join(vectors: list[Array]) -> Array:
    return jnp.concatenate(vectors) if vectors else jnp.zeros(0)
