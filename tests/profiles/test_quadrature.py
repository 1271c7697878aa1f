"""Integration and interpolation are exact on polynomials, on any grid."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Polynomial

from coarea.profiles.plain import BATCHES, perturbed, standard_error
from coarea.profiles.quadrature import Edges, integrate, potential
from coarea.profiles.table import Table, points_of

AXES = st.lists(st.floats(0.5, 1.0), min_size=5, max_size=9).map(np.cumsum)
CUBICS = st.lists(st.floats(-1, 1), min_size=4, max_size=4).map(Polynomial)


def surface(axes, f, g):
    x, y = points_of(axes).T
    return f(x) * y + g(y), np.stack([f.deriv()(x) * y, f(x) + g.deriv()(y)], axis=1)


@given(AXES, AXES, CUBICS, CUBICS)
def test_a_gradient_integrates_to_its_potential(first, second, f, g):
    axes, edges = (first, second), Edges.of((first, second))
    values, gradients = surface(axes, f, g)
    rises, errors, sags = integrate(
        axes, edges, gradients[..., None], np.ones(len(edges.ends), bool)
    )
    heights, parts = potential(len(values), edges.ends, rises, np.ones(len(rises)))
    assert np.allclose(heights[:, 0], values - values[0], atol=1e-7)
    assert max(errors.max(), (sags % 1).max()) < 1e-7
    assert not parts.any()


@given(AXES, CUBICS, st.floats(0, 1))
def test_a_table_reproduces_a_cubic(axis, f, share):
    table, place = Table.of((axis,), f(axis), f.deriv()(axis)[:, None]), np.quantile(axis, [share])
    assert np.allclose(table.on_grid((place,)), f(place))


def test_a_table_is_the_same_compiled_and_falls_beyond_its_grid():
    axes = np.arange(4.0), np.arange(3.0)
    table = Table.of(axes, *surface(axes, Polynomial([0, 1.0]), Polynomial([0, 0, 1.0])))
    assert np.isclose(table(np.array([1.3, 0.4])), 1.3 * 0.4 + 0.4**2)
    assert table(np.array([100.0, 2.0])) < table(np.array([3.0, 2.0]))


@given(st.integers(0, 2**32))
def test_columns_carry_the_standard_error(seed):
    batches = np.random.default_rng(seed).normal(size=BATCHES)
    assert np.isclose(
        standard_error(3 * perturbed(batches)), 3 * batches.std(ddof=1) / BATCHES**0.5
    )
