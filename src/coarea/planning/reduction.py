"""The sampler's target for a model, with starting points and a first metric."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, compress

import numpy as np
from jax import Array

from coarea.compilation import Rowwise
from coarea.errors import ModelError
from coarea.geometry.feasible import Linearise
from coarea.geometry.frame import Redundancy
from coarea.geometry.gram import Dense
from coarea.geometry.jacobian import linearise
from coarea.geometry.rank import NoRankError, Rows, involved_columns, row_sizes
from coarea.geometry.sparse import check_size, row_norms
from coarea.model.problem import Problem
from coarea.planning.lifting import Method, choose_lifted
from coarea.planning.propriety import Propriety
from coarea.planning.solvers import choose_solver
from coarea.planning.starts import Starts
from coarea.target.surface import Surface, coupled_parameters
from coarea.target.target import ReducedTarget

# Beyond this many rows, a dense Newton solve costs more than the rounding that it copes with.
_MAX_NEWTON_ROWS = 100
# A scale under this share of its spread is below the tolerance of the projection.
_SWAMPED = 1e-9


@dataclass(frozen=True, eq=False)
class Reduction:
    target: ReducedTarget
    starts: Starts
    fixed: tuple[str, ...] | None = None
    """The variables that presolve holds on a limit, as "v[3] = 0"; None if it had no part."""

    @property
    def model(self) -> Problem:
        """As it was reduced, which may be with more coordinates and constraints."""
        return self.starts.landscape.model

    @np.errstate(all="ignore")
    def positions(self, points: np.ndarray) -> np.ndarray:
        """Append the noise that puts each point on the lifted level set."""
        residuals, jacobians, scales = self.starts.landscape.probe.rows(points)
        # Under a scale smaller than the residual's rounding, the quotient would be rounding too.
        is_met = np.abs(residuals) < 1e-12 * row_norms(jacobians * self.starts.scale)
        noise = np.where(is_met, 0.0, residuals / scales)[:, self.target.lifted_rows]
        return np.hstack([points, np.where(self.target.is_stretched, np.arcsinh(noise), noise)])

    @cached_property
    def scale(self) -> np.ndarray:
        """The width of each coordinate of a position, narrowed by the penalties."""
        landscape, lifted = self.starts.landscape, self.target.lifted_rows
        penalties = np.setdiff1d(landscape.soft, lifted)
        scale = landscape.penalised(self.starts.scale, self.starts.points, penalties)
        return np.maximum(np.append(scale, np.ones(len(lifted))), self.target.least_scale)

    @cached_property
    def work(self) -> float:
        """About how many numbers a step computes, at some 3 ns each."""
        target, probe = self.target, self.starts.landscape.probe
        parts = target.density.traced_values, *(c.quantity for c in target.density.constraints)
        passes, solving = 1, 0.0
        if not target.is_flat:
            # Ten residuals for the projections, and the Jacobian with its derivative.
            passes = 10 + (3 if probe.is_sparse else min(target.n_rows, probe.size))
            solving = probe.entries * (1 if probe.is_sparse else target.n_rows / 8)
        quantities = passes * sum(x.work for x in parts)
        return 200 + 10 * target.size + target.density.traced_terms.work + quantities + solving

    @property
    def is_isolated(self) -> bool:
        """Whether the rigid rows, and soft ones too tight to be told from those, pin all."""
        landscape, size = self.starts.landscape, self.target.density.layout.size
        pinning = np.union1d(landscape.rigid, landscape.tighter_than(1e-6))
        with suppress(ModelError):
            return len(pinning) >= size and self.starts.choose_rows(pinning).rank == size
        return False

    def for_either_measure(self, names: set[str]) -> "Reduction":
        """The same distribution, structured as if these constraints were by area."""
        target, density = self.target, self.target.density
        rows = self.starts.landscape.varying_rows([c.name in names for c in density.constraints])
        surface = target.surface or _surface(self.starts, rows)
        surface = surface and replace(surface, is_on=np.array(target.surface is not None))
        constraints = tuple(replace(c, measure="surface") for c in density.constraints)
        density = replace(density, constraints=constraints)
        return replace(self, target=replace(target, density=density, surface=surface))

    @cached_property
    def linearise(self) -> Linearise:
        """The target's residual and its Jacobian."""
        size = self.target.size
        check_size(self.target.n_rows * size, self.target.n_rows, size)
        return Rowwise(_linearise, self.target, size, size * self.target.n_rows)

    @cached_property
    def propriety(self) -> Propriety:
        target = self.target

        @cache
        def compiled() -> Rowwise:
            size = target.density.layout.size
            return Rowwise(ReducedTarget.surface_term, target, size, size)

        surface_term = None if target.surface is None else lambda points: compiled()(points)
        return Propriety(self.starts, target.rigid, surface_term)


