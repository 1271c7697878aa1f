"""Say which of a plan's components each draw lies in, and count the crossings between them."""

import numpy as np

from coarea.compilation import Rowwise
from coarea.mcmc.chain import STATS
from coarea.model.program import Arrays
from coarea.planning.components import nearest_component
from coarea.planning.crossing import features
from coarea.planning.plan import Plan
from coarea.sampling.draws import Draws


def note_components(plan: Plan, draws: Draws, recorder: Rowwise) -> None:
    """It goes by the stored values, so that it also serves the draws from a checkpoint."""
    draws.attrs["crossings"] = 0
    if len(plan.components) < 2:
        return
    names = [x for x in plan.model.program.parameters if x in draws.values] or list(draws.values)

    def rows(values: Arrays, log_densities: np.ndarray) -> np.ndarray:
        count = log_densities.size
        points = np.hstack([np.reshape(values[name], (count, -1)) for name in names], dtype=float)
        return features(points, log_densities.ravel())

    references = [rows(recorder(x.positions)[0], x.log_densities) for x in plan.components]
    log_densities = draws.stats[..., STATS.index("lp")]
    labels = nearest_component(rows(draws.values, log_densities), references)
    draws.components = labels.reshape(log_densities.shape)
    draws.attrs["crossings"] = int(np.count_nonzero(np.diff(draws.components)))
