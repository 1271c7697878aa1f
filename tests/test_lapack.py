"""Large batches of matrices, which deadlock in XLA's thread pool, run as loops."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coarea
from coarea.compilation import compiled, jit
from coarea.lapack import has_large_batch, in_small_batches
from tests.support import assert_mean, posterior


def everything(a):
    """One of each kind of routine, also inside a solve's own programs, a branch and a loop."""
    ones = jnp.ones(a.shape[:-1])
    return (
        jnp.linalg.solve(a, a + 1),
        jax.lax.cond(a.sum() > 0, jnp.linalg.cholesky, jnp.negative, a),
        jax.lax.map(jnp.linalg.qr, jnp.stack([a, 2 * a])),
        jax.grad(lambda a: jnp.linalg.eigvalsh(a).max(axis=-1).sum())(a),
        jnp.linalg.svdvals(a[..., 1:]),
        jax.lax.linalg.tridiagonal_solve(ones, 4 * ones, ones, a),
    )


@settings(max_examples=3)
@given(st.sampled_from([(301,), (3, 47), (1, 2, 100)]), st.sampled_from([9, 30]))
@pytest.mark.slow
def test_loops_give_what_the_batch_would(batch, size):
    noise = np.random.default_rng(0).standard_normal((*batch, size, size))
    matrices = noise @ noise.mT + np.eye(size)
    looped = in_small_batches(everything)
    assert has_large_batch(jax.make_jaxpr(everything)(matrices).jaxpr)
    assert not has_large_batch(jax.make_jaxpr(looped)(matrices).jaxpr)
    solution, lower, (q, r), slope, singular, banded = jax.jit(looped)(matrices)
    top = np.linalg.eigh(matrices)[1][..., -1:]
    band = 4 * np.eye(size) + np.eye(size, k=1) + np.eye(size, k=-1)
    for ours, theirs in [
        (matrices @ solution, matrices + 1),
        (lower, np.linalg.cholesky(matrices)),
        (q[1] @ r[1], 2 * matrices),
        (slope, top @ top.mT),
        (singular, np.linalg.svdvals(matrices[..., 1:])),
        (band @ banded, matrices),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("compile_", [compiled, lambda function, _: jit(function)])
def test_batches_side_by_side_do_not_hang(compile_):
    def factors(stacks):
        return [jnp.linalg.cholesky(stack) for stack in stacks]

    stacks = [np.tile(k**2 * np.eye(30), (200, 1, 1)) for k in range(1, 9)]
    run = compile_(factors, stacks)
    for _ in range(10):
        np.testing.assert_allclose(np.array(run(stacks)) ** 2, stacks)


@pytest.mark.slow
def test_a_covariance_that_depends_on_a_parameter_does_not_hang():
    """Conditioning on the sum weights s by 1 / s, which moves the mean of log s by -0.3²."""
    correlation = 0.7 ** abs(np.subtract.outer(np.arange(8), np.arange(8)))

    def effects():
        s = numpyro.sample("s", dist.LogNormal(0, 0.3))
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(8), s**2 * correlation))
        numpyro.deterministic("total", b.sum())

    model = coarea.from_numpyro(effects).constrain("total")
    assert_mean(np.log(posterior(model, 1500)["s"]), -0.09, 0.0)
