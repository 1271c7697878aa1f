"""Say when the draws cannot be trusted, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coarea.geometry.projection import TOLERANCE
from coarea.mcmc.chain import STATS
from coarea.mcmc.rattle import Outcome
from coarea.model.program import Program, element_label
from coarea.sampling import mixing
from coarea.sampling.draws import Draws

_MAX_RHAT = 1.01
_ESS_PER_CHAIN = 100
# Trajectories into a long tail may reach the limit now and then, at no cost to the rest.
_CUT_SHORT = 0.02
# Ranking every element would take longer than sampling it. Cheap statistics pick the suspects.
_SUSPECTS = 2
_THINNED_DRAWS = 1000
_BLOCK, _FOLDS = 256, 8


class _Elements(NamedTuple):
    """A block of one variable's elements, small enough to be copied."""

    name: str
    draws: np.ndarray
    """(chains, draws, elements)."""
    first: int
    noise: np.ndarray
    """A constraint may pin an element, which leaves only the projection's error."""


def diagnose(
    program: Program, draws: Draws, scatter: dict[str, np.ndarray], isolated: bool
) -> Iterator[str]:
    """The problems with a run.

    `scatter` holds values at points scattered off the level set, which show how wide each
    variable would be without it. `isolated` says that the constraints leave no freedom.
    """
    names = [name for name in program.parameters if name in draws.values]
    has_all = len(names) == len(program.parameters)
    if not has_all:
        names = [name for name, x in draws.values.items() if x.dtype.kind == "f" and x.size]
    values = draws.values | _unwrapped_angles(program, draws)
    blocks = [block for name in names for block in _blocks(name, values[name], scatter[name])]
    places = [(block, i) for block in blocks for i in range(block.draws.shape[2])]

    def label(element: int | np.integer) -> str:
        block, index = places[element]
        return element_label(block.name, draws.values[block.name].shape[2:], block.first + index)

    diverged = draws.stats[..., STATS.index("outcome")] == Outcome.DIVERGED
    if diverged.any():
        shifts = [_shift(block.draws, diverged) for block in blocks]
        where = f", at unusual values of {label(np.argmax(np.hstack(shifts)))!r}" if blocks else ""
        yield (
            f"{diverged.sum()} of {diverged.size} transitions diverged{where}. The draws may be "
            "biased there. Raise `target_accept`, or write a hierarchical prior non-centred. If "
            "the density is zero or NaN beyond some limits, state them as "
            "`model.bound(quantity, lower, upper)`."
        )
    if (share := draws.stats[..., STATS.index("reached_max_treedepth")].mean()) > _CUT_SHORT:
        yield (
            f"{share:.0%} of the trajectories were cut short by `max_treedepth`. That causes no "
            "bias, but the chains explore slowly. Raise it, or look for parameters that are "
            "strongly correlated."
        )
    chains, length = _folded(diverged).shape
    if length < 8 or not blocks:
        return

    stride = max(length // _THINNED_DRAWS, 1)
    moves, scores = zip(
        *(_screen(_folded(x.draws)[:, ::stride], x.noise) for x in blocks), strict=True
    )
    frozen = np.flatnonzero(~np.any(moves, axis=0))
    if len(frozen) and has_all and not isolated:
        yield (
            f"Chain {', '.join(map(str, frozen))} is frozen: {program.parameters[0]!r} and all "
            "other parameters kept their starting values. Look for a density or a constraint "
            "that is not smooth there, or pass `init`."
        )
        return
    score = np.hstack(scores)
    suspects = np.unique(np.argsort(score, axis=1)[:, -_SUSPECTS:])
    suspects = suspects[score[0, suspects] >= 0]
    if not len(suspects):
        return
    series = np.stack([_folded(places[x][0].draws[..., places[x][1]]) for x in suspects], 2)
    rhat, ess = _rank_statistics(series[:, ::stride])
    enough = _ESS_PER_CHAIN * min(chains, 4)
    if stride > 1 and (rhat.max() > _MAX_RHAT or ess.min() < enough):
        rhat, ess = _rank_statistics(series)
    if rhat.max() > _MAX_RHAT:
        yield (
            f"R-hat is {rhat.max():.3f} for {label(suspects[rhat.argmax()])!r}, above {_MAX_RHAT}: "
            "the chains, or their halves, disagree. Raise `draws` and `warmup`; if it stays high, "
            "look for several modes, or for flat priors that leave the posterior improper."
        )
    if ess.min() < enough:
        yield (
            f"The effective sample size (ESS) is {ess.min():.0f} for "
            f"{label(suspects[ess.argmin()])!r}, below {enough}. "
            "Raise `draws`, or write a hierarchical prior non-centred."
        )


def _unwrapped_angles(program: Program, draws: Draws) -> dict[str, np.ndarray]:
    """Each within π of its first draw, or an angle that is pinned at π would seem to jump to -π.

    The elements of a unit vector are radial too, and stay as they are.
    """
    return {
        p.name: x - 2 * np.pi * np.round((x - x[0, 0]) / (2 * np.pi))
        for p in program.layout
        if p.radial and (x := draws.values.get(p.name)) is not None
    }


def _blocks(name: str, array: np.ndarray, scatter: np.ndarray) -> Iterator[_Elements]:
    flat = array.reshape(*array.shape[:2], -1)
    widths = np.nan_to_num(np.ptp(scatter, axis=0).ravel(), posinf=0)
    noise = 10 * (TOLERANCE * widths + 1e-15 * np.abs(flat[0, 0]))
    for first in range(0, flat.shape[2], _BLOCK):
        yield _Elements(name, flat[..., first : first + _BLOCK], first, noise[first:][:_BLOCK])


def _folded(array: np.ndarray) -> np.ndarray:
    """Many short chains as a few long ones, each made of neighbours, which share their starts."""
    chains, length = array.shape[:2]
    if chains <= 2 * _FOLDS:
        return array
    members = min(chains // _FOLDS, -(-10 * _THINNED_DRAWS // length))
    picked = chains // _FOLDS * np.arange(_FOLDS)[:, None] + np.arange(members)
    return array[picked].reshape(_FOLDS, -1, *array.shape[2:])


def _shift(array: np.ndarray, where: np.ndarray) -> np.ndarray:
    """How far from the median, in rank, each element typically is at the marked draws."""
    typical = np.median(array[where], axis=0)
    return np.abs((array < typical).mean(axis=(0, 1)) + (array <= typical).mean(axis=(0, 1)) - 1)


@np.errstate(all="ignore")
def _screen(draws: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which chains move, and how much each element's level and spread vary between stretches.

    An element that is pinned scores -1.
    """
    chains, length, size = draws.shape
    # Reflections change signs even where nothing else moves.
    moves = (np.ptp(np.abs(draws), axis=1) > noise).any(axis=1)
    centred = draws - draws.mean(axis=(0, 1))
    centred /= np.abs(centred).mean(axis=(0, 1))
    scores = []
    # Bounded transforms, so that heavy tails do not hide a slow drift.
    for signal in (centred / (1 + np.abs(centred)), np.minimum(np.abs(centred), 3.0)):
        variance = np.maximum(signal.var(axis=(0, 1)), 1e-12)
        for pieces in (2, min(20, length // 2)):
            stretches = signal[:, : length // pieces * pieces].reshape(chains * pieces, -1, size)
            scores.append(stretches.mean(axis=1).var(axis=0) / variance)
    return moves, np.where(np.ptp(draws, axis=(0, 1)) > noise, np.nan_to_num(scores), -1.0)


@np.errstate(all="ignore")
def _rank_statistics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat, and the lesser of bulk and tail ESS."""
    ess = np.fmin(mixing.bulk_ess(draws), mixing.tail_ess(draws))
    # To the digits that the message shows, or it would say that 1.010 is above 1.01.
    return np.nan_to_num(mixing.rhat(draws), nan=1.0).round(3), ess
