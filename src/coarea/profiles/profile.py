"""Thermodynamic integration on a grid that is refined where the mean force needs it.

An edge on which the quadrature does not converge, or across which the level set gains or loses a
component, holds a critical value. It is cut, and the profile falls into segments, each known up to
a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from coarea.errors import CoareaError, InfeasibleError
from coarea.profiles.levels import Level, Levels, Result
from coarea.profiles.plain import BATCHES, perturbed, standard_error, with_disagreement
from coarea.profiles.quadrature import Axes, Edges, integrate, potential
from coarea.profiles.table import Table, points_of

# By dimension: lines along each axis that get a search of their own, and nodes that may be added.
_SEARCHED, _MAX_ADDED = {1: 9, 2: 3}, {1: 100, 2: 250}
_LEAST_LINES = 7
# In nats for one edge: an error that is worth another node, and one that cannot be let stand.
_FINE, _BROKEN = {1: 1e-3, 2: 4e-3}, 0.02
# Of an edge, as a share of the first grid's. Levels with several components are dear.
_SHORTEST, _SHORTEST_IF_DEAR, _SHORTEST_IF_ASKED = 2.0**-6, 2.0**-4, 2.0**-14

Warp = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Maps points of the grid to values of the quantity, its Jacobians, and ∇ log abs det of those."""
Importance = Callable[[np.ndarray], np.ndarray]
"""Maps points to how much an error matters there, from 0 to 1."""


@dataclass(frozen=True)
class Profile:
    """Values have the columns of `perturbed`."""

    axes: Axes
    energies: np.ndarray
    """(nodes, columns). Where a level failed, it continues those around it."""
    forces: np.ndarray
    """(nodes, k, columns)."""
    segments: np.ndarray
    """Of each node."""
    cells: np.ndarray
    """The segment of each cell of the grid, or -1 if one of its edges is cut."""
    results: list[Result]
    cuts: np.ndarray
    """The middle of each edge that holds a critical value."""

    @property
    def table(self) -> Table:
        return Table.of(self.axes, self.energies, self.forces)

    @property
    def best(self) -> Table:
        return Table.of(self.axes, self.energies[:, 0], self.forces[..., 0])

    @property
    def is_beyond(self) -> np.ndarray:
        """At which nodes the quantity cannot be."""
        return np.array([isinstance(x, InfeasibleError) for x in self.results])

    @property
    def critical(self) -> np.ndarray:
        """About where the critical values are: in cut edges, and at nodes that failed."""
        is_singular = [not isinstance(x, Level | InfeasibleError) for x in self.results]
        return np.unique(np.vstack([self.cuts, points_of(self.axes)[is_singular]]), axis=0)

    def segment_at(self, points: np.ndarray) -> np.ndarray:
        """-1 outside the whole cells."""
        places = [np.searchsorted(x, at) for x, at in zip(self.axes, points.T, strict=True)]
        return np.pad(self.cells, 1, constant_values=-1)[tuple(places)]

    def shifted(self, offsets: np.ndarray) -> "Profile":
        """By (segments, columns)."""
        return replace(self, energies=self.energies + offsets[self.segments])

    def levelled(self) -> "Profile":
        """With nodes whose energy is not finite set level with their neighbours."""
        is_lost = ~np.isfinite(self.energies).all(axis=1)
        known = np.where(is_lost[:, None], 0.0, self.energies)
        groups = np.where(is_lost, np.cumsum(is_lost), 0)
        return replace(self, energies=_joined(known, groups, Edges.of(self.axes)))


