"""The term ½ log det G that turns the conditional measure into the surface measure."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.geometry.frame import factor, half_log_gram
from coarea.geometry.jacobian import linearise
from coarea.geometry.rank import Rows
from coarea.model.program import Program
from coarea.reduction.density import Density, join


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Surface:
    """G is the Gram matrix of `rows` in the declared parameters θ, not in the coordinates u.

    With D = dθ/du it is J_u (DᵀD)⁻¹ J_uᵀ. This also confines the gradient to the support
    where that is thinner than the parameter's array, as for a simplex.
    """

    rows: Rows
    coupled: tuple[str, ...] = field(metadata={"static": True})
    """The parameters outside of which D is diagonal."""

    def half_log_gram(self, density: Density, coordinates: Array) -> Array:
        _, rows = linearise(lambda u: self.rows.take(density.gaps(u)), coordinates)
        return half_log_gram(
            declared_jacobian(density, self.coupled, coordinates, rows), self.rows.redundancy
        )


def coupled_parameters(program: Program) -> tuple[str, ...]:
    coupled = {parameter.name for parameter in program.layout if not parameter.elementwise}
    for name in program.parameters:
        behind = program.parameters_behind({name})
        if behind != {name}:
            coupled |= behind
    return tuple(name for name in program.parameters if name in coupled)


def declared_jacobian(
    density: Density, coupled: tuple[str, ...], coordinates: Array, rows: Array
) -> Array:
    """Turn a Jacobian in the coordinates into one in an orthonormal frame of the parameters."""
    slices, index = density.layout.slices, np.arange(len(coordinates))
    plain = tuple(name for name in slices if name not in coupled)

    def declared(names: tuple[str, ...], coordinates: Array) -> Array:
        values = density.values(coordinates)
        return join([values[name].ravel() for name in names])

    def columns(names: tuple[str, ...]) -> np.ndarray:
        return np.concatenate([index[slices[name]] for name in names])

    parts = []
    if plain:
        _, slopes = jax.jvp(lambda u: declared(plain, u), (coordinates,), (np.ones(len(index)),))
        parts.append(rows[:, columns(plain)] / slopes)
    if coupled:
        block = columns(coupled)
        tangents = jax.jacfwd(lambda u: declared(coupled, coordinates.at[block].set(u)))
        parts.append(rows[:, block] @ factor(tangents(coordinates[block]).T).solve.T)
    return jnp.hstack(parts)
