"""Polytopes beside hopsy, and bounds beside what a user would write by hand.

python -m benchmarks.bounds [name ...]
"""

import resource
import sys
import time
import warnings
from functools import partial

import jax
import numpy as np

import coarea
from benchmarks import bounded_problems as problems
from coarea.compilation import one_blas_thread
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


def varying(draws):
    return draws[..., np.ptp(draws, axis=(0, 1)) > 1e-9 * np.abs(draws).max(axis=(0, 1)) + 1e-13]


def least_ess(draws):
    blocks = np.array_split(draws := varying(draws), 1 + draws.size // 2**20, axis=2)
    return min(np.minimum(mixing.bulk_ess(x), mixing.tail_ess(x)).min() for x in blocks)


class Hopsy:
    """On a polytope that coarea has presolved and rounded, with its best proposal and thinning."""

    def __init__(self, plan, measurements, rounds):
        """If it `rounds`, it goes on to its own rounding, whose time counts."""
        import hopsy

        target = plan.reduction.target
        walls, size = target.walls, target.size
        normals, room = np.vstack([walls.axes, -walls.axes]), np.append(walls.upper, -walls.lower)
        widths = np.linalg.norm(normals, axis=1)
        # A round body reaches at most as many widths as it has dimensions. Far walls only cost.
        is_near = room < 2 * size * widths
        problem = hopsy.Problem((normals / widths[:, None])[is_near], (room / widths)[is_near])
        shift, axes, self.rounding = np.zeros(size), np.eye(size), 0.0
        if rounds:  # Dropping redundant walls takes longer than it saves on the large models.
            problem, self.rounding = timed(hopsy.round, problem, size < 100)
            shift, axes = problem.shift, problem.transformation
        corners = np.vstack([shift, shift + axes.T])
        self._centre, *ends = np.asarray(jax.vmap(target.density.values)(corners)["v"])
        self._axes, normals, model = (ends - self._centre).T, problem.A, ()
        self._proposals = [hopsy.UniformCoordinateHitAndRunProposal]
        self._proposals += [hopsy.BilliardWalkProposal] * (size < 100)
        if measurements:
            # In these axes its normal density reads only the first few coordinates.
            which, values, sds = measurements
            turn, triangle = np.linalg.qr((self._axes[which] / sds[:, None]).T, "complete")
            root, mean, covariance = (
                np.linalg.inv(triangle[: len(sds)].T),
                np.zeros(size),
                np.eye(size),
            )
            mean[: len(sds)] = root @ ((values - self._centre[which]) / sds)
            covariance[: len(sds), : len(sds)] = root @ root.T
            model = (hopsy.Gaussian(mean, covariance, list(range(len(sds), size))),)
            self._axes, normals = self._axes @ turn, normals @ turn
        self._problem, self._size = hopsy.Problem(normals, problem.b, *model), size

    def rate(self, wanted, seconds):
        """With its rounding, up to `wanted` effective draws. Also its choices, and its draws."""

        def trial(choice):
            draws, spent = self._run(*choice, 0, min(seconds / 5, 5))
            return least_ess(draws) / spent

        # Thinnings for about so many draws in a trial, since the cost of a step differs by far.
        counts = (300, 3000, 30_000) if self._size < 100 else (1000,)
        steps = {x: seconds / 5 / self._step_time(x) for x in self._proposals}
        choices = [(x, int(steps[x] / n) + 1) for x in steps for n in counts]
        choice = max(choices, key=trial) if choices[1:] else choices[0]
        runs = [self._run(*choice, seed, seconds) for seed in SEEDS]
        shortest = min(x.shape[1] for x, _ in runs)
        # One short run would understate its least ESS, so the seeds count as chains of one run.
        draws = np.vstack([x[:, :shortest] for x, _ in runs])
        spent = sum(time * shortest / x.shape[1] for x, time in runs)
        rate = wanted / (self.rounding + wanted / least_ess(draws) * spent)
        return rate, f"{choice[0].__name__.removesuffix('Proposal')}, {choice[1]:,}", draws

    def _run(self, proposal, thinning, seed, seconds):
        """The fluxes after the first tenth, and the time that their draws took."""
        count = max(int(seconds / self._step_time(proposal) / thinning), 20)
        draws, spent = self._sample(proposal, seed, count, thinning)
        return draws[:, count // 10 :] @ self._axes.T + self._centre, 0.9 * spent

    def _step_time(self, proposal):
        steps = 1
        while (spent := self._sample(proposal, 0, 1, steps)[1]) < 0.05:
            steps *= 3
        return spent / steps

    def _sample(self, proposal, seed, count, thinning):
        import hopsy

        chain = hopsy.MarkovChain(self._problem, proposal, starting_point=np.zeros(self._size))
        (_, draws), spent = timed(
            hopsy.sample, chain, hopsy.RandomNumberGenerator(seed), count, thinning
        )
        return draws, spent


def against_hopsy(name, source, count, wanted):
    network = problems.Network.read(source)
    measurements = network.measure(count) if count else None
    model, options = network.model(measurements), {"warmup": 100, "progress": False}
    trial, cold = timed(coarea.sample, model, draws=500, seed=0, **options)
    compiling = cold - timed(coarea.sample, model, draws=500, seed=0, **options)[1]
    length, rates = int(500 * wanted / least_ess(trial.posterior["v"].values) / 1.1), []
    for seed in SEEDS:
        trace, spent = timed(coarea.sample, model, draws=length, seed=seed, **options)
        rates.append(least_ess(draws := trace.posterior["v"].values) / spent)
    ours, peak = np.median(rates), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    is_small, is_free = wanted > 4000, draws.std(axis=(0, 1)) > 1e-9
    # Its own rounding ignores the measurements, and it does far better with coarea's.
    for rounds in (False,) if count else (True, False)[: 1 + is_small]:
        with one_blas_thread():
            peer = Hopsy(coarea.prepare(model, seed=0), measurements, rounds)
            theirs, choice, other = peer.rate(wanted, 3 if is_small else 45)
        both = [x[..., is_free] for x in (draws, other)]
        gaps = np.subtract(*(x.mean(axis=(0, 1)) for x in both))
        gaps /= np.hypot(*map(mixing.error_of_mean, both))
        rounding = f"its own, {peer.rounding:.0f} s" if rounds else "coarea's, free"
        print(
            f"| {name} | {ours:,.0f} | {theirs:,.1f} | {ours / theirs:.1f} | {choice} | {rounding} "
            f"| {np.abs(gaps).max():.1f} | {compiling:.1f} | {peak:.1f} |",
            flush=True,
        )


def against_hand(name, build):
    """What is written by hand is not presolved, or coarea would substitute the slack away."""

    def run(by_hand, seed):
        model = models[by_hand]
        plan = make_plan(model, np.random.SeedSequence(seed), Options(presolve=not by_hand))
        return coarea.sample(plan, draws=1000, seed=seed, progress=False)

    models, cells = {x: build(by_hand=x) for x in (False, True)}, []
    for by_hand in models:
        cold, results = timed(run, by_hand, SEEDS[0])[1], []
        for seed in SEEDS[: 1 if cold > 60 else None]:
            trace, spent = timed(run, by_hand, seed)
            own = (trace.posterior[x].values for x in models[False].program.parameters)
            ess = least_ess(np.dstack([x.reshape(4, 1000, -1) for x in own]))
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
