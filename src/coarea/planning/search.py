"""Find the components and modes that dispersed starts lead to.

One pilot chain leads: it explores a region, and tunes itself to it. The others follow with that
tuning, each only until its draws overlap a known region or show that it has no mass to find. One
that stays apart leads in its turn. So a model with one component pays little for the search.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coarea.geometry.metric import Metric
from coarea.geometry.rank import involved_columns
from coarea.mcmc.adaptation import Phase, StepSize
from coarea.mcmc.chain import Chunk, State
from coarea.planning.components import Component, Mass, is_negligible, overlaps
from coarea.planning.pilots import Pilots, stacked
from coarea.planning.reduction import Reduction
from coarea.planning.ridges import ridges
from coarea.planning.starts import dispersed
from coarea.planning.symmetry import invariants

NEGLIGIBLE, UNPLACED = -1, -2
# The iterations of a follower's rounds, of which the last half or so is judged. It may lead after
# the second if it has come to rest, and must after the last.
_ROUNDS, _JUDGED = (12, 24, 48, 48, 48), 0.6
# This reaches the first window that is long enough for a metric with directions.
_WARMUP = 100
# The leader's draws and the followers each get about 5 ms of work, within these counts.
_DRAWS, _FOLLOWERS, _ROUTINE_WORK = (48, 160), (12, 32), 2e5
# The orientation of up to this many equations tells nested components apart, at a Jacobian a draw.
_MAX_ORIENTED = 8


@dataclass(frozen=True)
class Census:
    components: list[Component]
    """Those that may have mass, the heaviest first."""
    ends: np.ndarray
    """Where the pilot from each start has got to."""
    labels: np.ndarray
    """Of each start: the index of its component, `NEGLIGIBLE` or `UNPLACED`."""

    @property
    def is_complete(self) -> bool:
        return bool((self.labels != UNPLACED).all())

    @property
    def is_single(self) -> bool:
        return self.is_complete and len(self.components) == 1


class Search:
    """Call it under `numpy.errstate`, since pilots may start where numbers overflow."""

    def __init__(self, reduction: Reduction, may_drift: bool = False) -> None:
        """With `may_drift`, positions that differ along a level line count as the same."""
        self._reduction, self._landscape = reduction, reduction.starts.landscape
        size, scale = self._landscape.probe.size, reduction.starts.scale
        lines = ridges(reduction.starts) if may_drift else np.zeros((0, size))
        basis = np.linalg.qr((lines / scale).T)[0]
        self._drift = basis / scale[:, None], basis.T * scale
        iterations = _ROUTINE_WORK / reduction.work
        self._draws = int(np.clip(iterations, *_DRAWS))
        self._followers = int(np.clip(iterations / 12, *_FOLLOWERS))

    def first_starts(self) -> np.ndarray:
        """Those from `init`, and then an even share of the others."""
        starts = self._reduction.starts
        given, others = np.split(starts.points, [starts.n_given])
        return self._reduction.positions(np.vstack([given[: _FOLLOWERS[1]], self._share(others)]))

    def fresh_starts(self) -> np.ndarray:
        """They owe nothing to what has been found."""
        descent, usable = self._landscape.settle(
            dispersed(self._landscape), self._reduction.starts.scale
        )
        points = self._share(descent.points[usable])
        return self._reduction.positions(points) if len(points) else self.first_starts()

    def explore(
        self, pilots: Pilots, starts: np.ndarray, leaders: int, known: Census | None = None
    ) -> Census:
        """Place each start, as far as this many leaders and half of the budget allow."""
        found = list(known.components) if known else []
        states, count = stacked(starts, StepSize.first()), len(starts)
        labels, rounds, windows = np.full(count, UNPLACED), np.zeros(count, int), dict[int, Chunk]()
        bounds, rises = np.full(count, np.inf), np.zeros(count)
        merged = list(range(len(found)))
        while (pending := np.flatnonzero(labels == UNPLACED)).size:
            if found and not pilots.budget.has_left(0.5):
                break
            is_ripe = (rounds == len(_ROUNDS)) | ((rounds >= 2) & (rises == 0)) | (not found)
            if (ripe := pending[is_ripe[pending]]).size:
                if not (leaders := leaders - 1) >= 0:
                    break
                leader = max(ripe, key=lambda x: windows[x].stat("lp").mean() if found else -x)
                labels[leader] = self._lead(pilots, states.position[leader], found, merged)
                states.position[leader] = found[labels[leader]].positions[-1]
                judged, candidates = (
                    [x for x in pending if x in windows and x != leader],
                    [labels[leader]],
                )
            else:
                judged = list(pending[rounds[pending] == rounds[pending].min()])
                best = max(found, key=lambda x: x.mass.low)
                draws = self._follow(pilots, states, np.array(judged), rounds[judged[0]], best)
                windows |= {x: draws.take(i) for i, x in enumerate(judged)}
                rounds[judged] += 1
                rises[judged] = pilots.rise(draws)
                # One that is on its way up may have ten times as far to go.
                bounds[judged] = Mass.of(draws, best.metric, pilots.dimension).high
                bounds[judged] += 10 * rises[judged]
                candidates = list(set(merged))
            for index in candidates:
                self._place(pilots, found[index], index, {x: windows[x] for x in judged}, labels)
            labels[(labels == UNPLACED) & is_negligible(bounds, found)] = NEGLIGIBLE
        return _census(found, merged, states.position, labels, known)

    def resumed(self, pilots: Pilots, census: Census, most: int) -> Census:
        """With the starts that were left unplaced, until there are `most` components."""
        if census.is_complete:
            return census
        is_placed = census.labels != UNPLACED
        known = Census(census.components, census.ends[is_placed], census.labels[is_placed])
        rest = self.explore(pilots, census.ends[~is_placed], most - len(known.components), known)
        order = np.argsort(np.argsort(~is_placed, kind="stable"))
        return Census(rest.components, rest.ends[order], rest.labels[order])

    def is_among(self, pilots: Pilots, component: Component, points: np.ndarray) -> bool:
        """Whether a fair number of these positions lie within the range of a component's draws."""
        points = points[:: -(-len(points) // 4000)]
        usual = np.full((len(points), 2), np.median(component.log_densities))
        # A single draw often lies outside some range by chance, but not all of them do.
        return bool(
            self._overlaps(pilots, component, np.stack([points, points], axis=1), usual).sum() >= 8
        )

    @cached_property
    def shaping(self) -> np.ndarray:
        """Which of the model's coordinates the level set is curved or confined in; else all."""
        landscape = self._landscape
        rows = np.union1d(landscape.binding, self._reduction.target.lifted_rows)
        return involved_columns(landscape.survey.jacobians[:, rows]) | (not len(rows))

    def _share(self, points: np.ndarray) -> np.ndarray:
        count = min(self._followers, len(points))
        return points[np.linspace(0, len(points) - 1, count).astype(int)]

    def _lead(
        self, pilots: Pilots, position: np.ndarray, found: list[Component], merged: list[int]
    ) -> int:
        """Add the region around a position to `found`, and join those that it overlaps to it."""
        target, best = self._reduction.target, max(found, key=lambda x: x.mass.low, default=None)
        metric = (
            best.metric if best else Metric.of(self._reduction.scale, target.gram.takes_low_rank)
        )
        new = own = pilots.lead(position, metric, _WARMUP, self._draws)
        if best is None or own.mass.low > best.mass.low:
            pilots.budget.expect(own.steps)
        for index in sorted(set(merged)):
            if self._overlaps(pilots, found[index], own.positions[None], own.log_densities[None]):
                new = new.joined(found[index])
                merged[:] = [len(found) if x == index else x for x in merged]
        merged.append(len(found))
        found.append(new)
        return len(found) - 1

    def _follow(
        self, pilots: Pilots, states: State, which: np.ndarray, turn: int, best: Component
    ) -> Chunk:
        """Advance these followers by one round. Returns the draws that are judged."""
        (log_steps, ages), length = states.step_size, _ROUNDS[turn]
        if not turn:
            log_steps[which] = best.step_size.log_value
        some = State(states.position[which], StepSize(log_steps[which], ages[which]))
        draws = pilots.follow(some, best.metric, Phase.EARLY, length)
        states.position[which], (log_steps[which], _) = State.after(draws, ages[which])
        return draws.take(np.s_[:, -int(_JUDGED * length + 1) :])

    def _place(
        self,
        pilots: Pilots,
        component: Component,
        index: int,
        windows: dict[int, Chunk],
        labels: np.ndarray,
    ) -> None:
        for length in {len(x.stats) for x in windows.values()}:
            which = [
                x for x, y in windows.items() if len(y.stats) == length and labels[x] == UNPLACED
            ]
            if which:
                draws = Chunk(*map(np.stack, zip(*map(windows.get, which), strict=True)))
                meets = self._overlaps(pilots, component, draws.positions, draws.stat("lp"))
                labels[np.array(which)[meets]] = index

    def _overlaps(
        self, pilots: Pilots, component: Component, positions: np.ndarray, log_densities: np.ndarray
    ) -> np.ndarray:
        landscape, size = self._landscape, self._landscape.probe.size
        centre, scale = component.positions[:, :size].mean(axis=0), component.metric.scale[:size]
        curved = np.setdiff1d(landscape.binding, landscape.linear)
        curved = curved[: len(curved) * (len(curved) <= _MAX_ORIENTED)]

        def features(positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
            points = positions[..., :size].reshape(-1, size)
            offsets = points - centre
            slopes = np.asarray(landscape.probe.linearise(curved)(points)[1]) * scale
            # Whether each equation rises outwards: that alternates between nested shells.
            outwards = (slopes @ (offsets / scale)[..., None])[..., 0] / np.linalg.norm(
                slopes, axis=2
            )
            offsets -= offsets @ self._drift[0] @ self._drift[1]
            columns = [offsets, log_densities.reshape(-1, 1), np.nan_to_num(outwards)]
            if pilots.is_moving and pilots.moves.symmetries:
                # Images cover each other's ranges, so what they share must agree too.
                columns.append(invariants(pilots.moves.symmetries, points) / np.median(scale))
            return np.hstack(columns).reshape(*log_densities.shape, -1)

        reference = features(component.positions, component.log_densities)
        widths = np.append(scale, np.ones(reference.shape[1] - size))
        return overlaps(reference, features(positions, log_densities), widths, size)


def _census(
    found: list[Component],
    merged: list[int],
    ends: np.ndarray,
    labels: np.ndarray,
    known: Census | None,
) -> Census:
    """`merged` says which of the found regions each has become a part of."""
    if known:
        ends, labels = np.vstack([known.ends, ends]), np.append(known.labels, labels)
    kept = [x for x in set(merged) if not is_negligible(found[x].mass.high, found)]
    kept.sort(key=lambda x: -found[x].log_mass)
    renamed = [kept.index(x) if x in kept else NEGLIGIBLE for x in merged]
    return Census(
        [found[x] for x in kept], ends, np.array([*renamed, UNPLACED, NEGLIGIBLE])[labels]
    )
