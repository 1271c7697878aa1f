import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from coarea.compilation import compiled


def test_threads_that_want_one_program_compile_it_once():
    def double(x):
        time.sleep(0.1)
        return 2 * x

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: compiled(double, np.ones(2)), range(3))
    assert all(other is first for other in others)
    np.testing.assert_array_equal(first(np.ones(2)), 2)
