"""Sample the level sets of a quantity, all with one compiled program, for their mean forces."""

from collections import deque
from collections.abc import Callable, Sequence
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
    recall_strays,
)
from coarea.mcmc.jumps import Atlas
from coarea.mcmc.rattle import Outcome
from coarea.model.constraint import Constraint
from coarea.model.problem import Problem
from coarea.planning.cloud import Cloud, fit_cloud
from coarea.planning.probe import Probe
from coarea.planning.reduce import Reduction, reduce_in_place
from coarea.profiles.corners import RoughError, require_smooth
from coarea.profiles.force import Force
from coarea.profiles.plain import CHAINS, batch_means, disagreement
from coarea.sampling.paths import Paths
from coarea.sampling.pieces import Pieces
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
# A piece with this many of the counted draws would hardly be missed at a level close by.
_CONSPICUOUS = 7


class _Base(NamedTuple):
    """What a search found at one level, which serves those around it too."""

    reduction: Reduction
    force: Force


class Level(NamedTuple):
    forces: np.ndarray
    """(batches, k)."""
    pieces: tuple[int, int]
    """How many the set has at least, and how many were seen."""
    has_jumps: bool
    diverged: float
    base: _Base
    ends: list[tuple[State, Metric]]


Result = Level | CoareaError


class Levels:
    def __init__(
        self,
        model: Problem,
        constraint: Constraint,
        draws: int,
        seed: np.random.SeedSequence,
        report: Callable[[str, int], None] = lambda phase, count: None,
        executor: Executor | None = None,
    ) -> None:
        """The rigid `constraint` states the quantity. `draws` are for each chain at each level."""
        self._model, self._constraint = model, constraint
        self._draws, self._seed, self._report = draws, seed, report
        self._executor, self._is_compiled = executor, False
        self._cloud: Cloud | None = None

    def sample(self, values: np.ndarray, neighbours: Sequence[Level | None]) -> list[Result]:
        """Go on from each neighbour, or search afresh where there is none or it has pieces."""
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
        """A neighbour says how many pieces to expect."""
        cloud = self._cloud or _thorough_cloud(model, rng)
        reduction = reduce_in_place(model, "auto", rng, cloud=cloud)
        if divergence := reduction.mass.divergence():
            raise divergence.error
        if neighbour is None:
            require_smooth(reduction.starts)
        target = reduction.target
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(lambda: (Force(reduction), Pieces(reduction, seed.spawn(1)[0])))
            kernel = Kernel(target, target.size, _SETTINGS)
            force, pieces = rest.result()
        # Coordinates with no prior take their widths from each level.
        if not (self._is_compiled or cloud.loose.any()):
            self._cloud = cloud
        self._is_compiled = True
        base = _Base(reduction, force)

        def average(starts: np.ndarray, atlas: Atlas | None) -> Level:
            own = kernel.with_atlas(atlas)
            chains = [Chain(own, x, reduction.scale, seed.spawn(1)[0]) for x in starts]
            return self._average(base, target, chains, _WARMUP, atlas is not None, rng)

        # Most valleys are ones that chains go round, or that leave the mean force as it is.
        if (starts := pieces.across_valleys(CHAINS)) is not None:
            level = average(starts, None)
            if disagreement(level.forces) < _AGREEING:
                return level
        atlas, starts = pieces.prepare(
            _SETTINGS, CHAINS, neighbour.pieces[1] if neighbour else np.inf
        )
        return average(starts, atlas)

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
        descent, usable = landscape.settle(points, landscape.cloud.scale)
        if not usable.any():
            descent, usable = landscape.settle(landscape.scatter(24), landscape.cloud.scale)
        if not usable.any():
            raise InfeasibleError(f"No point was found where {self._constraint.name!r} is so.")
        starts = reduction.positions(descent.points[usable])
        target = replace(reduction.target, density=density)
        kernel, chains = Kernel(target, target.size, _SETTINGS), []
        for index, (state, metric) in enumerate(neighbour.ends):
            chain = Chain(kernel, starts[index % len(starts)], metric.scale, seed.spawn(1)[0])
            chain.state = chain.state._replace(step_size=state.step_size.restarted(_REWARM))
            chain.metric = metric
            chains.append(chain)
        return self._average(neighbour.base, target, chains, _REWARM, False, rng)

    def _average(
        self,
        base: _Base,
        target: ReducedTarget,
        chains: list[Chain],
        warmup: int,
        has_jumps: bool,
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
        recall_strays(chains)
        # Stiff motions make most of the force's noise, so long orbits are mixed with brief ones.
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
        pieces = (1, 1)
        if has_jumps:
            points = _spaced(chunk.positions, _COUNTED)[:, : target.density.layout.size]
            counts = np.bincount(Paths(base.reduction.starts).connect(points, only_gaps=True))
            pieces = int(np.sum(counts >= _CONSPICUOUS)), int(np.sum(counts > 0))
        diverged = float(np.mean(chunk.stats[:, STATS.index("outcome")] == Outcome.DIVERGED))
        ends = [(chain.state, chain.metric) for chain in chains]
        return Level(batch_means(forces), pieces, has_jumps, diverged, base, ends)


def _thorough_cloud(model: Problem, rng: np.random.Generator) -> Cloud:
    probe = Probe(Density.of(model))
    clouds = [fit_cloud(probe, rng) for _ in range(_ROUNDS)]
    return clouds[0]._replace(centres=np.vstack([x.centres for x in clouds]))


def _spaced(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[:: -(-len(rows) // count)]
