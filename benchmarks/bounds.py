"""Polytopes beside hopsy, and bounds beside what a user would write by hand.

python -m benchmarks.bounds [name ...]
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
from scipy.linalg import null_space

import coarea
from benchmarks import bounded_problems as problems
from coarea.compilation import one_blas_thread
from coarea.planning.presolve import Presolved
from coarea.planning.stages import Options, make_plan
from coarea.sampling import mixing

SEEDS = 1, 2, 3
# The model in cobra, how many fluxes are measured, and the effective draws that are wanted.
NETWORKS = {
    "core": ("textbook", 0, 20_000),
    "core_measured": ("textbook", 4, 20_000),
    "iJO1366": ("iJO1366", 0, 4000),
    "iJO1366_measured": ("iJO1366", 10, 4000),
    "salmonella": ("salmonella", 0, 4000),
}
BY_HAND = {
    "tourism": partial(problems.tourism, 0),
    "spline": problems.spline,
    "process": problems.process,
    "concave": problems.concave,
}


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def least_ess(draws):
    draws = draws[..., np.ptp(draws, axis=(0, 1)) > 1e-9 * np.abs(draws).max(axis=(0, 1))]
    return np.minimum(mixing.bulk_ess(draws), mixing.tail_ess(draws)).min()


class Hopsy:
    """On the presolved polytope, with its best proposal and thinning in short trials."""

    def __init__(self, network, measurements):
        import hopsy

        presolved = Presolved.of(network.model())
        polytope, back, kept = presolved.polytope.merged()
        basis, start = (
            null_space(polytope.matrix.toarray()),
            presolved.point[~presolved.is_fixed][kept],
        )
        walls = (
            np.vstack([basis, -basis]),
            np.append(polytope.upper - start, start - polytope.lower),
        )
        # Dropping redundant walls takes longer than it saves on the large models.
        rounded, self.rounding = timed(hopsy.round, hopsy.Problem(*walls), len(start) < 100)
        back = presolved.filling.after(back)
        self._axes = back.matrix @ basis @ rounded.transformation
        self._centre = back(start + basis @ rounded.shift)
        size, model = basis.shape[1], ()
        proposals = [hopsy.UniformCoordinateHitAndRunProposal, hopsy.BilliardWalkProposal]
        if measurements:
            which, values, sds = measurements
            slopes = self._axes[which] / sds[:, None]
            # Its Gibbs sampler needs a proper normal. This one is a thousand radii wide.
            covariance = np.linalg.inv(slopes.T @ slopes + 1e-6 * np.eye(size))
            mean = covariance @ slopes.T @ ((values - self._centre[which]) / sds)
            model = (hopsy.Gaussian(mean, (covariance + covariance.T) / 2),)
            proposals = [hopsy.TruncatedGaussianProposal, *proposals]
        self._problem, self._size = hopsy.Problem(rounded.A, rounded.b, *model), size
        self._proposals = proposals

    def choose(self, seconds):
        def rate(choice):
            draws, spent = self.run(*choice, 0, seconds)
            return np.median(mixing.bulk_ess(draws[..., np.ptp(draws[0], axis=0) > 1e-9])) / spent

        # Thinnings for about so many draws in a trial, since their cost differs by far.
        choices = [
            (x, n)
            for x in self._proposals
            for n in (100, 1000, 10_000)[: 1 + 2 * (self._size < 100)]
        ]
        choices = [(x, max(int(seconds / self._step_time(x) / n), 1)) for x, n in choices]
        return max(choices, key=rate)

    def run(self, proposal, thinning, seed, seconds):
        """The fluxes after the first tenth, and the time that their draws took."""
        import hopsy

        chain, rng = self._chain(proposal), hopsy.RandomNumberGenerator(seed)
        count = max(int(seconds / self._step_time(proposal) / thinning), 20)
        (_, draws), spent = timed(hopsy.sample, chain, rng, count, thinning)
        return draws[:, count // 10 :] @ self._axes.T + self._centre, 0.9 * spent

    def _chain(self, proposal):
        import hopsy

        return hopsy.MarkovChain(self._problem, proposal, starting_point=np.zeros(self._size))

    def _step_time(self, proposal):
        import hopsy

        steps, spent = 1, 0.0
        while spent < 0.05:
            steps *= 3
            spent = timed(
                hopsy.sample, self._chain(proposal), hopsy.RandomNumberGenerator(0), 1, steps
            )[1]
        return spent / steps


def against_hopsy(name, source, count, wanted):
    """Each side's rate is `wanted` over its time to get there, with its rounding or warm-up."""
    network = problems.Network.read(source)
    measurements = network.measure(count) if count else None
    model, options = network.model(measurements), {"warmup": 100, "progress": False}
    trial, cold = timed(coarea.sample, model, draws=500, seed=0, **options)
    compiling = cold - timed(coarea.sample, model, draws=500, seed=0, **options)[1]
    length, ours = int(500 * wanted / least_ess(trial.posterior["v"].values) / 1.2), []
    for seed in SEEDS:
        trace, spent = timed(coarea.sample, model, draws=length, seed=seed, **options)
        ours.append(least_ess(draws := trace.posterior["v"].values) / spent)
    with one_blas_thread():
        peer, seconds = Hopsy(network, measurements), 5 if wanted > 4000 else 40
        choice = peer.choose(seconds / 5)
        runs = [peer.run(*choice, seed, seconds) for seed in SEEDS]
    theirs = np.median([wanted / (peer.rounding + wanted / least_ess(x) * y) for x, y in runs])
    shortest = min(x.shape[1] for x, _ in runs)
    both = draws, np.vstack([x[:, :shortest] for x, _ in runs])
    both = [x[..., draws.std(axis=(0, 1)) > 1e-9] for x in both]
    gaps = np.subtract(*(x.mean(axis=(0, 1)) for x in both)) / np.hypot(
        *map(mixing.error_of_mean, both)
    )
    print(
        f"| {name} | {np.median(ours):,.0f} | {theirs:,.1f} | {np.median(ours) / theirs:.1f} | "
        f"{choice[0].__name__.removesuffix('Proposal')}, {choice[1]:,} | {compiling:.1f} | "
        f"{peer.rounding:.1f} | {np.abs(gaps).max():.1f} |",
        flush=True,
    )


