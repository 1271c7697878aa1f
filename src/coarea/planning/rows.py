"""Judge the constraints' rows from their values around the Gaussian approximation."""

import numpy as np

from coarea.errors import InfeasibleError, ModelError, SearchError
from coarea.geometry.rank import involved_columns
from coarea.planning.gaussian import Gaussian
from coarea.planning.probe import Probe, are_defined
from coarea.target.density import Density

# In widths. Rows that are undefined or level near the mass may come to life at one of these.
_SPREADS = (0.1, 10.0, 100.0, 1000.0)


class RowSurvey:
    def __init__(self, probe: Probe, gaussian: Gaussian, rng: np.random.Generator) -> None:
        self._density, count = probe.density, probe.affordable(24, 4)
        self.varies, kept = np.zeros(probe.n_rows, bool), list[np.ndarray]()
        for spread in (np.resize([1.0, 1.0, 3.0], count), *_SPREADS, None):
            points = gaussian.draw(rng, count, 1.0 if spread is None else spread)
            points = np.abs(points) if spread is None else points
            is_defined, varies = _variation(probe, points, gaussian.scale, rng)
            is_news = (varies & ~self.varies).any(axis=1) | (not kept)
            kept += list(points[is_defined & is_news])
            self.varies |= varies[is_defined].any(axis=0)
            if kept and self.varies.all():
                break
        if not kept:
            residuals, jacobians, scales = probe.rows(points)
            row = np.argmax((~np.isfinite(residuals + jacobians.sum(axis=2) + scales)).sum(axis=0))
            raise SearchError(
                f"The quantity {self._density.row_label(row)!r}, its gradient or its scale is not "
                "finite at any point tried. Look for NaN in the data, and declare the bounds "
                "that its functions need.",
                self._density.names_of(row),
            )
        self.points = np.array(kept)
        self.residuals, jacobians, self.scales = probe.rows(self.points)
        self.jacobians = jacobians * gaussian.scale
        self._check_scales()
        self._check_gradients()

    def _check_scales(self) -> None:
        free = self._density.rows_where([c.has_free_scale for c in self._density.constraints])
        for row in free[(self.scales[:, free] <= 0).mean(axis=0) > 0.2]:
            raise ModelError(
                f"The scale of {self._density.row_label(row)!r} is zero or negative for plausible "
                f"parameters ({self.scales[:, row].min():g}). Declare it positive.",
                self._density.names_of(row),
            )

    def _check_gradients(self) -> None:
        is_met = _are_met_by_support(self._density, self.residuals)
        for constraint in self._density.constraints:
            rows = self._density.rows_of(constraint)
            if not (
                constraint.has_free_scale
                or is_met[rows].all()
                or involved_columns(self.jacobians[:, rows]).any()
            ):
                raise ModelError(
                    f"The quantity {constraint.name!r} depends on no parameter smoothly: its "
                    "gradient is zero at every point tried. Look for rounding, a comparison or "
                    "a factor of zero in it.",
                    [constraint.name],
                )

    def require_constants_met(self) -> None:
        for constraint in self._density.constraints:
            rows = self._density.rows_of(constraint)
            misses = np.abs(self.residuals[:, rows]).min(axis=0)
            unmet = ~self.varies[rows] & (misses > 1e-12 * np.maximum(np.abs(constraint.value), 1))
            for row in np.flatnonzero(unmet & (not constraint.is_soft)):
                raise InfeasibleError(
                    f"{constraint.label(row)!r} does not vary with the parameters, and misses its "
                    f"value by a residual of {misses[row]:.3g}. Correct the value or drop the row.",
                    [constraint.name],
                )


def _are_met_by_support(density: Density, residuals: np.ndarray) -> np.ndarray:
    """Which rows hold to rounding at all points, as the sum of a simplex does."""
    has_joint_support = not all(parameter.elementwise for parameter in density.layout)
    return has_joint_support & ~(np.abs(residuals) >= 1e-12).any(axis=0)


def _variation(
    probe: Probe, points: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """At which points all rows are defined, and which rows change there as their gradient says.

    A row that never varies, such as the sum of a simplex, has rounding for a gradient.
    """
    residuals, jacobians, scales = probe.rows(points)
    nudges = 0.01 * scale * rng.standard_normal(points.shape)
    change, predicted = (
        probe.rows(points + nudges)[0] - residuals,
        (jacobians @ nudges[..., None])[..., 0],
    )
    is_hidden = (np.abs(predicted) < 1e-13 * np.abs(residuals)) & (predicted != 0)
    is_hidden &= ~_are_met_by_support(probe.density, residuals)
    is_seen = np.abs(change - predicted) < 0.5 * np.abs(predicted)
    return are_defined(residuals, jacobians, scales), is_seen | is_hidden
