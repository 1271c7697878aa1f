"""Evaluate a model at many points from NumPy, before the sampler is compiled."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csr_array

from coarea.compilation import Rowwise
from coarea.geometry.feasible import Linearise
from coarea.geometry.jacobian import Colouring, linearise
from coarea.geometry.sparse import Jacobians, SparseJacobians, check_size, dense_columns
from coarea.model.sparsity import sparsity
from coarea.target.density import Density

# With fewer rows, or fewer coordinates, no sparse method is faster than a dense one.
_FEW = 32
# From this many entries on, NumPy is faster on sparse Jacobians too.
_MANY_ENTRIES = 50_000


class Probe:
    def __init__(self, density: Density, dense: bool = False) -> None:
        """Large Jacobians come as `SparseJacobians` where they can, unless `dense` is set."""
        self.density = density
        self.size = n = density.layout.size
        self.n_rows = m = sum(constraint.size for constraint in density.constraints)
        self._colouring = None if dense or m * n < _MANY_ENTRIES else self._colour()
        self.entries = m * n
        if self._colouring is not None:
            self.entries = self._colouring.entries
            self._places = self._colouring.places(self.pattern)
        check_size(self.entries, m, n, dense)
        with ThreadPoolExecutor(1) as pool:
            # Each gets only what it reads, so that models which differ elsewhere share it.
            context = density.equations, self._colouring
            rows = pool.submit(Rowwise, _rows, context, n, self.entries) if m else None
            self._log_density = Rowwise(_log_density, density.terms, n, n, _batch(density))
            self._rows = rows.result() if rows else None

    @cached_property
    def pattern(self) -> csr_array | None:
        """Which coordinates each row's residual or scale can depend on; None if it may be all."""
        if min(self.n_rows, self.size) < _FEW:
            return None
        return sparsity(
            self.density.traced(lambda density, x: density.residuals(x) + density.scales(x))
        )

    @property
    def has_sparse_pattern(self) -> bool:
        return self.pattern is not None and self.pattern.nnz <= self.n_rows * self.size / 5

    @property
    def is_sparse(self) -> bool:
        """Whether its Jacobians are `SparseJacobians`."""
        return self._colouring is not None

    def log_density(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Before any constraint, with its gradient. It is -inf wherever either is not finite."""
        values, gradients = self._log_density(points)
        usable = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        return np.where(usable, values, -np.inf), gradients

    def rows(self, points: np.ndarray) -> tuple[np.ndarray, Jacobians, np.ndarray]:
        """The residual, the Jacobian and the scale of all constraint rows."""
        if self._rows is None:
            nothing = np.zeros((len(points), 0))
            return nothing, np.zeros((len(points), 0, self.size)), nothing
        residuals, jacobians, scales = self._rows(points)
        if self.is_sparse:
            jacobians = SparseJacobians(jacobians[:, self._places], self.pattern)
        return residuals, jacobians, scales

    def linearise(self, rows: np.ndarray) -> Linearise:
        def chosen(points: np.ndarray) -> tuple[np.ndarray, Jacobians]:
            if not len(rows):
                return np.zeros((len(points), 0)), np.zeros((len(points), 0, self.size))
            residuals, jacobians, _ = self.rows(points)
            return (
                (residuals, jacobians)
                if len(rows) == self.n_rows
                else (residuals[:, rows], jacobians[:, rows])
            )

        return chosen

    def affordable(self, most: int, least: int) -> int:
        """How many points to search from: fewer as a solve gets dearer."""
        work = self.entries * (1000 if self.is_sparse else min(self.n_rows, self.size))
        return int(np.clip(5e7 / max(work, 1), least, most))

    def _colour(self) -> Colouring | None:
        return (
            Colouring.of(self.pattern, dense_columns(self.pattern))
            if self.has_sparse_pattern
            else None
        )


def are_defined(residuals: np.ndarray, jacobians: Jacobians, scales: np.ndarray) -> np.ndarray:
    """At which points all that `Probe.rows` gave is finite."""
    return np.isfinite(residuals + jacobians.sum(axis=2) + scales).all(axis=1)


def _batch(density: Density) -> int:
    """Many calls ask for a few points, and pay for a whole batch."""
    return int(np.clip(2e6 / (1 + density.traced_terms.work), 4, 64))


def _log_density(density: Density, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(density.log_unconstrained)(point)


def _rows(context: tuple[Density, Colouring | None], point: Array) -> tuple[Array, Array, Array]:
    density, colouring = context
    if colouring is None:
        return *linearise(density.residuals, point), density.scales(point)
    residuals, compressed = colouring.linearise(density.residuals, point)
    return residuals, jnp.append(*compressed), density.scales(point)
