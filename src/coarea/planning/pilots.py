"""Short runs of the sampler before warm-up, within a budget that is counted in gradients."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

import numpy as np

from coarea.compilation import cores
from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import Phase, StepSize, warm_up
from coarea.mcmc.chain import MAX_HALVINGS, Chain, Chunk, Kernel, Settings, State
from coarea.mcmc.moves import Moves
from coarea.mcmc.rattle import Outcome
from coarea.planning.components import Component, Mass, far_apart
from coarea.progress import Report, silent

USUAL_RUN = 8000
"""The iterations of a run with the defaults. A longer one gets the same search, and plan."""
# Two seconds of work, in numbers computed.
_SMALL_RUN = 6e8
# Trajectories of 255 steps show a region well enough, in a metric that may not fit it yet.
_DEPTH = 8
# Pilots run side by side in this many groups, whatever the cores, so that seeds repeat.
_GROUPS = 2
# No step is short enough for a corner or a wall, and eight halvings would spend 500 steps on each.
HALVINGS_AT_CORNERS = 2


class Budget:
    """As many gradients as the run itself will take, or as two seconds allow."""

    def __init__(self, iterations: int, work: float, report: Report = silent) -> None:
        """The run has this many iterations in all, and a step computes `work` numbers."""
        self._iterations, self._report = min(iterations, USUAL_RUN), report
        self._least, self.spent, self._steps = _SMALL_RUN / work, 0, 30.0

    @property
    def limit(self) -> float:
        return max(self._least, self._iterations * self._steps)

    @property
    def iterations(self) -> float:
        """About how many trajectories it pays for."""
        return self.limit / self._steps

    def expect(self, steps: float) -> None:
        """Take this as the length of the run's trajectories, in place of a usual one."""
        self._steps = steps + 1

    def has_left(self, share: float = 0.0) -> bool:
        return self.spent < (1 - share) * self.limit

    def spend(self, draws: Chunk) -> None:
        self.spent += int((draws.stat("n_steps") + 1).sum())
        self._report("Searching", self.spent, max(self.limit, self.spent))


class Pilots:
    """Pilot chains on one target. They are the run's own chains, with shorter trajectories."""

    def __init__(
        self,
        target: Any,
        size: int,
        moves: Moves,
        seed: np.random.SeedSequence,
        budget: Budget,
        max_halvings: int = MAX_HALVINGS,
    ) -> None:
        self._target, self._seed, self.budget, self.moves = target, seed, budget, moves
        self.settings = Settings.usual(target, max_depth=_DEPTH)._replace(max_halvings=max_halvings)
        # Until `with_moves`, the draws show where chains get by their trajectories alone.
        self.settings, self.is_moving = self.settings._replace(moves_from=len(Phase)), False
        self._kernel = Kernel(target, size, self.settings, moves)
        self.dimension = size - target.rank

    @property
    def has_corners(self) -> bool:
        """Whether their trajectories have often ended on one."""
        return bool(self.settings.max_halvings < MAX_HALVINGS)

    def with_moves(self, moves: Moves) -> "Pilots":
        other = copy(self)
        other.settings = self.settings._replace(moves_from=Phase.STEP_SIZE.value)
        other._kernel = Kernel(self._target, self._kernel.size, other.settings, moves)
        other.moves, other.is_moving = moves, True
        return other

    def lead(self, position: np.ndarray, metric: Metric, warmup: int, draws: int) -> Component:
        """Explore the region around a position, with a tuning of its own."""
        chain = Chain(self._kernel, position, metric.scale, self._seed.spawn(1)[0])
        chain.metric = metric

        def run(chunks: Iterable[Chunk]) -> Chunk:
            self.budget.spend(done := Chunk.join(chunks))
            if self._meets_corners(done.take(np.s_[len(done.stats) // 3 :])):
                self.settings = self.settings._replace(max_halvings=HALVINGS_AT_CORNERS)
                chain.kernel = self._kernel = self._kernel.with_settings(self.settings)
            return done

        # A chain that is still on its way to the mass starts its warm-up again.
        for _ in range(4):
            run(warm_up(chain, warmup))
            chunk = run(chain.advance(draws))
            if not (self.rise(chunk) and self.budget.has_left(0.5)):
                break
        tuning = chain.metric, StepSize(np.asarray(chain.state.step_size.log_value), np.zeros(()))
        mass = Mass.of(chunk, chain.metric, self.dimension)
        steps = float(chunk.stat("n_steps").mean())
        return Component(chunk.positions, chunk.stat("lp"), *tuning, steps, mass)

    def follow(self, states: State, metric: Metric, phase: Phase, length: int) -> Chunk:
        """Run many pilots with one metric, as (pilots, length, ...)."""
        kernel = self._kernel
        if self.is_moving:
            kernel = kernel.with_settings(self.settings._replace(moves_from=phase.value))

        def run(rows: np.ndarray, seed: np.random.SeedSequence) -> Chunk:
            some = State(states.position[rows], StepSize(*(x[rows] for x in states.step_size)))
            return kernel.several(metric, some, phase, length, np.random.default_rng(seed))

        count = len(states.position)
        groups = np.array_split(np.arange(count), min(count, _GROUPS))
        draws = Chunk.join(_side_by_side(run, groups, self._seed.spawn(len(groups))))
        self.budget.spend(draws)
        return draws

    def draw(self, components: list[Component], chains: int, length: int) -> list[Chunk]:
        """From all over each component, with its own tuning."""

        def run(component: Component, seed: np.random.SeedSequence) -> Chunk:
            rng = np.random.default_rng(seed)
            starts = far_apart(component.positions / component.metric.scale, chains)
            states = stacked(component.positions[starts], component.step_size)
            # Moves may lead to where the step must be shorter.
            return self._kernel.several(component.metric, states, Phase.STEP_SIZE, length, rng)

        chunks = list(_side_by_side(run, components, self._seed.spawn(len(components))))
        for chunk in chunks:
            self.budget.spend(chunk)
        return chunks

    def rise(self, draws: Chunk) -> np.ndarray:
        """How far each chain's energy fell between its halves; 0 if that may be chance."""
        early, late = np.array_split(draws.stat("energy"), 2, axis=-1)
        fall = early.mean(axis=-1) - late.mean(axis=-1)
        return np.where(fall > 2 * np.sqrt(1 + self.dimension), fall, 0.0)

    def _meets_corners(self, draws: Chunk) -> bool:
        """Whether trajectories often end on a step that misses the set however it is halved."""
        is_finest = draws.stat("step_halvings") == self.settings.max_halvings
        is_lost = is_finest & (draws.stat("outcome") != Outcome.OK)
        return bool(is_lost.sum() > max(0.03 * len(is_lost), 2))


def stacked(positions: np.ndarray, step_size: StepSize) -> State:
    """The states of pilots that start at these positions with one step size."""
    count = len(positions)
    return State(positions.copy(), StepSize(np.full(count, step_size.log_value), np.zeros(count)))


def _side_by_side(run: Callable[..., Chunk], *arguments: Iterable[Any]) -> Iterator[Chunk]:
    with ThreadPoolExecutor(cores()) as pool:
        yield from pool.map(run, *arguments)
