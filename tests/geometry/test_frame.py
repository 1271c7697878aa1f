import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarea.geometry.feasible import pseudo_solve
from coarea.geometry.frame import Redundancy, factor
from coarea.geometry.gram import half_log_gram
from coarea.geometry.rank import choose_rows

seeds = st.integers(0, 2**32)
jitted = jax.jit(factor)


@given(seeds, st.sampled_from([(1, 3), (4, 4), (5, 9), (50, 60)]))
def test_a_frame_factors_rows_in_any_units(seed, shape):
    rng = np.random.default_rng(seed)
    rows, units = rng.standard_normal(shape), 10 ** rng.uniform(-9, 9, (shape[0], 1))
    frame = jitted(rows * units)
    np.testing.assert_allclose(frame.normals @ frame.normals.T, np.eye(shape[0]), atol=1e-10)
    np.testing.assert_allclose(frame.solve @ (rows * units), frame.normals, atol=1e-10)
    exact = 0.5 * np.linalg.slogdet(rows @ rows.T)[1] + np.log(units).sum()
    assert frame.half_log_det == pytest.approx(exact, abs=1e-8)


@given(seeds)
def test_redundant_rows_give_the_pseudo_determinant_and_inverse(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((5, 3)) @ rng.standard_normal((3, 7))
    frame = jitted(rows, Redundancy(np.zeros(3), 10 ** rng.uniform(-1, 1, 5)))
    assert frame.half_log_det == pytest.approx(np.log(np.linalg.svd(rows)[1][:3]).sum())
    np.testing.assert_allclose(frame.half_log_det_gradient().T, np.linalg.pinv(rows), atol=1e-8)


def test_a_tiny_scale_survives_beside_redundant_rows():
    margins = np.vstack([np.kron(np.eye(2), np.ones(3)), np.kron(np.ones(2), np.eye(3))])
    exact = np.log(np.linalg.svd(margins)[1][:4]).sum() + np.log(1e-8)
    lifted = np.hstack([margins, -1e-8 * np.eye(5)])
    assert factor(lifted).half_log_det == pytest.approx(exact, abs=1e-6)


def test_the_gradient_of_the_log_determinant():
    rows = np.random.default_rng(0).standard_normal((3, 5))
    expected = jax.grad(lambda j: 0.5 * jax.numpy.linalg.slogdet(j @ j.T)[1])(rows)
    np.testing.assert_allclose(jax.grad(half_log_gram)(rows), expected)


@given(seeds)
def test_only_a_constant_dependence_is_dropped(seed):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-9, 9, (4, 1))
    free = rng.standard_normal((6, 3, 5))
    fixed = np.concatenate([free, free[:, :1] - 2 * free[:, 1:2]], axis=1) * units
    assert choose_rows(fixed[:3], fixed[3:], np.arange(4)).kept == (0, 1, 2)
    varying = np.concatenate([free, rng.standard_normal((6, 1, 1)) * free[:, :1]], axis=1) * units
    rows = choose_rows(varying[:3], varying[3:], np.arange(4))
    assert (rows.kept, rows.rank) == ((0, 1, 2, 3), 3)


def test_long_dependent_rows_do_not_swamp_the_damping():
    rows = 1e9 * np.ones((1, 3, 2))
    assert np.allclose(rows @ pseudo_solve(rows, np.ones((1, 3, 1))), 1)
