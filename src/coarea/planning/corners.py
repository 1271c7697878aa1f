"""Find a corner of the level set, or a step in the density.

Along a chord, the turn of the normals and the trapezoid rule's error in the log density shrink with
its length, unless it holds a corner or a step. Halving towards the larger one finds those.
"""

from typing import NamedTuple

import numpy as np

from coarea.errors import ModelError
from coarea.geometry.feasible import descend
from coarea.geometry.sparse import row_norms
from coarea.planning.starts import Starts

_PAIRS, _HALVINGS = 24, 18
# An angle in radians, and a step in nats, that are too small to matter.
_SLIGHT = 0.01


class RoughError(ModelError):
    """It concerns the whole profile, and not one level."""


class _Errors(NamedTuple):
    turn: np.ndarray
    step: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.maximum(self.turn, self.step)


class Chords:
    """Short chords of the level set of some rows, each across a corner or a step that has mass."""

    def __init__(self, starts: Starts, rows: np.ndarray) -> None:
        landscape, self._scale = starts.landscape, starts.scale
        self._probe, self._linearise = landscape.probe, landscape.probe.linearise(rows)
        descent, _ = landscape.settle(landscape.scatter(_PAIRS, (1.0, 2.0)), self._scale)
        second = descent.points[descent.feasible]
        first = np.resize(starts.points, second.shape)
        for _ in range(_HALVINGS):
            first, second = self._halved(first, second) if len(first) else (first, second)
        if len(first):
            heights = np.maximum(*(self._probe.log_density(x)[0] for x in (first, second)))
            matters = heights > np.median(self._probe.log_density(starts.points)[0]) - 5
            first, second = first[matters], second[matters]
        self._ends = first, second

    @property
    def cross_a_corner(self) -> bool:
        return bool(len(self._ends[0]) and (self._errors(*self._ends).turn > _SLIGHT).any())

    @property
    def cross_a_step(self) -> bool:
        """One that lies along the way that the level moves does no harm, and does not count."""
        if not len(first := self._ends[0]):
            return False
        normals = np.asarray(self._linearise(first)[1].sum(axis=1)) * self._scale
        push = 1e-2 * self._scale * normals / np.linalg.norm(normals, axis=1, keepdims=True)
        return bool((self._errors(first + push, self._ends[1] + push).step < _SLIGHT).any())

    def _halved(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = self._scale
        middle = descend(self._linearise, (first + second) / 2, scale, 8, 1e-12).points
        left, right = self._errors(first, middle).size, self._errors(middle, second).size
        is_left, before = (left > right)[:, None], np.linalg.norm((second - first) / scale, axis=1)
        first, second = np.where(is_left, first, middle), np.where(is_left, middle, second)
        # Across a gap in the set, the chord does not shrink.
        shrinks = np.linalg.norm((second - first) / scale, axis=1) < 0.9 * before
        is_kept = shrinks & (np.maximum(left, right) > _SLIGHT)
        return first[is_kept], second[is_kept]

    def _errors(self, first: np.ndarray, second: np.ndarray) -> _Errors:
        chords, scale = second - first, self._scale
        (_, before), (_, after) = map(self._linearise, (first, second))
        lengths = np.linalg.norm(chords / scale, axis=1, keepdims=True) * row_norms(before * scale)
        turns = np.abs(((after - before) @ chords[..., None])[..., 0]) / lengths
        (low, slopes), (high, more) = map(self._probe.log_density, (first, second))
        steps = np.abs(high - low - np.sum((slopes + more) * chords, axis=1) / 2)
        steps = np.where(np.isfinite(low) != np.isfinite(high), np.inf, steps)
        return _Errors(np.nan_to_num(turns.max(axis=1)), np.nan_to_num(steps))


def require_smooth(starts: Starts) -> None:
    """For a mean force, which would miss a term at a corner or a step."""
    chords = Chords(starts, starts.landscape.rigid)
    name = starts.landscape.density.constraints[-1].name
    if chords.cross_a_corner:
        raise RoughError(
            f"The level set of {name!r} has a corner, as `max` and `abs` make, and there its "
            "density cannot be found from a mean force. Smooth it, for example with `logsumexp`."
        )
    if chords.cross_a_step:
        raise RoughError(
            f"The density has a step or a wall that the level sets of {name!r} cross, and there "
            "its density cannot be found from a mean force. State a wall with `bound`, or smooth "
            "it."
        )
