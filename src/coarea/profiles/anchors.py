"""Fix the constant of each segment of a profile by how often draws fall in it."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from coarea.compilation import jit
from coarea.model.problem import Problem
from coarea.model.traced import Traced
from coarea.profiles.plain import (
    affordable_draws,
    batch_means,
    draws_of,
    perturbed,
    with_disagreement,
)
from coarea.profiles.profile import Profile
from coarea.profiles.table import gauss_grid, points_of
from coarea.target.tied import tied

LEAST_SHARE = 0.02
"""Of plain draws, for them to anchor a segment."""


def log_masses(profile: Profile, log_weights: np.ndarray | None = None) -> np.ndarray:
    """(segments, columns), of the whole cells. `log_weights` are at the points of `gauss_grid`."""
    axes, volumes = gauss_grid(profile.axes)
    logs = np.log(volumes)[:, None] - profile.table.on_grid(axes).reshape(len(volumes), -1)
    if log_weights is not None:
        logs += log_weights[:, None]
    owners = profile.segment_at(points_of(axes))
    masses = np.full((profile.segments.max() + 1, logs.shape[1]), -np.inf)
    for segment in whole_segments(profile):
        masses[segment] = logsumexp(logs[owners == segment], axis=0)
    return masses


def whole_segments(profile: Profile) -> np.ndarray:
    return np.setdiff1d(profile.cells, -1)


def shares(profile: Profile, draws: np.ndarray) -> np.ndarray:
    """(segments, columns)."""
    owners = profile.segment_at(draws)
    is_in = owners[:, None] == np.arange(profile.segments.max() + 1)
    return perturbed(with_disagreement(batch_means(is_in)))


def linked(
    profile: Profile,
    model: Problem,
    place: Traced,
    log_shape: Callable[[Array], Array],
    seed: np.random.SeedSequence,
    effort: int = 1,
) -> np.ndarray:
    """Offsets that put the segments on one scale; not finite for those that no draw reaches.

    A run that is biased by the profile crosses the critical values. If the offsets were right
    already, its draws of `place`, the point of the grid, would have the density exp(log_shape).
    """
    from numpyro.distributions.constraints import interval

    table = profile.best
    biased = tied(
        model,
        "the grid",
        "bias",
        place,
        interval(*table.corners),
        lambda x: table(x) + log_shape(x),
    )
    count = effort * affordable_draws(biased, 4e7, 1000, 20_000)
    draws, _ = draws_of(biased, lambda _, values: place(values), count, seed)
    axes, _ = gauss_grid(profile.axes)
    bias = table.on_grid(axes).ravel() + np.asarray(jit(jax.vmap(log_shape))(points_of(axes)))
    return log_masses(profile, bias) - np.log(shares(profile, draws))
