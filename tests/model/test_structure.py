"""Linearity and sparsity are read off the program, so they hold at every point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coarea.model.linearity import is_affine
from coarea.model.sparsity import sparsity
from coarea.model.traced import trace

N = 12
INDEX = np.array([3, 3, 0, 11, 7, 5, 1, 1, 9, 2, 10, 4])
BANDED = np.eye(N) - 2 * np.eye(N, k=1)


def lagged(x, reverse=False):
    """As NumPyro's `scan` reads a latent series."""

    def step(carry, _):
        t, last = carry
        return (t + 1, x[t]), x[t] * jnp.sin(last)

    return jax.lax.scan(step, (0, 0.5), length=N, reverse=reverse)[1]


# Each maps N numbers to N, and says whether it is affine.
EXACT = {
    "difference": (lambda x: jnp.diff(x, prepend=1.0), True),
    "gather": (lambda x: x[INDEX] - 2 * x[::-1], True),
    "segments": (lambda x: jnp.zeros(N).at[INDEX].add(x), True),
    "matrix": (lambda x: BANDED @ x / 3, True),
    "matrix on the right": (lambda x: (x.reshape(3, 4) @ BANDED[:4, :4]).ravel(), True),
    "mask": (lambda x: jnp.where(INDEX > 4, x, jnp.roll(x, 2)) * (INDEX % 2), True),
    "tiles": (lambda x: jnp.tile(jnp.stack(jnp.split(x, 4)).T.sum(axis=1), 4), True),
    "dropped": (lambda x: x.at[INDEX + 3].get(mode="fill", fill_value=1.0), True),
    "convolution": (lambda x: jnp.convolve(x, np.array([1.0, -2.0, 3.0]), "same"), True),
    "filter": (lambda x: jnp.convolve(x**2, x[:2])[:N], False),
    "norms": (lambda x: jnp.repeat(jnp.linalg.norm(x.reshape(4, 3), axis=1), 3), False),
    "batched": (lambda x: jnp.einsum("bij,bkj->bik", *[x.reshape(3, 2, 2)] * 2).ravel(), False),
    "softmax": (lambda x: jax.nn.softmax(x.reshape(3, 4)).ravel(), False),
    "scan": (lagged, False),
    "reversed scan": (lambda x: lagged(x, True), False),
}
# These look linear, or sparser than they are, near the origin.
DECEPTIVE = {
    "clip": lambda x: jnp.clip(x, -30, 30),
    "switch": lambda x: jnp.where(x < 30, x, jnp.roll(x, 1)),
    "jump": lambda x: x + (jnp.roll(x, 1) > 30),
    "floor": lambda x: x + jnp.floor(jnp.roll(x, 1) / 60 + 0.5),
    "cast": lambda x: x + (jnp.roll(x, 1) / 30).astype(int),
    "single precision": lambda x: x.astype(np.float32).astype(float),
    "relu": lambda x: x + jax.nn.relu(jnp.roll(x, 3) - 30),
    "index": lambda x: x[(x[0] > 30) * 5 + np.arange(N) % 6],
    "cond": lambda x: jax.lax.cond(x[0] < 30, lambda: x, lambda: x[::-1]),
    "sort": lambda x: jnp.sort((x + 30 * np.arange(N)).reshape(3, 4)).ravel(),
    "recursion": lambda x: jax.lax.scan(lambda a, b: (jnp.maximum(a, b - 30), a + b), 0.0, x)[1],
}
FUNCTIONS = {name: function for name, (function, _) in EXACT.items()} | DECEPTIVE


def traced(function):
    return trace(function, np.zeros(N), "the test")


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_and_linearity_are_exact(name):
    function, affine = EXACT[name]
    jacobian = jax.jit(jax.jacfwd(function))(np.random.default_rng(0).standard_normal(N))
    np.testing.assert_array_equal(sparsity(traced(function)).toarray(), jacobian != 0)
    assert is_affine(traced(function)) == affine


@pytest.mark.parametrize("name", DECEPTIVE)
def test_a_function_that_is_linear_only_nearby_is_not_taken_for_linear(name):
    assert not is_affine(traced(DECEPTIVE[name]))


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(FUNCTIONS)), min_size=1, max_size=3), st.integers(0, 2**32))
def test_no_output_changes_with_an_input_outside_its_pattern(names, seed):
    def composed(x):
        for name in names:
            x = FUNCTIONS[name](x)
        return x

    rng = np.random.default_rng(seed)
    points = 40 * rng.standard_normal((8, 1, N))
    moved = points + 80 * rng.standard_normal((8, N, 1)) * np.eye(N)
    values = jax.jit(jax.vmap(jax.vmap(composed)))(np.concatenate([points, moved], axis=1))
    changes = ~np.isclose(values[:, 1:], values[:, :1], rtol=1e-12, equal_nan=True)
    pattern = sparsity(traced(composed))
    assert pattern is None or not (changes.any(axis=0).T & ~pattern.toarray()).any()
