"""Fit the charts that jumps use to draws from each piece of a level set."""

from typing import NamedTuple

import numpy as np

from coarea.geometry.feasible import Linearise, equilibrate
from coarea.geometry.rank import involved_columns
from coarea.mcmc.jumps import Atlas, Chart

MAX_ENTRIES = 30_000_000
_MAX_CHARTS = 256
# Beyond this dimension, several charts cover a curved piece no better than one.
MAX_CURVED_DIMENSION = 8


class Piece(NamedTuple):
    draws: np.ndarray
    scale: np.ndarray
    log_mass: float
    """A rough estimate, which steers proposals and has no effect on the law."""


def fit_atlas(
    linearise: Linearise,
    rank: int,
    pieces: list[Piece],
    candidates: np.ndarray,
    rng: np.random.Generator,
) -> Atlas:
    """`candidates` are sign patterns that may be symmetries of the residual."""
    first = pieces[0]
    size = len(first.scale)
    scattered = first.draws[-4:] + 0.3 * first.scale * rng.standard_normal((4, size))
    residuals, jacobians = linearise(scattered)
    row_sizes = np.nanmedian(np.linalg.norm(jacobians * first.scale, axis=2), axis=0)
    samples = np.vstack([piece.draws[:: len(piece.draws) // 4] for piece in pieces])
    involved = involved_columns(linearise(samples)[1]) | (rank == 0)
    dimension = involved.sum() - rank
    per_piece = 1 if not 0 < dimension <= MAX_CURVED_DIMENSION else 16 if dimension < 3 else 32
    per_piece = max(min(per_piece, min(_MAX_CHARTS, MAX_ENTRIES // size**2) // len(pieces)), 1)

    # Flattened, since the masses are rough and a light piece must be proposed too.
    weights = np.exp(0.6 * (np.array([piece.log_mass for piece in pieces]) - first.log_mass))
    charts: list[Chart] = []
    for piece, weight in zip(pieces, weights / weights.sum(), strict=True):
        for members in _clusters((piece.draws / piece.scale)[:, involved], per_piece, rng):
            reference = charts[0].tangents / first.scale if charts else None
            log_weight = np.log(weight * members.mean())
            charts.append(_fit(linearise, rank, piece, members, involved, reference, log_weight))
    # A few sizes serve every atlas, so another seed compiles nothing new.
    unused = charts[0]._replace(log_peak=-np.inf, log_weight=-np.inf)
    charts += [unused] * (2 ** int(np.ceil(np.log2(per_piece * len(pieces)))) - len(charts))

    symmetric = [
        np.allclose(np.abs(linearise(signs * scattered)[0]), np.abs(residuals), 1e-11, 0)
        for signs in candidates
    ]
    stacked = Chart(*map(np.stack, zip(*charts, strict=True)))
    return Atlas(stacked, candidates[np.array(symmetric, bool)], row_sizes)


def _clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Masks of k-means clusters that have enough points for a covariance."""
    points = points - points.mean(axis=0)
    centres = points[rng.choice(len(points), count, replace=False)]
    for _ in range(8):
        nearest = np.argmin(np.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)
        masks = [mask for k in range(len(centres)) if (mask := nearest == k).sum() >= 8]
        centres = np.stack([points[mask].mean(axis=0) for mask in masks])
    return masks


def _fit(
    linearise: Linearise,
    rank: int,
    piece: Piece,
    members: np.ndarray,
    involved: np.ndarray,
    reference: np.ndarray | None,
    log_weight: float,
) -> Chart:
    """Coordinates that the constraints do not involve are fitted over the whole piece."""
    scale, draws = piece.scale, piece.draws[members]
    centre = np.where(involved, draws.mean(axis=0), piece.draws.mean(axis=0))
    offsets = (draws - centre) / scale
    anchor = np.argmin(np.sum(offsets[:, involved] ** 2, axis=1))
    (rows,), (weights,) = equilibrate(linearise(draws[[anchor]])[1] * scale)
    left, values, right = np.linalg.svd(rows)
    normals, basis = right[:rank], right[rank:]
    if reference is not None:
        # Turn the axes to match the first chart's, so that a jump changes as little as it can.
        turn, _, turned = np.linalg.svd(reference @ basis.T)
        basis = turn @ turned @ basis

    covariance = offsets.T @ offsets / len(offsets) * np.outer(involved, involved)
    if len(offsets) < 5 * involved.sum() ** 1.5:
        covariance = 0.5 * (covariance + np.diag(np.diag(covariance)))
    covariance += np.diag(~involved * piece.draws.var(axis=0) / scale**2)
    variances, axes = np.linalg.eigh(basis @ covariance @ basis.T)
    tangents = axes * np.sqrt(np.maximum(variances, 0) + 1e-6) @ axes.T @ basis

    heights = (offsets - offsets[anchor]) @ normals.T
    thickness = np.maximum(np.sqrt(np.mean(heights**2, axis=0)), 1e-3)
    frame = np.vstack([tangents, normals * thickness[:, None]]) * scale
    log_filled = np.linalg.slogdet(frame / scale)[1] + np.log(scale).sum()
    return Chart(
        origin=centre + offsets[anchor] @ normals.T @ normals * scale,
        tangents=tangents * scale,
        normals=normals * scale,
        solve=(left[:, :rank] / values[:rank]).T * weights,
        weights=weights,
        inverse=np.linalg.inv(frame / scale).T / scale,
        log_volume=log_filled - np.log(thickness).sum(),
        log_peak=log_weight - log_filled,
        log_weight=log_weight,
    )
