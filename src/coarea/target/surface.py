"""The term ½ log det G that turns the conditional measure into the surface measure."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.geometry.frame import factor
from coarea.geometry.gram import Dense, GramSolver, half_log_gram
from coarea.geometry.rank import Rows
from coarea.model.program import Program
from coarea.target.density import Density, join


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Surface:
    """G is the Gram matrix of `rows` in the declared parameters θ, not in the coordinates u.

    With D = dθ/du it is J_u (DᵀD)⁻¹ J_uᵀ. This also confines the gradient to the support
    where that is thinner than the parameter's array, as for a simplex.
    """

    rows: Rows
    solver: GramSolver
    """A dense one if any row depends on a coupled parameter."""
    coupled: tuple[str, ...] = field(metadata={"static": True})
    """The parameters outside of which D is diagonal."""
    is_on: np.ndarray | None = None
    """A switch, with which one compiled program serves both measures."""

    def half_log_gram(self, density: Density, coordinates: Array) -> Array:
        rows = self.solver.jacobian(lambda u: self.rows.take(density.residuals(u)), coordinates)
        rows = self.solver.scaled(rows, 1 / _slopes(density, self.coupled, coordinates))
        if self.coupled and isinstance(self.solver, Dense):
            rows = _declared_jacobian(density, self.coupled, coordinates, rows)
        return half_log_gram(rows, self.solver)


def coupled_parameters(program: Program) -> tuple[str, ...]:
    coupled = {parameter.name for parameter in program.layout if not parameter.elementwise}
    for name in program.parameters:
        behind = program.parameters_behind({name})
        if behind != {name}:
            coupled |= behind
    return tuple(name for name in program.parameters if name in coupled)


def _slopes(density: Density, coupled: tuple[str, ...], coordinates: Array) -> Array:
    """The diagonal of D, with ones for the coupled parameters."""
    _, slopes = jax.jvp(density.values, (coordinates,), (np.ones(len(coordinates)),))
    return density.layout.ravel(
        {
            p.name: jnp.ones(p.free_shape) if p.name in coupled else slopes[p.name]
            for p in density.layout
        }
    )


def _declared_jacobian(
    density: Density, coupled: tuple[str, ...], coordinates: Array, rows: Array
) -> Array:
    """Turn the columns of the coupled coordinates into those of an orthonormal frame."""

    def declared(block: Array) -> Array:
        point = coordinates.at[inside].set(block)
        values, free = density.values(point), density.layout.unravel(point)
        # No row depends on the length behind a direction, but D needs it to have full rank.
        lengths = [(free[p.name] ** 2).sum(axis=-1).ravel() for p in density.layout if p.radial]
        return join([values[name].ravel() for name in coupled] + lengths)

    is_coupled = density.layout.per_coordinate([p.name in coupled for p in density.layout])
    inside = np.flatnonzero(is_coupled)
    whitening = factor(jax.jacfwd(declared)(coordinates[inside]).T).solve.T
    return jnp.hstack([rows[:, ~is_coupled], rows[:, inside] @ whitening])
