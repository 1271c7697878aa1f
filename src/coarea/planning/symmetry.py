"""Find the changes of sign, and the swaps, that leave a model's residuals as they are."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from coarea.geometry.rank import involved_columns
from coarea.geometry.sparse import matrices, typical
from coarea.mcmc.symmetries import Symmetries
from coarea.planning.landscape import Landscape

# Of each kind of move, so many are tried here. The kernel checks each one that it makes.
_TRIED = 4


def mirror_images(landscape: Landscape) -> Symmetries | None:
    """Flips of all parameters, of one, or of the first slice along one of its axes."""
    involved = involved_columns(landscape.survey.jacobians[:, landscape.binding])
    flips = [(x, np.zeros(1, int)) for x in _slices(landscape) if involved[x == 0].any()]
    return _symmetric(landscape, flips, [], 1)


def all_symmetries(landscape: Landscape, steps: float) -> Symmetries | None:
    """Also flips of any slice, element or block of the equations, and swaps within a parameter.

    Trajectories take this many `steps`, and the moves between them may take about as long.
    """
    (rows,) = matrices(typical(landscape.survey.jacobians[:, landscape.binding]))
    links = sparse.block_array([[None, rows.T], [rows, None]])
    blocks = csgraph.connected_components(links, directed=False)[1][: landscape.probe.size]
    partitions = [*_slices(landscape), np.arange(len(blocks)), blocks]
    ranges = [x for x in landscape.density.layout.slices.values() if x.stop - x.start > 1]
    flips = [(x, np.unique(x[x >= 0])) for x in partitions]
    return _symmetric(landscape, flips, ranges, int(8 * (steps + 1)))


def invariants(symmetries: Symmetries, points: np.ndarray) -> np.ndarray:
    """For each point, its coordinates without the signs and the order that the moves change."""
    flips = np.unique(symmetries.choices[:, 0])
    points = np.where((symmetries.groups[flips] >= 0).any(axis=0), np.abs(points), points)
    for start, stop in np.unique(symmetries.choices[:, 2:], axis=0):
        points[:, start:stop].sort(axis=1)
    return points


def _slices(landscape: Landscape) -> Iterator[np.ndarray]:
    """Labels that divide some coordinates into groups, and are -1 for the others."""
    layout = landscape.density.layout
    yield np.zeros(layout.size, int)
    for block in layout.unravel(np.arange(layout.size)).values():
        along = np.indices(block.shape) if block.ndim > 1 else ()
        for own in (0, *along):
            labels = np.full(layout.size, -1)
            labels[block] = own
            yield labels


def _symmetric(
    landscape: Landscape, flips: list[tuple[np.ndarray, np.ndarray]], ranges: list[slice], most: int
) -> Symmetries | None:
    """Those kinds of move of which one is seen to be a symmetry, with up to `most` turns."""
    point, rows, rng = landscape.survey.points[0], landscape.binding, landscape.rng
    partitions, kinds, images = [np.full(len(point), -1)], [], []
    for groups, labels in {x[0].tobytes(): x for x in flips if len(x[1])}.values():
        kinds.append([(len(partitions), x, 0, 1) for x in labels])
        partitions.append(groups)
        images += [np.where(groups == x, -point, point) for x in rng.choice(labels, _TRIED)]
    for where in ranges:
        kinds.append([(0, 0, where.start, where.stop)] * (where.stop - where.start))
        for _ in range(_TRIED):
            pair = where.start + rng.choice(where.stop - where.start, 2, replace=False)
            images.append(point.copy())
            images[-1][pair] = point[pair[::-1]]
    sizes = np.abs(landscape.probe.linearise(rows)(np.array([point, *images]))[0])
    is_same = np.isclose(sizes[1:], sizes[0], 1e-9, 0).all(axis=1).reshape(-1, _TRIED).any(axis=1)
    choices = [row for kind, same in zip(kinds, is_same, strict=True) if same for row in kind]
    if not choices:
        return None
    return Symmetries(np.array(partitions), np.array(choices), min(2 * len(choices), most))
