"""The transition with its tuning fixed, against exact values and against BlackJAX."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from coarea.mcmc.metric import Metric, estimate_metric
from coarea.mcmc.randomness import uniform
from coarea.mcmc.rattle import Outcome
from tests.mcmc.targets import SINE, PlainTarget, dense_metric, run_untuned
from tests.support import assert_mean, ellipse, flat, reduced


@pytest.mark.parametrize(
    ("measure", "exact", "bugs"),
    [("conditional", 4.5, (4.832302, 5.978909, 7.037224)), ("surface", 3.476396, (4.832302,))],
)
def test_the_law_does_not_depend_on_a_dense_metric(measure, exact, bugs):
    model = flat(x=(), y=()).constrain(ellipse, 1.0, measure=measure)
    target = reduced(model, "auto").target
    metric = dense_metric(np.array([[1.0, 2.0], [2.0, 16.0]]))
    q, _ = run_untuned(target, [3.0, 0.0], metric, 0.8, 50_000)
    assert_mean(q[..., 0] ** 2, exact, *bugs)
    assert_mean(q.prod(-1), 0.0, -0.189887, -0.1617736)


@pytest.mark.slow
@pytest.mark.parametrize("halvings", [0, 6])
def test_failed_steps_end_a_trajectory_without_bias(halvings):
    q, info = run_untuned(SINE, [0.0, 0.0], Metric.of(np.ones(2)), 1.0, 100_000, halvings)
    assert np.mean(info["outcome"] == Outcome.IRREVERSIBLE) > 0.02
    assert np.mean(info["step_halvings"] > 0) >= 0.5 * bool(halvings)
    assert_mean(q[..., 1] ** 2, 0.3827256, 0.3411)


@pytest.mark.slow
def test_without_constraints_it_agrees_with_blackjax():
    widths, step_size, draws = np.array([0.5, 1.0, 2.0, 3.0]), 0.6, 50_000

    def log_density(q):
        return -0.5 * jnp.sum((q / widths) ** 2)

    target = PlainTarget(log_density, n_rows=0)
    q, info = run_untuned(target, np.ones(4), Metric.of(np.ones(4)), step_size, draws)
    peer = blackjax.nuts(log_density, step_size, jnp.ones(4))

    def step(state, key):
        state, info = peer.step(key, state)
        return state, (state.position, info.energy, info.num_integration_steps)

    keys = jax.random.split(jax.random.key(1), draws)
    _, (peer_q, peer_energy, peer_steps) = jax.lax.scan(step, peer.init(jnp.ones(4)), keys)
    for axis in range(4):
        assert_mean(q[..., axis] ** 2 - peer_q[None, :, axis] ** 2, 0.0)
        assert_mean(q[..., axis] ** 2, widths[axis] ** 2, 1.2 * widths[axis] ** 2)
    assert_mean(info["energy"] - peer_energy, 0.0, 0.2)
    # BlackJAX has no checks across the seam of two subtrees, so its paths are a little longer.
    assert 0.8 < info["n_steps"].mean() / peer_steps.mean() < 1.02


def test_uniform_variates():
    seeds = np.random.default_rng(0).bit_generator.random_raw(2000)
    variates = np.asarray(uniform(seeds[:, None], jnp.arange(50)))
    assert stats.kstest(variates.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(variates.T) - np.eye(50)).max() < 4.5 / np.sqrt(2000)
    assert uniform(np.uint64(0), 0) == (0xE220A8397B1DCDAF >> 11) / 2**53  # SplitMix64's first


def test_the_metric_of_a_gaussian_is_its_covariance():
    rng = np.random.default_rng(0)
    root = np.diag([1e-6, 1.0, 1e6]) @ np.array([[1, 0, 0], [1, 0.1, 0], [1, 0.1, 0.02]])
    noise = rng.standard_normal((100, 3))
    first = Metric.of(np.array([1e-6, 1.0, 1e6]))
    metric = estimate_metric(first, noise @ root.T, first.pull(-noise @ np.linalg.inv(root)))
    whitened = np.linalg.solve(metric.push(np.eye(3)).T, root)
    assert np.linalg.cond(root / first.scale[:, None]) > 100
    assert np.linalg.cond(whitened) < 2
