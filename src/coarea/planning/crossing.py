"""See whether pilot chains cross between components, and how often."""

import numpy as np
from scipy.sparse.csgraph import shortest_path

from coarea.geometry.rank import involved_columns
from coarea.mcmc.chain import MAX_HALVINGS
from coarea.planning.atlas import MAX_CURVED_DIMENSION, MAX_JUMPED
from coarea.planning.census import Census
from coarea.planning.components import (
    Component,
    nearest_component,
    slow_coordinates,
    two_groups,
)
from coarea.planning.pilots import Pilots
from coarea.planning.reduction import Reduction

# Charts are fitted to this many draws of each component, as far as a quarter of the budget goes.
_CHARTED = (240, 1600)
# They come from many chains of this length, since a few long ones may miss a slow corner.
_STRETCH = 80
# The iterations of each chain of a trial, and how many components get one.
_TRIAL, _MAX_TRIED = 60, 64
# The share of the variance of a component's indicator that may lie between such chains: it is
# about that of 1 effective draw in 9, with which a usual run has just enough.
_QUICK = 0.15


def longer(pilots: Pilots, census: Census, most: int = _CHARTED[1]) -> list[Component]:
    """The components with enough new draws to fit charts to, from wherever pilots have been."""
    count = int(np.clip(pilots.budget.iterations / 4 / len(census.components), _CHARTED[0], most))
    seen = [
        x._replace(positions=np.vstack([x.positions, census.ends[census.labels == index]]))
        for index, x in enumerate(census.components)
    ]
    return [
        old._replace(positions=new.pooled().positions, log_densities=new.stat("lp").ravel())
        for old, new in zip(seen, pilots.draw(seen, count // _STRETCH, _STRETCH), strict=True)
    ]


def bottleneck(pilots: Pilots, reduction: Reduction, census: Census) -> Component | None:
    """The one component with more draws, if chains are slow in it where jumps would help.

    They do in few dimensions, and where a slow coordinate has two modes.
    """
    (component,), landscape = census.components, reduction.starts.landscape
    rows, size = np.union1d(landscape.binding, reduction.target.lifted_rows), landscape.probe.size
    shaping = involved_columns(landscape.survey.jacobians[:, rows]) | (not len(rows))
    is_small = pilots.dimension - (size - shaping.sum()) <= MAX_CURVED_DIMENSION

    def would_help(component: Component) -> bool:
        draws = component.positions[:, :size]
        is_slow = slow_coordinates(draws, component.metric.scale[:size])
        if is_small and (is_slow & shaping).any():
            return True
        seen = np.vstack([draws, census.ends[census.labels == 0, :size]])
        return two_groups(seen[:, is_slow]) is not None

    # Beyond a corner or in a heavy tail lie places that a leader's few draws do not show.
    is_rough = pilots.settings.max_halvings < MAX_HALVINGS or len(landscape.yielding)
    if not (0 < pilots.dimension <= MAX_JUMPED and (is_rough or would_help(component))):
        return None
    # A leader's few draws are only a hint, and jumps take a second compilation.
    return longer(pilots, census)[0] if would_help(longer(pilots, census, 640)[0]) else None


def cross(pilots: Pilots, components: list[Component]) -> tuple[bool, bool]:
    """Whether chains from all components lead into one, and whether they soon forget which."""
    components = components[:_MAX_TRIED]
    chains = max(8 // len(components), 1)
    chunks = pilots.draw(components, chains, _TRIAL)
    references = [features(x.positions, x.log_densities) for x in components]
    draws = np.vstack([features(x.pooled().positions, x.stat("lp").ravel()) for x in chunks])
    labels = nearest_component(draws, references).reshape(-1, _TRIAL)

    links = np.eye(len(components), dtype=bool)
    links[np.repeat(np.arange(len(components)), chains)[:, None], labels] = True
    is_linked = bool(np.isfinite(shortest_path(links)).all(axis=0).any())
    visits = labels[:, _TRIAL // 6 :, None] == np.arange(len(components))
    between, total = visits.mean(axis=1).var(axis=0).sum(), visits.var(axis=(0, 1)).sum()
    # A light component is seldom visited, so its share of the variance is all noise.
    return is_linked, is_linked and bool(between <= _QUICK * total + 0.005)


def features(points: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """By which draws are given to components: nested ones differ in their distance from zero."""
    return np.column_stack([points, log_densities, np.linalg.norm(points, axis=1)])
