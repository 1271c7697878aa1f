"""Find where the mean force would miss a term: a corner of the level set, or a step in the density.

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


def require_smooth(starts: Starts) -> None:
    landscape, scale = starts.landscape, starts.scale
    probe, name = landscape.probe, landscape.density.constraints[-1].name
    linearise = probe.linearise(landscape.rigid)

    def errors(first: np.ndarray, second: np.ndarray) -> _Errors:
        chords = second - first
        (_, before), (_, after) = linearise(first), linearise(second)
        lengths = np.linalg.norm(chords / scale, axis=1, keepdims=True) * row_norms(before * scale)
        turns = np.abs(((after - before) @ chords[..., None])[..., 0]) / lengths
        (low, slopes), (high, more) = probe.log_density(first), probe.log_density(second)
        steps = np.abs(high - low - np.sum((slopes + more) * chords, axis=1) / 2)
        steps = np.where(np.isfinite(low) != np.isfinite(high), np.inf, steps)
        return _Errors(np.nan_to_num(turns.max(axis=1)), np.nan_to_num(steps))

    descent, _ = landscape.settle(landscape.scatter(_PAIRS, (1.0, 2.0)), scale)
    second = descent.points[descent.feasible]
    first = np.resize(starts.points, second.shape)
    for _ in range(_HALVINGS):
        if not len(first):
            return
        middle = descend(linearise, (first + second) / 2, scale, 8, 1e-12).points
        left, right = errors(first, middle).size, errors(middle, second).size
        is_left, before = (left > right)[:, None], np.linalg.norm((second - first) / scale, axis=1)
        first, second = np.where(is_left, first, middle), np.where(is_left, middle, second)
        # Across a gap in the set, the chord does not shrink.
        shrinks = np.linalg.norm((second - first) / scale, axis=1) < 0.9 * before
        first, second = (x[shrinks & (np.maximum(left, right) > _SLIGHT)] for x in (first, second))
    if not len(first):
        return

    heights = np.maximum(probe.log_density(first)[0], probe.log_density(second)[0])
    matters = heights > np.median(probe.log_density(starts.points)[0]) - 5
    if (matters & (errors(first, second).turn > _SLIGHT)).any():
        raise RoughError(
            f"The level set of {name!r} has a corner, as `max` and `abs` make, and there its "
            "density cannot be found from a mean force. Smooth it, for example with `logsumexp`."
        )
    # A step does no harm if it lies along the way that the level moves.
    normals = np.asarray(linearise(first)[1].sum(axis=1)) * scale
    push = 1e-2 * scale * normals / np.linalg.norm(normals, axis=1, keepdims=True)
    is_crossed = errors(first + push, second + push).step < _SLIGHT
    if (matters & is_crossed).any():
        raise RoughError(
            f"The density has a step or a wall that the level sets of {name!r} cross, and there "
            "its density cannot be found from a mean force. Declare a wall as a bound of a "
            "parameter, or smooth it."
        )
