"""Find the pieces of a level set, and prepare the moves that weight them."""

import numpy as np

from coarea.errors import ModelError
from coarea.mcmc.adaptation import is_negligible
from coarea.mcmc.atlas import MAX_CURVED_DIMENSION, MAX_ENTRIES, Piece
from coarea.mcmc.chain import Kernel, Settings
from coarea.mcmc.jumps import Atlas
from coarea.planning.reduce import Reduction
from coarea.sampling.audition import audition, far_apart, is_rugged
from coarea.sampling.paths import MAX_PIECES, Paths
from coarea.sampling.scouts import Scouts

# Straight walks cut a bent ridge into countless groups, of which this many are explored.
_RIDGE_SCOUTS = 6
_FEW_GROUPS = 6
# Means of this many draws hold this share of the variance where about 1 draw in 10 is effective.
_BATCH, _SLOW = 60, 0.15


class Pieces:
    @np.errstate(all="ignore")
    def __init__(self, reduction: Reduction, seed: np.random.SeedSequence) -> None:
        """Group the starting points. This needs no kernel, so it can run while one compiles."""
        self._reduction, self._seed, starts = reduction, seed, reduction.starts
        self._landscape = starts.landscape
        self._paths, self._scouts = Paths(starts), Scouts(reduction, seed)
        starts = self._paths.screen(starts)
        self._points, self._n_given = starts.points, starts.n_given
        self._peaks = np.zeros(len(self._points), int)
        if len(self._landscape.binding):
            self._peaks = self._paths.connect(self._points)

    @np.errstate(all="ignore")
    def prepare(
        self, settings: Settings, chains: int, expected: float = np.inf
    ) -> tuple[Atlas | None, np.ndarray]:
        """The jumps that are needed, and a starting position for each chain.

        With as many pieces as `expected`, it looks for no more.
        """
        reduction, paths, landscape = self._reduction, self._paths, self._landscape
        positions, target = reduction.positions(self._points[:chains]), reduction.target
        is_unsearched = not (len(landscape.binding) or self._n_given)
        if is_unsearched and (paths.is_ridge or is_rugged(landscape)):
            positions = audition(reduction, Kernel(target, target.size, settings), self._seed)
            if paths.is_ridge and paths.is_small:
                self._points = positions[:_RIDGE_SCOUTS, : landscape.probe.size]
                self._peaks = paths.connect(self._points)
        # Chains that share a start are neighbours, which the diagnostics rely on.
        positions = positions[np.arange(chains) * len(positions) // chains]
        if len(np.unique(self._peaks)) == 1:
            return None, positions

        confined = Kernel(target, target.size, settings._replace(confined=not paths.is_ridge))
        pieces, is_stranded = self._survey(confined, expected)
        atlas = self._jumps(confined, settings, pieces) if len(pieces) > 1 or is_stranded else None
        if self._n_given and not is_stranded:
            return atlas, positions
        weights = np.exp([piece.log_mass - pieces[0].log_mass for piece in pieces])
        chosen = np.searchsorted(
            np.cumsum(weights) / weights.sum(), (np.arange(chains) + 0.5) / chains
        )
        draws = [landscape.rng.choice(pieces[index].draws) for index in chosen]
        return atlas, self._scouts.whole(np.stack(draws))

    def across_valleys(self, chains: int) -> np.ndarray | None:
        """Starts on the highest peaks, if there are several and no gap divides them."""
        peaks = self._points[np.unique(self._peaks)]
        if len(peaks) == 1 or self._paths.connect(self._points, self._peaks, only_gaps=True).std():
            return None
        highest = peaks[np.argsort(-self._paths.height(peaks))]
        return self._reduction.positions(highest[np.arange(chains) % len(peaks)])

    @np.errstate(all="ignore")
    def bridge_bottlenecks(self, draws: list[np.ndarray], scale: np.ndarray) -> Atlas | None:
        """Jumps along a small connected set, if these chains were slow to get round it."""
        target, involved, length = self._scouts.charted.target, self._paths.involved, len(draws[0])
        is_small = 0 < len(involved) + target.n_lifted - target.rank <= MAX_CURVED_DIMENSION
        if not is_small or length < 2 * _BATCH or target.size**2 > MAX_ENTRIES / 100:
            return None
        series = np.array([x[: length // _BATCH * _BATCH, involved] for x in draws])
        means = series.reshape(-1, _BATCH, len(involved)).mean(axis=1)
        if np.nanmax(means.var(axis=0) / series.var(axis=(0, 1)), initial=0) < _SLOW:
            return None
        whole = np.vstack([x[:, : target.size] for x in draws])
        return self._scouts.atlas([Piece(whole, scale[: target.size], 0.0)])

    def _survey(self, kernel: Kernel, expected: float) -> tuple[list[Piece], bool]:
        """The pieces that matter, heaviest first, and whether an `init` is in none of them."""
        landscape, paths, scale = self._landscape, self._paths, self._reduction.starts.scale
        peaks = self._points[np.unique(self._peaks)]
        is_cut_up = paths.is_ridge and len(peaks) > 2 * _RIDGE_SCOUTS
        if is_cut_up:
            heights = paths.height(peaks)
            peaks = peaks[~is_negligible(heights - heights.max(), self._reduction.target.size)]
            peaks = peaks[far_apart(peaks / scale)[:_RIDGE_SCOUTS]]
        pieces = self._distinct(self._scouts.scout(kernel, peaks))
        if paths.is_small and len(pieces) == 1 and len(peaks) <= _FEW_GROUPS:
            # A scout may have slipped through a neck that chains would seldom pass.
            pieces = self._distinct(pieces + self._scouts.scout(kernel, np.tile(peaks, (2, 1))))
        if 1 < len(pieces) < expected and len(landscape.binding) and not is_cut_up:
            # Where there are two, there may be more with smaller basins.
            descent, usable = landscape.settle(landscape.scatter(448), scale)
            points = np.vstack([self._points, descent.points[usable]])
            known, fresh = np.split(paths.connect(points), [len(self._points)])
            found = self._scouts.scout(kernel, points[np.setdiff1d(fresh, known)])
            pieces = self._distinct(pieces + found)
        limit = min(MAX_PIECES, MAX_ENTRIES // len(pieces[0].scale) ** 2)
        if len(pieces) > max(limit, 1):
            raise self._refusal(f"has at least {len(pieces)} pieces, and the limit is {limit}")
        if not (given := self._n_given):
            return pieces, False
        peaks = paths.connect(np.vstack([self._points[:given], self._samples(pieces)]))
        return pieces, not np.isin(peaks[:given], peaks[given:]).all()

    def _distinct(self, pieces: list[Piece]) -> list[Piece]:
        """Drop those with no mass to speak of, and those that lead to a heavier one."""
        pieces = sorted(pieces, key=lambda piece: -piece.log_mass)
        masses = np.array([piece.log_mass for piece in pieces])
        pieces = pieces[: np.sum(~is_negligible(masses - masses[0], len(pieces[0].scale)))]
        # Only walks between close draws stay on a bent ridge, so there all draws take part.
        count = len(pieces[0].draws) if self._paths.is_ridge else 4
        groups = np.repeat(np.arange(len(pieces)), count) if self._paths.is_ridge else None
        peaks = self._paths.connect(self._samples(pieces, count), groups).reshape(len(pieces), -1)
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
        return not self._paths.is_small or bool((distances < widths)[self._paths.involved].all())

    def _samples(self, pieces: list[Piece], count: int = 4) -> np.ndarray:
        size = self._points.shape[1]
        return np.vstack([x.draws[:: len(x.draws) // count][:count, :size] for x in pieces])

    def _jumps(self, confined: Kernel, settings: Settings, scouted: list[Piece]) -> Atlas:
        pieces = self._scouts.explore(confined, scouted, 150, 1500 if len(scouted) < 8 else 500)
        pieces.sort(key=lambda piece: -piece.log_mass)
        target, atlas = self._reduction.target, self._scouts.atlas(pieces)

        # A trial run from each piece must be seen to reach the others.
        trials = self._scouts.explore(Kernel(target, target.size, settings, atlas), pieces, 0, 640)
        points = np.vstack([self._samples(pieces), self._samples(trials, 16)])
        groups = np.concatenate([np.repeat(np.arange(len(pieces)), count) for count in (4, 16)])
        if len(np.unique(self._paths.connect(points, groups, only_gaps=True))) > 1:
            raise self._refusal(f"has {len(pieces)} pieces, and no move between them was accepted")
        return atlas

    def _refusal(self, problem: str) -> ModelError:
        names = ", ".join(dict.fromkeys(repr(c.name) for c in self._landscape.density.constraints))
        return ModelError(
            f"The level set of {names} {problem}, so their weights cannot be found. Choose the "
            "piece you mean with bounds on a parameter or with one more constraint."
        )
