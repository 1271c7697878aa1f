"""The Gram solver for a sparse Jacobian with a few dense columns and rows.

The core S, which is the rest, has a banded Gram matrix. Dense columns U add tangent vectors
e - S⁺U to those of the core (Woodbury's identity), and dense rows then take some away. Both sets
are orthonormalised as they are, so no condition number is squared outside the core.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.geometry.band import Band
from coarea.geometry.frame import Frame, factor
from coarea.geometry.gram import Factors
from coarea.geometry.jacobian import Colouring, Compressed, Function
from coarea.geometry.metric import Metric
from coarea.geometry.projection import Projector, tolerance


class _Core(NamedTuple):
    sums: Array
    entries: Array
    """(most in a row, length, lanes)."""
    band: Band


class SparseFactors(NamedTuple):
    core: _Core
    added: Array
    """(k, n): orthonormal tangents that the dense columns add."""
    border: Array
    """(b, n): the dense rows."""
    removed: Frame
    """Of the dense rows, within the tangent space of the others."""
    weights: Array
    noise: Array
    """How far rounding may move a projection, in any coordinate."""
    half_log_det: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Structured:
    """Core rows sit in slots of shape (length, lanes). An index past the end marks a gap."""

    name: str = field(metadata={"static": True})
    colouring: Colouring
    rows: Any
    """The row in each slot."""
    slots: Any
    """(m,): the flat slot of each row; dense rows follow the last."""
    owners: Any
    """(core colours, n): the flat slot that each entry of a sum belongs to."""
    entries: Any
    """(most in a row, length, lanes): the flat index in the sums of each entry of a slot."""
    columns: Any
    """The column of each of those."""
    pairs: Any
    """(2, most, length, width, lanes): the entries whose products make up the Gram matrix."""
    border: Any
    """The dense rows, which have the last colours."""

    @property
    def takes_low_rank(self) -> bool:
        return False

    def jacobian(self, residual: Function, position: Array) -> Compressed:
        return self.colouring.linearise(residual, position)[1]

    def scaled(self, jacobian: Compressed, scale: Array) -> Compressed:
        dense = self.colouring.basis @ scale
        return Compressed(jacobian.sums * scale, jacobian.columns * dense[:, None])

    def factor(
        self, jacobian: Compressed, metric: Metric, rounding: Array
    ) -> tuple[Factors, Compressed]:
        sums, columns = self.scaled(jacobian, metric.scale)
        basis, count = self.colouring.basis, len(self.owners)
        slope, core = jax.grad(self._factor_core, has_aux=True)(sums[:count])
        added = factor(basis - _each(partial(self._core_solve, core), columns, basis.shape))
        border = sums[count:] + _read(columns, self.border).T @ basis
        tangent = partial(self._inner_tangent, core, added.normals)
        # Twice, since a row that nearly depends on the core leaves mostly rounding the first time.
        removed = factor(_each(lambda row: tangent(tangent(row)), border, border.shape))

        # The transposed pseudo-inverse is the core's, plus leftᵀ right.
        normal = border - border @ added.normals.T @ added.normals
        right = jnp.vstack([added.normals, removed.half_log_det_gradient()])
        sources = jnp.vstack([added.normals, normal])
        left = -_each(
            lambda row: self._multipliers(core, row).ravel(), sources, (0, self.rows.size)
        )
        own = np.eye(len(right), len(border), -len(basis))
        left = _read(jnp.hstack([left, own]), self.slots)
        slope = jnp.vstack([slope, jnp.zeros_like(border)])
        if len(right):
            # What this puts in the gaps is masked out with them.
            slope += jnp.sum(_read(left, self.colouring.owners) * right[:, None], axis=0)
        slopes = self.scaled(Compressed(slope, basis @ right.T @ left), metric.scale)

        squares = jnp.append(jnp.sum(core.entries**2, axis=0), jnp.sum(sums[count:] ** 2, axis=1))
        weights = jax.lax.rsqrt(_read(squares, self.slots) + jnp.sum(columns**2, axis=0))
        total = core.band.half_log_det + added.half_log_det + removed.half_log_det
        factors = SparseFactors(core, added.normals, border, removed, weights, total, total)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(self.slots))
        noise = jnp.max(jnp.abs(self._solve(factors, rounding * signs)))
        return factors._replace(noise=noise), slopes

    def blank(self, m: int, n: int) -> Factors:
        count, (length, width, lanes) = len(self.border), self.pairs.shape[2:]
        band = Band(jnp.zeros((length, width, lanes)), jnp.zeros((length, lanes)))
        core = _Core(jnp.zeros(self.owners.shape), jnp.zeros(self.entries.shape), band)
        border, zero = jnp.zeros((count, n)), jnp.zeros(())
        removed = Frame(border, jnp.zeros((count, count)), jnp.zeros(count), zero)
        added = jnp.zeros(self.colouring.basis.shape)
        return SparseFactors(core, added, border, removed, jnp.zeros(m), zero, zero)

    def tangent(self, factors: SparseFactors, vector: Array) -> Array:
        return factors.removed.tangent(self._inner_tangent(factors.core, factors.added, vector))

    def projector(self, factors: SparseFactors, metric: Metric, rounding: Array) -> Projector:
        """The displacement stands for its multipliers."""
        bound = tolerance(jnp.full(len(metric.scale), factors.noise))
        solve = partial(self._solve, factors)
        return Projector(solve, metric.push, lambda x: x, factors.weights, bound)

    def _solve(self, factors: SparseFactors, residual: Array) -> Array:
        """The shortest displacement that causes this residual."""
        move = self._core_solve(factors.core, residual)
        move -= (factors.added @ move) @ factors.added
        left_over = _read(residual, self.border) - factors.border @ move
        return move + factors.removed.solve @ left_over @ factors.removed.normals

    def _inner_tangent(self, core: _Core, added: Array, vector: Array) -> Array:
        """Along all rows but the dense ones."""
        along_core = vector - self._spread(core, self._multipliers(core, vector))
        return along_core * (1 - self.colouring.basis.sum(axis=0)) + (added @ vector) @ added

    def _factor_core(self, sums: Array) -> tuple[Array, _Core]:
        entries, pairs = (_read(jnp.append(sums, 0.0), x) for x in (self.entries, self.pairs))
        is_empty = self.rows == len(self.slots)
        band = Band.factor(jnp.sum(entries**2, axis=0) + is_empty, jnp.sum(pairs[0] * pairs[1], 0))
        return band.half_log_det, _Core(sums, entries, band)

    def _core_solve(self, core: _Core, residual: Array) -> Array:
        return self._spread(core, core.band.solve(_read(residual, self.rows)))

    def _multipliers(self, core: _Core, vector: Array) -> Array:
        return core.band.solve(jnp.sum(core.entries * _read(vector, self.columns), axis=0))

    def _spread(self, core: _Core, multipliers: Array) -> Array:
        return jnp.sum(core.sums * _read(multipliers.ravel(), self.owners), axis=0)


def _read(array: Array, indices: Array) -> Array:
    """Along the last axis. A gap reads the last element."""
    if not indices.size:
        return jnp.zeros(array.shape[:-1] + indices.shape)
    return array.at[..., indices].get(mode="clip", wrap_negative_indices=False)


def _each(function: Function, rows: Array, shape_if_none: tuple[int, ...]) -> Array:
    return jax.vmap(function)(rows) if len(rows) else jnp.zeros(shape_if_none)
