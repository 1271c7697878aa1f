"""R-hat and effective sample sizes, of arrays of shape (chains, draws, elements).

They are ArviZ's statistics, from NumPyro's estimators: importing ArviZ's takes longer than a small
run does.
"""

import numpy as np
from scipy.special import ndtri

_BLOCK_NUMBERS = 2**20


def rhat(draws: np.ndarray) -> np.ndarray:
    """Of the ranks of split chains: the larger of those for location and for spread."""
    from numpyro.diagnostics import gelman_rubin

    halves = _halves(draws)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    return np.fmax(*(gelman_rubin(_normal_scores(x)) for x in (halves, folded)))


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    return _ess(_normal_scores(draws))


def tail_ess(draws: np.ndarray) -> np.ndarray:
    return np.fmin(*(_ess(1.0 * (draws <= x)) for x in np.quantile(draws, [0.05, 0.95], (0, 1))))


def error_of_mean(draws: np.ndarray) -> np.ndarray:
    blocks = np.array_split(draws, min(1 + draws.size // _BLOCK_NUMBERS, draws.shape[2]), axis=2)
    return np.concatenate([x.std(axis=(0, 1), ddof=1) / np.sqrt(_ess(x)) for x in blocks])


@np.errstate(all="ignore")
def _ess(draws: np.ndarray) -> np.ndarray:
    from numpyro.diagnostics import effective_sample_size

    sizes, count = effective_sample_size(_halves(draws)), draws[..., 0].size
    # For chains that alternate, the estimate is huge or negative.
    return 1 / np.maximum(1 / sizes, 1 / (count * np.log10(count)))


def _halves(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    def scores(values: np.ndarray) -> np.ndarray:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = np.cumsum(counts) - (counts - 1) / 2
        return ndtri((ranks - 3 / 8) / (len(values) + 1 / 4))[places]

    return np.apply_along_axis(scores, 0, draws.reshape(-1, draws.shape[2])).reshape(draws.shape)
