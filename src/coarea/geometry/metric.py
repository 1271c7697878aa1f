"""The metric, as a linear change of coordinates."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jax import lax

# Directions cost time in every step, so they are applied in blocks, as many as are in use.
BLOCK, _MAX_BLOCKS = 8, 6


class Metric(NamedTuple):
    """position = A x, where x has unit mass: A = diag(scale) (I + Uᵀ diag(stretch) U).

    So the inverse mass matrix is A Aᵀ: diagonal, with a correction of low rank.
    """

    scale: Any
    directions: Any
    """U, in blocks of rows that are orthonormal or zero."""
    stretch: Any
    n_blocks: Any

    @classmethod
    def of(cls, scale: Any, low_rank: bool = True) -> "Metric":
        """A diagonal metric, with room for directions or without."""
        size = len(scale)
        shape = min(-(-size // BLOCK), _MAX_BLOCKS) * low_rank, min(size, BLOCK)
        return cls(scale, np.zeros((*shape, size)), np.zeros(shape), np.array(0))

    def changed(self, scale: np.ndarray, directions: Any = (), stretch: Any = ()) -> "Metric":
        """Another with the same shapes, and so for the same executable."""
        size, count = len(scale), len(stretch)
        metric = Metric.of(scale, bool(self.stretch.size))
        metric.directions.reshape(-1, size)[:count] = np.reshape(directions, (count, size))
        metric.stretch.reshape(-1)[:count] = stretch
        return metric._replace(n_blocks=np.array(-(-count // BLOCK)))

    @property
    def log_volume(self) -> float:
        return np.log(self.scale).sum() + np.log1p(self.stretch).sum()

    def push(self, vectors: Any) -> Any:
        """Displacements in x, as rows, to displacements in position."""
        return self.scale * self._stretch(vectors)

    def pull(self, gradients: Any) -> Any:
        """Gradients in position, as rows, to gradients in x."""
        return self._stretch(self.scale * gradients)

    def inverse(self) -> "Metric":
        """Its `push` undoes this one's `pull`, and its `pull` this one's `push`."""
        return self._replace(scale=1 / self.scale, stretch=1 / (1 + self.stretch) - 1)

    def _stretch(self, rows: Any) -> Any:
        def along(block: Any, rows: Any) -> Any:
            directions = self.directions[block]
            return rows + (rows @ directions.T * self.stretch[block]) @ directions

        if not self.stretch.size:
            return rows
        if isinstance(rows, np.ndarray):
            return reduce(lambda rows, block: along(block, rows), range(self.n_blocks), rows)
        return lax.fori_loop(0, self.n_blocks, along, rows)
