"""Presolve and rounding, on flat arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from coarea.geometry.polytope import Polytope
from coarea.geometry.programmes import Programmes
from coarea.geometry.rounding import fit_rounding, independent_rows

seeds = st.integers(0, 2**32 - 1)


def network(seed):
    """Few small entries to a row, and a point on several limits: so some variables are forced."""
    rng = np.random.default_rng(seed)
    rows, size = rng.integers(1, 7), rng.integers(7, 12)
    matrix = rng.integers(-2, 3, (rows, size)) * (rng.random((rows, size)) < 0.3)
    point = rng.integers(-3, 4, size).astype(float)
    below, above = rng.choice([0, 0, 1, 2, np.inf], size), rng.choice([0, 1, 5, np.inf], size)
    matrix = sparse.csr_array(matrix.astype(float))
    return Polytope(matrix, matrix @ point, point - below, point + above), rng


def extent(polytope, index):
    """The least and the greatest value of a variable, by a programme each."""
    limits, unit = np.transpose(polytope[2:]), np.eye(len(polytope.lower))[index]
    ends = (linprog(x * unit, None, None, *polytope[:2], limits) for x in (1, -1))
    return [
        sign * (end.fun if end.success else -np.inf)
        for sign, end in zip((1, -1), ends, strict=True)
    ]


def holds(polytope, x):
    is_within = (polytope.lower - 1e-9 <= x).all() and (x <= polytope.upper + 1e-9).all()
    return is_within and np.allclose(polytope.matrix @ x, polytope.right, atol=1e-8)


@given(seeds)
def test_one_programme_finds_the_forced_variables_in_any_units(seed):
    polytope, rng = network(seed)
    least, most = np.transpose([extent(polytope, i) for i in range(len(polytope.lower))])
    is_forced = np.isclose(most, polytope.lower) | np.isclose(least, polytope.upper)
    units, sizes = (2.0 ** rng.integers(-30, 30, n) for n in polytope.matrix.shape[::-1])
    matrix = sparse.csr_array(polytope.matrix * sizes[:, None] / units)
    scaled = Polytope(
        matrix, polytope.right * sizes, polytope.lower * units, polytope.upper * units
    )
    point, found = Programmes(scaled).interior()
    assert (found == is_forced).all()
    assert holds(polytope, point / units)
    assert ((scaled.lower < point) & (point < scaled.upper))[~found].all()


@given(seeds)
def test_a_conflict_is_empty_on_its_own(seed):
    polytope, rng = network(seed)
    polytope = polytope._replace(right=polytope.right + rng.integers(-30, 30, len(polytope.right)))
    is_empty = not linprog(
        0 * polytope.is_walled, None, None, *polytope[:2], np.transpose(polytope[2:])
    ).success
    assert (Programmes(polytope).interior() is None) == is_empty
    if is_empty:
        rows, lower, upper, _ = Programmes(polytope).conflict()
        limits = np.tile([-np.inf, np.inf], (len(polytope.lower), 1))
        limits[lower, 0], limits[upper, 1] = polytope.lower[lower], polytope.upper[upper]
        part = polytope.matrix[rows], polytope.right[rows]
        assert linprog(0 * polytope.is_walled, None, None, *part, limits).status == 2


@given(seeds)
def test_merging_keeps_the_range_of_every_variable(seed):
    polytope, _ = network(seed)
    merged, back, kept = polytope.merged()
    assert (np.diff(merged.matrix.indptr) > 2).all()
    for index, original in enumerate(kept):
        assert np.allclose(extent(merged, index), extent(polytope, original))
    assert holds(polytope, back(Programmes(polytope).interior().point[kept]))


@given(seeds)
def test_substituted_variables_keep_to_their_limits_and_rows(seed):
    polytope, rng = network(seed)
    pivots = polytope.explicit(rng.random(len(polytope.lower)))
    rows, anywhere = list(pivots), np.clip(rng.normal(0, 20, len(polytope.lower)), *polytope[2:])
    x = polytope.substitution(pivots)(np.delete(anywhere, list(pivots.values())))
    assert holds(polytope._replace(matrix=polytope.matrix[rows], right=polytope.right[rows]), x)


def test_a_hierarchy_of_totals_is_substituted_whole():
    rows = [[1, -1, -1, 0, 0, 0, 0], [0, 1, 0, -1, -1, 0, 0], [0, 0, 1, 0, 0, -1, -1.0]]
    polytope = Polytope(sparse.csr_array(rows), np.zeros(3), np.zeros(7), np.full(7, np.inf))
    back = polytope.substitution(polytope.explicit(np.zeros(7)))
    assert back(np.arange(1.0, 5)).tolist() == [10, 3, 7, 1, 2, 3, 4]


def level(points):
    return np.zeros(len(points)), np.zeros(points.shape)


def test_rounding_finds_the_widths_of_a_simplex_over_twelve_decades():
    size, units = 30, np.geomspace(1e-6, 1e6, 30)
    simplex = Polytope(sparse.csr_array([1 / units]), np.ones(1), 0 * units, np.inf * units)
    fit = fit_rounding(simplex, Programmes(simplex).interior().point, level, np.zeros(0, int))
    exact = np.sqrt((size - 1) / (size + 1)) / size
    assert fit.widths / units == pytest.approx(np.full(size, exact), rel=0.2)
    assert np.abs(simplex.matrix @ fit.axes).max() < 1e-14


def test_rounding_finds_no_centre_in_an_open_cone():
    cone = Polytope(sparse.csr_array([[1, 1, -1.0]]), np.zeros(1), np.zeros(3), np.full(3, np.inf))
    with np.errstate(all="ignore"):
        assert fit_rounding(cone, np.array([1, 1, 2.0]), level, np.zeros(0, int)) is None


def test_variables_that_several_rows_hold_still_are_found():
    rows = sparse.csr_array([[1, 1, 1, 1.0], [2, 2, 2, 2], [1, 1, 1, 0]])
    kept, is_held = independent_rows(Polytope(rows, np.zeros(3), -np.ones(4), np.ones(4)))
    assert len(kept) == 2
    assert is_held.tolist() == [False, False, False, True]


@pytest.mark.parametrize("first_total", [0.0, 30.0])
def test_a_large_table_is_forced_only_by_an_empty_margin(first_total):
    ones, identity = np.ones((1, 46)), sparse.eye_array(46)
    matrix = sparse.vstack([sparse.kron(identity, ones), sparse.kron(ones, identity)], format="csr")
    cells = np.random.default_rng(0).gamma(2.0, size=(46, 46))
    cells[0] = first_total / 46
    table = Polytope(matrix, matrix @ cells.ravel(), np.zeros(46**2), np.full(46**2, np.inf))
    point, is_forced = Programmes(table).interior()
    assert holds(table, point)
    assert (is_forced == (cells.ravel() == 0)).all()
