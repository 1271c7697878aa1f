"""Judge the constraint rows from their values in the cloud."""

from typing import Literal

import numpy as np

from coarea.errors import InfeasibleError, ModelError
from coarea.geometry.rank import involved_columns
from coarea.geometry.sparse import SparseJacobians, row_norms
from coarea.reduction.cloud import Cloud
from coarea.reduction.probe import Probe

Method = Literal["auto", "manifold", "penalty"]

# A penalty this many times narrower than the cloud shortens every step by as much.
_TIGHT = 4.0


class RowSurvey:
    def __init__(self, probe: Probe, cloud: Cloud, rng: np.random.Generator) -> None:
        self._density = probe.density
        count = probe.affordable(24, 4)
        points = cloud.draw(rng, count, np.resize([1.0, 1.0, 3.0], count))
        for spread in (0.1, 10.0, 0.0):
            if probe.is_defined(points).any():
                break
            points = (
                np.abs(cloud.draw(rng, count, 1.0))
                if not spread
                else cloud.draw(rng, count, spread)
            )
        gaps, jacobians, scales = probe.rows(points)
        defined = probe.is_defined(points)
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

    def choose_lifted(self, method: Method) -> tuple[bool, ...]:
        """Lift a tight constraint, unless it leaves no direction free to move along."""
        lifted = []
        for constraint in self._density.constraints:
            if not constraint.is_soft or method != "auto":
                lifted.append(constraint.is_soft and method == "manifold")
                continue
            rows = self._density.rows_of(constraint)
            stiffness = self.jacobians[:, rows] / np.abs(self.scales[:, rows, None])
            if isinstance(stiffness, SparseJacobians):
                is_stiff = constraint.has_free_scale or np.median(row_norms(stiffness)) > _TIGHT
                lifted.append(bool(is_stiff and len(rows) <= involved_columns(stiffness).sum()))
                continue
            stiffness = stiffness[:, :, involved_columns(stiffness)]
            singular_values = np.quantile(np.linalg.svd(stiffness, compute_uv=False), 0.75, axis=0)
            m, n = stiffness.shape[1:]
            if m > n:
                is_ridge = n > 0 and singular_values[0] > 100 * max(singular_values[-1], 1.0)
                lifted.append(bool(is_ridge and m <= 100))
            else:
                lifted.append(bool(constraint.has_free_scale or singular_values[0] > _TIGHT))
        return tuple(lifted)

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
