"""Run a plan, from its starts to its draws, for `sample` and for the analyses."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import CoareaError
from coarea.mcmc.chain import USUAL_DEPTH, Settings
from coarea.model.problem import Problem
from coarea.model.program import Program
from coarea.planning.plan import Plan
from coarea.planning.reduction import Reduction
from coarea.planning.stages import Options, make_plan
from coarea.progress import Report, silent
from coarea.sampling.chains import Job, run_in_batch, run_on_threads
from coarea.sampling.checkpoint import Keeper
from coarea.sampling.crossings import note_components
from coarea.sampling.diagnostics import diagnose
from coarea.sampling.draws import Draws, record

# A key among a seed's children that no chain takes.
_RESUMED = 2**31 + 1


def plan_for(
    model: Problem, draws: Draws, warmup: int, seed: np.random.SeedSequence, options: Options
) -> Plan:
    """With a search that suits the run. What records its draws compiles on the second core."""
    iterations = len(draws.stats) * (warmup + draws.iterations)
    with one_blas_thread(), _second_core() as pool:
        compile_recorder = lambda reduction: pool.submit(_recorder, reduction, draws)  # noqa: E731
        options = replace(options, iterations=iterations, on_reduction=compile_recorder)
        return make_plan(model, seed, options)


def run(
    plan: Plan,
    draws: Draws,
    warmup: int,
    seed: np.random.SeedSequence,
    *,
    target_accept: float | None = None,
    max_treedepth: int = USUAL_DEPTH,
    report: Report = silent,
    vectorize: bool = False,
    executor: Executor | None = None,
    keeper: Keeper | None = None,
    verify: bool = False,
) -> list[str]:
    """Fill `draws`. Returns what is wrong with them."""
    program, reduction, keeper = plan.model.program, plan.reduction, keeper or Keeper()
    target, rng = reduction.target, np.random.default_rng(seed.spawn(1)[0])
    settings = plan.settings(Settings.usual(target, None, vectorize, max_treedepth))
    settings = settings._replace(target_accept=float(target_accept or settings.target_accept))
    attrs = {
        "lifted": ", ".join(plan.lifted),
        "solver": target.solver,
        "seed": _storable(seed),
        "components": len(plan.components) or int(plan.is_log_concave),
        "moves": ", ".join(plan.moves.names),
        "search_gradients": plan.gradients,
    }
    # A stored run that is only read keeps its own account of how it was drawn.
    draws.attrs = {"moved_chains": ""} | attrs | (draws.attrs if draws.is_full else {})
    streams = 0 if vectorize else len(draws.done)
    generator = _child(seed, keeper.generator(seed.n_children_spawned + streams))
    # A fresh warm-up must not repeat the random numbers behind the stored draws.
    if stored := int(draws.done.sum()):
        seed = _child(seed, _RESUMED, stored)
    with one_blas_thread(), _second_core() as pool:
        recorder = pool.submit(_recorder, reduction, draws)
        job = Job(plan, settings, warmup, seed, report, draws, keeper)
        if not draws.is_full:
            run_in_batch(job) if vectorize else run_on_threads(job, recorder, executor)

        start = reduction.positions(reduction.starts.points[:1])
        noise = reduction.scale * rng.standard_normal((4, target.size))
        scatter, _ = recorder.result()(start + noise)
        is_isolated = reduction.is_isolated
        problems = pool.submit(lambda: list(diagnose(program, draws, scatter, is_isolated)))
        keeper.save()
        note_components(plan, draws, recorder.result())
        failures = _generate(program, draws, generator)
        failures += _verify(program, draws) if verify else []
        warnings = dict.fromkeys([*keeper.warnings, *plan.warnings])
        return [*warnings, *problems.result(), *failures]


@contextmanager
def _second_core() -> Iterator[ThreadPoolExecutor]:
    """Nothing waits for its work at the end, so that an error or Ctrl-C comes through at once."""
    pool = ThreadPoolExecutor(1)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _verify(program: Program, draws: Draws) -> list[str]:
    """Have the front end check its translation at the draws. No failure may cost them."""
    if not (program.verify and draws.values.keys() >= set(program.parameters)):
        return []
    try:
        return program.verify({name: draws.values[name] for name in program.parameters})
    except Exception as error:
        return [f"The translation of the model could not be checked at the draws: {error!r}"]


def _generate(program: Program, draws: Draws, seed: np.random.SeedSequence) -> list[str]:
    """A failure here must not cost the draws."""
    if not (draws.generates and program.generate):
        return []
    parameters = {name: draws.values[name] for name in program.parameters}
    try:
        draws.generated = program.generate(parameters, seed)
    except CoareaError as error:
        return [f"The generated quantities are left out of the trace. {error}"]
    unknown = sorted(set(draws.var_names or ()) - {*program.names, *draws.generated})
    return [f"`var_names` has {name!r}, which is no variable." for name in unknown]


def _child(seed: np.random.SeedSequence, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, *key))


def _storable(seed: np.random.SeedSequence) -> int | str:
    entropy: Any = seed.entropy
    return entropy if isinstance(entropy, int) and entropy < 2**63 else str(entropy)


def _recorder(reduction: Reduction, draws: Draws) -> Rowwise:
    target, recording = reduction.target, draws.recording(reduction.model.program)
    width = target.size + sum(value[0, 0].size for value in draws.recorded.values())
    # A chunk of a slow chain has few draws, each of them dear.
    recorder = Rowwise(record, (target, recording), target.size, width, 1024, may_be_few=True)
    for module in ("arviz_base", "numpyro.diagnostics"):
        import_module(module)
    return recorder
