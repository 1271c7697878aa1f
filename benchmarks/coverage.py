"""Whether standard errors cover, and p-values are uniform, over repeated seeds.

python -m benchmarks.coverage [seeds]
"""

import sys

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import coarea
from tests.support import independent, normal

QUANTILES = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
GRID = np.array([0.5, 1.0, 2.0, 4.0])


def gap(p):
    return p["x"][1] - p["x"][0] ** 2


def gap_density(z):
    return stats.norm.pdf(np.add.outer(z, QUANTILES**2)).mean(axis=-1)


def profile_scores(model, quantity, density):
    def scores(seed):
        result = coarea.free_energy(model, quantity, GRID, seed=seed, draws=300, progress=False)
        return ((result.free_energy + np.log(density)) / result.free_energy_se).values

    return scores


def law_scores(seed):
    """The shift in the mean of the quantity that the estimate leaves, over its stated error."""
    (law,) = normal(x=2).set_prior(gap, dist.Normal(-1, 0.7), seed=seed).laws
    z = -1 + 0.7 * QUANTILES[100::200]
    weights = np.exp(jnp.vectorize(law.log_weight)(z)) * gap_density(z) / stats.norm(-1, 0.7).pdf(z)
    return [np.average(QUANTILES[100::200], weights=weights) / law.error]


def conflicts(quantity, scale, seeds):
    """With values that are drawn from the prior."""
    rng = np.random.default_rng(0)
    for seed in range(seeds):
        value = np.array(quantity({"x": rng.normal(size=2)}))
        value = value + scale * rng.normal(size=value.shape)
        yield value, coarea.conflict(normal(x=2).constrain(quantity, value, scale=scale), seed=seed)


def report_scores(name, scores):
    scores = np.ravel(scores)
    rms, covered = np.sqrt(np.mean(scores**2)), np.mean(np.abs(scores) < 2)
    print(f"| {name} | {rms:.2f} | {covered:.0%} |", flush=True)


def report_p_values(name, reports):
    p = np.array([report.p_value for _, report in reports])
    print(
        f"| {name} | {np.mean(p < 0.1):.0%} | {stats.kstest(p, 'uniform').pvalue:.2f} |", flush=True
    )


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 40
    exponentials = independent(x=dist.Exponential().expand((2,)))
    print("| estimate | rms of error / se | within 2 se |\n|---|--:|--:|")
    for name, scores in {
        "profile of y − x²": profile_scores(normal(x=2), gap, gap_density(GRID)),
        "profile of a sum of exponentials": profile_scores(
            exponentials, lambda p: p["x"].sum(), stats.gamma(2).pdf(GRID)
        ),
        "`set_prior` on y − x²": law_scores,
    }.items():
        report_scores(name, [scores(seed) for seed in range(seeds)])
    rigid = list(conflicts(gap, 0.0, seeds))
    errors = [(x.log_evidence - np.log(gap_density(z))) / x.log_evidence_se for z, x in rigid]
    report_scores("evidence of y − x², rigid", errors)
    print("\n| constraint | p < 0.1 | Kolmogorov–Smirnov p |\n|---|--:|--:|")
    report_p_values("y − x², rigid", rigid)
    tall = conflicts(lambda p: jnp.append(p["x"], jnp.array([gap(p), p["x"].prod()])), 0.3, seeds)
    report_p_values("four curved soft equations in two parameters", list(tall))
