"""The constrained mode, with its multipliers and Laplace standard deviations."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.analysis.report import Report
from coarea.arguments import check_integer, seed_sequence
from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import ImproperError, ModelError, SamplingWarning
from coarea.geometry.ascent import Ascent, Expansion, ascend
from coarea.geometry.frame import factor
from coarea.geometry.jacobian import linearise
from coarea.geometry.polish import polish
from coarea.model.problem import Problem, require_model
from coarea.model.program import Values, element_label
from coarea.planning.init import Init, read_init
from coarea.planning.reduction import Reduction
from coarea.planning.stages import reduce, simplified, survey
from coarea.priors.keep import settled
from coarea.sampling.strain import extended
from coarea.target.target import ReducedTarget

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_SIZE = 4000
_MAX_POLISHED = 500
_CONVERGED = 1e-6


@dataclass(frozen=True, repr=False)
class Mode(Report):
    """The highest point found."""

    values: dict[str, np.ndarray]
    """Of parameters and derived quantities."""
    sds: dict[str, np.ndarray]
    """Laplace standard deviations along the set: 0 at a bound, inf where the mode is flat."""
    multipliers: dict[str, np.ndarray]
    """By constraint: how fast the maximum of the log density rises with the constraint's value.

    Under "bound on" and its name, a bound has the like rate for the limit that the mode is on.
    """
    log_density: float

    def to_dataframe(self) -> "DataFrame":
        from pandas import DataFrame

        rows = {
            element_label(name, value.shape, index): (value.flat[index], self.sds[name].flat[index])
            for name, value in self.values.items()
            for index in range(value.size)
        }
        return DataFrame.from_dict(rows, orient="index", columns=["mode", "sd"])

    def _paragraphs(self) -> list[str]:
        lines = [
            f"  {name}: {np.array2string(value, precision=4, threshold=12)}"
            for name, value in self.multipliers.items()
            if not np.isnan(value).all()
        ]
        multipliers = ["\n".join(["Lagrange multipliers:", *lines])] if lines else []
        return [f"The log density at the mode is {self.log_density:.6g}.", *multipliers]


class _Problem(NamedTuple):
    target: ReducedTarget
    gram: float
    scale: np.ndarray


@np.errstate(all="ignore")
def optimize(
    model: Problem,
    *,
    seed: int | None = None,
    gram: int = 0,
    starts: int = 64,
    init: Init | None = None,
) -> Mode:
    """Maximise the density of the declared parameters, subject to the constraints and bounds.

    Parameters
    ----------
    seed
        Of the starting points.
    gram
        How many times ½ log det G is added to the log density: -1, 0 or 1. The default gives the
        limit of the soft modes, whichever way a constraint is written.
    starts
        About the most starting points to climb from. Large models use fewer.
    init
        A dict of parameter values, or a list of them, to climb from as well.

    Returns
    -------
    Mode
        A report, with `values`, `sds`, `multipliers` and `log_density`.
    """
    require_model(model, "optimize")
    check_integer("starts", starts, 1)
    if gram not in (-1, 0, 1):
        raise ModelError(f"`gram` must be -1, 0 or 1, not {gram!r}.")
    if model.program.layout.size > _MAX_SIZE:
        raise ModelError(
            f"`optimize` forms a dense Hessian, so it takes at most {_MAX_SIZE:,} coordinates; "
            f"this model has {model.program.layout.size:,}."
        )
    given = None
    if init is not None:
        given = read_init(model.program, init)
    model = settled(model.with_measure("surface" if gram else "conditional"))
    with one_blas_thread():
        rng = np.random.default_rng(seed_sequence(seed))
        # Each lifted row would add a coordinate to the Hessian.
        n_soft = sum(c.size for c in model.constraints if c.is_soft)
        is_tall = n_soft > max(100, model.program.layout.size)
        simple, given = simplified(model, given, substitutes=False)
        reduction = reduce(survey(simple, rng, given), "penalty" if is_tall else "auto", given)
        problem = _Problem(reduction.target, float(gram), reduction.scale)
        size = reduction.target.size
        expand = Rowwise(_expand, problem, size, size**2)
        count = min(starts, max(int(1e8 / size**3), 2)) + reduction.starts.n_given
        # A quarter more start from the highest of very many points, for a rugged density.
        peaks = reduction.starts.landscape.highest(count // 4)
        positions = reduction.positions(np.vstack([reduction.starts.points[:count], peaks]))
        ascent = ascend(expand, reduction.linearise, positions, problem.scale)
        best = _highest(reduction, ascent, expand)
        position, is_corner = ascent.points[best], ascent.decrements[best] > _CONVERGED
        if is_corner and size > reduction.target.rank:
            position = _on_corner(problem, reduction, position)
            # The neck of a funnel looks like a corner.
            if _is_away(reduction, expand, position[None]).any():
                raise ImproperError(_runaway(reduction, position, "there is no mode"))
        scatter = positions[0] + problem.scale * rng.standard_normal((4, size))
        mode = _describe(model, problem, position, expand(position[None]), scatter)
    if wider := extended(model, {name: x[None, None] for name, x in mode.values.items()}):
        return optimize(wider, seed=seed, gram=gram, starts=starts, init=init)
    if not is_corner:
        return mode
    warnings.warn(
        "The density is not smooth at the mode, so the sds and multipliers are undefined (NaN). "
        "Use `sample` for the spread.",
        SamplingWarning,
        stacklevel=3,
    )
    sds, multipliers = jax.tree.map(lambda x: np.full_like(x, np.nan), (mode.sds, mode.multipliers))
    return replace(mode, sds={name: sds[name] for name in mode.values}, multipliers=multipliers)


def _objective(problem: _Problem, position: Array) -> Array:
    """The sampler's density, without the Jacobians of the bijectors and of lifting."""
    target, density = problem.target, problem.target.density
    coordinates = target.coordinates(position)
    return (
        replace(target, surface=None).log_density(position)
        - sum(density.log_terms(coordinates)[1].values())
        - jnp.log(density.scales(coordinates)[target.lifted_rows]).sum()
        - target.log_stretch(position)
        + problem.gram * target.surface_term(coordinates)
    )


