"""The local mean force, whose average over a level set is the free energy's gradient.

For any field W with J W = I it is -W·∇ log density - div W. Here W = S² Jᵀ (J S² Jᵀ)⁻¹, for
the rows of all constraints, so that it moves the quantity and leaves the others met. The widths
S change only the variance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.geometry.metric import Metric
from coarea.geometry.rank import involved_columns
from coarea.planning.reduction import Reduction
from coarea.target.target import ReducedTarget

# The divergence is exact in up to this many coordinates, and unbiased in more.
_PROBES = 12


class _Field(NamedTuple):
    target: ReducedTarget
    rows: Any
    """(k, rows of the target): picks those of the quantity."""
    probes: Any
    """Masks that share out the coordinates on which some row depends."""


class Force:
    """For the last constraint of a reduction, at any value."""

    def __init__(self, reduction: Reduction) -> None:
        target, landscape = reduction.target, reduction.starts.landscape
        constraint = target.density.constraints[-1]
        own = target.density.rows_of(constraint)
        if target.redundancy is not None or not np.isin(own, target.rigid.kept).all():
            raise ModelError(
                f"The equations of {constraint.name!r} and of the model's constraints depend on "
                "each other, so it has no density. Leave out what the others determine."
            )
        order = np.array([*target.rigid.kept, *target.lifted_rows])
        noise = np.ones(target.n_lifted)
        involved = np.append(involved_columns(landscape.survey.jacobians[:, order]), noise) > 0
        count = min(_PROBES, int(involved.sum()))
        probes = (np.cumsum(involved) % count == np.arange(count)[:, None]) & involved
        self._field = _Field(target, 1.0 * (own[:, None] == order), 1.0 * probes)

        penalties = np.setdiff1d(landscape.soft, target.lifted_rows)
        widths = landscape.penalised(landscape.gaussian.scale, reduction.starts.points, penalties)
        layout = target.density.layout
        pooled = [np.exp(np.log(widths[x]).mean()) for x in layout.slices.values()]
        candidates = np.ones(layout.size), widths, layout.per_coordinate(pooled)
        self._widths = [np.append(x, noise) for x in candidates]
        self._rowwise(target)

    def __call__(
        self, target: ReducedTarget, pilot: np.ndarray, draws: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """At each of the draws, with the widths that did best on the pilot draws."""
        rowwise = self._rowwise(target)

        def at(points: np.ndarray, widths: np.ndarray) -> np.ndarray:
            signs = rng.integers(2, size=points.shape) * 2.0 - 1
            return rowwise(np.hstack([points, signs, np.broadcast_to(widths, points.shape)]))

        spreads = [np.log(at(pilot, x).std(axis=0) + 1e-300).sum() for x in self._widths]
        return at(draws, self._widths[np.argmin(np.nan_to_num(spreads, nan=np.inf))])

    def _rowwise(self, target: ReducedTarget) -> Rowwise:
        field = self._field._replace(target=target)
        return Rowwise(_local_force, field, 3 * target.size, target.size, batch=128, in_turn=True)


def _local_force(field: _Field, row: Array) -> Array:
    position, signs, widths = row.reshape(3, -1)
    target, gram = field.target, field.target.gram
    metric, rounding = Metric.of(widths, low_rank=False), jnp.asarray(target.rounding)

    def vectors(position: Array) -> Array:
        factors, _ = gram.factor(gram.jacobian(target.residual, position), metric, rounding)
        projector = gram.projector(factors, metric, rounding)
        return jnp.stack([projector.move(projector.solve(unit)) for unit in field.rows])

    at_position, slope = jax.linearize(vectors, position)
    probes = field.probes * signs
    divergence = jnp.sum(jax.vmap(slope)(probes * widths) * (probes / widths)[:, None], axis=(0, 2))
    return -(at_position @ jax.grad(target.log_density)(position) + divergence)
