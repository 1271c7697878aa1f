"""Integrate mean forces along the edges of a grid, and say how well.

Nodes are numbered as in a flattened array. Values have the columns of `perturbed`.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from coarea.profiles.plain import standard_error

Axes = tuple[np.ndarray, ...]

_STENCIL, _NARROW = 5, 25.0
_GAUSS, _GAUSS_WEIGHTS = (x / 2 for x in np.polynomial.legendre.leggauss(3))


class Edges(NamedTuple):
    axis: np.ndarray
    place: np.ndarray
    """Along that axis, of the lower end."""
    ends: np.ndarray
    """(edges, 2): the nodes."""

    @classmethod
    def of(cls, axes: Axes) -> "Edges":
        """Those of one grid line follow each other."""
        nodes = np.arange(np.prod([len(x) for x in axes])).reshape([len(x) for x in axes])
        lines = [np.moveaxis(nodes, axis, -1).reshape(-1, len(x)) for axis, x in enumerate(axes)]
        rows = [
            (axis, place, line[place], line[place + 1])
            for axis, some in enumerate(lines)
            for line in some
            for place in range(len(line) - 1)
        ]
        table = np.array(rows)
        return cls(table[:, 0], table[:, 1], table[:, 2:])


def integrate(
    axes: Axes, edges: Edges, forces: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rise along each open edge, its error from the nodes' spacing, and a table's error there.

    Each edge takes the polynomial through the nearest nodes that open edges join it to. The error
    is how far that is from the polynomial of one degree less, beyond what noise explains.
    """
    rises, errors = np.zeros((len(is_open), forces.shape[-1])), np.zeros(len(is_open))
    sags = np.zeros(len(is_open))
    runs = np.cumsum((edges.place == 0) | ~is_open)
    for run in np.unique(runs[is_open]):
        members = np.flatnonzero((runs == run) & is_open)
        axis, first = edges.axis[members[0]], edges.place[members[0]]
        places = axes[axis][first : first + len(members) + 1]
        values = forces[np.append(edges.ends[members, 0], edges.ends[members[-1], 1]), axis]
        for index, edge in enumerate(members):
            width = places[index + 1] - places[index]
            offsets = (places - places[index]) / width - 0.5
            stencil = _stencil(offsets)
            fine, coarse = (
                _lagrange(offsets[x], _GAUSS) @ values[x] for x in (stencil, stencil[:-1])
            )
            rises[edge] = width * _GAUSS_WEIGHTS @ fine
            misfit = np.abs(fine - coarse)[:, 0] - 3 * standard_error(fine - coarse)
            errors[edge] = width * _GAUSS_WEIGHTS @ np.maximum(misfit, 0)
            half = _GAUSS_WEIGHTS @ _lagrange(offsets[stencil], _GAUSS / 2 - 0.25) @ values[stencil]
            turn = width * (values[index + 1] - values[index])
            sag = (width * half - rises[edge]) / 2 + turn / 8
            # A well that is much narrower than the edge defeats the quadrature of its mass.
            sags[edge] = max(abs(sag[0]) - 3 * standard_error(sag), 0) + (turn[0] > _NARROW)
    return rises, errors, sags


def _stencil(offsets: np.ndarray) -> list[int]:
    """The nearest nodes, but none so close to another that their noise would be amplified."""
    chosen: list[int] = []
    for index in np.argsort(np.abs(offsets), kind="stable"):
        if len(chosen) == _STENCIL:
            break
        if all(abs(offsets[index] - offsets[other]) > 0.24 for other in chosen):
            chosen.append(index)
    return chosen


def _lagrange(offsets: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The weights that interpolate values at the offsets to these places."""
    own = np.eye(len(offsets), dtype=bool)
    factors = (places[:, None, None] - offsets) / (offsets[:, None] - offsets + own)
    return np.where(own, 1.0, factors).prod(axis=2)


def potential(
    count: int, ends: np.ndarray, rises: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The heights of `count` nodes that fit the rises best, and which connected part each is in."""
    rows = np.repeat(np.arange(len(ends)), 2)
    signs = np.tile([-1.0, 1.0], len(ends))
    incidence = sparse.csr_array((signs, (rows, ends.ravel())), shape=(len(ends), count))
    weighted = incidence.T @ sparse.diags_array(weights, shape=(len(ends), len(ends)))
    laplacian = weighted @ incidence
    _, parts = connected_components(laplacian, directed=False)
    is_pinned = np.isin(np.arange(count), np.unique(parts, return_index=True)[1])
    system = sparse.csc_array(laplacian + sparse.diags_array(1.0 * is_pinned))
    return splu(system).solve(weighted @ rises), parts