def against_hand(name, build):
    """What is written by hand is not presolved, or coarea would substitute the slack away."""

    def run(by_hand, seed):
        model = models[by_hand]
        plan = make_plan(model, np.random.SeedSequence(seed), Options(presolve=not by_hand))
        return coarea.sample(plan, draws=2000, seed=seed, progress=False)

    models, cells = {x: build(by_hand=x) for x in (False, True)}, []
    for by_hand in models:
        cold, results = timed(run, by_hand, SEEDS[0])[1], []
        for seed in SEEDS:
            trace, spent = timed(run, by_hand, seed)
            own = (trace.posterior[x].values for x in models[False].program.parameters)
            ess = least_ess(np.dstack([x.reshape(4, 2000, -1) for x in own]))
            results.append((ess / spent, trace.sample_stats["diverging"].sum().item(), spent))
        rates, divergences, times = np.transpose(results)
        cells.append((np.median(rates), divergences.sum(), cold - times[0]))
    (ours, theirs), divergences, compiling = np.transpose(cells)
    print(
        f"| {name} | {ours:,.0f} | {theirs:,.1f} | {ours / theirs:.2f} | "
        f"{divergences[0]:.0f} / {divergences[1]:.0f} | {compiling[0]:.1f} / {compiling[1]:.1f} |",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", coarea.SamplingWarning)
    for name in sys.argv[1:] or [*NETWORKS, *BY_HAND]:
        if name in NETWORKS:
            against_hopsy(name, *NETWORKS[name])
        else:
            against_hand(name, BY_HAND[name])
