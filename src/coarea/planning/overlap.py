"""Decide whether a pilot's draws are of a known component, or of a far poorer region."""

import numpy as np

from coarea.geometry.feasible import descend
from coarea.geometry.sparse import row_norms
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
        self._landscape = landscape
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

    def shortfall(self, component: Component, positions: np.ndarray) -> float:
        """At least how many nats less mass the region of these draws has than the component.

        The coordinates that keep the two apart are shifted over. What that gains shows through
        the noise of thousands of others, as for one equation among many that is on a poor root.
        """
        landscape, scale = self._landscape, component.metric.scale[: self._size]
        ours, theirs = component.positions[:, : self._size], positions[-4:, : self._size]
        is_apart = (theirs > ours.max(axis=0)).all(axis=0) | (theirs < ours.min(axis=0)).all(axis=0)
        shift = is_apart * (ours.mean(axis=0) - theirs.mean(axis=0))
        # A few draws may not show how wide their region is: it may reach all the way.
        room = np.log(
            np.maximum(np.abs(shift), landscape.gaussian.scale * is_apart).clip(scale) / scale
        )
        shifted = theirs + shift
        landed = descend(landscape.probe.linearise(landscape.rigid), shifted, scale, 20, 1e-9)
        conditioned = landscape.varying_rows(
            [not c.is_soft and c.measure != "surface" for c in landscape.density.constraints]
        )

        def log_masses(points: np.ndarray) -> np.ndarray:
            slopes = row_norms(landscape.probe.linearise(conditioned)(points)[1] * scale)
            return landscape.log_penalised(points, landscape.rigid) - np.log(slopes).sum(axis=1)

        gains = log_masses(landed.points) - log_masses(theirs) - room.sum()
        return float(gains.min()) if landed.feasible.all() and np.isfinite(gains).all() else 0.0

    def is_visited(self, component: Component, points: np.ndarray) -> bool:
        """Whether several stretches of a chain's draws, of any density, meet the component."""
        stretches = points[: len(points) // 8 * 8].reshape(-1, 8, points.shape[1])
        stretches = stretches[:: -(-len(stretches) // 500)]
        usual = np.full(stretches.shape[:2], np.median(component.log_densities))
        return bool(self(component, stretches, usual).sum() >= 4)
