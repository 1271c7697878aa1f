"""Every structured solver gives what the dense one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse

from coarea.geometry.gram import Dense, half_log_gram
from coarea.geometry.metric import Metric
from coarea.geometry.ordering import best_ordering
from coarea.geometry.sparse_gram import dependent_rows

RNG = np.random.default_rng(0)


def band(m, width):
    return sum(np.eye(m, m + width, k) for k in range(width + 1))


def lifted(m, n):
    return np.hstack([np.ones((m, n)), np.eye(m)])


def bordered(core, rows, columns):
    return np.pad(core, [(0, rows), (0, columns)], constant_values=1)


PATTERNS = {
    "shuffled band": ("banded", RNG.permutation(band(60, 2))),
    "ring": ("banded", np.kron(np.eye(50) + np.roll(np.eye(50), 1, 1), np.ones(2))),
    "unequal blocks": (
        "block",
        linalg.block_diag(*(np.ones((k, k + 1)) for k in RNG.integers(1, 5, 20))),
    ),
    "lifted": ("Woodbury", lifted(40, 3)),
    "lifted, with a rigid row": ("Woodbury", np.vstack([lifted(40, 3), np.arange(43) < 3])),
    "band with dense rows": ("banded", bordered(np.kron(band(60, 1), np.ones(2)), 2, 0)),
    "band with both": ("banded", bordered(np.kron(band(60, 1), np.ones(2)), 1, 2)),
}


@jax.jit
def outputs(solver, matrix, point, scale, vector, residual):
    """For a curved residual with this pattern."""

    def function(x):
        return jnp.sin(0.3 * matrix @ x) + matrix @ (x + 0.1 * x**2)

    metric = Metric.of(scale, low_rank=False)
    jacobian, pull_back = jax.vjp(lambda x: solver.jacobian(function, x), point)
    factors, slope = solver.factor(jacobian, metric, jnp.zeros(len(matrix)))
    projector = solver.projector(factors, metric, jnp.zeros(len(matrix)))
    return (
        factors.half_log_det,
        pull_back(slope)[0],
        solver.tangent(factors, vector),
        projector.move(projector.solve(residual)),
        projector.weights,
        jax.grad(lambda x: half_log_gram(solver.jacobian(function, x), solver))(point),
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", PATTERNS)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_a_structured_solver_agrees_with_the_dense_one(case, seed):
    name, pattern = PATTERNS[case]
    solver, rng = (
        best_ordering(sparse.csr_array(pattern != 0)).solver(),
        np.random.default_rng(seed),
    )
    assert solver.name == name
    m, n = pattern.shape
    matrix = pattern * rng.uniform(0.5, 1, (m, n)) * rng.choice([-1, 1], (m, n))
    point, vector = rng.standard_normal((2, n))
    arguments = matrix, point, rng.uniform(0.5, 2, n), vector, rng.standard_normal(m)
    for ours, dense in zip(outputs(solver, *arguments), outputs(Dense(), *arguments), strict=True):
        np.testing.assert_allclose(ours, dense, atol=1e-6 * np.abs(dense).max())


@pytest.mark.parametrize("scale", [1e-4, 1e-8])
def test_woodbury_keeps_its_digits_at_tiny_scales(scale):
    slopes = RNG.standard_normal((50, 2)) @ RNG.standard_normal((2, 3))  # a ridge
    matrix = np.hstack([slopes, -scale * np.eye(50)])
    solver = best_ordering(sparse.csr_array(matrix != 0)).solver()
    jacobian = solver.jacobian(lambda x: matrix @ x, jnp.zeros(53))
    exact = np.log(np.hypot(np.linalg.svd(slopes)[1][:2], scale)).sum() + 48 * np.log(scale)
    assert jax.jit(half_log_gram)(jacobian, solver) == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("angle", "dropped"), [(0.0, 1), (1e-6, 0)])
def test_a_nearly_dependent_row_is_not_dropped(angle, dropped):
    rows = band(100, 2) * RNG.uniform(1, 2, (100, 102)) + 3 * np.eye(100, 102)
    rows = np.vstack([rows, rows[3] - 2 * rows[50] + 10 * angle * (np.arange(102) == 101)])
    assert len(dependent_rows(sparse.csr_array(rows), 1e-9)) == dropped
