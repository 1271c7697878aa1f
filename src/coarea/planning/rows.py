"""Judge the constraint rows from their values in the cloud."""

import numpy as np

from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.rank import involved_columns
from coarea.planning.cloud import Cloud
from coarea.planning.probe import Probe, are_defined


class RowSurvey:
    def __init__(self, probe: Probe, cloud: Cloud, rng: np.random.Generator) -> None:
        self._density = probe.density
        count = probe.affordable(24, 4)
        points = cloud.draw(rng, count, np.resize([1.0, 1.0, 3.0], count))
        for spread in (0.1, 10.0, 0.0):
            if are_defined(*probe.rows(points)).any():
                break
            points = (
                np.abs(cloud.draw(rng, count, 1.0))
                if not spread
                else cloud.draw(rng, count, spread)
            )
        gaps, jacobians, scales = probe.rows(points)
        defined = are_defined(gaps, jacobians, scales)
        if not defined.any():
            row = np.argmax((~np.isfinite(gaps + jacobians.sum(axis=2) + scales)).sum(axis=0))
            raise ModelError(
                f"The quantity {self._density.row_label(row)!r}, its gradient or its scale is not "
                "finite at any point tried. Look for NaN in the data, and declare the bounds "
                "that its functions need."
            )
        self.points, self.gaps, self.scales = points[defined], gaps[defined], scales[defined]
        self.jacobians = jacobians[defined] * cloud.scale

        # A row that never varies, such as the sum of a simplex, has rounding for a gradient.
        nudges = 0.01 * rng.standard_normal(self.points.shape)
        change = probe.rows(self.points + nudges * cloud.scale)[0] - self.gaps
        predicted = (self.jacobians @ nudges[..., None])[..., 0]
        below_rounding = np.abs(predicted) < 1e-13 * np.abs(self.gaps)
        self.varies = (
            (np.abs(change - predicted) < 0.5 * np.abs(predicted))
            | (below_rounding & (predicted != 0))
        ).any(axis=0)
        self._check_scales()
        self._check_gradients()

    def _check_scales(self) -> None:
        free = self._density.rows_where([c.has_free_scale for c in self._density.constraints])
        for row in free[(self.scales[:, free] <= 0).mean(axis=0) > 0.2]:
            raise ModelError(
                f"The scale of {self._density.row_label(row)!r} is zero or negative for plausible "
                f"parameters ({self.scales[:, row].min():g}). Declare it positive."
            )

    def _check_gradients(self) -> None:
        has_joint_support = not all(parameter.elementwise for parameter in self._density.layout)
        for constraint in self._density.constraints:
            rows = self._density.rows_of(constraint)
            # A support may meet it already, as a simplex does its sum.
            is_met = has_joint_support and np.abs(self.gaps[:, rows]).max() < 1e-12
            if not (
                constraint.has_free_scale
                or is_met
                or involved_columns(self.jacobians[:, rows]).any()
            ):
                raise ModelError(
                    f"The quantity {constraint.name!r} depends on no parameter smoothly: its "
                    "gradient is zero at every point tried. Look for rounding, a comparison or "
                    "a factor of zero in it."
                )

    def require_constants_met(self) -> None:
        for constraint in self._density.constraints:
            rows = self._density.rows_of(constraint)
            misses = np.abs(self.gaps[:, rows]).min(axis=0)
            unmet = ~self.varies[rows] & (misses > 1e-12 * np.maximum(np.abs(constraint.value), 1))
            for row in np.flatnonzero(unmet & (not constraint.is_soft)):
                raise InfeasibleError(
                    f"{constraint.label(row)!r} does not vary with the parameters, and misses its "
                    f"value by a residual of {misses[row]:.3g}. Correct the value or drop the row."
                )
