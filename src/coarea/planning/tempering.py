"""Tune the loosened target, so that a chain goes from its tight end to its loose one and back."""

from dataclasses import replace

import numpy as np

from coarea.geometry.metric import Metric
from coarea.mcmc.adaptation import Phase, StepSize
from coarea.mcmc.chain import State
from coarea.mcmc.loosening import TAIL, Excursions, Loosened, Path
from coarea.mcmc.metric import estimate_metric
from coarea.mcmc.moves import Moves
from coarea.planning.census import NEGLIGIBLE, Census
from coarea.planning.pilots import USUAL_RUN, Pilots, stacked
from coarea.planning.reduction import Reduction

# The Gaussian and the solver are dense, which costs a millisecond a step at about this size.
_MAX_SIZE = 500
_STRETCHES, _CHAINS, _ROUND, _MAX_ROUNDS = 10, 4, 100, 30
# A run may take this many times the steps that it would without, or half a minute's work.
_MOST_SLOWDOWN, _PATIENCE = 30.0, 1e10


def tune_loosening(
    reduction: Reduction, census: Census, seed: np.random.SeedSequence, tight_pilots: Pilots
) -> Excursions | None:
    """None if no pilot makes the round trip within the budget."""
    target, rng = reduction.target, np.random.default_rng(seed)
    budget, halvings = tight_pilots.budget, tight_pilots.settings.max_halvings
    size = target.size + target.n_rows + 1
    if size > _MAX_SIZE or target.redundancy is not None or not budget.has_left():
        return None
    loosened, scale = (
        Loosened(target, _path(reduction, census, rng)),
        census.components[0].metric.scale,
    )
    metric = Metric.of(np.concatenate([scale, np.ones(target.n_rows), [TAIL]]))
    starts = np.resize([x.positions[-1] for x in census.components], (_CHAINS, target.size))
    states = stacked(np.pad(starts, [(0, 0), (0, size - target.size)]), StepSize.first())
    level_rounds, trips, tight, steps = 0, 0.0, 0, 0.0
    for _ in range(_MAX_ROUNDS):
        pilots = Pilots(loosened, size, Moves(), seed.spawn(1)[0], budget, halvings)
        draws = pilots.follow(states, metric, Phase.METRIC, _ROUND)
        states, looseness = State.after(draws, np.full(_CHAINS, 20.0)), draws.positions[..., -1]
        excess = _log_excess(looseness)
        if np.ptp(excess) < 2.5:  # Each stretch has about its share of the draws.
            level_rounds, trips = level_rounds + 1, trips + _round_trips(looseness)
            tight, steps = tight + int(np.sum(looseness <= 0)), steps + draws.stat("n_steps").sum()
        if level_rounds == 4 or not budget.has_left():
            break
        # Once the bias is about right, a full correction would add as much noise as it removes.
        slopes = loosened.path.slopes - np.diff(excess) / (1 + level_rounds)
        loosened = replace(loosened, path=loosened.path._replace(slopes=slopes))
        pooled = draws.pooled()
        metric = estimate_metric(metric, pooled.positions, pooled.accelerations)
    if not trips:
        return None
    work, usual = reduction.work, census.components[0].steps + 1
    affordable = max(_MOST_SLOWDOWN * usual, _PATIENCE / (USUAL_RUN * work)) * tight / steps
    # With half a round trip for each draw, about one draw in three is effective.
    returns = int(np.ceil(min(0.5 * tight / trips, affordable)))
    step_size = np.exp(np.median(states.step_size.log_value))
    longest = 20 * level_rounds * _CHAINS * _ROUND // trips + 20 * returns
    return Excursions(loosened.path, metric, step_size, returns, int(longest))


def _path(reduction: Reduction, census: Census, rng: np.random.Generator) -> Path:
    """To a Gaussian that covers all that the pilots saw, under which the equations say little."""
    heaviest = census.components[0]
    known = [rng.choice(x.positions, 64) for x in census.components]
    seen = np.vstack([*known, census.ends[census.labels != NEGLIGIBLE]])
    centre, widths = seen.mean(axis=0), np.hypot(seen.std(axis=0), 0.1 * heaviest.metric.scale)
    whitened = (seen - centre) / widths
    # The draws lie on the set, and the Gaussian must reach off it.
    root = np.linalg.cholesky(0.8 * whitened.T @ whitened / len(seen) + 0.2 * np.eye(len(centre)))
    whitening = np.linalg.inv(root) / widths
    squares = np.sum(((heaviest.positions - centre) @ whitening.T) ** 2, axis=1)
    spreads = np.zeros(0)
    if reduction.target.n_rows:
        points = centre + rng.standard_normal((64, len(centre))) @ root.T * widths
        spreads = 2 * np.nanquantile(np.abs(reduction.linearise(points)[0]), 0.7, axis=0)
    log_peak = np.mean(heaviest.log_densities + 0.5 * squares)
    return Path(centre, whitening, log_peak, spreads, np.zeros(_STRETCHES))


def _log_excess(looseness: np.ndarray) -> np.ndarray:
    """The log of the draws' density at each knot of the bias, up to a constant."""
    places = np.clip(looseness.ravel(), 0, 1) * _STRETCHES
    counts = np.maximum(1 - np.abs(places[:, None] - np.arange(_STRETCHES + 1)), 0).sum(axis=0)
    widths = np.ones(_STRETCHES + 1)
    widths[[0, -1]] = 0.5 + _STRETCHES * TAIL * np.sqrt(np.pi / 2)
    return np.log(counts / widths + 0.1)


def _round_trips(looseness: np.ndarray) -> float:
    ends = (x[(x <= 0) | (x >= 1)] > 0 for x in looseness)
    return sum(np.count_nonzero(np.diff(x)) for x in ends) / 2
