"""Soft against rigid, and conditional against surface, for one model."""

import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.analysis.comparison import Comparison, Run
from coarea.arguments import check_integer, seed_sequence
from coarea.compilation import cores, one_blas_thread
from coarea.errors import ImproperError, InfeasibleError, ModelError, SamplingWarning
from coarea.geometry.rank import row_sizes
from coarea.model.constraint import Measure
from coarea.model.problem import Problem, require_model
from coarea.model.quantity import finite_array
from coarea.planning.lifting import shared_method
from coarea.planning.stages import Options, survey
from coarea.priors.keep import settled
from coarea.profiles.plain import affordable_draws
from coarea.progress import progress_bar
from coarea.sampling.draws import Draws
from coarea.sampling.remote import check_executor
from coarea.sampling.run import plan_for, run
from coarea.sampling.strain import extended
from coarea.sampling.trace import build_trace
from coarea.target.density import Density

if TYPE_CHECKING:
    from xarray import DataTree

# In units of each quantity's spread. The ladder stops early once the bias is small.
_LADDER = (0.6, 0.3, 0.15, 0.05, 0.015, 0.004)
_LEAST_RUNGS = 3
_CHAINS, _WARMUP = 4, 450
# Draws per chain times the arithmetic of one step: a run takes a fraction of its compile time.
_WORK_PER_RUN = 2e6


