import multiprocessing
import os
import signal
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from threading import Event, Thread

import jax
import numpy as np
import pytest

import coarea
from coarea import ModelError
from coarea.sampling import remote
from tests.sampling.test_long_runs import LONG, MODEL, SHORT, after_chunks, assert_same
from tests.support import normal

pytestmark = pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")


@pytest.mark.slow
def test_dask_gives_the_local_draws_though_a_worker_is_killed():
    from distributed import Client, LocalCluster

    options, killed = LONG | {"draws": 60_000, "warmup": 300}, []
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        processes = client.run(os.getpid)

        def kill_a_busy_worker(phase, _):
            busy = [worker for worker, tasks in client.processing().items() if tasks]
            if phase == "Sampling" and busy and not killed:
                killed.append(processes[busy[0]])
                os.kill(killed[0], signal.SIGKILL)

        with after_chunks(kill_a_busy_worker):
            distant = coarea.sample(
                MODEL, **options | {"chains": 4}, executor=client.get_executor()
            )
        with pytest.raises(ModelError, match="get_executor"):
            coarea.sample(MODEL, executor=client)
    assert killed
    assert_same(distant, coarea.sample(MODEL, **options | {"chains": 4}))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_works_and_a_broken_one_loses_nothing(tmp_path):
    local = coarea.sample(MODEL, **SHORT)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert_same(coarea.sample(MODEL, **SHORT, executor=pool, checkpoint=tmp_path), local)
        workers = [pool.submit(os.getpid).result()]

        def kill(phase, _):
            if workers and phase == "Warming up":
                os.kill(workers.pop(), signal.SIGKILL)

        with after_chunks(kill), pytest.warns(UserWarning, match="go on in this process"):
            assert_same(coarea.sample(MODEL, **SHORT, executor=pool), local)


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_a_closed_executor_loses_nothing(kind, tmp_path):
    (pool := kind(1)).shutdown()
    with pytest.warns(UserWarning, match="closed or broken"):
        trace = coarea.sample(MODEL, **SHORT, executor=pool, checkpoint=tmp_path)
    assert_same(trace, coarea.sample(MODEL, **SHORT))


def test_an_executor_that_closes_and_leaves_its_task_pending_is_not_waited_for(monkeypatch):
    class Closing(Executor):
        is_open = True

        def submit(self, *_):
            if not self.is_open:
                raise OSError("closed")
            self.is_open, future = False, Future()
            future.add_done_callback(lambda _: over.wait())  # As Dask's, cancelling it blocks.
            return future

    over = Event()
    monkeypatch.setattr(remote, "_PATIENCE", 0.01)
    with pytest.warns(UserWarning, match="closed or broken"):
        trace = coarea.sample(MODEL, **SHORT, executor=Closing())
    over.set()
    assert_same(trace, coarea.sample(MODEL, **SHORT))


@pytest.mark.slow
def test_a_dask_client_may_close_during_a_run():
    from distributed import Client

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    client = Client(processes=False, n_workers=1, scheduler_port=0, **local)
    closing, options = Thread(target=client.close), SHORT | {"draws": 30_000}

    def close(phase, _):
        if phase == "Sampling" and closing.ident is None:
            closing.start()

    with after_chunks(close), pytest.warns(UserWarning, match="closed or broken"):
        trace = coarea.sample(MODEL, **options | {"draws": 300_000}, executor=client.get_executor())
    closing.join()
    assert_same(
        trace.isel(draw=slice(10_000), missing_dims="ignore"), coarea.sample(MODEL, **options)
    )


@pytest.mark.slow
def test_compare_sends_its_chains_to_the_executor():
    class Counting(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *arguments):
            self.tasks += 1
            return super().submit(*arguments)

    model = normal(x=2).constrain(lambda p: p["x"].sum(), 1.0)
    options = {"scales": [0.1], "draws": 100, "seed": 1}
    with Counting(2) as pool:
        distant = coarea.compare(model, **options, executor=pool)
    assert pool.tasks >= 4 * len(distant.runs)
    assert distant.to_dataframe().equals(coarea.compare(model, **options).to_dataframe())


def test_what_cannot_be_sent_is_refused():
    from coarea.compilation import compiled

    def calls_back(x):
        return jax.pure_callback(np.sin, x, x)

    with pytest.raises(ModelError, match="calls back into Python"):
        compiled(calls_back, np.ones(2)).portable()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ModelError, match="one device"):
        coarea.sample(MODEL, executor=pool, vectorize=True)
