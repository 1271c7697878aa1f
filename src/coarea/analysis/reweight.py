"""Move draws from one model to another by importance resampling."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import ModelError, SamplingWarning
from coarea.geometry.gram import half_log_gram
from coarea.geometry.sparse import row_norms
from coarea.model.bound import Bound
from coarea.model.labels import label_order
from coarea.model.problem import Problem, require_model
from coarea.model.program import Layout, Parameter, Program, Values
from coarea.model.traced import Traced, trace
from coarea.planning.reduction import Reduction
from coarea.planning.stages import Options, explore, judge, reduce, simplified, survey
from coarea.planning.stated import with_stated_bounds
from coarea.priors.keep import settled
from coarea.sampling.draws import Draws
from coarea.sampling.run import plan_for, run
from coarea.sampling.trace import assemble, build_trace, trace_coords, trace_name
from coarea.target.density import Density
from coarea.target.target import ReducedTarget

if TYPE_CHECKING:
    from xarray import DataTree

# Above this the weights have no variance, and averages under them settle too slowly to trust.
_MAX_PARETO_K = 0.5
_MIN_EFFECTIVE_DRAWS = 100
_WARMUP = 1000


@np.errstate(all="ignore")
def reweight(trace: "DataTree", source: Problem, target: Problem) -> "DataTree":
    """Resample a trace of `source` so that it follows `target`, with Pareto-smoothed weights.

    The models must have the same parameters and the same rigid level set. They may differ in
    the measure, the scales of soft constraints, the way a constraint is written, the bounds, or
    the density.

    Returns
    -------
    xarray.DataTree
        As many draws as before, some repeated. `posterior.attrs` holds `pareto_k` and
        `ess_fraction`, the share of the sample that the weights leave effective. If the trace
        misses a component or a mode of the target, or the source has a bound that the target
        lacks, the target is sampled anew, and that share is 0.
    """
    require_model(source, "reweight")
    require_model(target, "reweight")
    _check_match(source, target)
    coordinates = _coordinates(trace, source)
    chains, draws, size = coordinates.shape
    points = coordinates.reshape(-1, size)
    # No weight shows what lies beyond a bound of the source, or off a limit that its draws are on.
    if not (np.isfinite(points).all() and _is_within(target, source, points)):
        return _sampled_anew(target, chains, draws)
    with one_blas_thread():
        rng = np.random.default_rng(0)
        old, new = (
            reduce(survey(with_stated_bounds(settled(x)), rng), "penalty") for x in (source, target)
        )
        _check_level_sets(old, new, points)
        simple, _ = simplified(new.model)
        judge(reduce(survey(simple, rng), "penalty") if new.model.bounds else new, may_drift=True)
    (log_old, old_values), (log_new, values) = (_evaluate(x.target, points) for x in (old, new))
    for name in source.program.parameters:
        if not np.allclose(old_values[name], values[name], rtol=1e-9, atol=0):
            raise ModelError(f"The models do not match: {name!r} has different bounds in each.")
    if not np.isfinite(log_old).all():
        raise ModelError("The trace is not of the source model, which gives some draws no density.")
    for bound in new.model.bounds:
        log_new = np.where(jax.vmap(bound.holds)(values), log_new, -np.inf)
    weights, attrs = _smooth(log_new - log_old)
    if not _covers(new, points):
        return _sampled_anew(target, chains, draws)

    # Systematic resampling keeps the order, so repeats lie together and ESS estimates see them.
    chosen = np.searchsorted(np.cumsum(weights), (np.arange(len(points)) + 0.5) / len(points))
    chosen = chosen.reshape(chains, draws)
    resampled = {name: values[name][chosen] for name in target.program.names}
    if generate := target.program.generate:
        parameters = {name: resampled[name] for name in target.program.parameters}
        resampled |= generate(parameters, np.random.SeedSequence(0))
    return assemble(target, resampled, attrs)


def _is_within(inner: Problem, outer: Problem, points: np.ndarray) -> bool:
    """Whether one model has each bound of another, as these points show, or a narrower one."""

    def quantities(model: Problem) -> list[tuple[Bound, np.ndarray]]:
        rows = replace(Density.of(model), constraints=tuple(x.rows for x in model.bounds))
        sizes = np.cumsum([x.rows.size for x in model.bounds])
        residuals = Rowwise(Density.residuals, rows.equations, points.shape[1], sizes[-1])(points)
        return list(zip(model.bounds, np.hsplit(residuals, sizes[:-1]), strict=True))

    def implies(ours: tuple[Bound, np.ndarray], theirs: tuple[Bound, np.ndarray]) -> bool:
        (narrow, first), (wide, second) = ours, theirs
        is_same = first.shape == second.shape and np.allclose(first, second, 1e-12, 0)
        return is_same and bool(((wide.lower <= narrow.lower) & (narrow.upper <= wide.upper)).all())

    if not (outer := with_stated_bounds(outer)).bounds:
        return True
    ours = quantities(inner) if (inner := with_stated_bounds(inner)).bounds else []
    return all(any(implies(x, y) for x in ours) for y in quantities(outer))


def _covers(reduction: Reduction, points: np.ndarray) -> bool:
    """Whether the draws reach every component that a search of the target finds.

    No weight can show one that they miss. Slacks have no counterpart in the draws, so under
    bounds the target must have only one.
    """
    with one_blas_thread():
        landscape = reduction.starts.landscape
        if bounds := landscape.model.bounds:
            landscape = survey(simplified(landscape.model)[0], landscape.rng)
        reduction = reduce(landscape, "auto")
        found = explore(reduction, np.random.SeedSequence(0), Options(may_drift=True))
    if found is None or found.census.is_single:
        return True
    visited = (found.search.overlap.is_visited(x, points) for x in found.census.components)
    return not bounds and all(visited)


def _sampled_anew(target: Problem, chains: int, count: int) -> "DataTree":
    seed, draws = np.random.SeedSequence(0), Draws(target.program, chains, count, generate=True)
    plan = plan_for(settled(target), draws, _WARMUP, seed, Options())
    for problem in run(plan, draws, _WARMUP, seed):
        warnings.warn(problem, SamplingWarning, stacklevel=4)
    draws.attrs |= {"pareto_k": np.inf, "ess_fraction": 0.0}
    return build_trace(target, draws)


def _check_match(source: Problem, target: Problem) -> None:
    if source.program.layout != target.program.layout:
        old, new = (
            ", ".join(f"{p.name}{list(p.free_shape) or ''}" for p in model.program.layout)
            for model in (source, target)
        )
        raise ModelError(
            f"The models do not match: the source has the parameters {old} and the target {new}. "
            "They need the same ones, in the same order, with the same shapes and bounds."
        )
    first, second = (trace_coords(model.program) for model in (source, target))
    used = {
        trace_name(x)
        for name in source.program.parameters
        for x in source.program.dims.get(name, ())
    }
    for dim in used & first.keys() & second.keys():
        if not np.array_equal(first[dim], second[dim]):
            raise ModelError(f"The models do not match: they have other labels along {dim!r}.")


def _coordinates(draws: "DataTree", source: Problem) -> np.ndarray:
    program = source.program
    if "posterior" not in getattr(draws, "children", ()):
        raise ModelError("`reweight` takes a trace with a `posterior` group, as `sample` returns.")
    posterior, types = draws["posterior"], program.values.types
    if (kinds := posterior.attrs.get("kinds", source.kinds)) != source.kinds:
        raise ModelError(
            f"The trace is not of the source model: it was drawn with constraints that are "
            f"({kinds}), and the source's are ({source.kinds})."
        )
    arrays = [
        _unlabelled(posterior.get(trace_name(name)), program, name) for name in program.parameters
    ]
    for name, array in zip(program.parameters, arrays, strict=True):
        if array.ndim < 2 or array.shape[2:] != types[name].shape:
            raise ModelError(
                f"The trace is not of the source model: it has no {name!r} of shape "
                f"{types[name].shape} after the chain and the draw."
            )
    declared = Layout(Parameter(x, types[x].shape, True, False) for x in program.parameters)
    chains, length = arrays[0].shape[:2]
    flat = np.hstack([array.reshape(chains * length, -1) for array in arrays])
    inverse = trace(
        lambda row: program.layout.ravel(program.unconstrain(declared.unravel(row))),
        flat[0],
        "the model",
    )
    size = declared.size
    return Rowwise(Traced.__call__, inverse, size, size, 1024)(flat).reshape(chains, length, -1)


def _unlabelled(variable: Any, program: Program, name: str) -> np.ndarray:
    """In the model's order, however the trace has been sorted or transposed."""
    if variable is None:
        return np.zeros(0)
    shape, coords = program.values.types[name].shape, trace_coords(program)
    given = program.dims.get(name) or [f"{name}_dim_{axis}" for axis in range(len(shape))]
    dims = ["chain", "draw", *map(trace_name, given)]
    if set(dims) == set(variable.dims):
        variable = variable.transpose(*dims)
    for dim, length in zip(dims[2:], shape, strict=True):
        wanted = coords.get(dim, np.arange(length))
        if dim in variable.indexes and variable.sizes[dim] == length:
            if (order := label_order(variable.indexes[dim], wanted)) is None:
                raise ModelError(f"The trace and the source model have other labels along {dim!r}.")
            variable = variable.isel({dim: order})
    return np.asarray(variable)