def compare(
    model: Problem,
    *,
    scales: Any = None,
    seed: int | None = None,
    draws: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Comparison:
    """Sample a model rigid and soft, under both measures, and say what the choices change.

    Every constraint is varied together, apart from those whose scale is a parameter.

    Parameters
    ----------
    scales
        The soft scales to try. By default they start near the spread of the quantity and shrink
        until the bias is small; a soft model's own scale is among them.
    seed
        The same seed gives the same report.
    draws
        For each of the four chains of each run. By default, cheaper models get more.
    progress
        Whether to show a progress bar. By default, terminals and notebooks get one.
    executor
        Runs the chains, for example on a cluster. The report is the same as without it.

    Returns
    -------
    Comparison
        A report, with a `verdict` in words and all figures in `to_dataframe()`.
    """
    require_model(model, "compare")
    check_executor(executor)
    if all(constraint.has_free_scale for constraint in model.constraints):
        cause = (
            "only constraints whose scale is a parameter" if model.constraints else "no constraint"
        )
        raise ModelError(
            f"There is nothing to compare: the model has {cause}. Add one with `constrain`."
        )
    if scales is not None:
        scales = np.unique(finite_array(scales, "`scales`"))[::-1]
        if not len(scales) or scales.min() <= 0:
            raise ModelError(
                "`scales` must be positive numbers; the rigid limit is always included."
            )
    if draws is not None:
        check_integer("draws", draws, 100)
    search_seed, run_seed = seed_sequence(seed).spawn(2)

    most = 2 * (2 + len(_LADDER if scales is None else scales))
    with (
        one_blas_thread(),
        progress_bar(progress, most) as report,
        ThreadPoolExecutor(most if executor else cores()) as pool,
    ):
        variants = _Variants(model, np.random.default_rng(search_seed), scales is not None)
        draws = draws or variants.affordable_draws
        measures: tuple[Measure, ...] = ("conditional", "surface")[
            : 2 if variants.has_surface else 1
        ]  # type: ignore[assignment]

        def sample_one(scale: float, measure: Measure, seed: np.random.SeedSequence) -> Run:
            variant = variants.at(scale).with_measure(measure)
            try:
                trace, problems = variants.sample(variant, draws, seed, executor)
                result = Run.of(model.program, scale, measure, trace, problems)
            except (ImproperError, InfeasibleError) as error:
                if scale:
                    raise
                result = Run(scale, measure, None, None, (str(error),))
            report("Comparing", 1)
            return result

        def sample_all(scales: Any) -> list[Run]:
            seeds = {(float(x), y): run_seed.spawn(1)[0] for x in scales for y in measures}
            # By measure, so that the rigid and the soft program compile side by side.
            jobs = {
                x: pool.submit(sample_one, *x, seeds[x]) for x in sorted(seeds, key=itemgetter(1))
            }
            try:
                return [jobs[x].result() for x in seeds]
            finally:
                for job in jobs.values():
                    job.cancel()

        rungs = list(variants.scales if scales is None else scales)
        first = len(rungs) if scales is not None else _LEAST_RUNGS
        own = [variants.own_scale] if scales is None and variants.own_scale else []
        runs = sample_all([0.0, *dict.fromkeys(rungs[:first] + own)])
        result = Comparison(model, tuple(runs), variants.scale_note, variants.own_scale)
        for scale in rungs[first:]:
            if not result.has_rigid_limit or result.is_small_at(rungs[rungs.index(scale) - 1]):
                break
            result = replace(result, runs=(*result.runs, *sample_all([scale])))
        report("Comparing", most - len(result.runs))

    with suppress(StopIteration):
        poor = next(x for x in result.runs if x.problems and x.trace is not None)
        warnings.warn(f"In the {poor.label} run: {poor.problems[0]}", SamplingWarning, stacklevel=2)
    return result


class _Variants:
    """Soft versions of a model, indexed by the scale of its first constraint."""

    @np.errstate(all="ignore")
    def __init__(self, model: Problem, rng: np.random.Generator, is_absolute: bool) -> None:
        self._model = model
        landscape = survey(
            replace(model, constraints=tuple(replace(c, keep=()) for c in model.constraints)), rng
        )
        density = Density.of(model)
        sizes = row_sizes(landscape.survey.jacobians)
        varied = [c for c in model.constraints if not c.has_free_scale]
        spreads = [sizes[density.rows_of(x)] for x in varied]
        # The model's own scales keep their ratios, which can change the limit.
        is_soft = all(c.is_soft for c in varied)
        self._bases = {
            c: np.asarray(c.scale) if is_soft else np.full(c.size, np.median(spread))
            for c, spread in zip(varied, spreads, strict=True)
        }
        unit = float(np.median(self._bases[varied[0]]))
        self._bases = {c: x / x if is_absolute else x / unit for c, x in self._bases.items()}
        top = np.median(np.concatenate(spreads) / np.concatenate(list(self._bases.values())))
        self.scales = [float(f"{top * rung:.2g}") for rung in _LADDER]
        self.own_scale = unit if is_soft and not is_absolute else None
        ratios = [
            f"{np.median(x):.3g} times that for {c.name!r}"
            for c, x in list(self._bases.items())[1:]
        ]
        self.scale_note = (
            f"Scales are those of {varied[0].name!r}, with {' and '.join(ratios)}."
            if ratios and not is_absolute
            else ""
        )

        m, n = landscape.probe.n_rows, landscape.probe.size
        self.has_surface = m <= n
        self._method = shared_method(m, n)
        self.affordable_draws = affordable_draws(model, _WORK_PER_RUN, 500, 20_000)

    def sample(
        self, variant: Problem, draws: int, seed: np.random.SeedSequence, executor: Executor | None
    ) -> tuple["DataTree", list[str]]:
        options = Options(self._method, "penalty", either_measure=self.has_surface)
        sampled: Problem | None = settled(variant)
        while sampled is not None:
            kept = Draws(variant.program, _CHAINS, draws)
            plan = plan_for(sampled, kept, _WARMUP, seed, options)
            problems = run(plan, kept, _WARMUP, seed, executor=executor)
            sampled = extended(sampled, kept.values)
        return build_trace(variant, kept), problems

    def at(self, scale: float) -> Problem:
        constraints = tuple(
            c
            if c not in self._bases
            else replace(c, scale=scale * self._bases[c])
            if scale
            else replace(c, scale=None, noise=None)
            for c in self._model.constraints
        )
        return replace(self._model, constraints=constraints)
