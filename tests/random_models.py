"""Seeded random models, each judged against an estimate that shares no code with coarea.

python -m tests.random_models 0 200

From seed 200 on they have bounds too, and every other one is linear.
"""

import sys
import warnings
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from arviz_stats.base import array_stats

import coarea

BATCH, FIRST_BOUNDED = 1_000_000, 200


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
    separations: np.ndarray
    """Where it is not zero, a real parameter has a second mode so many sds away."""
    has_corners: bool
    freedom: float
    """The degrees of freedom of heavy-tailed noise; 0 for normal noise."""
    loadings: np.ndarray
    """(rows, more): further standard normal parameters enter each row linearly."""

    @classmethod
    def draw(cls, seed):
        """In turn: plain, with modes, with heavy tails, with corners, and with any of those."""
        rng = np.random.default_rng(seed)
        size = rng.integers(2, 7)
        rows = rng.integers(1, min(size, 3))
        factors = np.where(
            rng.random((rows, 4, 3)) < 0.6, rng.integers(size, size=(rows, 4, 3)), size
        )
        factors[:, :, 0] = rng.integers(size, size=(rows, 4))
        if seed >= FIRST_BOUNDED and seed % 2:
            factors[:, :, 1:] = size
        plain = (
            rng.choice(["real", "real", "positive", "interval"], size),
            rng.uniform(1.5, 4, (size, 2)),
            10 ** rng.uniform(-9, 9, size),
            10 ** rng.uniform(-9, 9, rows),
            factors,
            rng.standard_normal((rows, 4)),
        )
        scale = rng.choice([0.0, 0.0, 1e-5])
        has = rng.random(3) < 0.6 if seed % 5 == 4 else np.arange(1, 4) == seed % 5
        more = rng.integers(1, 51 - size) * (seed % 5 > 0 and rng.random() < 0.5)
        return cls(
            *plain,
            rng.uniform(0.01, 0.05) if has[1] else scale,
            has[0] * rng.uniform(5, 14, size) * (rng.random(size) < 0.7),
            bool(has[2]),
            has[1] * rng.choice([1.0, 2.0, 4.0]),
            0.3 * rng.standard_normal((rows, more)) / np.sqrt(more + 1),
        )

    def prior_draws(self, rng, count):
        """The last rows are the further parameters, as the sums that the constraints see."""
        draw = {
            "real": lambda a, b, d: (
                (rng.normal(0, 1, count) + d * (rng.random(count) < 0.35)) / (1 + d / 4)
                + (a - b) / 3
            ),
            "positive": lambda a, b, _: rng.gamma(a, 1 / b, count),
            "interval": lambda a, b, _: rng.beta(a, b, count),
        }
        triples = zip(self.kinds, self.shapes, self.separations, strict=True)
        root = np.linalg.qr(self.loadings.T, mode="r").T
        sums = root @ rng.standard_normal((root.shape[1], count))
        return np.vstack([*(draw[kind](*ab, d) for kind, ab, d in triples), sums])

    def quantities(self, x, xp=np):
        size, rows = len(self.kinds), []
        x, sums = [*x[:size], 1.0], x[size:]
        for row, factors, added in zip(self.coefficients, self.factors, sums, strict=True):
            a, b, c, d = (w * x[i] * x[j] * x[k] for w, (i, j, k) in zip(row, factors, strict=True))
            rows.append(
                added + (xp.maximum(a, b) + abs(c) + d if self.has_corners else a + b + c + d)
            )
        return rows

    def model(self, values):
        names = [f"x{index}" for index in range(len(self.kinds))]
        priors = [
            {
                "real": dist.MixtureSameFamily(
                    dist.Categorical(np.array([0.65, 0.35])),
                    dist.Normal((a - b) / 3 + np.array([0, d]) / (1 + d / 4), 1 / (1 + d / 4)),
                )
                if d
                else dist.Normal((a - b) / 3),
                "positive": dist.Gamma(a, b),
                "interval": dist.Beta(a, b),
            }[kind]
            for kind, (a, b), d in zip(self.kinds, self.shapes, self.separations, strict=True)
        ]
        more = self.loadings.shape[1]

        def standardised(p):
            own = [p[name] / unit for name, unit in zip(names, self.units, strict=True)]
            return jnp.append(jnp.stack(own), self.loadings @ p.get("more", np.zeros(0)))

        def log_prior(p):
            own = sum(a.log_prob(x) for a, x in zip(priors, standardised(p), strict=False))
            return own - 0.5 * jnp.sum(p.get("more", 0.0) ** 2)

        model = coarea.from_log_density(
            log_prior,
            dict.fromkeys(names, ()) | ({"more": more} if more else {}),
            supports={
                name: dist.constraints.interval(0, unit) if kind == "interval" else prior.support
                for name, kind, unit, prior in zip(
                    names, self.kinds, self.units, priors, strict=True
                )
            },
            derived={"x": standardised},
        )
        return model.constrain(
            lambda p: self.row_units * jnp.stack(self.quantities(p["x"], jnp)),
            self.row_units * values,
            scale=self.row_units * self.scale,
            noise=dist.StudentT(self.freedom) if self.freedom else None,
        )