def _check_level_sets(old: Reduction, new: Reduction, draws: np.ndarray) -> None:
    def unmet(reduction: Reduction, points: np.ndarray) -> str | None:
        landscape = reduction.starts.landscape
        residuals, jacobians = landscape.probe.linearise(landscape.rigid)(points)
        sizes = np.median(row_norms(jacobians * reduction.starts.scale), axis=0)
        rows = landscape.rigid[~(np.abs(residuals) <= 1e-3 * sizes).all(axis=0)]
        return landscape.density.row_label(rows[0]) if len(rows) else None

    if name := unmet(old, draws[:: -(-len(draws) // 64)]):
        raise ModelError(f"The trace is not of the source model: its draws miss {name!r}.")
    if old.target.rank != new.target.rank:
        raise ModelError(
            f"The source has {old.target.rank} rigid equations and the target {new.target.rank}. "
            "No weight links a soft constraint to a rigid one: soft draws never lie on the level "
            "set, and rigid ones never leave it. Sample the target, or use `compare`."
        )
    if name := unmet(new, old.starts.points) or unmet(old, new.starts.points):
        raise ModelError(
            f"The models do not match: their rigid level sets differ in {name!r}, and no weight "
            "links draws on different sets. Sample the target instead."
        )


def _evaluate(
    target: ReducedTarget, points: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    cost = sum(x.size for x in jax.tree.leaves(target.density.traced_values.types))
    return Rowwise(_log_area_density, target, target.size, cost * (1 + target.n_rows), 1024)(points)


def _log_area_density(target: ReducedTarget, point: Array) -> tuple[Array, Values]:
    """With respect to area on the level set, which both models share."""
    rows = target.gram.jacobian(target.residual, point)
    log_density = target.log_density(point) - half_log_gram(rows, target.gram)
    return log_density, target.density.values(point)


def _smooth(log_ratios: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    from arviz_stats.base import array_stats

    # A draw outside the target's support has no weight.
    log_ratios = np.where(np.isnan(log_ratios), -np.inf, log_ratios)
    log_ratios = log_ratios - log_ratios.max()
    tail = np.sort(log_ratios)[-int(3 * np.sqrt(len(log_ratios))) :]
    if tail[0] > -1e-6:
        pareto_k = -np.inf  # The largest weights are all equal: there is no tail to fit.
    elif np.isfinite(tail[0]) and len(log_ratios) >= _MIN_EFFECTIVE_DRAWS:
        log_ratios, pareto_k = array_stats.psislw(-log_ratios)  # It negates its input.
    else:
        pareto_k = np.inf
    weights = np.exp(log_ratios) / np.exp(log_ratios).sum()
    effective = np.nan_to_num(1 / np.sum(weights**2))
    if not (pareto_k <= _MAX_PARETO_K and effective >= _MIN_EFFECTIVE_DRAWS):
        raise ModelError(
            f"The weights are unreliable: Pareto k is {float(pareto_k):.2f} (the limit is "
            f"{_MAX_PARETO_K}) and they leave {effective:.0f} effective draws (the least is "
            f"{_MIN_EFFECTIVE_DRAWS}). The target has mass where the trace has too few draws. "
            "Sample the target instead."
        )
    return weights, {"pareto_k": float(pareto_k), "ess_fraction": float(effective / len(weights))}