def stiffened(reduction: Reduction) -> Problem | None:
    """With rigid rows for soft ones that depend on each other, if rounding would swamp them.

    No step could be retraced otherwise, and the change is below the projection's tolerance.
    """
    starts, landscape, target = reduction.starts, reduction.starts.landscape, reduction.target
    tiny = np.intersect1d(landscape.tighter_than(_SWAMPED), target.lifted_rows)
    if not len(tiny):
        return None
    # A scale is all the width of a coordinate that the rows pin, however vague its prior is.
    is_pinned = np.ptp(starts.points, axis=0) < 1e-3 * landscape.gaussian.scale
    if (is_pinned & involved_columns(landscape.survey.jacobians[:, tiny])).any():
        return None
    model, rows = reduction.model, np.union1d(landscape.rigid, tiny)
    if (among := starts.choose_rows(rows)).rank == target.rigid.rank + len(tiny):
        return None
    if among.redundancy is not None and np.ptp(landscape.survey.scales[0, rows]):
        raise ModelError(
            f"The equations of {landscape.density.row_label(tiny[0])!r} depend on each other, and "
            "their scales differ but are lost in rounding. Make them all rigid, or all wider.",
            landscape.density.names_of(tiny),
        )
    parts = ((c, np.isin(landscape.density.rows_of(c), tiny)) for c in model.constraints)
    split = (c.rigid_where(is_tiny) if is_tiny.any() else (c,) for c, is_tiny in parts)
    return replace(model, constraints=tuple(chain.from_iterable(split)))


def build_target(starts: Starts, method: Method) -> ReducedTarget:
    landscape = starts.landscape
    density, lifted = landscape.density, choose_lifted(starts, method)
    noisy = density.rows_where(list(lifted))
    rigid = starts.choose_rows(landscape.rigid)
    rows = np.array([*rigid.kept, *noisy], int)
    sizes = row_sizes(landscape.survey.jacobians) + np.median(landscape.survey.scales, axis=0)
    redundancy = _with_lifted(rigid, sizes[noisy])

    # Lifted rows that depend on each other differ only by their tiny scales.
    tight = np.union1d(landscape.rigid, np.intersect1d(noisy, landscape.tight))
    among = Rows(tuple(tight.tolist()))
    if redundancy is None and len(landscape.rigid) < len(tight) <= _MAX_NEWTON_ROWS:
        with suppress(NoRankError):  # Their scales keep them apart.
            among = starts.choose_rows(tight)
    is_delicate = among.redundancy is not None
    gram = Dense() if is_delicate else choose_solver(starts, rows, len(noisy), redundancy)
    # Where rounding swamps those scales, only the checks of a curved step would notice.
    may_depend = among.rank < len(tight) or len(tight) > _MAX_NEWTON_ROWS
    share = 5e-8 if isinstance(gram, Dense) and among.rank < len(tight) else 1e-11
    is_lost = may_depend and np.isin(noisy, landscape.tighter_than(share)).any()
    is_stretched = any(c.has_heavy_tails for c in compress(density.constraints, lifted))
    is_flat = (
        not (is_lost or is_delicate or redundancy or is_stretched)
        and np.isin(rows, landscape.linear).all()
    )

    by_area = landscape.varying_rows([c.measure == "surface" for c in density.constraints])
    surface, rounding = _surface(starts, by_area), starts.rounding()[rows]
    return ReducedTarget(
        density, rigid, surface, gram, rounding, lifted, bool(is_flat), is_delicate
    )


def _surface(starts: Starts, candidates: np.ndarray) -> Surface | None:
    model = starts.landscape.model
    landscape, coupled = starts.landscape, coupled_parameters(model.program)
    density, rows = landscape.density, starts.choose_rows(candidates)
    if not rows.kept:
        return None
    stated = (c for c in density.constraints if np.isin(density.rows_of(c), candidates).any())
    read = set().union(*(c.quantity.reads() for c in stated))
    if model.program.parameters_behind(read).isdisjoint(coupled):
        solver = choose_solver(starts, np.array(rows.kept), 0, rows.redundancy)
        return Surface(rows, solver, coupled)
    m, n = len(rows.kept), landscape.probe.size
    check_size(m * n, m, n)
    return Surface(rows, Dense(rows.redundancy), coupled)


def _linearise(target: ReducedTarget, position: Array) -> tuple[Array, Array]:
    return linearise(target.residual, position)


def _with_lifted(rigid: Rows, lifted_sizes: np.ndarray) -> Redundancy | None:
    """Each lifted row has a coordinate to itself, so it always adds one to the rank."""
    if rigid.redundancy is None:
        return None
    sizes = np.append(rigid.redundancy.row_sizes, lifted_sizes)
    return Redundancy(np.zeros(rigid.rank + len(lifted_sizes)), sizes)
