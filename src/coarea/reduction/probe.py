"""Evaluate a model at many points from NumPy, before the sampler is compiled."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.geometry.feasible import Linearise
from coarea.geometry.jacobian import linearise
from coarea.reduction.density import Density

# A dense Jacobian of this many entries takes 200 MB, and the sampler holds about ten.
MAX_JACOBIAN_ENTRIES = 25_000_000


class Probe:
    def __init__(self, density: Density) -> None:
        self.density = density
        self.size = n = density.layout.size
        self.n_rows = m = sum(constraint.size for constraint in density.constraints)
        check_size(m, n)
        with ThreadPoolExecutor(1) as pool:
            rows = pool.submit(Rowwise, _rows, density, n, m * n) if m else None
            self._log_density = Rowwise(_log_density, density, n, n)
            self._rows = rows.result() if rows else None

    def log_density(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Before any constraint, with its gradient. It is -inf wherever either is not finite."""
        values, gradients = self._log_density(points)
        usable = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        return np.where(usable, values, -np.inf), gradients

    def rows(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gap, the Jacobian and the scale of all constraint rows."""
        if self._rows is None:
            nothing = np.zeros((len(points), 0))
            return nothing, np.zeros((len(points), 0, self.size)), nothing
        return self._rows(points)

    def linearise(self, rows: np.ndarray) -> Linearise:
        def chosen(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gaps, jacobians, _ = self.rows(points)
            return gaps[:, rows], jacobians[:, rows]

        return chosen

    def affordable(self, most: int, least: int) -> int:
        """How many points to search from: fewer as a solve gets dearer."""
        m, n = self.n_rows, self.size
        return int(np.clip(5e7 / max(m * n * min(m, n), 1), least, most))


def check_size(m: int, n: int) -> None:
    if m * n > MAX_JACOBIAN_ENTRIES:
        raise ModelError(
            f"{m:,} constraint rows on {n:,} coordinates need a Jacobian of {8e-9 * m * n:.1f} GB; "
            f"the limit is {MAX_JACOBIAN_ENTRIES:,} entries. Write soft rows as a likelihood, "
            "or solve some equations by hand."
        )


def _log_density(density: Density, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(density.log_unconstrained)(point)


def _rows(density: Density, point: Array) -> tuple[Array, Array, Array]:
    return *linearise(density.gaps, point), density.scales(point)
