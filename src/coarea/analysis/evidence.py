"""The evidence of constraints, by a ladder of ever tighter soft versions of them.

Each rung adds a slack to every scale. Geometric bridges give the ratios of neighbouring rungs'
normalisers, from the reference down to no slack; or, for rigid rows, to where it stops mattering.
"""

import jax
import numpy as np
from scipy.special import log_ndtr, logsumexp

from coarea.analysis.predictive import Predictive, Sample
from coarea.compilation import jit
from coarea.errors import ModelError
from coarea.model.constraint import log_standard_normal
from coarea.profiles.plain import batch_means, perturbed, standard_error

# The share of one rung's draws that stays effective on the next.
_OVERLAP = 0.3
_MAX_RUNGS = 200
# In spreads. If the evidence still changes with the slack here, it is infinite or zero.
_LEAST_SLACK = 1e-8


class Ladder:
    def __init__(self, predictive: Predictive, reference: Sample) -> None:
        self._predictive, self._rows = predictive, predictive.tested
        low, high = np.quantile(reference.residuals, [0.16, 0.84], axis=0)
        self._spreads = np.where(high > low, (high - low) / 2, predictive.sizes)
        self._has_rigid = bool(self._rows[predictive.landscape.rigid].any())
        self._samples, self._slacks, self._logs = [reference], [np.inf], [0.0]
        self._variance, self.limit = 0.0, 0.0
        """The way that the log evidence runs off with the slack, if it has no limit: ±inf."""
        self._descend()

    @property
    def log_evidence(self) -> tuple[float, float]:
        """With its standard error."""
        return (self.limit, np.nan) if self.limit else (self._logs[-1], np.sqrt(self._variance))

    def log_p_value(self) -> float:
        """Two-sided, for a single row with normal noise. All rungs together reach far tails."""
        pooled = Sample(*map(np.vstack, zip(*self._samples, strict=True)))
        rungs = zip(self._slacks, self._logs, strict=True)
        weights = -logsumexp([self._log_kernel(pooled, x) - log for x, log in rungs], axis=0)
        scores = (pooled.residuals / pooled.scales)[:, self._rows].ravel()
        tails = np.array([logsumexp(weights + log_ndtr(side * scores)) for side in (-1, 1)])
        return float(np.log(2) + tails.min() - logsumexp(tails))

    def _descend(self) -> None:
        level_since, inflow = 0.0, np.zeros(1)
        for _ in range(_MAX_RUNGS):
            last, slack = self._samples[-1], self._next_slack()
            sample = self._predictive.draw(self._predictive.given, slack * self._spreads)
            down, up = (
                _log_mean(
                    0.5
                    * sign
                    * (self._log_kernel(x, slack) - self._log_kernel(x, self._slacks[-1]))
                )
                for x, sign in ((last, 1), (sample, -1))
            )
            # A rung's draws enter two bridges, whose errors are therefore correlated.
            self._variance += float(standard_error(down - inflow)) ** 2
            inflow = up
            self._samples.append(sample)
            self._slacks.append(slack)
            self._logs.append(self._logs[-1] + down[0] - up[0])
            if not slack:
                break
            slopes = (
                self._log_kernel(sample, slack * 1.001) - self._log_kernel(sample, slack)
            ) / 1e-3
            slope = perturbed(batch_means(slopes))
            is_level = abs(slope[0]) < 2.5 * standard_error(slope) + 1e-3
            level_since = max(level_since, slack) if is_level else 0.0
            # What is left falls with the square of the slack, so it is now well below the error.
            if slack < min(level_since / 2.4, 0.1):
                break
            if slack < _LEAST_SLACK and self._has_rigid and not is_level:
                self.limit = -np.sign(slope[0]) * np.inf
                break
        else:
            raise ModelError(
                f"The evidence of {self._rows.sum()} equations takes over {_MAX_RUNGS} steps from "
                "the prior. Ask about fewer constraints at a time."
            )
        self._variance += float(standard_error(inflow)) ** 2

    def _next_slack(self) -> float:
        sample, last = self._samples[-1], self._slacks[-1]
        stride = -(-len(sample.residuals) // 2000)
        sample = Sample(*(x[::stride] for x in sample))
        before = self._log_kernel(sample, last)

        def overlaps(slack: float) -> bool:
            logs = self._log_kernel(sample, slack) - before
            return 2 * logsumexp(logs) - logsumexp(2 * logs) > np.log(_OVERLAP * len(logs))

        if not self._has_rigid and overlaps(0.0):
            return 0.0
        low, high = (1e-2, 1e5) if last == np.inf else (last / 30, last)
        for _ in range(14):
            middle = np.sqrt(low * high)
            low, high = (low, middle) if overlaps(middle) else (middle, high)
        return high

    def _log_kernel(self, sample: Sample, slack: float) -> np.ndarray:
        """What a rung adds to the log density of the reference."""
        if slack == np.inf:
            return np.zeros(len(sample.residuals))
        scales = np.hypot(sample.scales, slack * self._spreads)
        noise, total = sample.residuals / scales, -np.log(scales[:, self._rows]).sum(axis=1)
        for constraint in self._predictive.model.constraints:
            rows = self._predictive.rows_of(constraint)
            own = noise[:, rows[self._rows[rows]]]
            if constraint.noise is None or not own.size:
                total += log_standard_normal(own)
            else:
                total += np.asarray(_log_noise(constraint, own))
        return total


_log_noise = jit(jax.vmap(lambda constraint, x: constraint.log_noise(x), in_axes=(None, 0)))


def _log_mean(logs: np.ndarray) -> np.ndarray:
    """With the columns of `perturbed`."""
    return logs.max() + np.log(perturbed(batch_means(np.exp(logs - logs.max()))))
