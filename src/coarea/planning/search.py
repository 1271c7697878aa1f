"""Find the components and modes that dispersed starts lead to.

One pilot chain leads: it explores a region, and tunes itself to it. The others follow with that
tuning, each only until its draws overlap a known region or show that it has no mass to find. One
that stays apart leads in its turn. So a model with one component pays little for the search.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import Phase, StepSize
from coarea.mcmc.chain import Chunk, State
from coarea.planning.census import NEGLIGIBLE, UNPLACED, Census
from coarea.planning.components import NEGLIGIBLE_NATS, Component, Mass, is_negligible
from coarea.planning.overlap import Overlap
from coarea.planning.pilot_starts import PilotStarts
from coarea.planning.pilots import Pilots
from coarea.planning.reduction import Reduction

# The iterations of a follower's rounds, of which the last half or so is judged. It may lead after
# the second if it has come to rest, and must after the last.
_ROUNDS, _JUDGED = (12, 24, 48, 48, 48), 0.6
# This reaches the first window that is long enough for a metric with directions.
_WARMUP = 100
# Up to this many components are compared in pairs.
_MAX_COMPARED = 4
# The leader's draws and the followers each get about 5 ms of work, within these counts.
_DRAWS, _FOLLOWERS, _ROUTINE_WORK = (48, 160), (12, 32), 2e5


@dataclass(eq=False)
class _Pilot:
    position: np.ndarray
    label: int = UNPLACED
    rounds: int = 0
    window: Chunk | None = None
    """The draws of its last round that are judged."""
    rise: float = 0.0
    bound: float = np.inf
    """On the log mass of the region that it is heading for."""

    @property
    def is_ripe(self) -> bool:
        return self.rounds == len(_ROUNDS) or (self.rounds >= 2 and not self.rise)

    @property
    def height(self) -> float:
        return float(self.window.stat("lp").mean()) if self.window else -np.inf


class Search:
    """Call it under `numpy.errstate`, since pilots may start where numbers overflow."""

    def __init__(self, reduction: Reduction, may_drift: bool = False) -> None:
        self.reduction, self.overlap = reduction, Overlap(reduction, may_drift)
        iterations = _ROUTINE_WORK / reduction.work
        self.draws = int(np.clip(iterations, *_DRAWS))
        self.starts = PilotStarts(reduction, int(np.clip(iterations / 12, *_FOLLOWERS)))

    def explore(
        self,
        pilots: Pilots,
        starts: np.ndarray,
        leaders: int,
        known: Census | None = None,
        reserve: float = 0.3,
    ) -> Census:
        """Place these starts and any left unplaced, as far as so many leaders and the budget go.

        Once there are several components, this share of the budget is left for the moves.
        """
        flock = [_Pilot(*x) for x in zip(known.ends, known.labels, strict=True)] if known else []
        round_up = _RoundUp(self, pilots, flock + [_Pilot(x) for x in starts], known)
        if not known:
            round_up.lead(round_up.pending[0])
        while (pending := round_up.pending) and pilots.budget.has_left(reserve * round_up.is_split):
            if not (ripe := [x for x in pending if x.is_ripe]):
                least = min(x.rounds for x in pending)
                round_up.follow([x for x in pending if x.rounds == least])
            elif round_up.n_leaders < leaders:
                round_up.lead(max(ripe, key=lambda x: x.height))
            else:
                break
        return round_up.census()


class _RoundUp:
    """The state of one exploration."""

    def __init__(
        self, search: Search, pilots: Pilots, flock: list[_Pilot], known: Census | None
    ) -> None:
        self._search, self._pilots, self._flock = search, pilots, flock
        self.n_leaders = 0
        self._found = dict(enumerate(known.components if known else ()))
        self._symmetries = pilots.moves.symmetries if pilots.is_moving else None

    @property
    def pending(self) -> list[_Pilot]:
        return [x for x in self._flock if x.label == UNPLACED]

    @property
    def is_split(self) -> bool:
        """Whether more than one of the regions that were explored may have mass."""
        return len(self._with_mass) > 1

    @property
    def _with_mass(self) -> list[int]:
        found = list(self._found.values())
        return [x for x, y in self._found.items() if not is_negligible(y.mass.high, found)]

    def lead(self, leader: _Pilot) -> None:
        """Explore the region around a pilot, and join those that it overlaps to it."""
        reduction, best, rest = self._search.reduction, self._best, leader.window
        if (
            best
            and rest
            and not leader.rise
            and self._search.overlap.shortfall(best, rest.positions) > NEGLIGIBLE_NATS
        ):
            leader.label = NEGLIGIBLE
            return
        metric = (
            best.metric
            if best
            else Metric.of(reduction.scale, reduction.target.gram.takes_low_rank)
        )
        self.n_leaders += 1
        new = own = self._pilots.lead(leader.position, metric, _WARMUP, self._search.draws)
        if best is None or own.mass.low > best.mass.low:
            self._pilots.budget.expect(own.steps)
        had_mass = not (leader.rise or is_negligible(np.array(leader.bound), [own]))
        if rest and had_mass and not self._meet(own, [rest]).all():
            # It has crossed a bottleneck in its warm-up, and the place that it left is evidence.
            new = own._replace(positions=rest.positions, log_densities=rest.stat("lp")).joined(own)

        leader.position, leader.label = own.positions[-1], max(self._found, default=-1) + 1
        for label, other in list(self._found.items()):
            if self._search.overlap(
                other, own.positions[None], own.log_densities[None], self._symmetries
            ):
                new = new.joined(self._found.pop(label))
                for pilot in self._flock:
                    pilot.label = leader.label if pilot.label == label else pilot.label
        self._found[leader.label] = new
        self._place([x for x in self.pending if x.window], [leader.label])

    def follow(self, some: list[_Pilot]) -> None:
        """Advance pilots that have had equally many rounds by one more."""
        best, length = self._best, _ROUNDS[some[0].rounds]
        assert best is not None
        usual = best.step_size.log_value
        steps = [np.log(x.window.stat("step_size")[-1]) if x.window else usual for x in some]
        states = State(
            np.array([x.position for x in some]), StepSize(np.array(steps), np.zeros(len(some)))
        )
        draws = self._pilots.follow(states, best.metric, Phase.EARLY, length)
        draws = draws.take(np.s_[:, -int(_JUDGED * length + 1) :])
        rises, mass = self._pilots.rise(draws), Mass.of(draws, best.metric, self._pilots.dimension)
        for index, pilot in enumerate(some):
            pilot.window, pilot.rise, pilot.rounds = (
                draws.take(index),
                rises[index],
                pilot.rounds + 1,
            )
            # One that is on its way up may have ten times as far to go.
            pilot.position, pilot.bound = (
                pilot.window.positions[-1],
                mass.high[index] + 10 * pilot.rise,
            )
        self._place(some, list(self._found))

    def census(self) -> Census:
        kept, shortfall = self._with_mass, self._search.overlap.shortfall
        for label in list(kept) if len(kept) <= _MAX_COMPARED else ():
            others = (self._found[x] for x in kept if x != label)
            if any(shortfall(x, self._found[label].positions) > NEGLIGIBLE_NATS for x in others):
                kept.remove(label)
        kept.sort(key=lambda x: -self._found[x].log_mass)
        renamed = {UNPLACED: UNPLACED} | {label: index for index, label in enumerate(kept)}
        labels = np.array([renamed.get(x.label, NEGLIGIBLE) for x in self._flock])
        return Census(
            [self._found[x] for x in kept], np.array([x.position for x in self._flock]), labels
        )

    @property
    def _best(self) -> Component | None:
        return max(self._found.values(), key=lambda x: float(x.mass.low), default=None)

    def _place(self, some: list[_Pilot], labels: list[int]) -> None:
        for label in labels:
            unplaced = sorted((x for x in some if x.label == UNPLACED), key=lambda x: x.rounds)
            for alike in (list(x) for _, x in groupby(unplaced, lambda x: x.rounds)):
                meets = self._meet(self._found[label], [x.window for x in alike if x.window])
                for index in np.flatnonzero(meets):
                    alike[index].label = label
        pending, found = self.pending, list(self._found.values())
        for index in np.flatnonzero(is_negligible(np.array([x.bound for x in pending]), found)):
            pending[index].label = NEGLIGIBLE

    def _meet(self, component: Component, windows: list[Chunk]) -> np.ndarray:
        draws = Chunk(*map(np.stack, zip(*windows, strict=True)))
        return self._search.overlap(component, draws.positions, draws.stat("lp"), self._symmetries)
