"""A process in which JAX cannot do the work is refused at once, by name."""

import multiprocessing
import os
import subprocess
import sys

import jax
import pytest

import coarea
from coarea import CoareaError
from coarea.compilation import compiled
from tests.support import normal

MODEL = normal(x=2)
CALLS = [lambda: normal(x=2), lambda: coarea.sample(MODEL), lambda: coarea.optimize(MODEL)]
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_x64", False),
        ("numpy_rank_promotion", "raise"),
        ("numpy_dtype_promotion", "strict"),
        ("disable_jit", True),
    ],
)
def test_a_setting_that_cannot_work_is_named(name, value):
    for call in CALLS:
        with getattr(jax, name)(value), pytest.raises(CoareaError, match=f"jax_{name}"):
            call()


def test_float64_for_this_thread_alone_is_not_enough():
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True), pytest.raises(CoareaError, match="jax_enable_x64"):
            coarea.sample(MODEL)
    finally:
        jax.config.update("jax_enable_x64", True)


def refusal(index):
    with pytest.raises(CoareaError) as caught:
        CALLS[index]()
    return str(caught.value)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_after_compiling_is_named():
    compiled(abs, 1.0)
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send([refusal(index) for index in range(len(CALLS))]), daemon=True
    )
    child.start()
    assert receiver.poll(60)
    assert all("forked" in message for message in receiver.recv())


FORKS = """
import os, signal, jax

def in_child():
    if not os.fork():
        signal.alarm(100)
        import coarea
        try:
            model = coarea.from_log_density(lambda p: -(p["x"] - 3) ** 2, {"x": ()})
            print(round(float(coarea.optimize(model, seed=1).values["x"]), 3), flush=True)
        except coarea.CoareaError as error:
            print("forked" in str(error), flush=True)
        os._exit(0)
    os.wait()

"""


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "printed"),
    [("from coarea import sample, optimize", "3.0"), ("jax.numpy.ones(2) + 1", "True")],
)
def test_a_fork_works_until_jax_has_run_even_if_not_for_coarea(parent, printed):
    command = [sys.executable, "-c", f"{FORKS}{parent}\nin_child()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == printed
