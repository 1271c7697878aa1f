import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import coarea
from coarea import xla
from coarea.compilation import Rowwise, compiled, jit
from tests.support import ellipse, normal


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


def test_xla_has_every_option_and_makes_kernels():
    for options in (xla.ONE_KERNEL, xla.QUICK):
        assert xla.accepted(options) == options
    assert xla.makes_kernels()


def test_a_sampler_is_compiled_as_one_kernel(monkeypatch):
    executables = []

    def spy(*arguments):
        executables.append(compiled(*arguments))
        return executables[-1]

    monkeypatch.setattr("coarea.mcmc.chain.compiled", spy)
    with warnings.catch_warnings(action="ignore", category=coarea.SamplingWarning):
        coarea.sample(normal(x=(), y=()).constrain(ellipse, 1.0), draws=5, warmup=5, seed=1)
    assert executables
    assert all(x.is_one_kernel for x in executables)


def test_one_kernel_is_all_that_xla_dispatches(tmp_path):
    def steps(x):
        return [jax.lax.fori_loop(0, 50, lambda _, x: jax.numpy.sin(x) / x.sum(), x)]

    def dispatched(function, folder):
        lowered = jax.jit(function).lower(np.ones(300))
        xla.build(lowered, xla.ONE_KERNEL | {"xla_dump_to": str(folder)})
        return len(list(folder.glob("*.o")))

    assert dispatched(lambda x: xla.as_one_kernel(steps, x), tmp_path / "kernel") == 1
    assert dispatched(steps, tmp_path / "plain") > 1


@pytest.fixture
def _another_xla():
    yield
    xla.makes_kernels.cache_clear()
    xla._is_accepted.cache_clear()


@pytest.mark.usefixtures("_another_xla")
def test_an_option_that_xla_has_dropped_costs_only_a_warning(monkeypatch):
    monkeypatch.setitem(xla.ONE_KERNEL, "xla_cpu_gone", True)
    monkeypatch.setitem(xla.ONE_CORE, "xla_cpu_gone", True)
    with pytest.warns(UserWarning, match="xla_cpu_gone.*slower") as said:
        kernel = compiled(lambda x: x + 1, 1.0)
    assert len(said) == 1
    assert kernel.is_one_kernel
    assert kernel(1.0) == kernel.portable()(1.0) == jit(lambda x: x + 1, xla.ONE_CORE)(1.0) == 2
    np.testing.assert_array_equal(compiled(jax.numpy.sort, np.ones(2))(np.array([2.0, 1])), [1, 2])


@pytest.mark.usefixtures("_another_xla")
def test_an_xla_that_ignores_the_kernel_tag_is_said_to_be_slower(monkeypatch):
    monkeypatch.setattr(xla, "_KERNEL_TAGS", {"unheard_of": "true"})
    xla.makes_kernels.cache_clear()
    with pytest.warns(UserWarning, match="several times slower"):
        executable = compiled(lambda x: x + 1, 1.0)
    assert executable(1.0) == 2
    assert not executable.is_one_kernel


def test_a_missing_derivative_is_named():
    def doubled(x):
        return jax.lax.while_loop(lambda x: x < 10, lambda x: 2 * x, x)

    for function in (doubled, lambda x: jax.pure_callback(np.sin, x, x)):
        with pytest.raises(coarea.ModelError, match="cannot differentiate"):
            compiled(jax.grad(function), 1.0)
