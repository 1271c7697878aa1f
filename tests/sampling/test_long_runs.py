"""Ctrl-C, checkpoints and threads."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import coarea
from coarea import CoareaError, ModelError, SamplingWarning, inference
from coarea.sampling import checkpoint
from coarea.sampling.checkpoint import Checkpoint
from tests.sampling.stored_runs import counts

pytestmark = pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
SHORT = {"draws": 90, "warmup": 80, "chains": 3, "thin": 3, "seed": 1}
LONG = {"draws": 150_000, "warmup": 20_000, "chains": 2, "thin": 7, "seed": 1}


def build(y=(1.0, 4.0), total=5.0):
    return coarea.from_numpyro(counts, np.array(y)).constrain("total", total)


MODEL = build()


def assert_same(first, second):
    for group in ("posterior", "sample_stats"):
        xarray.testing.assert_equal(first[group].dataset, second[group].dataset)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stored(folder):
    """The header, read as docs/long-runs.md says."""
    with np.load(folder / "state.npz", allow_pickle=False) as state:
        return json.loads(str(state["header"]))


@contextmanager
def after_chunks(action):
    """Call `action` with the phase and the number of each report of progress."""
    numbers = count()

    @contextmanager
    def bar(show, total):
        yield lambda phase, *_: action(phase, next(numbers))

    with mock.patch.object(inference, "progress_bar", bar):
        yield


def test_ctrl_c_returns_the_draws_so_far_and_a_checkpoint_goes_on(tmp_path):
    options, sampled = {**SHORT, "draws": 30_000, "chains": 5}, count()

    def press(phase, _):
        if phase == "Sampling" and next(sampled) == 20:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with after_chunks(press), pytest.warns(SamplingWarning, match="interrupted"):
        partial = coarea.sample(MODEL, **options, checkpoint=tmp_path)
    whole, length = coarea.sample(MODEL, **options), partial.posterior.sizes["draw"]
    assert 0 < length < 10_000
    assert partial.attrs["incomplete"] == partial.posterior.attrs["incomplete"] == 1
    assert "incomplete" not in whole.attrs
    assert_same(partial, whole.isel(draw=slice(length), missing_dims="ignore"))
    assert_same(coarea.sample(MODEL, **options, checkpoint=tmp_path), whole)


def test_ctrl_c_before_the_first_draw_is_passed_on():
    def press(phase, _):
        if phase == "Warming up":
            raise KeyboardInterrupt

    with after_chunks(press), pytest.raises(KeyboardInterrupt):
        coarea.sample(MODEL, **SHORT)


@pytest.mark.slow
def test_a_run_that_is_really_killed_resumes_to_the_same_draws(tmp_path):
    script = (
        "import sys, coarea; from coarea.sampling import checkpoint; "
        "from tests.sampling.test_long_runs import LONG, MODEL; "
        "checkpoint._INTERVAL = checkpoint._REST = 0; "
        "coarea.sample(MODEL, **LONG, checkpoint=sys.argv[1])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def progress():
        return stored(tmp_path)["progress"] if (tmp_path / "state.npz").exists() else []

    for phase, least in ((False, 1000), (True, 10_000)):
        # The second process must itself have written, or it may not hold the folder yet.
        before = max(progress(), default=[False, 0])
        with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment) as process:
            while process.poll() is None and not any(
                x >= [phase, least] and x > before for x in progress()
            ):
                time.sleep(0.005)
            if phase:
                with pytest.raises(ModelError, match="in use by another run"):
                    coarea.sample(MODEL, **LONG, checkpoint=tmp_path)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert_same(coarea.sample(MODEL, **LONG, checkpoint=tmp_path), coarea.sample(MODEL, **LONG))


@pytest.fixture(
    scope="module",
    params=[False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["threads", "batch"],
)
def moments(request, tmp_path_factory):
    """The options of a run with no seed, its trace, and its folder after each chunk."""
    root, copies = tmp_path_factory.mktemp("moments"), []
    options = SHORT | {"seed": None, "vectorize": request.param, "log_likelihood": True}
    note = Checkpoint.note

    def note_and_copy(self, *arguments):
        note(self, *arguments)
        self.save()
        copies.append(shutil.copytree(root / "run", root / str(len(copies))))

    with (
        mock.patch("coarea.mcmc.chain.BUFFER_SIZE", 100),  # Chunks of seven iterations.
        mock.patch("coarea.sampling.chains.cores", return_value=1),
        mock.patch("secrets.randbits", return_value=5),
        mock.patch.multiple(Checkpoint, note=note_and_copy, save_if_due=lambda _: None),
    ):
        return options, coarea.sample(MODEL, **options, checkpoint=root / "run"), copies


@given(share=st.floats(0, 1), torn=st.binary(max_size=40))
@settings(max_examples=12)
def test_any_moment_resumes_exactly_whatever_was_half_written(
    moments, tmp_path_factory, share, torn
):
    options, whole, copies = moments
    folder = tmp_path_factory.mktemp("resumed")
    shutil.copytree(copies[int(share * (len(copies) - 1))], folder, dirs_exist_ok=True)
    for name in ("draws.bin", "state.npz.new"):
        with open(folder / name, "ab") as file:
            file.write(torn)
    for _ in range(2):
        resumed = coarea.sample(MODEL, **options, checkpoint=folder)
        assert_same(resumed, whole)
        xarray.testing.assert_equal(resumed.log_likelihood.dataset, whole.log_likelihood.dataset)
        assert resumed.attrs["seed"] == 5


@pytest.fixture
def finished(tmp_path):
    coarea.sample(MODEL, **SHORT, checkpoint=tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (MODEL.prior(), {}, "another model"),
        (MODEL.with_measure("surface"), {}, "another model"),
        (build(y=(2.0, 4.0)), {}, "other data"),
        (build(total=6.0), {}, "other data"),
        (MODEL, {"seed": 2}, "seed=1, not 2"),
        (MODEL, {"thin": 1}, "thin=3, not 1"),
        (MODEL, {"max_treedepth": 5}, "max_treedepth=10, not 5"),
        (MODEL, {"var_names": "rate"}, "var_names="),
        (MODEL, {"init": {"rate": 2.5}}, "another `init`"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_untouched(finished, model, change, message):
    before = contents(finished)
    with pytest.raises(ModelError, match=message):
        coarea.sample(model, **SHORT | change, checkpoint=finished)
    assert contents(finished) == before


@pytest.mark.parametrize("name", ["state.npz", "draws.bin"])
@pytest.mark.parametrize("damage", [lambda x: x[:-30], lambda x: x[:150] + b"12345678" + x[158:]])
def test_a_damaged_checkpoint_is_refused_untouched(finished, name, damage):
    (finished / name).write_bytes(damage((finished / name).read_bytes()))
    before = contents(finished)
    with pytest.raises(ModelError, match=f"damaged.*{name}"):
        coarea.sample(MODEL, **SHORT, checkpoint=finished)
    assert contents(finished) == before


def test_a_later_format_and_a_file_are_refused(finished, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT", 1)
    with pytest.raises(ModelError, match="has format 2"):
        coarea.sample(MODEL, **SHORT, checkpoint=finished)
    with pytest.raises(ModelError, match="is a file"):
        coarea.sample(MODEL, checkpoint=finished / "state.npz")


def test_a_write_that_fails_keeps_the_last_good_state(tmp_path, monkeypatch):
    """The operating system cuts the write short, as it does on a full disk."""
    resource, options = pytest.importorskip("resource"), {**SHORT, "draws": 30_000}
    monkeypatch.setattr(checkpoint, "_INTERVAL", 0)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, usual[1]))
    try:
        with pytest.raises(CoareaError, match=r"cannot be written.*last good state is kept"):
            coarea.sample(MODEL, **options, checkpoint=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    resumed = coarea.sample(MODEL, **options, checkpoint=tmp_path)
    assert_same(resumed, coarea.sample(MODEL, **options))


def fit(index):
    model = build(y=(index, 4.0))
    return coarea.sample(model, **SHORT, init={"rate": 2.5})


def test_threads_build_and_fit_as_if_alone():
    alone, pools, interval = list(map(fit, range(8))), threadpool_info(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(fit, range(8)))
    finally:
        sys.setswitchinterval(interval)
    for first, second in zip(alone, together, strict=True):
        assert_same(first, second)
    assert threadpool_info() == pools


@pytest.mark.slow
def test_fits_in_a_loop_leave_nothing_behind():
    def held_after(fits):
        for index in range(fits):
            fit(index)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    fit(0)
    tracemalloc.start()
    try:
        first, last = held_after(2), held_after(10)
    finally:
        tracemalloc.stop()
    assert last - first < 10 * 10_000
