"""The free energy of a quantity: minus the log of its density."""

import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from coarea.arguments import check_integer, seed_sequence
from coarea.compilation import one_blas_thread
from coarea.errors import ImproperError, InfeasibleError, ModelError, SamplingWarning
from coarea.model.constraint import Constraint, Measure, check_measure
from coarea.model.edits import with_term
from coarea.model.problem import Problem, require_model
from coarea.model.quantity import Quantity, finite_array
from coarea.model.traced import Traced, trace
from coarea.planning.stages import centred, reduce, simplified, survey
from coarea.priors.keep import settled
from coarea.profiles.anchors import LEAST_SHARE, linked, log_masses, shares, whole_segments
from coarea.profiles.levels import Level, Levels
from coarea.profiles.plain import CHAINS, STRETCHES, affordable_draws, draws_of, standard_error
from coarea.profiles.profile import Profile, Survey
from coarea.profiles.quadrature import Axes
from coarea.profiles.table import points_of
from coarea.progress import progress_bar
from coarea.sampling.remote import check_executor
from coarea.sampling.trace import trace_name
from coarea.target.tied import exposed

if TYPE_CHECKING:
    from xarray import Dataset

_MAX_NODES = 10_000
# Draws of each chain times the arithmetic of one step, for the whole grid.
_WORK, _LEAST_DRAWS = 5e6, {1: 500, 2: 200}
# Plain draws are of no use if this share of their variance lies between the chains.
_UNMIXED = 0.15