class Survey:
    def __init__(
        self,
        levels: Levels,
        axes: Axes,
        warp: Warp | None = None,
        importance: Importance | None = None,
    ) -> None:
        """Without `importance`, the given nodes matter and the rest is only the way there."""
        self._levels, self._warp, self._importance, self._asked = levels, warp, importance, axes
        self._results: dict[tuple[float, ...], Result] = {}
        self._forces: dict[tuple[float, ...], np.ndarray] = {}
        self._axes = tuple(map(_filled, axes))
        self._first = self._axes
        self._most = len(points_of(self._axes)) + _MAX_ADDED[len(axes)]

    def profile(self) -> Profile:
        lines = _SEARCHED[len(self._axes)]
        searched = [np.unique(x[np.linspace(0, len(x) - 1, lines).astype(int)]) for x in self._axes]
        self._visit(points_of(tuple(searched)), afresh=True)
        while True:
            points = points_of(self._axes)
            self._visit(points)
            profile, wanted = self._integrate(points)
            if not self._add(wanted):
                return profile

    def extended(self, lows: np.ndarray, highs: np.ndarray) -> Profile:
        """With the grid reaching at least this far."""
        axes = [
            np.unique(
                [
                    *np.linspace(min(low, x[0]), x[0], 4),
                    *x,
                    *np.linspace(x[-1], max(high, x[-1]), 4),
                ]
            )
            for x, low, high in zip(self._axes, lows, highs, strict=True)
        ]
        self._first = tuple(
            np.union1d(first, np.setdiff1d(new, old))
            for first, old, new in zip(self._first, self._axes, axes, strict=True)
        )
        self._axes = tuple(axes)
        self._most = len(points_of(self._axes)) + _MAX_ADDED[len(axes)]
        return self.profile()

    def _visit(self, points: np.ndarray, afresh: bool = False) -> None:
        points = points[[tuple(x) not in self._results for x in points]]
        if not len(points):
            return
        k = points.shape[1]
        values, slopes, bends = points, np.tile(np.eye(k), (len(points), 1, 1)), 0 * points
        if self._warp:
            values, slopes, bends = self._warp(points)
        neighbours = [None] * len(points) if afresh else self._neighbours(points)
        results = self._levels.sample(values, neighbours)
        for point, result, slope, bend in zip(points, results, slopes, bends, strict=True):
            self._results[tuple(point)] = result
            if isinstance(result, Level):
                self._forces[tuple(point)] = result.forces @ slope - bend

    def _neighbours(self, points: np.ndarray) -> list[Level | None]:
        """Of the levels around, the one with most components, or else the nearest."""
        known = {x: level for x, level in self._results.items() if isinstance(level, Level)}
        if not known:
            return [None] * len(points)
        levels = list(known.values())
        here, there = self._ranks(points), self._ranks(np.array(list(known)))
        around = np.argsort(np.linalg.norm(here[:, None] - there, axis=2), axis=1, kind="stable")
        return [
            max((levels[x] for x in row), key=lambda level: (level.has_jumps, level.components[1]))
            for row in around[:, : 2 ** points.shape[1]]
        ]

    def _ranks(self, points: np.ndarray) -> np.ndarray:
        """Coordinates in which the first grid has unit spacing."""
        pairs = zip(points.T, self._first, strict=True)
        return np.stack([np.interp(at, x, np.arange(len(x))) for at, x in pairs], axis=1)

    def _integrate(self, points: np.ndarray) -> tuple[Profile, list[tuple[int, float]]]:
        """Also the lines that it wants added, the most useful first."""
        results = [self._results[tuple(x)] for x in points]
        is_met = np.array([isinstance(x, Level) for x in results])
        if not is_met.any():
            failures = [x for x in results if isinstance(x, CoareaError)]
            raise next((x for x in failures if not isinstance(x, InfeasibleError)), failures[0])
        missing = np.zeros((BATCHES, points.shape[1]))
        batches = np.stack([self._forces.get(tuple(x), missing) for x in points], axis=1)
        forces = perturbed(with_disagreement(batches))

        edges = Edges.of(self._axes)
        middles = points[edges.ends].mean(axis=1)
        components = np.array([x.components if isinstance(x, Level) else (0, 0) for x in results])
        least, seen = np.moveaxis(components[edges.ends], 2, 0)
        is_whole, is_limit = is_met[edges.ends].all(axis=1), np.ptp(1 * is_met[edges.ends], 1) > 0
        is_open = is_whole & (least <= seen[:, ::-1]).all(axis=1)
        weight = np.ones(len(middles)) if self._importance is None else self._importance(middles)
        while True:
            rises, errors, sags = integrate(self._axes, edges, forces, is_open)
            # Errors in far tails are kept in bounds too, since data may lead there.
            faults = errors * np.maximum(weight, 0.03)
            if faults.max() < _BROKEN:
                break
            is_open[np.argmax(faults)] = False
        is_cut = is_whole & ~is_open
        needs = np.where(faults > 0.3 * standard_error(rises), faults, 0) + is_cut
        rises[:, -1] += errors
        energies, segments = _heights(len(points), edges, rises, is_open)
        if self._importance is None:  # Between the nodes, only the mass is wanted.
            lows = energies[edges.ends, 0].min(axis=1)
            needs += sags * np.maximum(np.exp(lows.min() - lows), sags >= 1)
        else:
            needs += sags * np.maximum(weight, 0.03)
            needs += is_limit * weight * np.ptp(self._ranks(points)[edges.ends], axis=1).sum(axis=1)
        has_jumps = np.array([isinstance(x, Level) and x.has_jumps for x in results])
        is_dear = has_jumps[edges.ends].any(axis=1)
        needs *= self._can_halve(points, edges, is_dear) * np.where(is_dear, 0.1, 1.0)
        noise = np.median(standard_error(energies[is_met] - energies[is_met].mean(axis=0)))
        tolerance = np.clip(0.3 * noise, _FINE[len(self._axes)], _BROKEN / 4)
        order = np.argsort(-needs)[: np.sum(needs > tolerance)]
        wanted = list(dict.fromkeys((edges.axis[x], middles[x, edges.axis[x]]) for x in order))

        cells = _cells(self._axes, edges, is_open, segments)
        profile = Profile(self._axes, energies, forces, segments, cells, results, middles[is_cut])
        return profile, wanted

    def _can_halve(self, points: np.ndarray, edges: Edges, is_dear: np.ndarray) -> np.ndarray:
        """Close to a node that was asked for, edges may shrink with their distance from it."""
        ranks = self._ranks(points)[edges.ends]
        shortest = np.where(is_dear, _SHORTEST_IF_DEAR, _SHORTEST)
        if self._importance is None:
            asked = KDTree(self._ranks(points_of(self._asked)))
            distances = asked.query(ranks)[0].min(axis=1)
            shortest = np.clip(distances / 2, _SHORTEST_IF_ASKED, shortest)
        return np.ptp(ranks, axis=1).sum(axis=1) > 1.5 * shortest

    def _add(self, lines: list[tuple[int, float]]) -> bool:
        axes, before = list(self._axes), self._axes
        for axis, place in lines:
            axes[axis] = np.union1d(axes[axis], place)
            if np.prod([len(x) for x in axes]) > self._most:
                break
            self._axes = tuple(axes)
        return self._axes is not before


