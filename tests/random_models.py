"""Seeded random models, each judged against an estimate that shares no code with coarea.

python -m tests.random_models 0 200
"""

import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import coarea

BATCH = 1_000_000


class RandomModel(NamedTuple):
    """Standardised parameters x have simple priors; the model sees x in random units."""

    kinds: np.ndarray
    shapes: np.ndarray
    units: np.ndarray
    row_units: np.ndarray
    factors: np.ndarray
    """(rows, terms, 3): each term is a product of three entries of (x, 1)."""
    coefficients: np.ndarray
    scale: float

    @classmethod
    def draw(cls, rng):
        size = rng.integers(2, 7)
        rows = rng.integers(1, min(size, 3))
        factors = np.where(
            rng.random((rows, 4, 3)) < 0.6, rng.integers(size, size=(rows, 4, 3)), size
        )
        factors[:, :, 0] = rng.integers(size, size=(rows, 4))
        return cls(
            rng.choice(["real", "real", "positive", "interval"], size),
            rng.uniform(1.5, 4, (size, 2)),
            10 ** rng.uniform(-9, 9, size),
            10 ** rng.uniform(-9, 9, rows),
            factors,
            rng.standard_normal((rows, 4)),
            rng.choice([0.0, 0.0, 1e-5]),
        )

    def prior_draws(self, rng, count):
        draw = {
            "real": lambda a, b: rng.normal((a - b) / 3, 1, count),
            "positive": lambda a, b: rng.gamma(a, 1 / b, count),
            "interval": lambda a, b: rng.beta(a, b, count),
        }
        return np.stack([draw[kind](*ab) for kind, ab in zip(self.kinds, self.shapes, strict=True)])

    def polynomial(self, x):
        x = [*x, 1.0]
        return [
            sum(c * x[i] * x[j] * x[k] for c, (i, j, k) in zip(row, terms, strict=True))
            for row, terms in zip(self.coefficients, self.factors, strict=True)
        ]

    def model(self, values):
        names = [f"x{index}" for index in range(len(self.kinds))]
        priors = [
            {
                "real": dist.Normal((a - b) / 3),
                "positive": dist.Gamma(a, b),
                "interval": dist.Beta(a, b),
            }[kind]
            for kind, (a, b) in zip(self.kinds, self.shapes, strict=True)
        ]

        def standardised(p):
            return [p[name] / unit for name, unit in zip(names, self.units, strict=True)]

        model = coarea.from_log_density(
            lambda p: sum(a.log_prob(x) for a, x in zip(priors, standardised(p), strict=True)),
            dict.fromkeys(names, ()),
            supports={
                name: dist.constraints.interval(0, unit) if kind == "interval" else prior.support
                for name, kind, unit, prior in zip(
                    names, self.kinds, self.units, priors, strict=True
                )
            },
            derived={"x": standardised},
        )
        return model.constrain(
            lambda p: [a * b for a, b in zip(self.row_units, self.polynomial(p["x"]), strict=True)],
            self.row_units * values,
            scale=self.row_units * self.scale,
        )


def thin_shell(problem, rng, batches):
    """The constraint's value, and the prior draws that come nearest, in two widths of shell."""
    x = problem.prior_draws(rng, 10_000)
    quantities = np.stack(problem.polynomial(x), axis=1)
    values, widths = quantities[0], np.subtract(*np.quantile(quantities, [0.75, 0.25], axis=0))
    covariance = np.atleast_2d(np.cov(np.tanh((quantities - values) / widths).T))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance + 1e-9 * np.eye(len(values)))) / widths
    for _ in range(batches):
        x = np.hstack([x, problem.prior_draws(rng, BATCH)])
        offsets = whitening @ (np.stack(problem.polynomial(x)) - values[:, None])
        x = x[:, np.argpartition(np.sum(offsets**2, axis=0), [1500, 6000])[:6000]]
    return values, x[:, :1500], x


def disagreement(draws, thin, thick):
    """The largest difference in a bounded moment, in standard errors."""
    scores = []
    for series, near, far in zip(draws, thin, thick, strict=True):
        for power in (1, 2):
            ours, theirs, rough = (
                np.tanh((x - far.mean()) / far.std()) ** power for x in (series, near, far)
            )
            error = np.hypot(array_stats.mcse(ours), theirs.std() / np.sqrt(len(theirs)))
            # The change between the two shells stands for the bias of the thinner one.
            error = np.hypot(error, (theirs.mean() - rough.mean()) / 3)
            scores.append(abs(ours.mean() - theirs.mean()) / error)
    return max(scores)


def judge(seed):
    """Returns "right", "refused" or "wrong", and the details."""
    problem = RandomModel.draw(np.random.default_rng(seed))
    values, *shells = thin_shell(problem, np.random.default_rng([seed, 1]), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trace = coarea.sample(problem.model(values), seed=seed, progress=False)
        except coarea.CoareaError as error:
            return "refused", str(error)
    draws = np.moveaxis(trace.posterior["x"].values, -1, 0)
    if (score := disagreement(draws, *shells)) > 4:
        # Near the edge of the quantity's range the shell is biased: a far thinner one decides.
        score = disagreement(draws, *thin_shell(problem, np.random.default_rng([seed, 1]), 200)[1:])
    notes = f"{score:.1f} errors; " + "; ".join(str(w.message)[:60] for w in caught)
    return "right" if score < 4 else "wrong", notes


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        verdict, notes = judge(seed)
        counts[verdict] += 1
        print(seed, verdict, notes, flush=True)
    print(dict(counts))
