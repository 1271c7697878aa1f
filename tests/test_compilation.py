import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from coarea.compilation import Rowwise, compiled


def test_threads_that_want_one_program_compile_it_once():
    def double(x):
        time.sleep(0.1)
        return 2 * x

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: compiled(double, np.ones(2)), range(3))
    assert all(other is first for other in others)
    np.testing.assert_array_equal(first(np.ones(2)), 2)


@pytest.mark.parametrize(("batch", "count"), [(3, 7), (851, 1), (10, 21)])
def test_few_rows_do_not_pay_for_a_whole_batch(batch, count):
    seen = []

    def scaled(factor, row):
        jax.debug.callback(seen.append, row)
        return {"product": factor * row}

    rows = np.arange(2.0 * count).reshape(count, 2)
    result = Rowwise(scaled, 3.0, 2, 2, batch, may_be_few=True)(rows)
    np.testing.assert_array_equal(result["product"], 3 * rows)
    assert count <= len(seen) < count + 4
