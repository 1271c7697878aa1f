"""What is concluded from the draws of pilot chains, on draws that are made up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarea.geometry.metric import Metric
from coarea.mcmc.chain import STATS, Chunk
from coarea.planning.components import Mass, nearest_component, overlaps, two_groups
from coarea.planning.symmetry import all_symmetries, mirror_images
from tests.support import flat, normal, reduced

seeds, sizes = st.integers(0, 2**32), st.sampled_from([1, 2, 10, 300])


@given(seeds, sizes, st.integers(-9, 9))
def test_chains_overlap_their_own_distribution_and_not_a_distant_one(seed, size, exponent):
    rng, unit = np.random.default_rng(seed), 10.0**exponent
    reference, others = rng.standard_normal((64, size)), rng.standard_normal((16, 15, size))
    direction = rng.standard_normal(size)
    shifted = others + (8 + size**0.25) * direction / np.linalg.norm(direction)
    scale = np.full(size, unit)
    assert overlaps(unit * reference, unit * others, scale, size).all()
    assert not overlaps(unit * reference, unit * shifted, scale, size).any()


def test_rings_with_the_same_ranges_do_not_overlap():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 170)
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert not overlaps(ring[:160], 0.2 * ring[None, 160:], np.ones(2), 2)


@given(seeds, sizes, st.floats(0, 0.99))
def test_the_mass_of_a_gaussian_is_within_its_bounds_in_any_metric(seed, size, correlation):
    rng = np.random.default_rng(seed)
    covariance = correlation ** np.abs(np.subtract.outer(*[np.arange(size)] * 2))
    root, scale = np.linalg.cholesky(covariance), np.exp(rng.standard_normal(size))
    noise = rng.standard_normal((400, size))
    stats = np.zeros((400, len(STATS)))
    stats[:, STATS.index("energy")] = 0.5 * (noise**2).sum(axis=1) + rng.chisquare(size, 400) / 2
    draws = Chunk(noise @ root.T, -noise @ np.linalg.inv(root) * scale, stats)
    low, high = Mass.of(draws, Metric.of(scale), size)
    # Up to the constant that all regions of one dimension share.
    assert low < np.log(np.diag(root)).sum() - size < high


@given(seeds)
def test_two_groups_are_told_from_one(seed):
    rng = np.random.default_rng(seed)
    draws, is_far = rng.standard_normal((400, 3)), rng.random(400) < 0.3
    assert two_groups(draws) is None
    draws[:, 1] += 12 * is_far
    np.testing.assert_array_equal(two_groups(draws), is_far)
    labels = nearest_component(draws, [draws[~is_far], draws[is_far]])
    np.testing.assert_array_equal(labels, is_far)


def test_mirror_images_are_found_where_only_orientation_would_show_them():
    orthogonal = flat(x=(3, 3)).constrain(lambda p: p["x"].T @ p["x"], np.eye(3))
    assert mirror_images(reduced(orthogonal).starts.landscape) is not None
    shifted = normal(x=3).constrain(lambda p: (p["x"][:2] - 0.3) ** 2 + p["x"][2], 1.0)
    assert mirror_images(reduced(shifted).starts.landscape) is None


@pytest.mark.parametrize(("weights", "count"), [(np.ones(5), 5), (np.arange(1.0, 6), 0)])
def test_swaps_are_offered_only_among_exchangeable_elements(weights, count):
    model = normal(x=5).constrain(lambda p: (weights * np.e ** p["x"]).sum(), 9.0)
    found = all_symmetries(reduced(model).starts.landscape, 10)
    assert (len(found.choices) if found else 0) == count
