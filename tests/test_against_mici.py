import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats

from benchmarks import mici_problems, problems
from tests.support import ellipse, flat, posterior, reduced


@pytest.mark.slow
def test_both_samplers_agree_on_the_ellipse():
    problem = mici_problems.Problem(
        potential=lambda q: 0.0,
        gradient=np.zeros_like,
        residual=lambda q: np.array([q[0] ** 2 / 9 + q[1] ** 2 - 1]),
        jacobian=lambda q: np.array([[2 * q[0] / 9, 2 * q[1]]]),
        hessian_product=lambda q, w: w[0] * [2 / 9, 2],
        start=np.array([3.0, 0.0]),
    )
    theirs = mici_problems.run_chain(problem, 1, 100, 2400, max_tree_depth=3)[0][None, :, 0] ** 2
    ours = posterior(flat(x=(), y=()).constrain(ellipse, 1.0))["x"] ** 2
    error = np.hypot(array_stats.mcse(theirs), array_stats.mcse(ours))
    assert abs(theirs.mean() - ours.mean()) < 4 * error < 0.7  # The other measure is 1.02 away.


@pytest.mark.parametrize("name", problems.PROBLEMS)
def test_the_benchmark_gives_both_the_same_problem(name):
    theirs = mici_problems.PROBLEMS[name]()
    ours = reduced(problems.PROBLEMS[name](), "auto").target
    rng = np.random.default_rng(0)
    q = theirs.start + 0.1 * rng.standard_normal(len(theirs.start))
    weights = rng.standard_normal((ours.n_rows, len(q)))

    @jax.jit
    def evaluate(q):
        jacobian, pull_back = jax.vjp(jax.jacrev(ours.residual), q)
        return (
            *jax.value_and_grad(ours.log_density)(q),
            ours.residual(q),
            jacobian,
            *pull_back(weights),
        )

    log_density, gradient, residual, jacobian, product = evaluate(q)
    change = theirs.potential(theirs.start) - theirs.potential(q)
    assert log_density - evaluate(theirs.start)[0] == pytest.approx(change)
    np.testing.assert_allclose(-gradient, theirs.gradient(q), atol=1e-10)
    np.testing.assert_allclose(residual, theirs.residual(q), atol=1e-12)
    np.testing.assert_allclose(jacobian, theirs.jacobian(q), atol=1e-12)
    if theirs.hessian_product:
        np.testing.assert_allclose(product, theirs.hessian_product(q, weights), atol=1e-12)
