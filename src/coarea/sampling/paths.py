"""Decide which points of a model are connected, by the kind of walk that suits it."""

from functools import partial

import numpy as np

from coarea.geometry.connectivity import connect
from coarea.geometry.feasible import descend
from coarea.geometry.rank import involved_columns
from coarea.geometry.singular import degenerate_row
from coarea.geometry.windows import Windows
from coarea.mcmc.atlas import MAX_CURVED_DIMENSION
from coarea.reduction.starts import Starts

# A chain rarely crosses a valley of the density that is this many nats deep.
_VALLEY = 2.5


class Paths:
    """A valley that chains rarely cross divides points like a gap."""

    def __init__(self, starts: Starts) -> None:
        landscape, self._scale = starts.landscape, starts.scale
        rows, density = _followed_rows(starts), landscape.density
        self._linearise = landscape.probe.linearise(rows)
        self.height = partial(landscape.log_penalised, ignored=rows)

        is_tall = len(landscape.soft) > landscape.probe.size
        self.is_ridge = is_tall and len(rows) == len(landscape.rigid)
        """Whether soft rows outnumber the coordinates, and have no level set to walk along."""
        shaping = np.union1d(landscape.rigid, landscape.soft) if is_tall else landscape.binding
        self.involved = np.flatnonzero(involved_columns(landscape.survey.jacobians[:, shaping]))
        self.is_small = len(self.involved) - len(rows) <= MAX_CURVED_DIMENSION
        # In many dimensions a straight walk meets valleys that a chain would go round.
        self._valley = _VALLEY + np.sqrt(landscape.probe.size) if self.is_small else np.inf

        self._windows = None
        if landscape.probe.is_sparse and len(rows):
            is_curved = ~np.isin(rows, landscape.linear)
            kinds = (is_curved & np.isin(rows, density.rows_of(c)) for c in density.constraints)
            places = [np.flatnonzero(kind) for kind in kinds if kind.any()]
            self._windows = Windows(self._linearise, places, self._scale)

    def connect(
        self, points: np.ndarray, groups: np.ndarray | None = None, only_gaps: bool = False
    ) -> np.ndarray:
        """For each point, the index of one point that stands for all those connected to it."""
        landed = descend(self._linearise, points, self._scale)
        points = np.where(landed.feasible[:, None], landed.points, points)
        if self._windows:
            return self._windows.connect(points, groups)
        valley = np.inf if only_gaps else self._valley
        return connect(self._linearise, self.height, points, self._scale, valley, groups)

    def screen(self, points: np.ndarray) -> np.ndarray | None:
        """See `Windows.screen`. A set that is not sparse keeps all its points."""
        return (
            self._windows.screen(points, self.height) if self._windows else np.arange(len(points))
        )


def _followed_rows(starts: Starts) -> np.ndarray:
    """Tight rows count as rigid if they have a proper level set to be near."""
    landscape = starts.landscape
    if not len(landscape.tight):
        return landscape.rigid
    rows = landscape.probe.linearise(landscape.binding)
    met = starts.points[descend(rows, starts.points, starts.scale, 0).feasible]
    is_proper = len(met) and degenerate_row(rows, met, starts.scale, landscape.rng) is None
    return landscape.binding if is_proper else landscape.rigid
