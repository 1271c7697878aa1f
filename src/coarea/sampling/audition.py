"""Choose where chains start on a rugged density, such as that of an oscillator's parameters.

There most starts lead to local modes with no mass, and all chains might agree on one.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from coarea.compilation import cores
from coarea.mcmc.adaptation import is_negligible
from coarea.mcmc.chain import Chain, Kernel
from coarea.reduction.landscape import Landscape
from coarea.reduction.reduce import Reduction

_SCOUTS, _POINTS_PER_SCOUT, _WARMUP = 10, 32, 70
# Rough fits whose centres are this many of their widths apart have found different modes.
_APART = 10.0


def is_rugged(landscape: Landscape) -> bool:
    cloud = landscape.cloud
    heights = landscape.probe.log_density(cloud.centres)[0]
    is_apart = np.ptp(cloud.centres, axis=0) > _APART * cloud.scale
    return bool(is_apart.any() or is_negligible(-np.ptp(heights), len(cloud.scale)))


def audition(reduction: Reduction, kernel: Kernel, seed: np.random.SeedSequence) -> np.ndarray:
    """The ends of short chains that found mass, heaviest first. No row may be rigid."""
    landscape, usual = reduction.starts.landscape, reduction.starts.points[:4]
    count = _SCOUTS * int(np.clip(1e5 // landscape.probe.size, 1, _POINTS_PER_SCOUT))
    fresh = landscape.rng.uniform(-2, 2, (count, landscape.probe.size))
    heights = landscape.log_penalised(fresh, landscape.rigid)
    best = np.argsort(-heights)[: min(_SCOUTS, np.isfinite(heights).sum())]
    positions = reduction.positions(np.vstack([usual, fresh[best]]))
    scouts = [Chain(kernel, x, reduction.scale, seed.spawn(1)[0]) for x in positions]
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda scout: deque(scout.fit_metric(_WARMUP), maxlen=0), scouts))
    masses = np.array([scout.log_mass(scout.recent) for scout in scouts if scout.recent])
    order = np.argsort(-masses)[: np.sum(~is_negligible(masses - masses.max(), len(usual[0])))]
    return np.stack([scouts[index].state.position for index in order])
