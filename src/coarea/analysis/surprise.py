"""How unusual the constraints' values are among those that a model predicts.

The statistic is the Mahalanobis distance of normal scores, plus the least-squares misfit where
equations outnumber what the parameters can vary. Its null distribution is simulated, so the
p-value is calibrated whatever the model. For a linear Gaussian one it is the classical χ².
"""

import numpy as np
from scipy.special import chdtrc, gammaln, ndtr

from coarea.analysis.predictive import Predictive, Sample
from coarea.geometry.feasible import descend

_KNOTS = np.linspace(-2.5, 2.5, 11)
# With fewer replicates than this beyond the observed value, the tail is extrapolated.
_RESOLVED = 30
_FITTED = 2000


def log_p_value(predictive: Predictive, sample: Sample, rows: np.ndarray, is_free: bool) -> float:
    """For these rows. `is_free` says that no row constrained the sample."""
    noise = predictive.noise(len(sample.residuals))
    replicates = (sample.residuals - sample.scales * noise)[:, rows]
    # Less their values, so the observed one is zero. It comes first.
    values = np.vstack([np.zeros(rows.sum()), replicates])
    scores = np.stack([_scores(x) for x in values.T], axis=1)
    count, rank = int(rows.sum()), predictive.rank(rows)
    # Axes are fitted to one half, and the statistic is calibrated on the other.
    fitted, tested = np.split(np.arange(len(values)), [len(values) // 2 if count > 1 else 1])[::-1]
    if count == 1:
        return _log_tail(scores[:, 0] ** 2, 1)
    if not is_free or rank == count:
        return _log_tail(_distances(scores[fitted], scores[tested], count), count)
    tested = tested[:: -(-len(tested) // predictive.landscape.probe.affordable(_FITTED, 300))]
    misfits = _misfits(predictive, sample, rows, values, tested)
    return _log_tail(_distances(scores[fitted], scores[tested], rank) + misfits, count)


def _scores(values: np.ndarray) -> np.ndarray:
    """Normal scores, which go on straight beyond the knots."""
    knots = np.quantile(values[1:], ndtr(_KNOTS))
    scores = np.interp(values, knots, _KNOTS)
    for end, inward in ((0, 1), (-1, -1)):
        last, wide = ((knots[end + n * inward] - knots[end]) / (n * inward / 2) for n in (1, 5))
        # The wide slope is less noisy, and holds unless the tail is far from a normal one.
        slope = max(wide if 0.75 * wide < last < 1.33 * wide else last, 1e-300)
        scores += np.minimum(inward * (values - knots[end]), 0) * inward / slope
    return np.clip(scores, -1e100, 1e100)


def _distances(fitted: np.ndarray, tested: np.ndarray, count: int) -> np.ndarray:
    """Squared, along the `count` leading principal axes."""
    centre, (length, size) = fitted.mean(axis=0), fitted.shape
    _, widths, axes = np.linalg.svd((fitted - centre) / np.sqrt(length), full_matrices=False)
    # Too few draws for so many rows underestimate the narrowest widths, or miss axes altogether.
    floor = min(4 * size / length, 1) ** 4 + 1e-24
    along = (tested - centre) @ axes[:count].T
    missed = np.sum((tested - centre) ** 2, axis=1) - np.sum(along**2, axis=1)
    return np.sum(along**2 / np.maximum(widths[:count] ** 2, floor), axis=1) + missed * (
        count > length
    )


def _misfits(
    predictive: Predictive, sample: Sample, rows: np.ndarray, values: np.ndarray, tested: np.ndarray
) -> np.ndarray:
    """In scales. A replicate's fit starts from its own parameters, and the observed from many."""
    landscape, scales = predictive.landscape, np.median(sample.scales[:, rows], axis=0)
    scales = np.where(scales > 0, scales, predictive.rigid_scales[rows])
    linearise, widths = landscape.probe.linearise(np.flatnonzero(rows)), sample.points.std(axis=0)

    def fit(points: np.ndarray, levels: np.ndarray | None, iterations: int) -> np.ndarray:
        found = descend(linearise, points, widths, iterations, sizes=scales, levels=levels)
        return np.nan_to_num(np.sum((found.residuals / scales) ** 2, axis=1), nan=np.inf)

    observed = fit(sample.points[:: len(sample.points) // 32], None, 200).min()
    return np.append(observed, fit(sample.points[tested[1:] - 1], values[tested[1:]], 15))


def _log_tail(statistics: np.ndarray, freedom: int) -> float:
    observed, replicates = statistics[0], np.sort(statistics[1:])
    beyond = np.sum(replicates >= observed)
    if beyond >= _RESOLVED:
        return float(np.log((beyond + 1) / len(statistics)))
    fall = _log_chi2_tail(observed, freedom) - _log_chi2_tail(replicates[-_RESOLVED], freedom)
    # Replicates that were seen beyond it outrank what a χ² tail would say.
    return float(max(np.log(_RESOLVED / len(statistics)) + fall, np.log(beyond / len(statistics))))


def _log_chi2_tail(x: float, freedom: int) -> float:
    leading = (freedom / 2 - 1) * np.log(x / 2) - x / 2 - gammaln(freedom / 2)
    return exact if np.isfinite(exact := np.log(chdtrc(freedom, x))) else leading
