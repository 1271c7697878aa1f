"""Sample the level sets of a quantity, all with one compiled program, for their mean forces."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coarea.compilation import cores
from coarea.errors import CoareaError, InfeasibleError, ModelError
from coarea.geometry.metric import Metric
from coarea.mcmc.chain import (
    BRIEF_DEPTH,
    STATS,
    Chain,
    Chunk,
    Kernel,
    Settings,
    State,
)
from coarea.mcmc.moves import Moves
from coarea.mcmc.rattle import Outcome
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.planning.components import nearest_component
from coarea.planning.corners import RoughError, require_smooth
from coarea.planning.crossing import features
from coarea.planning.gaussian import Gaussian, fit_gaussian
from coarea.planning.plan import Plan
from coarea.planning.probe import Probe
from coarea.planning.reduction import Reduction
from coarea.planning.stages import Options, explore, judge, reduce, survey, weigh
from coarea.profiles.force import Force
from coarea.profiles.plain import CHAINS, batch_means, disagreement
from coarea.progress import Report, silent
from coarea.sampling.remote import run_chain
from coarea.target.density import Density
from coarea.target.target import ReducedTarget

_SETTINGS = Settings(0.85, 8)
# Chains that come from a level nearby need less.
_WARMUP, _REWARM = 200, 60
# Chains that mix stay below this disagreement 199 times in 200.
_AGREEING = 1.85
# One round of fits misses one of two equal wells 1 time in 8.
_ROUNDS = 4
_PILOT, _COUNTED = 128, 128
# A component with this many of the counted draws would hardly be missed at a level close by.
_CONSPICUOUS = 7


class _Base(NamedTuple):
    """What a search found at one level, which serves those around it too."""

    reduction: Reduction
    force: Force


class Level(NamedTuple):
    forces: np.ndarray
    """(batches, k)."""
    components: tuple[int, int]
    """How many the set has at least, and how many were seen."""
    has_jumps: bool
    diverged: float
    base: _Base
    ends: list[tuple[State, Metric]]
    moves: Moves


Result = Level | CoareaError


class Levels:
    def __init__(
        self,
        model: Problem,
        constraint: Constraint,
        draws: int,
        seed: np.random.SeedSequence,
        report: Report = silent,
        executor: Executor | None = None,
    ) -> None:
        """The rigid `constraint` states the quantity. `draws` are for each chain at each level."""
        self._model, self._constraint = model, constraint
        self._draws, self._seed, self._report = draws, seed, report
        self._executor, self._is_compiled = executor, False
        self._gaussian: Gaussian | None = None

    def sample(self, values: np.ndarray, neighbours: Sequence[Level | None]) -> list[Result]:
        """Go on from each neighbour, or search afresh where there is none or it has components."""
        jobs = deque(zip(values, neighbours, self._seed.spawn(len(values)), strict=True))
        results: list[Result] = []
        while jobs and not self._is_compiled:
            results.append(self._sample(*jobs.popleft()))
        with ThreadPoolExecutor(cores()) as pool:
            futures = [pool.submit(self._sample, *job) for job in jobs]
            try:
                return results + [future.result() for future in futures]
            finally:
                pool.shutdown(cancel_futures=True)

    @np.errstate(all="ignore")
    def _sample(
        self, value: np.ndarray, neighbour: Level | None, seed: np.random.SeedSequence
    ) -> Result:
        model = self._model
        constraints = (*model.constraints, replace(self._constraint, value=value))
        model, rng = replace(model, constraints=constraints), np.random.default_rng(seed)
        try:
            if neighbour is None or neighbour.has_jumps:
                return self._search(model, neighbour, seed, rng)
            return self._carry(model, neighbour, seed, rng)
        except RoughError:
            raise
        except CoareaError as error:
            return error.with_traceback(None)
        finally:
            self._report("Levels", 1)

    def _search(
        self,
        model: Problem,
        neighbour: Level | None,
        seed: np.random.SeedSequence,
        rng: np.random.Generator,
    ) -> Level:
        gaussian = self._gaussian or _thorough_gaussian(model, rng)
        reduction = reduce(survey(model, rng, gaussian=gaussian), "auto")
        judge(reduction, may_drift=True)
        if neighbour is None:
            require_smooth(reduction.starts)
        target, iterations = reduction.target, CHAINS * (_WARMUP + self._draws)
        with ThreadPoolExecutor(1) as pool:
            force = pool.submit(Force, reduction)
            options = Options(may_drift=True, iterations=iterations)
            found = explore(reduction, seed.spawn(1)[0], options)
        # Coordinates with no prior take their widths from each level.
        if not (self._is_compiled or gaussian.loose.any()):
            self._gaussian = gaussian
        self._is_compiled = True
        base = _Base(reduction, force.result())

        def average(plan: Plan) -> Level:
            kernel = Kernel(target, target.size, _SETTINGS, plan.moves)
            starts, tunings, _ = plan.starts(CHAINS)
            chains = [Chain(kernel, x, reduction.scale, seed.spawn(1)[0]) for x in starts]
            for chain, pilot in zip(chains, tunings, strict=True):
                chain.metric = pilot.metric if pilot else chain.metric
            return self._average(base, target, chains, _WARMUP, plan, rng)

        plan = Plan(model, reduction)
        if found is None:
            return average(plan)
        plan = replace(plan, census=found.census, moves=found.pilots.moves, is_weighted=False)
        # Very many modes, as of a solvent's particles, mostly leave the mean force as it is.
        if found.census.is_single or not found.census.is_complete:
            level = average(plan)
            if disagreement(level.forces) < _AGREEING:
                return level
        return average(weigh(plan, found, seed.spawn(1)[0]))

    def _carry(
        self,
        model: Problem,
        neighbour: Level,
        seed: np.random.SeedSequence,
        rng: np.random.Generator,
    ) -> Level:
        reduction = neighbour.base.reduction
        density = replace(reduction.target.density, constraints=model.constraints)
        landscape = reduction.starts.landscape.moved(density, rng)
        points = np.array([state.position[: density.layout.size] for state, _ in neighbour.ends])
        descent, usable = landscape.settle(points, landscape.gaussian.scale)
        if not usable.any():
            descent, usable = landscape.settle(landscape.scatter(24), landscape.gaussian.scale)
        if not usable.any():
            raise InfeasibleError(f"No point was found where {self._constraint.name!r} is so.")
        starts = reduction.positions(descent.points[usable])
        target = replace(reduction.target, density=density)
        plan = Plan(model, reduction, moves=neighbour.moves)
        kernel, chains = Kernel(target, target.size, _SETTINGS, plan.moves), []
        for index, (state, metric) in enumerate(neighbour.ends):
            chain = Chain(kernel, starts[index % len(starts)], metric.scale, seed.spawn(1)[0])
            chain.state = chain.state._replace(step_size=state.step_size.restarted(_REWARM))
            chain.metric = metric
            chains.append(chain)
        return self._average(neighbour.base, target, chains, _REWARM, plan, rng)

    def _average(
        self,
        base: _Base,
        target: ReducedTarget,
        chains: list[Chain],
        warmup: int,
        plan: Plan,
        rng: np.random.Generator,
    ) -> Level:
        def run(warmup: int, draws: int) -> Chunk:
            # The threads only wait for the executor, so that it gets all chains at once.
            with ThreadPoolExecutor(len(chains)) as pool:
                each = pool.map if self._executor else map
                return Chunk.join(
                    each(lambda x: run_chain(self._executor, x, warmup, draws)[1], chains)
                )

        pilot = run(warmup, _PILOT // CHAINS)
        # Stiff motions make most of the force's noise, so most trajectories are cut short.
        ratio = min(pilot.stats[:, STATS.index("n_steps")].mean() / 2**BRIEF_DEPTH * 1.5, 24)
        draws = self._draws * max(int(ratio / 2), 1)
        if draws > self._draws:
            kernel = chains[0].kernel.with_settings(_SETTINGS._replace(brief=float(1 - 1 / ratio)))
            for chain in chains:
                chain.kernel = kernel
        chunk = run(0, draws)
        forces = base.force(target, pilot.positions, chunk.positions, rng)
        moves = np.ptp(chunk.positions.reshape(CHAINS, draws, -1), axis=1).any(axis=1)
        if not np.isfinite(forces).all() or not (moves.all() or target.rank == target.size):
            raise ModelError(f"The level set of {self._constraint.name!r} is not smooth there.")
        has_jumps, counts = plan.moves.names not in ([], ["symmetries"]), np.array([_COUNTED])
        if has_jumps and len(plan.components) > 1:
            spaced = chunk.take(np.s_[:: -(-len(chunk.stats) // _COUNTED)])
            references = [features(x.positions, x.log_densities) for x in plan.components]
            seen = features(spaced.positions, spaced.stat("lp"))
            counts = np.bincount(nearest_component(seen, references))
        components = int(np.sum(counts >= _CONSPICUOUS)), int(np.sum(counts > 0))
        diverged = float(np.mean(chunk.stats[:, STATS.index("outcome")] == Outcome.DIVERGED))
        ends = [(chain.state, chain.metric) for chain in chains]
        return Level(batch_means(forces), components, has_jumps, diverged, base, ends, plan.moves)


def _thorough_gaussian(model: Problem, rng: np.random.Generator) -> Gaussian:
    probe = Probe(Density.of(model))
    gaussians = [fit_gaussian(probe, rng) for _ in range(_ROUNDS)]
    return gaussians[0]._replace(centres=np.vstack([x.centres for x in gaussians]))
