"""Find the pieces of a level set, and prepare the moves that weight them."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from coarea.compilation import cores
from coarea.errors import ModelError
from coarea.geometry.connectivity import connect
from coarea.geometry.feasible import Linearise, descend
from coarea.geometry.rank import involved_columns
from coarea.geometry.singular import degenerate_row
from coarea.geometry.windows import Windows
from coarea.mcmc.adaptation import is_negligible
from coarea.mcmc.atlas import MAX_CURVED_DIMENSION, MAX_ENTRIES, Piece, fit_atlas
from coarea.mcmc.chain import Chain, Chunk, Kernel, Settings
from coarea.mcmc.jumps import Atlas
from coarea.reduction.reduce import Reduction
from coarea.reduction.target import ReducedTarget
from coarea.sampling.audition import audition, far_apart, is_rugged

MAX_PIECES = 64
# A chain rarely crosses a valley of the density that is this many nats deep.
_VALLEY = 2.5
_MAX_CHARTED_NOISE = 100
# Straight walks cut a bent ridge into countless groups, of which this many are explored.
_RIDGE_SCOUTS = 6
# Means of this many draws hold this share of the variance where about 1 draw in 10 is effective.
_BATCH, _SLOW = 60, 0.15


class Pieces:
    """Groups the starting points. A valley that chains rarely cross divides them like a gap."""

    @np.errstate(all="ignore")
    def __init__(self, reduction: Reduction, seed: np.random.SeedSequence) -> None:
        self._reduction, self._seed = reduction, seed
        starts, target = reduction.starts, reduction.target
        # Charts are dense, so they leave out the noise of many observations.
        is_noisy = target.n_lifted > max(_MAX_CHARTED_NOISE, target.size / 2)
        self._charted = replace(reduction, target=target.unlifted()) if is_noisy else reduction
        self._landscape = landscape = starts.landscape
        self._points, self._rows = starts.points, landscape.rigid
        self._peaks = np.zeros(len(self._points), int)
        # More soft rows than coordinates have no level set to walk along, only a ridge.
        is_tall = len(landscape.soft) > landscape.probe.size
        both = np.union1d(landscape.rigid, landscape.soft) if is_tall else landscape.binding
        self._involved = np.flatnonzero(involved_columns(landscape.survey.jacobians[:, both]))
        if len(landscape.binding):
            rows = landscape.probe.linearise(landscape.binding)
            met = starts.points[descend(rows, starts.points, starts.scale, 0).feasible]
            # Tight rows count as rigid if they have a proper level set to be near.
            if len(met) and degenerate_row(rows, met, starts.scale, landscape.rng) is None:
                self._rows = landscape.binding
        self._is_ridge = is_tall and len(self._rows) == len(landscape.rigid)
        # In many dimensions a straight walk meets valleys that a chain would go round.
        is_small = len(self._involved) - len(self._rows) <= MAX_CURVED_DIMENSION
        self._valley = _VALLEY + np.sqrt(landscape.probe.size) if is_small else np.inf
        if not len(landscape.binding):
            return
        if self._is_sparse:
            self._drop_strays()
        self._peaks = self._connect(self._points)

    @np.errstate(all="ignore")
    def prepare(self, settings: Settings, chains: int) -> tuple[Atlas | None, np.ndarray]:
        """The jumps that are needed, and a starting position for each chain."""
        reduction, starts = self._reduction, self._reduction.starts
        positions, target = reduction.positions(starts.points[:chains]), reduction.target
        is_unsearched = not (len(self._landscape.binding) or starts.n_given)
        if is_unsearched and (self._is_ridge or is_rugged(self._landscape)):
            positions = audition(reduction, Kernel(target, target.size, settings), self._seed)
            if self._is_ridge and np.isfinite(self._valley):
                self._points = positions[:_RIDGE_SCOUTS, : self._points.shape[1]]
                self._peaks = self._connect(self._points)
        # Chains that share a start are neighbours, which the diagnostics rely on.
        positions = positions[np.arange(chains) * len(positions) // chains]
        if len(np.unique(self._peaks)) == 1:
            return None, positions

        confined = Kernel(target, target.size, settings._replace(confined=not self._is_ridge))
        pieces, is_stranded = self._survey(confined)
        atlas = self._jumps(confined, settings, pieces) if len(pieces) > 1 or is_stranded else None
        if starts.n_given and not is_stranded:
            return atlas, positions
        weights = np.exp([piece.log_mass - pieces[0].log_mass for piece in pieces])
        chosen = np.searchsorted(
            np.cumsum(weights) / weights.sum(), (np.arange(chains) + 0.5) / chains
        )
        draws = [self._landscape.rng.choice(pieces[index].draws) for index in chosen]
        return atlas, self._whole(np.stack(draws))

    @np.errstate(all="ignore")
    def bridge_bottlenecks(self, draws: list[np.ndarray], scale: np.ndarray) -> Atlas | None:
        """Jumps along a small connected set, if these chains were slow to get round it."""
        target, involved, length = self._charted.target, self._involved, len(draws[0])
        is_small = 0 < len(involved) + target.n_lifted - target.rank <= MAX_CURVED_DIMENSION
        if not is_small or length < 2 * _BATCH or target.size**2 > MAX_ENTRIES / 100:
            return None
        series = np.array([x[: length // _BATCH * _BATCH, involved] for x in draws])
        means = series.reshape(-1, _BATCH, len(involved)).mean(axis=1)
        if np.nanmax(means.var(axis=0) / series.var(axis=(0, 1)), initial=0) < _SLOW:
            return None
        return self._atlas(
            [Piece(np.vstack([x[:, : target.size] for x in draws]), scale[: target.size], 0.0)]
        )

    def _atlas(self, pieces: list[Piece]) -> Atlas:
        target, rows = self._charted.target, self._charted.linearise
        reflections = np.array(list(_reflections(target, rows, pieces[0])))
        return fit_atlas(rows, target.rank, pieces, reflections, self._landscape.rng)

    @property
    def _is_sparse(self) -> bool:
        return self._landscape.probe.is_sparse and len(self._rows) > 0

    @property
    def _windows(self) -> Windows:
        density, curved = self._landscape.density, ~np.isin(self._rows, self._landscape.linear)
        kinds = [
            np.flatnonzero(curved & np.isin(self._rows, density.rows_of(c)))
            for c in density.constraints
        ]
        rows = self._landscape.probe.linearise(self._rows)
        return Windows(rows, list(filter(len, kinds)), self._reduction.starts.scale)

    def _drop_strays(self) -> None:
        starts, height = (
            self._reduction.starts,
            partial(self._landscape.log_penalised, ignored=self._rows),
        )
        kept = self._windows.screen(self._points, height)
        if kept is None:
            raise self._refusal("has two pieces or more in each of many places")
        self._points = self._points[kept]
        starts = replace(starts, points=self._points, n_given=int(np.sum(kept < starts.n_given)))
        self._reduction = replace(self._reduction, starts=starts)

    def _connect(
        self, points: np.ndarray, groups: np.ndarray | None = None, valley: float | None = None
    ) -> np.ndarray:
        landscape, scale = self._landscape, self._reduction.starts.scale
        rows = landscape.probe.linearise(self._rows)
        landed = descend(rows, points, scale)
        points = np.where(landed.feasible[:, None], landed.points, points)
        if self._is_sparse:
            return self._windows.connect(points, groups)
        height = partial(landscape.log_penalised, ignored=self._rows)
        return connect(rows, height, points, scale, valley or self._valley, groups)

    def _survey(self, kernel: Kernel) -> tuple[list[Piece], bool]:
        """The pieces that matter, heaviest first, and whether an `init` is in none of them."""
        landscape, starts = self._landscape, self._reduction.starts
        peaks = self._points[np.unique(self._peaks)]
        is_cut_up = self._is_ridge and len(peaks) > 2 * _RIDGE_SCOUTS
        if is_cut_up:
            heights = landscape.log_penalised(peaks, self._rows)
            peaks = peaks[~is_negligible(heights - heights.max(), self._reduction.target.size)]
            peaks = peaks[far_apart(peaks / starts.scale)[:_RIDGE_SCOUTS]]
        pieces = self._distinct(self._scout(kernel, peaks))
        if len(pieces) > 1 and len(landscape.binding) and not is_cut_up:
            # Where there are two, there may be more with smaller basins.
            descent, usable = landscape.settle(landscape.scatter(448), starts.scale)
            points = np.vstack([self._points, descent.points[usable]])
            known, fresh = np.split(self._connect(points), [len(self._points)])
            found = self._scout(kernel, points[np.setdiff1d(fresh, known)])
            pieces = self._distinct(pieces + found)
        limit = min(MAX_PIECES, MAX_ENTRIES // len(pieces[0].scale) ** 2)
        if len(pieces) > max(limit, 1):
            raise self._refusal(f"has at least {len(pieces)} pieces, and the limit is {limit}")
        if not starts.n_given:
            return pieces, False
        samples = self._samples(pieces)
        peaks = self._connect(np.vstack([starts.points[: starts.n_given], samples]))
        return pieces, not np.isin(peaks[: starts.n_given], peaks[starts.n_given :]).all()

    def _scout(self, kernel: Kernel, points: np.ndarray) -> list[Piece]:
        if not len(points):
            return []
        starts = [(x, self._charted.scale) for x in self._charted.positions(points)]
        return self._explore(kernel, starts, 100, 40)

    def _whole(self, positions: np.ndarray) -> np.ndarray:
        """With the coordinates that charts leave out."""
        is_whole = positions.shape[1] == self._reduction.target.size
        return positions if is_whole else self._reduction.positions(positions)

    def _explore(
        self, kernel: Kernel, starts: list[tuple[np.ndarray, np.ndarray]], warmup: int, draws: int
    ) -> list[Piece]:
        """Run a short chain from each position, with each scale."""
        size, rest = len(starts[0][0]), self._reduction.scale
        chains = [
            Chain(
                kernel,
                self._whole(x[None])[0],
                np.append(scale, rest[size:]),
                self._seed.spawn(1)[0],
            )
            for x, scale in starts
        ]
        with ThreadPoolExecutor(cores()) as pool:
            return list(pool.map(partial(_piece_of, warmup=warmup, draws=draws, size=size), chains))

    def _distinct(self, pieces: list[Piece]) -> list[Piece]:
        """Drop those with no mass to speak of, and those that lead to a heavier one."""
        pieces = sorted(pieces, key=lambda piece: -piece.log_mass)
        masses = np.array([piece.log_mass for piece in pieces])
        pieces = pieces[: np.sum(~is_negligible(masses - masses[0], len(pieces[0].scale)))]
        # Only walks between close draws stay on a bent ridge, so there all draws take part.
        count = len(pieces[0].draws) if self._is_ridge else 4
        groups = np.repeat(np.arange(len(pieces)), count) if self._is_ridge else None
        peaks = self._connect(self._samples(pieces, count), groups).reshape(len(pieces), -1)
        distinct: list[tuple[int, Piece]] = []
        for piece, own in zip(pieces, peaks, strict=True):
            # A scout may have crossed a bottleneck once, which does not make two pieces one.
            peak = int(np.bincount(own).argmax())
            if not any(peak == seen and self._mingle(piece, other) for seen, other in distinct):
                distinct.append((peak, piece))
        return [piece for _, piece in distinct]

    def _mingle(self, first: Piece, second: Piece) -> bool:
        """On a small set, scouts that stay apart show a neck that only a walk gets through."""
        distances = np.abs(first.draws.mean(axis=0) - second.draws.mean(axis=0))
        widths = first.draws.std(axis=0) + second.draws.std(axis=0) + 1e-3 * first.scale
        return bool(np.isinf(self._valley) or (distances < widths)[self._involved].all())

    def _samples(self, pieces: list[Piece], count: int = 4) -> np.ndarray:
        size = self._points.shape[1]
        return np.vstack([x.draws[:: len(x.draws) // count][:count, :size] for x in pieces])

    def _jumps(self, confined: Kernel, settings: Settings, scouted: list[Piece]) -> Atlas:
        ends = [(piece.draws[-1], piece.scale) for piece in scouted]
        pieces = self._explore(confined, ends, 150, 1500 if len(scouted) < 8 else 500)
        pieces.sort(key=lambda piece: -piece.log_mass)
        target, atlas = self._reduction.target, self._atlas(pieces)
        kernel = Kernel(target, target.size, settings, atlas)

        # A trial run from each piece must be seen to reach the others.
        trials = self._explore(kernel, [(piece.draws[-1], piece.scale) for piece in pieces], 0, 640)
        groups = np.arange(len(pieces))
        points = np.vstack([self._samples(pieces), self._samples(trials, 16)])
        # Only a true gap between groups is a reason to refuse.
        peaks = self._connect(
            points, np.append(np.repeat(groups, 4), np.repeat(groups, 16)), np.inf
        )
        if len(np.unique(peaks)) > 1:
            raise self._refusal(f"has {len(pieces)} pieces, and no move between them was accepted")
        return atlas

    def _refusal(self, problem: str) -> ModelError:
        names = ", ".join(dict.fromkeys(repr(c.name) for c in self._landscape.density.constraints))
        return ModelError(
            f"The level set of {names} {problem}, so their weights cannot be found. Choose the "
            "piece you mean with bounds on a parameter or with one more constraint."
        )


def _piece_of(chain: Chain, warmup: int, draws: int, size: int) -> Piece:
    deque(chain.warm_up(warmup), maxlen=0)
    chunk = Chunk.join(
        Chunk(x.positions[:, :size].copy(), x.accelerations[:, :0].copy(), x.stats.copy())
        for x in chain.advance(draws)
    )
    return Piece(chunk.positions, chain.metric.scale[:size], chain.log_mass(chunk))


def _reflections(target: ReducedTarget, rows: Linearise, piece: Piece) -> Iterator[np.ndarray]:
    """Changes of sign of all parameters, of one, or of the first slice along one of its axes."""
    layout = target.density.layout
    index = layout.unravel(np.arange(layout.size))
    subsets = {tuple(range(layout.size))}
    for block in index.values():
        slices = [np.take(block, 0, axis) for axis in range(block.ndim)]
        subsets.update(tuple(np.ravel(x).tolist()) for x in (block, *slices))
    point = piece.draws[-1] + piece.scale * np.sin(np.arange(1.0, target.size + 1))
    point[layout.size :] = 0
    for subset in sorted(subsets):
        signs = np.where(np.isin(np.arange(target.size), subset), -1.0, 1.0)
        # The noise of a lifted row changes sign with its gap.
        before, after = rows(np.stack([point, signs * point]))[0][:, len(target.rigid.kept) :]
        signs[layout.size :] = np.where(before * after < 0, -1.0, 1.0)
        yield signs
