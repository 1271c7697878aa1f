"""A stored run opens whole and goes on, whatever has changed but the model and its data."""

import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coarea
from coarea import ModelError, SamplingWarning, inference
from coarea.errors import SearchError
from coarea.model.edits import with_run
from coarea.sampling.draws_file import DrawsFile
from tests.sampling.stored_runs import RUNS, shares
from tests.sampling.test_long_runs import MODEL, SHORT, assert_same, contents, stored
from tests.support import assert_mean, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore::coarea.SamplingWarning", "error:.*too little to confirm"
)
FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format_{x}" for x in (1, 2))
SLOW = pytest.mark.slow


def head(trace, length):
    return trace.isel(draw=slice(length), missing_dims="ignore")


def copied(source, tmp_path):
    return shutil.copytree(source, tmp_path / "run", copy_function=shutil.copyfile)


def assert_refused(model, folder, message="another model|other data", **options):
    before = contents(folder)
    with pytest.raises(ModelError, match=message):
        coarea.sample(model, **options, checkpoint=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("vectorize", [False, pytest.param(True, marks=SLOW)])
def test_more_draws_extend_a_run_and_fewer_lose_nothing(tmp_path, vectorize):
    # The search depends on the length of the run.
    options = SHORT | {"vectorize": vectorize, "search": False}
    whole = coarea.sample(MODEL, **options | {"draws": 300})
    for draws in (90, 200, 31, 300, 90):
        trace = coarea.sample(MODEL, **options | {"draws": draws}, checkpoint=tmp_path)
        assert_same(trace, head(whole, draws // 3))


def test_a_finished_run_is_only_read(tmp_path):
    first = coarea.sample(MODEL, **SHORT, checkpoint=tmp_path)
    (tmp_path / "lock").unlink(missing_ok=True)
    before = contents(tmp_path)
    again = coarea.sample(MODEL, **SHORT, checkpoint=tmp_path)
    assert_same(first, again)
    assert first.attrs == again.attrs
    assert contents(tmp_path) == before


def test_the_draws_come_back_though_the_model_can_no_longer_be_planned(tmp_path):
    failing = mock.patch.object(inference, "plan_for", side_effect=SearchError("No start."))
    with failing, pytest.raises(SearchError):  # It leaves the folder free for another call.
        coarea.sample(shares(2.0), **SHORT | {"seed": 2}, checkpoint=tmp_path)
    first = coarea.sample(MODEL, **SHORT, checkpoint=tmp_path)
    with failing, pytest.warns(SamplingWarning, match="No start"):
        assert_same(coarea.sample(MODEL, **SHORT, checkpoint=tmp_path), first)


def test_a_warning_of_the_plan_stays_with_its_draws(tmp_path):
    plan = coarea.prepare(MODEL, seed=1)
    coarea.sample(
        replace(plan, warnings=("The weights are unknown.",)), **SHORT, checkpoint=tmp_path
    )
    with pytest.warns(SamplingWarning, match="weights are unknown"):
        coarea.sample(plan, **SHORT | {"draws": 120}, checkpoint=tmp_path)


def in_other_coordinates(model):
    """The same model, as a release with other bijectors would build it."""
    program = model.program

    def halved(values):
        return {name: x / 2 for name, x in program.unconstrain(values).items()}

    def run(free):
        return program.run({name: 2 * x for name, x in free.items()})

    return with_run(model, run, unconstrain=halved)


def test_other_coordinates_go_on_with_a_fresh_warm_up_and_fresh_random_numbers(tmp_path):
    options = {"warmup": 200, "chains": 2, "seed": 1}
    first = coarea.sample(MODEL, **options, draws=500, checkpoint=tmp_path)
    other = in_other_coordinates(MODEL)
    trace = coarea.sample(other, **options, draws=5000, checkpoint=tmp_path)
    assert_same(head(trace, 500), first)
    share = trace.posterior["share"].values
    assert_mean(share[:, 500:], 1 / 3, 0.3)
    assert np.abs(trace.posterior["total"] - 5).max() < 1e-8
    assert abs(np.corrcoef(share[:, :500].ravel(), share[:, 500:1000].ravel())[0, 1]) < 0.2


def ring(density=lambda q: q[0], quantity=lambda q: q @ q - 1, **options):
    model = coarea.from_log_density(lambda p: density(p["q"]), {"q": 2})
    return model.constrain(lambda p: quantity(p["q"]), **options)


@pytest.fixture(scope="module")
def stored_ring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    return folder, coarea.sample(ring(), **SHORT, checkpoint=folder)


def test_the_same_model_in_other_words_opens_a_run(stored_ring):
    folder, trace = stored_ring
    reworded = ring(lambda q: jnp.log(3 * jnp.exp(q[0])), lambda q: (q**2).sum() - 1, name="ring")
    assert_same(coarea.sample(reworded, **SHORT, checkpoint=folder), trace)


def called_back(q):
    return jax.pure_callback(lambda x: 2 * x, q[0], q[0], vmap_method="sequential")


@pytest.mark.parametrize(
    "change",
    [
        {"density": lambda q: 1.001 * q[0]},
        {"density": called_back},
        {"density": lambda q: jnp.where(q[0] < -0.8, -jnp.inf, q[0])},
        {"quantity": lambda q: q @ q - 1.0001},
        {"quantity": lambda q: (q @ q - 1) * (2 + q[0])},
        {"scale": 1e-9},
    ],
    ids=["tilt", "callback", "tail", "value", "same level set", "soft"],
)
def test_a_model_that_computes_otherwise_is_refused(stored_ring, change):
    assert_refused(ring(**change), stored_ring[0], **SHORT)


@SLOW
def test_other_data_are_refused_where_no_parameter_is_kept(tmp_path):
    def model(a):
        return coarea.from_log_density(
            lambda p: -0.5 * (p["x"] - a) ** 2, {"x": ()}, derived={"y": lambda p: p["x"] ** 2}
        )

    options = SHORT | {"var_names": "y", "init": {"x": 0.5}}
    first = coarea.sample(model(1.0), **options, checkpoint=tmp_path)
    assert_refused(model(1.01), tmp_path, **options)
    assert_refused(model(1.0), tmp_path, "another `init`", **options | {"init": {"x": 0.6}})
    assert_same(coarea.sample(model(1.0), **options, checkpoint=tmp_path), first)


@SLOW
def test_an_estimated_prior_is_known_by_what_was_asked_for(tmp_path):
    def model(mean, seed):
        return normal(x=2).set_prior(lambda p: p["x"].prod(), dist.Normal(mean, 0.5), seed=seed)

    first = coarea.sample(model(2.0, 1), **SHORT, checkpoint=tmp_path)
    assert_same(coarea.sample(model(2.0, 2), **SHORT, checkpoint=tmp_path), first)
    assert_refused(model(2.01, 1), tmp_path, **SHORT)


@given(
    steps=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=5),
    room=st.integers(1, 20),
)
@settings(max_examples=40)
def test_draws_are_read_back_however_they_were_saved(tmp_path_factory, steps, room):
    path, counts = tmp_path_factory.mktemp("file") / "draws.bin", np.zeros(2, int)
    arrays = [np.arange(1.0, 121).reshape(2, 20, 3), np.arange(1, 41).reshape(2, 20)]
    file = DrawsFile(path, arrays)
    for step in steps:
        file.append(counts := counts + step)
    read = [np.zeros_like(x[:, :room]) for x in arrays]
    assert DrawsFile(path, read).load(file.length, file.checksum, counts)
    is_stored = np.arange(room) < counts[:, None]
    for before, after in zip(arrays, read, strict=True):
        np.testing.assert_array_equal(after[is_stored], before[:, :room][is_stored])
        assert not after[~is_stored].any()


def test_format_2_opens_whole_on_this_release(tmp_path):
    (build, options, _), folder = RUNS["finished"], copied(FORMAT_2, tmp_path)
    assert_refused(replace(build(1.0), constraints=()).constrain("total", 5.01), folder, **options)
    trace = coarea.sample(build(1.0), **options | {"draws": 50}, checkpoint=folder)
    with np.load(folder / "posterior.npz") as before:
        for variable, x in before.items():
            np.testing.assert_array_equal(trace.posterior[variable][:, : x.shape[1]], x)


@pytest.mark.parametrize(
    "name", [x if x in ("finished", "stopped") else pytest.param(x, marks=SLOW) for x in RUNS]
)
def test_format_1_opens_whole_and_refuses_other_data(tmp_path, name):
    (build, options, stop), folder = RUNS[name], copied(FORMAT_1 / name, tmp_path)
    assert_refused(build(2.0), folder, **options)
    trace = coarea.sample(build(1.0), **options, checkpoint=folder)
    assert trace.posterior.sizes["draw"] == options["draws"] // options.get("thin", 1)
    if name != "warming":
        with np.load(folder / "posterior.npz") as before:
            for variable, x in before.items():
                np.testing.assert_array_equal(trace.posterior[variable][:, : x.shape[1]], x)
    assert stored(folder)["format"] == (2 if stop else 1)

    longer = coarea.sample(build(1.0), **options | {"draws": 3030}, checkpoint=folder)
    assert_same(head(longer, trace.posterior.sizes["draw"]), trace)
    if stop:
        assert_mean(longer.posterior["share"], 1 / 3, 0.4)
    assert_refused(build(2.0), folder, **options)


@pytest.mark.parametrize("name", ["finished", pytest.param("lifted", marks=SLOW)])
def test_format_1_refuses_the_model_without_its_constraint(tmp_path, name):
    (build, options, _), folder = RUNS[name], copied(FORMAT_1 / name, tmp_path)
    assert_refused(replace(build(1.0), constraints=()), folder, **options)


def test_format_1_says_so_where_it_holds_too_little_to_compare(tmp_path):
    (build, options, _), folder = RUNS["finished"], copied(FORMAT_1 / "finished", tmp_path)
    with (
        mock.patch("coarea.sampling.migration.make_plan", side_effect=SearchError("No start.")),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        assert_refused(build(1.0).constrain("share", 0.5), folder, **options)
        coarea.sample(build(1.0), **options, checkpoint=folder)
    assert any("too little to confirm" in str(x.message) for x in caught)


def tank(spread=1.0, volume=5.0):
    def model():
        size = numpyro.sample("size", dist.LogNormal(0.0, spread).expand((2,)))
        numpyro.deterministic("volume", size[0] ** 2 * size[1])

    return coarea.from_numpyro(model).constrain("volume", volume)


@pytest.fixture
def released():
    """Checkpoints that coarea 0.1.0 wrote on JAX 0.10."""
    if not (folder := os.environ.get("COAREA_CHECKPOINTS")) or not Path(folder).is_dir():
        pytest.skip("needs the folder COAREA_CHECKPOINTS")
    return Path(folder)


def test_a_run_that_finished_on_an_earlier_jax_opens_whole(released, tmp_path):
    folder, options = (
        copied(released / "finished", tmp_path),
        {"draws": 500, "chains": 2, "seed": 7},
    )
    assert_refused(tank(spread=1.01), folder, **options)
    assert_refused(tank(volume=5.01), folder, **options)
    trace = coarea.sample(tank(), **options, checkpoint=folder)
    assert float(trace.posterior["size"].sum()) == pytest.approx(4163.954562740898, rel=1e-14)


@SLOW
def test_a_run_that_was_killed_on_an_earlier_jax_goes_on(released, tmp_path):
    folder, thin = copied(released / "killed", tmp_path), 16_000
    options = {"thin": thin, "chains": 2, "seed": 7, "checkpoint": folder}
    before = coarea.sample(tank(), draws=122 * thin, **options)
    trace = coarea.sample(tank(), draws=130 * thin, **options)
    assert_same(head(trace, 122), before)
    # Given the volume, the log of the first size is normal.
    logs = np.log(trace.posterior["size"].values[..., 0])
    scores = (logs - 0.4 * np.log(5)) / np.sqrt(0.2)
    assert abs(scores.mean()) < 4 / np.sqrt(scores.size)
    assert np.abs(scores[:, 122:]).max() < 4
    assert len(np.unique(logs)) == logs.size
