"""Choose where chains start on a rugged density, such as that of an oscillator's parameters.

There most starts lead to local modes with no mass, and all chains might agree on one.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from coarea.compilation import cores
from coarea.mcmc.adaptation import is_negligible
from coarea.mcmc.chain import Chain, Kernel
from coarea.planning.landscape import Landscape
from coarea.planning.reduce import Reduction

_SCOUTS, _POINTS_PER_SCOUT, _WARMUP, _ROUNDS = 10, 32, 45, 8
# Rough fits whose centres are this many of their widths apart have found different modes.
_APART = 10.0


def is_rugged(landscape: Landscape) -> bool:
    cloud = landscape.cloud
    heights = landscape.probe.log_density(cloud.centres)[0]
    is_apart = np.ptp(cloud.centres, axis=0) > _APART * cloud.scale
    return bool(is_apart.any() or is_negligible(-np.ptp(heights), len(cloud.scale)))


def audition(reduction: Reduction, kernel: Kernel, seed: np.random.SeedSequence) -> np.ndarray:
    """Where short chains found mass, the heaviest first. No row may be rigid."""
    landscape, usual = reduction.starts.landscape, reduction.starts.points[:4]
    count = _SCOUTS * int(np.clip(1e5 // landscape.probe.size, 1, _POINTS_PER_SCOUT))
    fresh = landscape.rng.uniform(-2, 2, (count, landscape.probe.size))
    heights = landscape.log_penalised(fresh, landscape.rigid)
    best = np.argsort(-heights)[: min(_SCOUTS, np.isfinite(heights).sum())]
    positions = reduction.positions(np.vstack([usual, fresh[best]]))
    scouts = [Chain(kernel, x, reduction.scale, seed.spawn(1)[0]) for x in positions]
    masses, rising = np.full(len(scouts), -1e300), np.arange(len(scouts))
    with ThreadPoolExecutor(cores()) as pool:
        for rounds_left in reversed(range(_ROUNDS)):
            before = masses[rising]
            masses[rising] = list(pool.map(_explore, [scouts[index] for index in rising]))
            # A scout that is behind may only be slow, so it goes on while it could catch up.
            rise = masses[rising] - before
            rising = rising[(rise > 3) & (masses[rising] + rounds_left * rise > masses.max() - 3)]
    order = np.argsort(-masses)[: np.sum(~is_negligible(masses - masses.max(), len(positions[0])))]
    ends, size = np.stack([scouts[index].state.position for index in order]), len(usual[0])
    return ends[far_apart(ends[:, :size] / scouts[order[0]].metric.scale[:size])]


def _explore(scout: Chain) -> float:
    deque(scout.fit_metric(_WARMUP), maxlen=0)
    return max(scout.log_mass(scout.recent), -1e300) if scout.recent else -1e300


def far_apart(points: np.ndarray) -> list[int]:
    """The first point, and then each time the one farthest from those taken."""
    order, distances = [0], np.full(len(points), np.inf)
    while len(order) < len(points):
        distances = np.minimum(distances, np.linalg.norm(points - points[order[-1]], axis=1))
        distances[order[-1]] = -1
        order.append(int(np.argmax(distances)))
    return order
