"""What `sample` promises besides the law."""

import os
import pty
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray

import coarea
from coarea import SamplingWarning
from coarea.mcmc import chain
from coarea.sampling import chains
from tests.support import assert_mean, normal, parabola, posterior


@pytest.fixture(scope="module")
def model():
    return coarea.from_numpyro(parabola).constrain("gap")


def test_the_trace_has_arviz_layout(model):
    trace = coarea.sample(model, draws=1500, chains=3, seed=1)
    assert isinstance(trace, xarray.DataTree)
    assert dict(trace.posterior.sizes) == {"chain": 3, "draw": 1500}
    assert list(trace.posterior.data_vars) == ["x", "y", "gap"]
    stats = trace.sample_stats
    assert {"n_steps", "tree_depth", "step_size", "acceptance_rate"} < set(stats.data_vars)
    assert stats.diverging.dtype == stats.projection_failed.dtype == bool
    assert stats.reverse_check_failed.any()
    assert not stats.diverging.any()
    np.testing.assert_allclose(stats.constraint_residual, abs(trace.posterior.gap), atol=1e-14)
    squares = trace.posterior.x**2 + trace.posterior.y**2
    np.testing.assert_allclose(stats.lp, -0.5 * squares - np.log(2 * np.pi))
    assert np.isfinite(stats.energy).all()


def test_the_seed_alone_decides_the_draws(model, monkeypatch):
    first = posterior(model, 2000)["x"]
    assert not np.array_equal(first, posterior(model, 2000, seed=2)["x"])
    assert not np.array_equal(first[0], first[1])
    monkeypatch.setattr(chain, "_CHUNK_SECONDS", 1e-4)
    monkeypatch.setattr(chains, "cores", lambda: 1)
    np.testing.assert_array_equal(first, posterior(model, 2000)["x"])


@pytest.mark.slow
def test_other_values_scales_data_and_lengths_compile_nothing():
    def build(y, value, scale):
        def model():
            x = numpyro.sample("x", dist.Normal().expand((2,)))
            numpyro.sample("y", dist.Normal(x), obs=y)

        return coarea.from_numpyro(model).constrain(lambda p: p["x"] @ p["x"], value, scale=scale)

    coarea.sample(build(np.zeros(2), 1.0, 0.01), seed=1)
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        other = build(np.array([1.0, 0.0]), 4.0, 0.001)
        x = posterior(other, 3000, seed=2, warmup=500, chains=3, target_accept=0.9)["x"]
        assert not [event for event in events if "backend_compile" in event]
        jax.jit(lambda x: x + 1)(1.0)
        assert [event for event in events if "backend_compile" in event]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert_mean((x**2).sum(-1), 4.0)
    assert_mean(x[..., 0], 2 * 0.6977747, 0.0)  # A von Mises law: 2 I₁(2) / I₀(2).


@pytest.mark.slow
def test_functions_that_differ_in_a_nested_array_are_not_confused():
    def model(weights):
        return normal(x=2).constrain(jax.jit(lambda p: weights @ p["x"]), 1.0)

    for weights in np.eye(2):
        np.testing.assert_allclose(posterior(model(weights), 1000)["x"] @ weights, 1.0)


@pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
@pytest.mark.parametrize("init", [{"x": 30.0, "y": 800.0}, [{"x": 30}] * 4])
def test_an_init_is_projected_and_used(model, init):
    p = posterior(model, 1, warmup=0, init=init)
    np.testing.assert_allclose(p["y"], p["x"] ** 2)
    assert (p["x"] > 0).all()


@pytest.mark.filterwarnings("ignore::coarea.SamplingWarning")
def test_starts_are_dispersed(model):
    x = posterior(model, 1, warmup=0, chains=16)["x"]
    assert x.min() < -0.3 < 0.3 < x.max()


def warnings_of(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        coarea.sample(model, seed=1, **options)
    assert all(w.category is SamplingWarning and w.filename == __file__ for w in caught)
    return "\n".join(str(w.message) for w in caught)


def test_chains_that_disagree_name_the_parameter():
    model = coarea.from_log_density(
        lambda p: -0.5 * jnp.sum(p["a"] ** 2) - 50 * (p["b"] ** 2 - 1) ** 2, {"a": 30, "b": ()}
    )
    text = warnings_of(model, init=[{"b": 1}, {"b": -1}], chains=2, search=False)
    assert "R-hat is" in text
    assert "(ESS) is" in text
    assert text.count("'b'") == 2


def test_a_chain_in_a_mode_with_no_mass_is_recalled():
    model = coarea.from_log_density(lambda p: 30 * p["b"] - 100 * (p["b"] ** 2 - 1) ** 2, {"b": ()})
    assert (posterior(model, 1000, init=[{"b": 1}, {"b": -1}], chains=2)["b"] > 0).all()


def test_divergences_name_the_parameter():
    def undeclared_bound():
        numpyro.sample("x", dist.Normal().expand((3,)))
        v = numpyro.sample("v", dist.Normal())
        numpyro.factor("wall", jnp.where(v > -1.5, 0.0, jnp.nan))

    model = coarea.from_numpyro(undeclared_bound)
    assert "diverged, at unusual values of 'v'" in warnings_of(model)


@pytest.mark.slow
def test_a_frozen_chain():
    model = coarea.from_log_density(lambda p: jnp.where(p["x"] == 1, 0.0, -jnp.inf), {"x": ()})
    assert "frozen: 'x'" in warnings_of(model, init={"x": 1.0}, draws=100, warmup=0)
    lifted = model.constrain("x", 1.0, scale=0.1)
    options = {"init": {"x": 1.0}, "draws": 100, "warmup": 0, "method": "manifold"}
    assert "frozen: 'x'" in warnings_of(lifted, **options)


SCRIPT = """
import sys, coarea
assert not {"xarray", "arviz_base", "matplotlib", "scipy.stats"} & set(sys.modules)
coarea.sample(coarea.from_log_density(lambda p: -p["x"] ** 2, {"x": ()}), seed=1)
assert "scipy.stats" not in sys.modules
"""


def test_progress_shows_in_a_terminal_and_not_in_a_pipe():
    command, environment = [sys.executable, "-c", SCRIPT], {"TERM": "xterm", "COLUMNS": "100"}
    piped = subprocess.run(command, capture_output=True, check=True, env=environment)
    assert piped.stdout + piped.stderr == b""

    reader, terminal = pty.openpty()
    with subprocess.Popen(command, stderr=terminal, env=environment):
        shown = b""
        while b"8000/8000" not in shown:
            shown += os.read(reader, 4096)
    assert b"Sampling" in shown
