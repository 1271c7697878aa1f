import numpy as np
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from coarea.sampling import mixing


@given(st.integers(0, 1000), st.floats(-0.9, 0.8), st.floats(0, 0.3), st.sampled_from([0, 8]))
def test_the_statistics_are_those_of_arviz(seed, memory, offset, digits):
    noise = np.random.default_rng(seed).standard_t(5, (4, 2000, 2))
    draws = lfilter([1], [1, -memory], noise, axis=1) + offset * np.eye(4, 1)[..., None]
    draws = draws.round(digits)
    theirs = np.moveaxis(draws, 2, 0)
    np.testing.assert_allclose(mixing.rhat(draws), array_stats.rhat(theirs), 1e-9)
    tail = array_stats.ess(theirs, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(mixing.tail_ess(draws), tail, 0.1)
    # ArviZ ends the sum of autocorrelations half a term later, which shows if they alternate.
    tolerance = 0.05 if memory > 0 else 0.5
    np.testing.assert_allclose(mixing.bulk_ess(draws), array_stats.ess(theirs), tolerance)
    np.testing.assert_allclose(mixing.error_of_mean(draws), array_stats.mcse(theirs), tolerance)
