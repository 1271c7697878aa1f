"""A model as the sampler sees it: a log density on Rⁿ, conditioned on a residual being zero."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.geometry.frame import Redundancy
from coarea.geometry.gram import Dense, GramSolver
from coarea.geometry.rank import Rows
from coarea.model.constraint import Constraint
from coarea.model.program import Values
from coarea.model.traced import Traced
from coarea.target.density import Density, join
from coarea.target.surface import Surface

# In the units of a log or a logit.
_LIGHT = 10.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ReducedTarget:
    """A position holds the model's coordinates, and then the noise of each lifted row.

    Lifting turns quantity = value + scale × noise into a rigid constraint on both. Integrating
    the noise out gives back the soft density with its normaliser, 1 / scale, at any scale.
    """

    density: Density
    rigid: Rows
    surface: Surface | None
    gram: GramSolver
    rounding: np.ndarray
    lifted: tuple[bool, ...] = field(metadata={"static": True})
    """For each constraint. A soft constraint that is not lifted is a penalty."""
    is_flat: bool = field(default=False, metadata={"static": True})
    needs_full_newton: bool = field(default=False, metadata={"static": True})
    solved: tuple[Constraint, ...] = ()
    """Constraints that the density's values meet by construction."""
    walls: Any = None
    """The `Walls` of a polytope that its positions lie in, if trajectories are to reflect."""

    @property
    def redundancy(self) -> Redundancy | None:
        return getattr(self.gram, "redundancy", None)

    @property
    def solver(self) -> str:
        """How the rows are dealt with, in words."""
        if not self.rank:
            return "none" if self.walls is None else "reflection"
        return f"eliminated, {self.gram.name}" if self.is_flat else self.gram.name

    @property
    def lifted_rows(self) -> np.ndarray:
        return self.density.rows_where(list(self.lifted))

    @property
    def is_stretched(self) -> np.ndarray:
        """For each lifted row, whether its noise is the sinh of its coordinate.

        That makes a heavy tail an exponential one, which NUTS crosses in a few steps.
        """
        heavy = self.density.rows_where([c.has_heavy_tails for c in self.density.constraints])
        return np.isin(self.lifted_rows, heavy)

    @property
    def least_scale(self) -> np.ndarray:
        """A slack that a constraint ties stands still where its quantity is level, as a hinge is.

        A metric fitted there would make it too heavy ever to leave. A light one only follows.
        """
        layout = self.density.layout
        ties = {(c.name, (c.size,)) for c in self.density.constraints if c.limits.value}
        is_tied = layout.per_coordinate([(p.slack_of, p.free_shape) in ties for p in layout])
        return np.append(_LIGHT * is_tied, np.zeros(self.n_lifted))

    @property
    def n_lifted(self) -> int:
        return len(self.lifted_rows)

    @property
    def size(self) -> int:
        return self.density.layout.size + self.n_lifted

    @property
    def n_rows(self) -> int:
        return len(self.rigid.kept) + self.n_lifted

    @property
    def rank(self) -> int:
        return self.rigid.rank + self.n_lifted

    def folded(self) -> "ReducedTarget":
        def is_traced(node: object) -> bool:
            return isinstance(node, Traced)

        return jax.tree.map(lambda x: x.folded() if is_traced(x) else x, self, is_leaf=is_traced)

    def unlifted(self) -> "ReducedTarget":
        """With every soft constraint as a penalty."""
        return replace(
            self,
            gram=Dense(self.rigid.redundancy),
            rounding=self.rounding[: len(self.rigid.kept)],
            lifted=(False,) * len(self.lifted),
            needs_full_newton=False,
        )

    def lift(self, coordinates: Array) -> Array:
        residuals, scales = self.density.residuals(coordinates), self.density.scales(coordinates)
        noise = (residuals / scales)[self.lifted_rows]
        return jnp.append(coordinates, jnp.where(self.is_stretched, jnp.arcsinh(noise), noise))

    def log_stretch(self, position: Array) -> Array:
        """The log Jacobian from the lifted coordinates to their noise."""
        stretched = position[self.density.layout.size + np.flatnonzero(self.is_stretched)]
        return jnp.logaddexp(stretched, -stretched).sum() - np.log(2) * len(stretched)

    def coordinates(self, position: Array) -> Array:
        return position[: self.density.layout.size]

    def log_density(self, position: Array) -> Array:
        coordinates = self.coordinates(position)
        values = self.density.values(coordinates)
        total = self.density.log_unconstrained(coordinates)
        for constraint, noise in self._soft(position):
            scale = constraint.scale_at(values)
            if noise is None:
                noise = constraint.residual(values) / scale
                total -= jnp.log(scale).sum()
            total += constraint.log_noise(noise)
            if constraint.has_free_scale:
                total = jnp.where(jnp.all(scale > 0), total, -jnp.inf)
        if self.is_stretched.any():
            total += self.log_stretch(position)
        return total + self.surface_term(coordinates)

    def surface_term(self, coordinates: Array) -> Array:
        if self.surface is None:
            return jnp.zeros(())
        term = partial(self.surface.half_log_gram, self.density)
        if self.surface.is_on is None:
            return term(coordinates)
        return jax.lax.cond(self.surface.is_on, term, lambda _: jnp.zeros(()), coordinates)

    def residual(self, position: Array) -> Array:
        coordinates = self.coordinates(position)
        rigid = [self.rigid.take(self.density.residuals(coordinates))] if self.rigid.kept else []
        return join(rigid + self._lifted_residuals(position, self.density.values(coordinates)))

    def largest_residual(self, position: Array) -> Array:
        """In its own units, and also of rows that were dropped as redundant."""
        values = self.density.values(self.coordinates(position))
        rigid = [
            c.residual(values) for c in self.density.constraints + self.solved if not c.is_soft
        ]
        residuals = join(rigid + self._lifted_residuals(position, values))
        return jnp.max(jnp.abs(residuals), initial=0.0)

    def _soft(self, position: Array) -> list[tuple[Constraint, Array | None]]:
        """Each soft constraint, with its noise if it is lifted."""
        soft: list[tuple[Constraint, Array | None]] = []
        start = self.density.layout.size
        for constraint, lifted in zip(self.density.constraints, self.lifted, strict=True):
            if constraint.is_soft:
                own = position[start:][: constraint.size] if lifted else None
                if own is not None and constraint.has_heavy_tails:
                    own = jnp.sinh(own)
                soft.append((constraint, own))
                start += lifted * constraint.size
        return soft

    def _lifted_residuals(self, position: Array, values: Values) -> list[Array]:
        return [
            constraint.residual(values) - constraint.scale_at(values) * noise
            for constraint, noise in self._soft(position)
            if noise is not None
        ]
