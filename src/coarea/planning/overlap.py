"""Decide whether a pilot's draws are of a known component."""

import numpy as np

from coarea.mcmc.symmetries import Symmetries
from coarea.planning.components import Component, overlaps
from coarea.planning.reduction import Reduction
from coarea.planning.ridges import ridges
from coarea.planning.symmetry import invariants

# The orientation of up to this many equations tells nested components apart, at a Jacobian a draw.
_MAX_ORIENTED = 8


class Overlap:
    """It compares the model's coordinates, the log density and the orientation of the set."""

    def __init__(self, reduction: Reduction, may_drift: bool) -> None:
        """With `may_drift`, positions that differ along a level line count as the same."""
        landscape, scale = reduction.starts.landscape, reduction.starts.scale
        lines = ridges(reduction.starts) if may_drift else np.zeros((0, len(scale)))
        basis = np.linalg.qr((lines / scale).T)[0]
        self._size, self._drift = len(scale), (basis / scale[:, None], basis.T * scale)
        curved = np.setdiff1d(landscape.binding, landscape.linear)
        self._linearise = landscape.probe.linearise(
            curved[: len(curved) * (len(curved) <= _MAX_ORIENTED)]
        )

    def __call__(
        self,
        component: Component,
        positions: np.ndarray,
        log_densities: np.ndarray,
        symmetries: Symmetries | None = None,
    ) -> np.ndarray:
        """For each of some pilots, whose draws are stacked and may have made symmetric moves."""
        size = self._size
        centre, scale = component.positions[:, :size].mean(axis=0), component.metric.scale[:size]

        def features(positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
            points = positions[..., :size].reshape(-1, size)
            offsets, normals = points - centre, np.asarray(self._linearise(points)[1]) * scale
            # Whether each equation rises outwards: that alternates between nested shells.
            outwards = np.matvec(normals, offsets / scale) / np.linalg.norm(normals, axis=2)
            offsets -= offsets @ self._drift[0] @ self._drift[1]
            columns = [offsets, log_densities.reshape(-1, 1), np.nan_to_num(outwards)]
            if symmetries:
                # Images cover each other's ranges, so what they share must agree too.
                columns.append(invariants(symmetries, points) / np.median(scale))
            return np.hstack(columns).reshape(*log_densities.shape, -1)

        reference = features(component.positions, component.log_densities)
        widths = np.append(scale, np.ones(reference.shape[1] - size))
        return overlaps(reference, features(positions, log_densities), widths, size)

    def is_visited(self, component: Component, points: np.ndarray) -> bool:
        """Whether a fair number of these points lie within the range of a component's draws."""
        points = points[:: -(-len(points) // 4000)]
        usual = np.full((len(points), 2), np.median(component.log_densities))
        # A single draw often lies outside some range by chance, but not all of them do.
        return bool(self(component, np.stack([points, points], axis=1), usual).sum() >= 8)
