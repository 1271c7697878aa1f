import numpy as np

from coarea.geometry.metric import Metric
from coarea.mcmc.metric import estimate_metric


def test_a_chain_that_has_run_away_keeps_its_metric():
    metric, noise = Metric.of(np.ones(8)), np.random.default_rng(0).standard_normal((50, 8))
    assert estimate_metric(metric, 1e200 * noise, noise) is metric
