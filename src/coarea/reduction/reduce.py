"""From a `Model` to the sampler's target, with starting points and a first metric."""

from typing import NamedTuple

import numpy as np

from coarea.geometry.frame import Redundancy
from coarea.geometry.rank import Rows, choose_rows, row_sizes
from coarea.model.model import Model
from coarea.reduction.cloud import fit_cloud
from coarea.reduction.density import Density
from coarea.reduction.probe import Probe, check_size
from coarea.reduction.rows import Method, RowSurvey
from coarea.reduction.starts import explain_failure, find_starts, settle
from coarea.reduction.surface import Surface, coupled_parameters
from coarea.reduction.target import ReducedTarget


class Reduction(NamedTuple):
    target: ReducedTarget
    starts: np.ndarray
    """Positions on the level set: one for each `init`, or else as many as were found."""
    scale: np.ndarray


@np.errstate(all="ignore")  # The search strays into overflow and NaN, and discards them.
def reduce(
    model: Model, method: Method, rng: np.random.Generator, init: np.ndarray | None = None
) -> Reduction:
    """`init` holds coordinates to start from, with NaN for those that are left open."""
    density = Density.of(model)
    constraints = density.constraints
    probe = Probe(density)
    cloud = fit_cloud(probe, rng, None if init is None else np.nan_to_num(init))
    survey = RowSurvey(probe, cloud, rng)
    lifted = survey.choose_lifted(method)

    def varying_rows(chosen: list[bool]) -> np.ndarray:
        rows = density.rows_where(chosen)
        return rows[survey.varies[rows]]

    rigid = varying_rows([not c.is_soft for c in constraints])
    tight = varying_rows([c.is_soft and not c.has_free_scale for c in constraints])
    tight = tight[row_sizes(survey.jacobians)[tight] > survey.scales[0, tight]]
    if init is None:
        points = find_starts(probe, cloud, rigid, tight, rng)
        scale = _narrow(cloud.scale, points)
    else:
        points = np.where(np.isnan(init), cloud.draw(rng, len(init), 1.0), init)
        # The parameters that were left open give way first.
        yielding = np.where(np.isnan(init).any(axis=0) | ~np.isnan(init).any(), 1.0, 1e-4)
        descent, usable = settle(probe, points, cloud.scale * yielding, rigid, tight[:0])
        if not usable.all():
            raise explain_failure(probe, descent, rigid)
        points, scale = descent.points, cloud.scale

    gaps, jacobians, scales = probe.rows(points)
    on_set = jacobians[:8] * scale
    nearby = probe.rows(points[:8] + 0.01 * scale * rng.standard_normal(points[:8].shape))[1] * scale
    nearby = np.where(np.isfinite(nearby), nearby, on_set)
    rigid_rows = choose_rows(on_set, nearby, rigid)
    surface_rows = choose_rows(on_set, nearby, varying_rows([c.measure == "surface" for c in constraints]))
    surface = Surface(surface_rows, coupled_parameters(model.program)) if surface_rows.kept else None

    noisy = density.rows_where(list(lifted))
    check_size(len(rigid) + len(noisy), probe.size + len(noisy))
    redundancy = _with_lifted(rigid_rows, row_sizes(nearby)[noisy] + np.median(scales, 0)[noisy])
    target = ReducedTarget(density, rigid_rows, surface, redundancy, lifted)

    # Under a scale smaller than the gap's rounding, the quotient would be rounding too.
    met = np.abs(gaps) < 1e-12 * np.linalg.norm(jacobians * scale, axis=2)
    noise = np.where(met, 0.0, gaps / scales)[:, noisy]
    penalised = np.setdiff1d(density.rows_where([c.is_soft for c in constraints]), noisy)
    precision = np.sum((jacobians[:, penalised] / scales[:, penalised, None]) ** 2, axis=1)
    scale = (scale**-2 + np.median(precision, axis=0)) ** -0.5
    return Reduction(target, np.hstack([points, noise]), np.append(scale, np.ones(len(noisy))))


def _narrow(scale: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The level set may be far thinner than the cloud. One that pins a coordinate says nothing."""
    spread = np.ptp(points, axis=0)
    informative = spread > 1e-11 * (scale + np.abs(points).max(axis=0))
    return np.where(informative & (len(points) > 3), np.minimum(scale, spread), scale)


def _with_lifted(rigid: Rows, lifted_sizes: np.ndarray) -> Redundancy | None:
    """Each lifted row has a coordinate to itself, so it always adds one to the rank."""
    if rigid.redundancy is None:
        return None
    sizes = np.append(rigid.redundancy.row_sizes, lifted_sizes)
    return Redundancy(np.zeros(rigid.rank + len(lifted_sizes)), sizes)