def free_energy(
    model: Problem,
    quantity: Quantity,
    grid: Any,
    *,
    seed: int | None = None,
    measure: Measure = "conditional",
    period: float | None = None,
    draws: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> "Dataset":
    """Minus the log density of a quantity, by thermodynamic integration on its level sets.

    The density is that of the model as given, with its likelihood and its constraints.

    Parameters
    ----------
    quantity
        A name or a function of `p`, with one or two elements.
    grid
        The values at which to give it; for two elements, a pair of such arrays. It may be coarse,
        since levels are added where they are needed.
    seed
        The same seed gives the same result.
    measure
        "surface" weights each level set by area: the geometric free energy.
    period
        Of a quantity that is an angle, of which the grid spans at most one. It is 2π by default
        for the result of `arctan2`.
    draws
        For each of four chains at each level. The default is 500 (200 for two elements) to 2,000,
        more for cheaper models. Long trajectories give way to more and briefer ones.
    progress
        Whether to show a progress bar. By default, terminals and notebooks get one.
    executor
        Runs the chains of the levels, as in `sample`. It does not change the result.

    Returns
    -------
    xarray.Dataset
        `free_energy`, its gradient `mean_force`, and their standard errors `free_energy_se` and
        `mean_force_se`, with a dimension for each element.
    """
    require_model(model, "free_energy")
    check_executor(executor)
    check_measure(measure, "the free energy")
    constraint = _level_set(model, quantity, period)
    given = _read_grid(grid, constraint)
    axes = tuple(map(np.unique, given))
    if draws is not None:
        check_integer("draws", draws, 50)
    search_seed, plain_seed, level_seed, link_seed = seed_sequence(seed).spawn(4)

    count = len(points_of(axes))
    with (
        one_blas_thread(),
        np.errstate(all="ignore"),
        progress_bar(progress, count) as report,
        ThreadPoolExecutor(1) as pool,
    ):
        model = centred(exposed(settled(model)), np.random.default_rng(search_seed))
        if measure == "surface":
            model = _by_area(model, constraint, axes, np.random.default_rng(search_seed))
        model, _ = simplified(model)
        place = _place(model, constraint, axes)
        plain = pool.submit(_plain_draws, model, place, plain_seed)
        draws = draws or affordable_draws(
            model, _WORK / count, _LEAST_DRAWS[len(axes)], 2000, constraint.size
        )
        levels = Levels(
            model, constraint, draws // STRETCHES * STRETCHES, level_seed, report, executor
        )
        grid_survey = Survey(levels, axes)
        profile, bulk = grid_survey.profile(), plain.result()
        if bulk is not None and shares(profile, bulk)[:, 0].sum() < 3 * LEAST_SHARE:
            profile = grid_survey.extended(*_nearest_mass(bulk, axes))
        profile, is_exact = _normalised(profile, bulk, model, place, link_seed)
        result = _dataset(profile, given, constraint)
    result.attrs |= {"measure": measure, "normalised": "exactly" if is_exact else "over the grid"}
    for problem in _problems(profile, axes, constraint):
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return result


def _level_set(model: Problem, quantity: Quantity, period: float | None) -> Constraint:
    name = model.name_for(quantity, "quantity")
    (constraint,) = replace(model, constraints=()).constrain(quantity, name=name).constraints
    if constraint.size > 2:
        raise ModelError(
            f"{name!r} has {constraint.size} elements, and a free energy takes one or two: the "
            "grid grows exponentially with more. Give a function of `p` that picks them."
        )
    if period is None:
        whole = trace(
            lambda x: constraint.quantity(model.program.run(x).values),
            model.program.layout.types,
            name,
        )
        period = 2 * np.pi * whole.is_angle
    elif finite_array(period, "`period`").ndim or period < 0:
        raise ModelError(f"`period` must be one positive number, not {period!r}.")
    return replace(constraint, period=float(period))


def _read_grid(grid: Any, constraint: Constraint) -> Axes:
    is_pair = np.iterable(grid) and all(np.ndim(x) == 1 for x in grid)
    axes = tuple(finite_array(x, "`grid`") for x in (grid if is_pair else [grid]))
    if len(axes) != constraint.size or any(x.ndim != 1 or len(np.unique(x)) < 2 for x in axes):
        wanted = "an array" if constraint.size == 1 else "a pair of arrays, one for each element,"
        raise ModelError(
            f"`grid` must be {wanted} with at least two different values of {constraint.name!r}."
        )
    if constraint.period and max(map(np.ptp, axes)) > 1.001 * constraint.period:
        raise ModelError(
            f"`grid` must span at most one period of {constraint.name!r}, {constraint.period:.4g}."
        )
    if (count := np.prod([len(x) for x in axes])) > _MAX_NODES:
        raise ModelError(
            f"`grid` has {count:,} points, and the limit is {_MAX_NODES:,}: each takes a run of "
            "the sampler. Use a coarser one, and interpolate."
        )
    return axes


def _by_area(
    model: Problem, constraint: Constraint, axes: Axes, rng: np.random.Generator
) -> Problem:
    """With ½ log det G as a term, for the quantity and any surface constraints together."""
    points = points_of(axes)
    for value in points[np.argsort(np.abs(np.arange(len(points)) - 0.55 * len(points)))]:
        level = replace(constraint, value=value, measure="surface")
        try:
            levelled = replace(model, constraints=(*model.constraints, level))
            reduction = reduce(survey(levelled, rng), "auto")
        except (InfeasibleError, ModelError) as error:
            failure = error
            continue
        term, layout = reduction.target.surface_term, model.program.layout
        plain = model.with_measure("conditional")
        return with_term(plain, "area", lambda free, _: term(layout.ravel(free)))  # noqa: B023
    raise failure


def _place(model: Problem, constraint: Constraint, axes: Axes) -> Traced:
    """The quantity as a point of the grid, which may cover any turn of an angle."""
    middle = np.array([x[[0, -1]].mean() for x in axes])
    residual = replace(constraint, value=middle).residual
    return trace(lambda p: residual(p) + middle, model.program.values.types, constraint.name)


def _plain_draws(model: Problem, place: Traced, seed: np.random.SeedSequence) -> np.ndarray | None:
    count = affordable_draws(model, 2e6, 1000, 10_000)
    with suppress(ImproperError):
        draws, _ = draws_of(model, lambda _, values: place(values), count, seed)
        ranks = draws.argsort(axis=0).argsort(axis=0).reshape(CHAINS, count, -1)
        if (ranks.mean(axis=1).var(axis=0) < _UNMIXED * ranks.var(axis=(0, 1))).all():
            return draws
    return None


def _nearest_mass(bulk: np.ndarray, axes: Axes) -> np.ndarray:
    """The corners of a box near the grid that holds a fair share of the draws."""
    width, corners = 0.15 ** (1 / len(axes)), []
    for draws, axis in zip(bulk.T, axes, strict=True):
        low = np.clip(np.mean(draws < axis.mean()) - width / 2, 0.01, 0.99 - width)
        corners.append(np.quantile(draws, [low, low + width]))
    return np.transpose(corners)


def _normalised(
    profile: Profile,
    bulk: np.ndarray | None,
    model: Problem,
    place: Traced,
    seed: np.random.SeedSequence,
) -> tuple[Profile, bool]:
    """A segment that nothing anchors becomes NaN."""
    whole, masses = whole_segments(profile), log_masses(profile)
    seen = np.zeros_like(masses) if bulk is None else shares(profile, bulk)
    offsets = np.zeros_like(masses)
    if (seen[whole, 0] > LEAST_SHARE).all():
        offsets = masses - np.log(seen)
    elif len(whole) > 1:
        offsets = linked(profile, model, place, lambda _: jnp.zeros(()), seed)
    is_known = np.isfinite(offsets + masses).all(axis=1)
    total = logsumexp((masses - offsets)[is_known], axis=0)
    share = seen[is_known].sum(axis=0)
    is_exact = bool(share[0] > LEAST_SHARE)
    offsets += total - (np.log(share) if is_exact else 0)
    return profile.shifted(np.where(is_known[:, None], offsets, np.nan)), is_exact


def _dataset(profile: Profile, given: Axes, constraint: Constraint) -> "Dataset":
    import xarray

    places = np.ix_(*map(np.searchsorted, profile.axes, given))
    nodes = np.arange(len(profile.energies)).reshape([len(x) for x in profile.axes])[places]
    is_met = np.array([isinstance(x, Level) for x in profile.results])
    energies = np.where(profile.is_beyond[:, None], np.inf, profile.energies)[nodes]
    forces = np.where(is_met[:, None, None], profile.forces, np.nan)[nodes]
    dims = [trace_name(constraint.label(row)) for row in range(constraint.size)]
    coords: dict[str, Any] = dict(zip(dims, given, strict=True))
    force_dims = dims
    if len(dims) == 1:
        forces = forces[:, 0]
    else:
        force_dims, coords["component"] = [*dims, "component"], dims
    variables = {
        "free_energy": (dims, energies[..., 0]),
        "free_energy_se": (dims, standard_error(energies)),
        "mean_force": (force_dims, forces[..., 0]),
        "mean_force_se": (force_dims, standard_error(forces)),
    }
    attrs = {
        "quantity": constraint.name,
        "levels": len(is_met),
        "critical_values": profile.critical.ravel(),
    }
    return xarray.Dataset(variables, coords, attrs)


def _problems(profile: Profile, axes: Axes, constraint: Constraint) -> list[str]:
    points, problems = points_of(profile.axes), []
    is_asked = np.all([np.isin(at, x) for at, x in zip(points.T, axes, strict=True)], axis=0)
    diverged = np.array([x.diverged if isinstance(x, Level) else 0 for x in profile.results])
    if diverged.max() > 0.01:
        problems.append(
            f"{diverged.max():.0%} of the transitions diverged where {constraint.name!r} is "
            f"{_shown(points[np.argmax(diverged)])}, so the mean force may be biased. Declare the "
            "bounds beyond which the density is zero, or write a hierarchical prior non-centred."
        )
    failures = [x for x, asked in zip(profile.results, is_asked, strict=True) if asked]
    failures = [x for x in failures if not isinstance(x, Level | InfeasibleError)]
    if len(failures) > 2:  # A critical value or two may lie on the grid.
        problems.append(f"The free energy is NaN at {len(failures)} points. {failures[0]}")
    is_whole = np.isin(profile.segments, whole_segments(profile))
    lost = np.flatnonzero(
        is_asked & ~profile.is_beyond & np.isnan(profile.energies[:, 0]) & is_whole
    )
    if len(lost):
        problems.append(
            f"The free energy of {constraint.name!r} is NaN around {_shown(points[lost[0]])}: no "
            "draws linked that stretch to the rest, across a critical value. Give it a call of "
            "its own."
        )
    return problems


def _shown(point: np.ndarray) -> str:
    return ", ".join(f"{x:.4g}" for x in point)
