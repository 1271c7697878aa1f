"""Where pilot chains start: all over the set at first, and then beside what has been found."""

import numpy as np

from coarea.planning.census import Census
from coarea.planning.components import NEGLIGIBLE_NATS, Component
from coarea.planning.reduction import Reduction
from coarea.planning.starts import dispersed

# A batch may have thousands of `init`s, of which this many get a pilot.
_MAX_GIVEN = 64
# In standard deviations. A normal has lost 18 nats this far out.
_APART = 6


class PilotStarts:
    """Batches of about `count` positions on the target's level set."""

    def __init__(self, reduction: Reduction, count: int) -> None:
        self._reduction, self._count = reduction, count
        self._landscape, self._scale = reduction.starts.landscape, reduction.starts.scale

    def first(self) -> np.ndarray:
        """Those from `init`, and then an even share of the others."""
        starts = self._reduction.starts
        given, others = np.split(starts.points, [starts.n_given])
        return self._reduction.positions(np.vstack([given[:_MAX_GIVEN], self._share(others)]))

    def fresh(self, census: Census) -> np.ndarray:
        """The highest of very many, dispersed ones, and the components with shuffled labels."""
        landscape, count = self._landscape, self._count // 2
        chosen = landscape.rng.integers(len(census.components), size=count)
        points = [
            landscape.highest(count),
            self._share(dispersed(landscape)),
            self._shuffled([census.components[x] for x in chosen]),
        ]
        descent, usable = landscape.settle(np.vstack(points), self._scale)
        return self._reduction.positions(descent.points[usable]) if usable.any() else self.first()

    def variants(self, census: Census, index: int = 0) -> np.ndarray:
        """A component with shuffled labels, or with one coordinate from a pilot elsewhere.

        Among many independent choices, any one combination may be negligible while each choice
        matters. Only variants that stay apart, and keep most of their density, are given.
        """
        landscape, component = self._landscape, census.components[index]
        size, none = landscape.probe.size, census.ends[:0]
        own = component.positions[-1, :size]
        grafts = self._grafts(component, census.ends[census.labels != index, :size])
        shuffled = self._shuffled([component] * (self._count // 2))
        shuffled = np.unique(shuffled[self._are_apart(component, shuffled).any(axis=1)], axis=0)
        if not len(shuffled) + len(grafts):
            return none
        # Where pilots were lost in other modes, there may be a higher one that none has come upon.
        is_rugged = bool(len(grafts))
        peaks = landscape.highest(4) if is_rugged and not index else grafts[:0]
        descent, usable = landscape.settle(np.vstack([shuffled, grafts, peaks, own]), self._scale)
        heights = landscape.log_penalised(descent.points, landscape.rigid)
        is_high = heights > heights[-1] - NEGLIGIBLE_NATS
        # A shuffle leaves a mixture's weights behind, which may cost any height. So there
        # the best few are tried all the same, and so are those peaks.
        is_high[np.argsort(-heights[: len(shuffled)])[: 3 * is_rugged]] = True
        is_high[-1 - len(peaks) :] = True
        usable &= is_high & self._are_apart(component, descent.points).any(axis=1)
        return self._reduction.positions(descent.points[usable]) if usable.any() else none

    def _are_apart(self, component: Component, points: np.ndarray) -> np.ndarray:
        """For each coordinate of each point, whether it lies far outside the component's draws."""
        draws = component.positions[:, : points.shape[1]]
        reach = _APART * draws.std(axis=0) + 1e-4 * self._scale
        return np.abs(points - draws.mean(axis=0)) > reach

    def _grafts(self, component: Component, others: np.ndarray) -> np.ndarray:
        """Copies of a draw, each with one coordinate in which one of the others is apart."""
        places = np.argwhere(self._are_apart(component, others))
        donors, columns = self._landscape.rng.permutation(places)[: self._count].T
        grafts = np.tile(component.positions[-1, : others.shape[1]], (len(donors), 1))
        grafts[np.arange(len(donors)), columns] = others[donors, columns]
        return grafts

    def _shuffled(self, components: list[Component]) -> np.ndarray:
        """A draw of each, in which parameters of one length are shuffled alike, as labels are."""
        layout, rows = self._landscape.density.layout, []
        for component in components:
            values = layout.unravel(component.positions[-1, : layout.size]).values()
            parts = [np.atleast_1d(x) for x in values]
            orders = {len(x): self._landscape.rng.permutation(len(x)) for x in parts}
            rows.append(np.hstack([x[orders[len(x)]].ravel() for x in parts]))
        return np.array(rows)

    def _share(self, points: np.ndarray) -> np.ndarray:
        count = min(self._count, len(points))
        return points[np.linspace(0, len(points) - 1, count).astype(int)]
