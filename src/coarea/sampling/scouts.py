"""Explore the pieces of a level set with short chains, and chart them."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from coarea.compilation import cores
from coarea.mcmc.atlas import Piece, fit_atlas
from coarea.mcmc.chain import Chain, Chunk, Kernel
from coarea.mcmc.jumps import Atlas
from coarea.planning.reduce import Reduction

_MAX_CHARTED_NOISE = 100


class Scouts:
    """Charts are dense, so pieces leave out the lifted noise of many observations."""

    def __init__(self, reduction: Reduction, seed: np.random.SeedSequence) -> None:
        self._reduction, self._seed, target = reduction, seed, reduction.target
        is_noisy = target.n_lifted > max(_MAX_CHARTED_NOISE, target.size / 2)
        self.charted = replace(reduction, target=target.unlifted()) if is_noisy else reduction

    def scout(self, kernel: Kernel, points: np.ndarray) -> list[Piece]:
        """A first look from each of these points."""
        positions = self.charted.positions(points) if len(points) else points
        starts = [Piece(x[None], self.charted.scale, 0.0) for x in positions]
        return self.explore(kernel, starts, 100, 40)

    def explore(self, kernel: Kernel, pieces: list[Piece], warmup: int, draws: int) -> list[Piece]:
        """Go on from the last draw of each piece."""
        size = self.charted.target.size

        def start(piece: Piece) -> Chain:
            scale = np.append(piece.scale, self._reduction.scale[size:])
            return Chain(kernel, self.whole(piece.draws[-1:])[0], scale, self._seed.spawn(1)[0])

        def run(chain: Chain) -> Piece:
            deque(chain.warm_up(warmup), maxlen=0)
            chunk = Chunk.join(
                Chunk(x.positions[:, :size].copy(), np.zeros(0), x.stats.copy())
                for x in chain.advance(draws)
            )
            return Piece(chunk.positions, chain.metric.scale[:size], chain.log_mass(chunk))

        with ThreadPoolExecutor(cores()) as pool:
            return list(pool.map(run, list(map(start, pieces))))

    def whole(self, positions: np.ndarray) -> np.ndarray:
        """With the coordinates that pieces leave out."""
        return (
            positions if self.charted is self._reduction else self._reduction.positions(positions)
        )

    def atlas(self, pieces: list[Piece]) -> Atlas:
        charted, rng = self.charted, self.charted.starts.landscape.rng
        reflections = np.array(list(_reflections(charted, pieces[0])))
        return fit_atlas(charted.linearise, charted.target.rank, pieces, reflections, rng)


def _reflections(reduction: Reduction, piece: Piece) -> Iterator[np.ndarray]:
    """Changes of sign of all parameters, of one, or of the first slice along one of its axes."""
    target, rows = reduction.target, reduction.linearise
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