class Limits(NamedTuple):
    """On two combinations of the parameters. Each cuts off a part of the constrained mass."""

    weights: np.ndarray
    is_curved: bool
    lower: np.ndarray = -np.inf
    upper: np.ndarray = np.inf

    @classmethod
    def draw(cls, seed, shell):
        rng = np.random.default_rng([seed, 2])
        open_ = cls(rng.standard_normal((2, len(shell))), seed % 2 == 0)
        first, second = open_.quantities(shell)
        lower, upper = np.quantile(first, [rng.uniform(0.05, 0.4), rng.uniform(0.8, 0.99)])
        ends = np.array([[lower, -np.inf], [upper, np.quantile(second, rng.uniform(0.7, 0.95))]])
        return open_._replace(lower=ends[0], upper=ends[1])

    def quantities(self, x):
        return self.weights @ x * (1 + x[0] if self.is_curved else 1)

    def within(self, x):
        quantities = self.quantities(x).T
        return x[:, ((self.lower <= quantities) & (quantities <= self.upper)).all(axis=1)]


def thin_shell(problem, rng, batches):
    """The constraint's value, and the prior draws that come nearest, in two widths of shell."""
    x = problem.prior_draws(rng, 10_000)
    quantities = np.stack(problem.quantities(x), axis=1)
    values, widths = quantities[0], np.subtract(*np.quantile(quantities, [0.75, 0.25], axis=0))
    if problem.freedom:
        # The value may be an outlier.
        values = values + widths * rng.standard_normal(len(values))
        return values, *resampled(problem, values, rng, batches)
    covariance = np.atleast_2d(np.cov(np.tanh((quantities - values) / widths).T))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance + 1e-9 * np.eye(len(values)))) / widths
    for _ in range(batches):
        x = np.hstack([x, problem.prior_draws(rng, BATCH)])
        offsets = whitening @ (np.stack(problem.quantities(x)) - values[:, None])
        x = x[:, np.argpartition(np.sum(offsets**2, axis=0), [1500, 6000])[:6000]]
    return values, x[:, :1500], x


def resampled(problem, values, rng, batches):
    """The prior draws that win a race, each at the rate of its noise's density, in two counts."""
    x, times = problem.prior_draws(rng, 0), np.zeros(0)
    for _ in range(batches):
        fresh = problem.prior_draws(rng, BATCH)
        noise = (np.stack(problem.quantities(fresh)) - values[:, None]) / problem.scale
        slowness = np.prod(1 + noise**2 / problem.freedom, axis=0) ** ((problem.freedom + 1) / 2)
        x, times = np.hstack([x, fresh]), np.append(times, slowness * rng.exponential(size=BATCH))
        first = np.argpartition(times, [1500, 6000])[:6000]
        x, times = x[:, first], times[first]
    return x[:, :1500], x


def disagreement(draws, thin, thick):
    """The largest difference in a bounded moment, in standard errors."""
    scores = []
    for series, near, far in zip(draws, thin, thick, strict=True):
        for power in (1, 2) if far.std() else ():
            ours, theirs, rough = (
                np.tanh((x - far.mean()) / far.std()) ** power for x in (series, near, far)
            )
            error = np.hypot(array_stats.mcse(ours), theirs.std() / np.sqrt(len(theirs)))
            # The change between the two shells stands for the bias of the thinner one.
            error = np.hypot(error, (theirs.mean() - rough.mean()) / 3)
            scores.append(abs(ours.mean() - theirs.mean()) / error)
    return max(scores)


def judge(seed):
    """Returns "right", "warned", "refused" or, with no warning, "wrong"; and the details."""
    problem = RandomModel.draw(seed)
    values, *shells = thin_shell(problem, np.random.default_rng([seed, 1]), 2)
    model, within = problem.model(values), lambda x: x
    if seed >= FIRST_BOUNDED:
        limits = Limits.draw(seed, shells[0])
        model = model.bound(lambda p: limits.quantities(p["x"]), limits.lower, limits.upper)
        within = limits.within
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trace = coarea.sample(model, seed=seed, progress=False)
        except coarea.CoareaError as error:
            return "refused", str(error)
    draws = np.moveaxis(trace.posterior["x"].values, -1, 0)
    score = disagreement(draws, *map(within, shells))
    # In the tail of the quantity's range the shell is biased: a far thinner one decides.
    for batches in (60, 600):
        if score > 4:
            _, *shells = thin_shell(problem, np.random.default_rng([seed, 1]), batches)
            score = disagreement(draws, *map(within, shells))
    notes = (
        f"{score:.1f} errors; {trace.attrs['solver']}; moves: {trace.attrs['moves'] or None}; "
        + "; ".join(str(w.message)[:60] for w in caught)
    )
    return "warned" if caught else "right" if score < 4 else "wrong", notes


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        verdict, notes = judge(seed)
        counts[verdict] += 1
        print(seed, verdict, notes, flush=True)
    print(dict(counts))
