"""Say when the draws cannot be trusted, and what to do about it."""

from collections.abc import Iterator

import numpy as np

from coarea.geometry.projection import TOLERANCE
from coarea.mcmc.chain import STATS
from coarea.mcmc.rattle import Outcome
from coarea.model.program import Program, element_label
from coarea.sampling.chains import Draws

_MAX_RHAT = 1.01
_ESS_PER_CHAIN = 100
# Ranking every element would take longer than sampling it. Cheap statistics pick the suspects.
_SUSPECTS = 2
_THINNED_DRAWS = 1000


def diagnose(
    program: Program, draws: Draws, scatter: dict[str, np.ndarray], isolated: bool
) -> Iterator[str]:
    """The problems with a run.

    `scatter` holds values at points scattered off the level set, which show how wide each
    parameter would be without it. `isolated` says that the constraints leave no freedom.
    """
    chains, length = draws.residuals.shape
    labels = [
        (name, draws.values[name].shape[2:], index)
        for name in program.parameters
        for index in range(draws.values[name][0, 0].size)
    ]
    stride = max(length // _THINNED_DRAWS, 1)
    arrays = {x: draws.values[x].reshape(chains, length, -1) for x in program.parameters}
    thinned = np.concatenate([array[:, ::stride] for array in arrays.values()], axis=2)

    diverged = draws.stats[..., STATS.index("outcome")] == Outcome.DIVERGED
    if diverged.any():
        shifts = [_shift(array, diverged) for array in arrays.values()]
        culprit = element_label(*labels[int(np.argmax(np.concatenate(shifts)))])
        yield (
            f"{diverged.sum()} of {diverged.size} transitions diverged, at unusual values of "
            f"{culprit!r}. The draws may be biased there. Raise `target_accept`, write a "
            "hierarchical prior non-centred, or declare the bounds beyond which the density is "
            "zero or NaN."
        )
    if length < 8:
        return

    # A constraint may pin an element, which leaves only the projection's error to diagnose.
    widths = np.concatenate([np.ptp(scatter[name], axis=0).ravel() for name in arrays])
    noise = TOLERANCE * np.nan_to_num(widths, posinf=0) + 1e-15 * np.abs(thinned[0, 0])
    free = np.ptp(thinned, axis=(0, 1)) > 10 * noise
    # Reflections change signs even where nothing else moves.
    frozen = np.flatnonzero((np.ptp(np.abs(thinned), axis=1) <= 10 * noise).all(axis=1))
    if len(frozen) and not isolated:
        yield (
            f"Chain {', '.join(map(str, frozen))} is frozen: {program.parameters[0]!r} and all "
            "other parameters kept their starting values. Look for a density or a constraint "
            "that is not smooth there, or pass `init`."
        )
        return
    if free.any():
        suspects = np.flatnonzero(free)[_suspects(thinned[..., free])]
        rhat, ess = _rank_statistics(thinned[..., suspects])
        enough = _ESS_PER_CHAIN * chains
        if stride > 1 and (rhat.max() > _MAX_RHAT or ess.min() < enough):
            whole = [arrays[labels[i][0]][..., labels[i][2]] for i in suspects]
            rhat, ess = _rank_statistics(np.stack(whole, axis=-1))
        if rhat.max() > _MAX_RHAT:
            yield (
                f"R-hat is {rhat.max():.3f} for {element_label(*labels[suspects[rhat.argmax()]])!r}"
                f", above {_MAX_RHAT}: the chains disagree. Raise `draws` and `warmup`; if it "
                "stays high, look for several modes or a parameter that nothing identifies."
            )
        if ess.min() < enough:
            yield (
                f"The effective sample size (ESS) is {ess.min():.0f} for "
                f"{element_label(*labels[suspects[ess.argmin()]])!r}, below {enough}. "
                "Raise `draws`, or write a hierarchical prior non-centred."
            )


def _shift(array: np.ndarray, where: np.ndarray) -> np.ndarray:
    """How far from the median, in rank, each element typically is at the marked draws."""
    typical = np.median(array[where], axis=0)
    return np.abs((array < typical).mean(axis=(0, 1)) + (array <= typical).mean(axis=(0, 1)) - 1)


def _suspects(draws: np.ndarray) -> np.ndarray:
    """The elements whose level or spread varies most between stretches of the chains."""
    chains, length, size = draws.shape
    centred = draws - draws.mean(axis=(0, 1))
    centred /= np.abs(centred).mean(axis=(0, 1))
    worst = []
    # Bounded transforms, so that heavy tails do not hide a slow drift.
    for signal in (np.tanh(centred), np.minimum(np.abs(centred), 3.0)):
        for pieces in (2, min(20, length // 2)):
            means = (
                signal[:, : length // pieces * pieces].reshape(chains * pieces, -1, size).mean(1)
            )
            ratio = means.var(axis=0) / np.maximum(signal.var(axis=(0, 1)), 1e-12)
            worst.append(np.argsort(ratio)[-_SUSPECTS:])
    return np.unique(worst)


@np.errstate(all="ignore")
def _rank_statistics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat, and the lesser of bulk and tail ESS."""
    from arviz_stats.base import array_stats

    draws = np.moveaxis(draws, -1, 0)
    bulk, tail = array_stats.ess(draws), array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    if draws.shape[1] == 1:
        half = draws.shape[2] // 2
        draws = draws[:, 0, : 2 * half].reshape(-1, 2, half)
    return np.nan_to_num(array_stats.rhat(draws), nan=1.0), np.fmin(bulk, tail)