def _filled(places: np.ndarray) -> np.ndarray:
    while len(places) < _LEAST_LINES:
        widest = np.argmax(np.diff(places))
        places = np.union1d(places, places[widest : widest + 2].mean())
    return places


def _heights(
    count: int, edges: Edges, rises: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By least squares within segments, which are then set level with each other."""
    variances = standard_error(rises[is_open]) ** 2
    floor = 1e-3 * variances.mean() + 1e-300 if is_open.any() else 1.0
    weights = floor / np.maximum(variances, floor)
    energies, segments = potential(count, edges.ends[is_open], rises[is_open], weights)
    return _joined(energies, segments, edges), segments


def _joined(energies: np.ndarray, segments: np.ndarray, edges: Edges) -> np.ndarray:
    between = edges.ends[np.ptp(segments[edges.ends], axis=1) > 0]
    steps = energies[between[:, 0]] - energies[between[:, 1]]
    offsets, _ = potential(segments.max() + 1, segments[between], steps, np.ones(len(between)))
    return energies + offsets[segments]


def _cells(axes: Axes, edges: Edges, is_open: np.ndarray, segments: np.ndarray) -> np.ndarray:
    shape = tuple(map(len, axes))
    cells = np.pad(segments.reshape(shape)[(slice(-1),) * len(axes)], 1)
    for axis, node in zip(edges.axis[~is_open], edges.ends[~is_open, 0], strict=True):
        corner = np.unravel_index(node, shape)
        sides = [(x + 1,) if i == axis else (x, x + 1) for i, x in enumerate(corner)]
        for cell in product(*sides):
            cells[cell] = -1
    return cells[(slice(1, -1),) * len(axes)]
