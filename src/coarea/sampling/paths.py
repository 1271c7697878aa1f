"""Decide which points of a model are connected, by the kind of walk that suits it."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from coarea.errors import ModelError
from coarea.geometry.connectivity import connect
from coarea.geometry.feasible import descend
from coarea.geometry.rank import involved_columns
from coarea.geometry.singular import degenerate_row
from coarea.geometry.windows import MAX_SPLITS, Windows, combinations
from coarea.mcmc.atlas import MAX_CURVED_DIMENSION
from coarea.planning.starts import Starts

MAX_PIECES = 64
# A chain rarely crosses a valley of the density that is this many nats deep.
_VALLEY = 2.5


class Paths:
    """A valley that chains rarely cross divides points like a gap."""

    def __init__(self, starts: Starts) -> None:
        landscape, self._scale = starts.landscape, starts.scale
        rows, density = _followed_rows(starts), landscape.density
        self._landscape, self._rows, probe = landscape, rows, landscape.probe
        self._linearise = landscape.probe.linearise(rows)
        self.height = partial(landscape.log_penalised, ignored=rows)

        is_tall = len(landscape.soft) > landscape.probe.size
        self.is_ridge = is_tall and len(rows) == len(landscape.rigid)
        """Whether soft rows outnumber the coordinates, and have no level set to walk along."""
        shaping = np.union1d(landscape.rigid, landscape.soft) if is_tall else landscape.binding
        self.involved = np.flatnonzero(involved_columns(landscape.survey.jacobians[:, shaping]))
        valley, dimension = _VALLEY + np.sqrt(probe.size), len(self.involved) - len(rows)
        self.is_small = dimension <= MAX_CURVED_DIMENSION and not self._is_crowded(starts, valley)
        # In many dimensions a straight walk meets valleys that a chain would go round.
        self._valley = valley if self.is_small else np.inf

        self._windows = None
        if (is_curved := ~np.isin(rows, landscape.linear)).any() and probe.has_sparse_pattern:
            kinds = (is_curved & np.isin(rows, density.rows_of(c)) for c in density.constraints)
            places = [np.flatnonzero(kind) for kind in kinds if kind.any()]
            pattern = probe.pattern[rows]  # type: ignore[index]
            self._windows = Windows(self._linearise, pattern, places, self._scale)

    def _is_crowded(self, starts: Starts, valley: float) -> bool:
        """Whether the other coordinates make valleys too, as the particles of a solvent do."""
        if not 0 < len(self.involved) < self._landscape.probe.size - MAX_CURVED_DIMENSION:
            return False
        points = starts.points[:32]
        change = np.roll(points, 1, axis=0) - points
        change[:, self.involved] = 0
        start, middle, end = (self.height(points + share * change) for share in (0, 0.5, 1))
        return bool(np.mean(middle < np.minimum(start, end) - valley) > 0.1)

    def connect(
        self, points: np.ndarray, groups: np.ndarray | None = None, only_gaps: bool = False
    ) -> np.ndarray:
        """For each point, the index of one point that stands for all those connected to it."""
        landed = descend(self._linearise, points, self._scale)
        points = np.where(landed.feasible[:, None], landed.points, points)
        if self._landscape.probe.is_sparse and len(self._rows):
            if self._windows is None:  # The set is linear, and so in one piece.
                return np.zeros(len(points), int)
            return self._windows.connect(points, groups)
        valley = np.inf if only_gaps else self._valley
        return connect(self._linearise, self.height, points, self._scale, valley, groups)

    def screen(self, starts: Starts) -> Starts:
        """Drop the starts that lie on a root with no mass, and add those for unseen pieces."""
        if self._windows is None:
            return starts
        kept, splits = self._windows.screen(starts.points, self.height)
        if len(splits) > MAX_SPLITS or prod(len(set(x.sides)) for x in splits) > MAX_PIECES:
            labels = (self._landscape.density.row_label(self._rows[x.row]) for x in splits[:4])
            raise ModelError(
                f"The level set of {', '.join(map(repr, labels))} and others falls apart, or has a "
                f"corner, in each of them. That makes over {MAX_PIECES} pieces, whose weights "
                "cannot be found. Choose the solutions you mean with bounds, or smooth the corners."
            )
        points = starts.points[kept]
        if len(splits) > 1:
            descent, usable = self._landscape.settle(combinations(points, splits), self._scale)
            points = np.vstack([points, descent.points[usable]])
        return replace(starts, points=points, n_given=int(np.sum(kept < starts.n_given)))


def _followed_rows(starts: Starts) -> np.ndarray:
    """Tight rows count as rigid if they have a proper level set to be near."""
    landscape = starts.landscape
    if not len(landscape.tight):
        return landscape.rigid
    rows = landscape.probe.linearise(landscape.binding)
    met = starts.points[descend(rows, starts.points, starts.scale, 0).feasible]
    is_proper = len(met) and degenerate_row(rows, met, starts.scale, landscape.rng) is None
    return landscape.binding if is_proper else landscape.rigid
