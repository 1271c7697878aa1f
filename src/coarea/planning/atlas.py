"""Fit the charts that jumps use to draws from each component."""

from dataclasses import replace

import numpy as np

from coarea.geometry.feasible import Linearise, equilibrate
from coarea.geometry.rank import involved_columns
from coarea.mcmc.jumps import Atlas
from coarea.planning.components import Component, two_groups
from coarea.planning.reduction import Reduction

# A jump reads every chart's n × n matrix, which takes a few milliseconds at these limits.
_MAX_CHARTS, _MAX_ENTRIES = 256, 1_000_000
# Charts leave out the lifted noise of more observations than this, which follows from the rest.
_MAX_CHARTED_NOISE = 100
MAX_CURVED_DIMENSION = 8
"""Beyond this dimension, several charts cover a curved component no better than one."""
MAX_JUMPED = 100
"""Beyond about this dimension, the noise in a chart makes most jumps fail."""


def can_chart(reduction: Reduction, count: int) -> bool:
    """Whether an atlas of this many components is quick enough."""
    return count * _charted(reduction).target.size ** 2 <= _MAX_ENTRIES


def fit_atlas(reduction: Reduction, components: list[Component]) -> Atlas:
    """The components come with the heaviest first."""
    charted, rng = _charted(reduction), reduction.starts.landscape.rng
    size, rank, linearise = charted.target.size, charted.target.rank, charted.linearise
    samples = np.vstack([x.positions[:: len(x.positions) // 4, :size] for x in components])
    involved = involved_columns(linearise(samples)[1])
    # Coordinates that no equation reads are charted with the rest if there are few, or no equation.
    involved |= rank == 0 or size - rank <= MAX_CURVED_DIMENSION
    dimension = involved.sum() - rank
    is_curved = 0 < dimension <= MAX_CURVED_DIMENSION
    most = max(min(_MAX_CHARTS, _MAX_ENTRIES // size**2) // len(components), 1)
    most = min(most, 16 if dimension < 3 else 32)

    # Flattened, since the masses are rough and a light component must be proposed too.
    weights = np.exp(
        0.6 * np.maximum([x.log_mass - components[0].log_mass for x in components], -8)
    )
    charts: list[Atlas] = []
    for component, weight in zip(components, weights / weights.sum(), strict=True):
        draws, scale = component.positions[:, :size], component.metric.scale[:size]
        for group in (groups := _groups(draws / scale, np.arange(len(draws)), min(most, 8))):
            count = most // len(groups) if is_curved else 1
            for members in _clusters((draws[group] / scale)[:, involved], count, rng):
                log_weight = np.log(weight * members.sum() / len(draws))
                reference = (
                    charts[0].tangents / components[0].metric.scale[:size] if charts else None
                )
                region = draws[group], scale, members
                charts.append(_fit(linearise, rank, *region, involved, reference, log_weight))
    # A few sizes serve every atlas, so another seed compiles nothing new.
    count = most * len(components) if is_curved else len(charts)
    unused = charts[0]._replace(log_peak=-np.inf, log_weight=-np.inf)
    charts += [unused] * (2 ** int(np.ceil(np.log2(count))) - len(charts))
    return Atlas(*map(np.stack, zip(*charts, strict=True)))


def _charted(reduction: Reduction) -> Reduction:
    target = reduction.target
    is_noisy = target.n_lifted > max(_MAX_CHARTED_NOISE, target.size / 2)
    return replace(reduction, target=target.unlifted()) if is_noisy else reduction


def _groups(points: np.ndarray, members: np.ndarray, most: int) -> list[np.ndarray]:
    """The indices of up to `most` groups, for a component whose pilots crossed between modes."""
    moves = np.ptp(points[members], axis=0) > 1e-6
    if most < 2 or (mask := two_groups(points[members][:, moves])) is None:
        return [members]
    return [*_groups(points, members[mask], most // 2), *_groups(points, members[~mask], most // 2)]


def _clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Masks of k-means clusters that have enough points for a covariance."""
    points = points - points.mean(axis=0)
    centres = points[rng.choice(len(points), min(count, max(len(points) // 16, 1)), replace=False)]
    for _ in range(8):
        nearest = np.argmin(np.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)
        masks = [mask for k in range(len(centres)) if (mask := nearest == k).sum() >= 8]
        centres = np.stack([points[mask].mean(axis=0) for mask in masks])
    return masks


def _fit(
    linearise: Linearise,
    rank: int,
    region: np.ndarray,
    scale: np.ndarray,
    members: np.ndarray,
    involved: np.ndarray,
    reference: np.ndarray | None,
    log_weight: float,
) -> Atlas:
    """One chart, for the `members` of a region. Coordinates not `involved` are fitted to all."""
    draws = region[members]
    centre = np.where(involved, draws.mean(axis=0), region.mean(axis=0))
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
    covariance += np.diag(~involved * region.var(axis=0) / scale**2)
    variances, axes = np.linalg.eigh(basis @ covariance @ basis.T)
    tangents = axes * np.sqrt(np.maximum(variances, 0) + 1e-6) @ axes.T @ basis

    heights = (offsets - offsets[anchor]) @ normals.T
    thickness = np.maximum(np.sqrt(np.mean(heights**2, axis=0)), 1e-3)
    frame = np.vstack([tangents, normals * thickness[:, None]]) * scale
    log_filled = np.linalg.slogdet(frame / scale)[1] + np.log(scale).sum()
    return Atlas(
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
