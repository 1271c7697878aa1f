"""From a `Model` to the sampler's target, with starting points and a first metric."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.geometry.feasible import Linearise
from coarea.geometry.frame import Redundancy
from coarea.geometry.jacobian import linearise
from coarea.geometry.rank import Rows, row_sizes
from coarea.model.model import Model
from coarea.reduction.density import Density
from coarea.reduction.gaussian import GaussianBlock
from coarea.reduction.improper import Mass
from coarea.reduction.landscape import Landscape, Starts
from coarea.reduction.probe import check_size
from coarea.reduction.rows import Method
from coarea.reduction.surface import Surface, coupled_parameters
from coarea.reduction.target import ReducedTarget

_MAX_NEWTON_ROWS = 100


@dataclass(frozen=True)
class Reduction:
    target: ReducedTarget
    starts: Starts

    @np.errstate(all="ignore")
    def positions(self, points: np.ndarray) -> np.ndarray:
        """Append the noise that puts each point on the lifted level set."""
        gaps, jacobians, scales = self.starts.landscape.probe.rows(points)
        # Under a scale smaller than the gap's rounding, the quotient would be rounding too.
        is_met = np.abs(gaps) < 1e-12 * np.linalg.norm(jacobians * self.starts.scale, axis=2)
        return np.hstack([points, np.where(is_met, 0.0, gaps / scales)[:, self.target.lifted_rows]])

    @property
    def scale(self) -> np.ndarray:
        """The width of each coordinate of a position, narrowed by the penalties."""
        landscape, lifted = self.starts.landscape, self.target.lifted_rows
        _, jacobians, scales = landscape.probe.rows(self.starts.points[:8])
        penalised = np.setdiff1d(landscape.soft, lifted)
        precision = np.sum((jacobians[:, penalised] / scales[:, penalised, None]) ** 2, axis=1)
        scale = (self.starts.scale**-2 + np.median(precision, axis=0)) ** -0.5
        return np.append(scale, np.ones(len(lifted)))

    @cached_property
    def linearise(self) -> Linearise:
        """The target's residual and its Jacobian."""
        size = self.target.size
        return Rowwise(_linearise, self.target, size, size * self.target.n_rows)

    @property
    def mass(self) -> Mass:
        target = self.target

        @cache
        def compiled() -> Rowwise:
            size = target.density.layout.size
            return Rowwise(ReducedTarget.surface_term, target, size, size)

        surface_term = None if target.surface is None else lambda points: compiled()(points)
        return Mass(self.starts, target.rigid.rank, surface_term)


@np.errstate(all="ignore")
def reduce(
    model: Model, method: Method, rng: np.random.Generator, init: np.ndarray | None = None
) -> Reduction:
    """The target that is best to sample, once it is known to be proper.

    `init` holds coordinates to start from, with NaN for those that are left open.
    """
    keeps = any(c.keep for c in model.constraints)
    # A surface measure is defined in the declared parameters, which solving would replace.
    can_solve = not any(c.measure == "surface" and not c.keep for c in model.constraints)
    if keeps and can_solve:
        reduction = _solve(GaussianBlock(model, rng), method, rng, init)
    else:
        reduction = reduce_in_place(model, method, rng, init)
    if divergence := reduction.mass.divergence():
        raise divergence.error

    # With no data to hold it open, a hierarchical prior is a funnel.
    has_data = model.has_likelihood and model.program.likelihood
    is_bare = model.constraints and can_solve and not keeps and not has_data
    if is_bare and (scales := reduction.mass.funnel_scales()):
        with suppress(ModelError):  # It is not linear and Gaussian.
            return _solve(GaussianBlock(model, rng, scales), method, rng, init)
    return reduction


@np.errstate(all="ignore")
def reduce_in_place(
    model: Model, method: Method, rng: np.random.Generator, init: np.ndarray | None = None
) -> Reduction:
    """A target whose positions begin with the model's own coordinates."""
    if any(constraint.keep for constraint in model.constraints):
        model = GaussianBlock(model, rng).centred()
    landscape = Landscape(Density.of(model), rng, None if init is None else np.nan_to_num(init))
    starts = landscape.find_starts(init)
    if error := starts.degeneracy():
        raise error
    return Reduction(build_target(model, starts, method), starts)


def _solve(
    block: GaussianBlock, method: Method, rng: np.random.Generator, init: np.ndarray | None
) -> Reduction:
    init = None if init is None else block.standardise(init)
    reduction = reduce_in_place(block.non_centred(), method, rng, init)
    return replace(reduction, target=replace(reduction.target, solved=block.constraints))


def build_target(model: Model, starts: Starts, method: Method) -> ReducedTarget:
    landscape = starts.landscape
    density, lifted = landscape.density, landscape.survey.choose_lifted(method)
    noisy = density.rows_where(list(lifted))
    check_size(len(landscape.rigid) + len(noisy), density.layout.size + len(noisy))
    rigid = starts.choose_rows(landscape.rigid)
    rows = starts.choose_rows(
        landscape.varying_rows([c.measure == "surface" for c in density.constraints])
    )
    surface = Surface(rows, coupled_parameters(model.program)) if rows.kept else None
    sizes = row_sizes(landscape.survey.jacobians) + np.median(landscape.survey.scales, axis=0)
    redundancy = _with_lifted(rigid, sizes[noisy])
    # Lifted rows that depend on each other in a varying way differ only by their tiny scales.
    tight = np.union1d(landscape.rigid, np.intersect1d(noisy, landscape.tight))
    is_delicate = redundancy is None and len(landscape.rigid) < len(tight) <= _MAX_NEWTON_ROWS
    is_delicate = is_delicate and starts.choose_rows(tight).redundancy is not None
    rounding = starts.rounding()[[*rigid.kept, *noisy]]
    return ReducedTarget(density, rigid, surface, redundancy, rounding, lifted, is_delicate)


def _linearise(target: ReducedTarget, position: Array) -> tuple[Array, Array]:
    return linearise(target.residual, position)


def _with_lifted(rigid: Rows, lifted_sizes: np.ndarray) -> Redundancy | None:
    """Each lifted row has a coordinate to itself, so it always adds one to the rank."""
    if rigid.redundancy is None:
        return None
    sizes = np.append(rigid.redundancy.row_sizes, lifted_sizes)
    return Redundancy(np.zeros(rigid.rank + len(lifted_sizes)), sizes)
