"""The integrator's invariants."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from coarea.geometry.metric import Metric
from coarea.mcmc.halving import halving_step
from coarea.mcmc.rattle import Outcome, Rattle
from tests.mcmc.targets import SINE, TORUS, PlainTarget, dense_metric
from tests.support import assert_mean


def height(x):
    return jnp.sin(x[0]) * x[1] + 0.3 * x[0] ** 2


GRAPH = PlainTarget(lambda q: -0.5 * q @ q, lambda q: (q[2] - height(q)) * jnp.exp(q[:1]))
METRIC = dense_metric(np.array([[1.0, 0.3, 0.1], [0.3, 2.0, -0.4], [0.1, -0.4, 0.7]]))
RATTLE = Rattle(GRAPH, METRIC)
states = st.lists(st.floats(-1.5, 1.5), min_size=4, max_size=4).map(np.array)


def chart(x):
    """The tangent vectors of the graph's coordinates, in the metric's coordinates."""
    tangents = jax.jacfwd(lambda x: jnp.append(x, height(x)))(x)
    return jnp.linalg.solve(METRIC.push(jnp.eye(3)).T, tangents)


def embed(state):
    """From canonical coordinates on the graph to a point of phase space."""
    x, tangents = state[:2], chart(state[:2])
    momentum = tangents @ jnp.linalg.solve(tangents.T @ tangents, state[2:])
    return RATTLE.evaluate(jnp.append(x, height(x)))._replace(momentum=momentum)


def canonical(point):
    return jnp.append(point.position[:2], point.momentum @ chart(point.position[:2]))


@jax.jit
def flow(state, step_size, steps):
    def step(_, carry):
        point, outcome = RATTLE.step(step_size, carry[0])
        return point, jnp.maximum(outcome, carry[1])

    start = embed(state)
    end, outcome = jax.lax.fori_loop(0, steps, step, (start, 0))
    return canonical(end), end, outcome, end.energy - start.energy


@given(states, st.floats(0.01, 0.3))
def test_steps_stay_on_the_set_and_reverse(state, step_size):
    there, point, outcome, _ = flow(state, step_size, 5)
    assume(outcome == Outcome.OK)
    assert abs(GRAPH.residual(point.position)[0]) < 1e-8
    assert abs(point.factors.frame.normals @ point.momentum)[0] < 1e-12
    back, _, outcome, _ = flow(there * np.array([1, 1, -1, -1]), step_size, 5)
    assert outcome == Outcome.OK
    np.testing.assert_allclose(back * np.array([1, 1, -1, -1]), state, atol=1e-7)


@given(states)
def test_steps_preserve_the_symplectic_form_and_so_volume(state):
    def difference(shift):
        ahead, behind = (flow(state + sign * shift, 0.1, 3) for sign in (1, -1))
        assume(ahead[2] == behind[2] == Outcome.OK)
        return (ahead[0] - behind[0]) / 2e-4

    derivative = np.stack([difference(shift) for shift in 1e-4 * np.eye(4)], axis=1)
    form = np.kron([[0, 1], [-1, 0]], np.eye(2))
    np.testing.assert_allclose(derivative.T @ form @ derivative, form, atol=1e-5)
    assert np.linalg.det(derivative) == pytest.approx(1, abs=1e-5)


def test_error_is_of_second_order():
    state = np.array([0.3, -0.5, 0.8, 0.4])
    exact = flow(state, 1 / 4096, 4096)[0]
    results = [flow(state, 1 / steps, steps) for steps in (32, 64)]
    path_errors = [np.linalg.norm(result[0] - exact) for result in results]
    assert path_errors[0] / path_errors[1] == pytest.approx(4, rel=0.02)
    assert results[0][3] / results[1][3] == pytest.approx(4, rel=0.02)


@cache
def halved():
    def step(state, step_size):
        step = halving_step(RATTLE.step, step_size, jnp.array(6), embed(state))
        return canonical(step.end), step.outcome, step.halvings

    return jax.jit(step)


@given(states, st.floats(1.0, 3.0))
def test_halving_chooses_the_same_division_both_ways(state, step_size):
    there, outcome, halvings = halved()(state, step_size)
    assume(outcome == Outcome.OK and halvings > 0)
    back, outcome, again = halved()(there * np.array([1, 1, -1, -1]), step_size)
    assert (outcome, again) == (Outcome.OK, halvings)
    np.testing.assert_allclose(back * np.array([1, 1, -1, -1]), state, atol=1e-5)


def metropolis(target, starts, iterations, rng):
    """One long step for each Metropolis test: only the reverse check keeps this exact."""
    metric = jax.tree.map(jnp.asarray, Metric.of(np.ones(starts.shape[1])))

    @jax.jit
    @jax.vmap
    def move(position, noise, chance):
        start = Rattle(target, metric).evaluate(position)
        start = start._replace(momentum=start.factors.frame.tangent(noise))
        end, outcome = Rattle(target, metric).step(1.0, start)
        accept = (outcome == Outcome.OK.value) & (chance < jnp.exp(start.energy - end.energy))
        return jnp.where(accept, end.position, position)

    for _ in range(iterations):
        starts = move(starts, rng.standard_normal(starts.shape), rng.random(len(starts)))
    return np.asarray(starts)


@pytest.mark.slow
def test_long_steps_keep_the_law_on_a_sine_wave():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 2 * np.pi, 80_000)
    x = x[rng.random(len(x)) * np.sqrt(10) < np.hypot(1, 3 * np.cos(3 * x))]
    end = metropolis(SINE, np.stack([x, np.sin(3 * x)], axis=1), 30, rng)
    assert_mean(end[None, :, 1] ** 2, 0.3827256, 0.3411)


@pytest.mark.slow
def test_long_steps_keep_the_law_on_a_torus():
    rng = np.random.default_rng(1)
    angle = rng.uniform(0, 2 * np.pi, 120_000)
    angle = angle[1.5 * rng.random(len(angle)) < 1 + 0.5 * np.cos(angle)]
    starts = np.stack([1 + 0.5 * np.cos(angle), 0 * angle, 0.5 * np.sin(angle)], axis=1)
    end = metropolis(TORUS, starts, 30, rng)
    assert_mean(2 * (np.hypot(end[None, :, 0], end[None, :, 1]) - 1), 0.25, 0.2745)