def _lagrangian(problem: _Problem, position: Array, multipliers: Array) -> Array:
    return _objective(problem, position) - multipliers @ problem.target.residual(position)


def _slope(problem: _Problem, position: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(_objective, argnums=1)(problem, position)
    return value, gradient * problem.scale


def _first_order(problem: _Problem, position: Array) -> tuple[Array, Array, Array, Array]:
    """The objective, its gradient, the multipliers, and the projector on the tangent space."""
    value, gradient = _slope(problem, position)
    _, rows = linearise(problem.target.residual, position)
    frame = factor(rows * problem.scale, problem.target.redundancy)
    projector = jnp.eye(len(position)) - frame.normals.T @ frame.normals
    return value, gradient, frame.half_log_det_gradient() @ gradient, projector


def _expand(problem: _Problem, position: Array) -> Expansion:
    value, gradient, multipliers, projector = _first_order(problem, position)
    hessian = jax.hessian(_lagrangian, argnums=1)(problem, position, multipliers)
    along = projector * problem.scale
    curvature = jnp.eye(len(position)) - projector - along @ hessian @ along.T
    return Expansion(value, projector @ gradient, curvature)  # type: ignore[arg-type]


def _sensitivities(problem: _Problem, position: Array) -> tuple[Values, Values, list[Array]]:
    """The values, their derivatives along the set, and the maximum's in the constraints' values."""
    target, density = problem.target, problem.target.density
    _, _, multipliers, projector = _first_order(problem, position)

    def values(position: Array) -> Values:
        return jax.tree.map(lambda x: x.astype(float), density.values(target.coordinates(position)))

    def shifted(levels: list[Any]) -> Array:
        moved = tuple(replace(c, value=x) for c, x in zip(density.constraints, levels, strict=True))
        other = replace(target, density=replace(density, constraints=moved))
        return _lagrangian(problem._replace(target=other), position, multipliers)

    at_mode, slope = jax.linearize(values, position)
    slopes = jax.vmap(slope, out_axes=-1)(projector * problem.scale)
    return at_mode, slopes, jax.grad(shifted)([c.value for c in density.constraints])


def _highest(reduction: Reduction, ascent: Ascent, expand: Rowwise) -> int:
    """The best local mode. A climb that runs away to a bound or to infinity has found none."""
    is_away = _is_away(reduction, expand, ascent.points)
    is_mode = (ascent.decrements <= _CONVERGED) | (ascent.is_stopped & ~is_away)
    values = np.nan_to_num(ascent.values, nan=-np.inf)
    best, top = np.argmax(np.where(is_mode, values, -np.inf)), np.argmax(values)
    if not is_mode.any():
        raise ImproperError(_runaway(reduction, ascent.points[top], "there is no mode"))
    if not is_mode[top] and values[top] > values[best] + 1e-6:
        message = _runaway(reduction, ascent.points[top], "this mode is only local")
        warnings.warn(message, SamplingWarning, stacklevel=4)
    return int(best)


def _drift(reduction: Reduction, points: np.ndarray) -> np.ndarray:
    """Of each of the model's coordinates. Beyond ±1 it has gone to a bound, or to infinity."""
    layout, gaussian = reduction.target.density.layout, reduction.starts.landscape.gaussian
    far = np.where(layout.bounded, 8.0, 1e10 * gaussian.scale)
    return (points[..., : layout.size] - gaussian.centres[0]) / far


def _is_away(reduction: Reduction, expand: Rowwise, points: np.ndarray) -> np.ndarray:
    """A mode may lie on a bound, but then a step back from there changes little."""
    drift, bounded = _drift(reduction, points), reduction.target.density.layout.bounded
    is_far, back = np.abs(drift) > 1, points.copy()
    back[:, : len(bounded)] -= is_far * np.sign(drift)
    is_level = np.abs(expand(back).value - expand(points).value) < 0.3
    return (is_far & ~bounded).any(axis=1) | ~is_level


def _runaway(reduction: Reduction, point: np.ndarray, consequence: str) -> str:
    name = reduction.target.density.layout.label(np.abs(_drift(reduction, point)).argmax())
    return (
        f"The density keeps growing as {name!r} runs away, so {consequence}. "
        "Give it a prior that vanishes there."
    )


def _on_corner(problem: _Problem, reduction: Reduction, position: np.ndarray) -> np.ndarray:
    size, dimension = len(position), len(position) - problem.target.rank
    if dimension <= _MAX_POLISHED:
        slope = Rowwise(_slope, problem, size, size, batch=1)
        found = polish(slope, reduction.linearise, position, problem.scale, problem.target.rank)
        if found is not None:
            return found
    raise ModelError(
        f"The climb to the mode did not settle in {dimension:,} dimensions: the density has a "
        f"corner there, as `abs` makes (the limit is {_MAX_POLISHED} dimensions), or a wall. "
        "Smooth the corners, state a wall with `bound`, or use `sample`."
    )


def _describe(
    model: Problem, problem: _Problem, position: np.ndarray, at: Expansion, scatter: np.ndarray
) -> Mode:
    """`scatter` holds points that show how wide each quantity is before the constraints."""
    evaluate = Rowwise(_sensitivities, problem, len(position), 1, batch=1)
    values, slopes, rates = jax.tree.map(lambda x: x[0], evaluate(position[None]))
    scattered = evaluate(scatter)[0]
    curvatures, axes = np.linalg.eigh(at.curvature[0])
    widths = np.maximum(np.abs(curvatures), 1e-15 * curvatures.max()) ** -0.5
    sds = {}
    for name in model.program.names:
        sd = np.linalg.norm(slopes[name] @ axes * widths, axis=-1)
        # Rounding leaves a flat direction with a finite but absurd width.
        sds[name] = np.where(sd > 1e5 * np.ptp(scattered[name], axis=0), np.inf, sd)
    multipliers: dict[str, np.ndarray] = {}
    for constraint, rate in zip(problem.target.density.constraints, rates, strict=True):
        name = "bound on " * bool(constraint.limits.value) + constraint.name
        whole = multipliers.setdefault(name, np.zeros(constraint.shape))
        whole.flat[constraint.elements] = rate
    return Mode({x: np.asarray(values[x]) for x in sds}, sds, multipliers, float(at.value[0]))
