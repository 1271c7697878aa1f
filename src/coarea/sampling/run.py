"""One run of the sampler, from a model to its draws, for `sample` and for the analyses."""

from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from threading import Event
from typing import Any

import numpy as np

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import CoareaError
from coarea.mcmc.chain import Settings
from coarea.model.problem import Problem
from coarea.model.program import Program
from coarea.planning.flat import flat_ridge
from coarea.planning.init import Init, read_init
from coarea.planning.lifting import Method
from coarea.progress import progress_bar
from coarea.sampling.chains import Job, run_in_batch, run_on_threads
from coarea.sampling.checkpoint import Keeper
from coarea.sampling.diagnostics import diagnose
from coarea.sampling.draws import Draws, record
from coarea.sampling.pieces import Pieces
from coarea.sampling.ridges import REFUSALS, reductions
from coarea.target.target import ReducedTarget


def run(
    model: Problem,
    draws: Draws,
    warmup: int,
    seed: np.random.SeedSequence,
    init: Init | None = None,
    method: Method = "auto",
    target_accept: float | None = None,
    progress: bool | None = False,
    vectorize: bool = False,
    *,
    executor: Executor | None = None,
    normals: Method | None = None,
    keeper: Keeper | None = None,
    either_measure: bool = False,
    may_drift: bool = False,
) -> list[str]:
    """Fill `draws`. Returns what is wrong with them.

    `normals` is the method for the normal terms of the density, if it is not `method`.
    With `either_measure`, the model under the other measure will compile nothing.
    `may_drift` allows a flat ridge, such as the position of a molecule, beside what is kept.
    """
    search_seed, scout_seed = seed.spawn(2)
    program, rng, chains = model.program, np.random.default_rng(search_seed), len(draws.stats)
    given, keeper = None if init is None else read_init(program, init, chains), keeper or Keeper()

    with (
        one_blas_thread(),
        progress_bar(progress, chains * (warmup + draws.iterations)) as report,
        ExitStack() as stack,
    ):
        pool = ThreadPoolExecutor(1)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        # What `keep` estimates is of the prior, so it must not see restated observations.
        recording = replace(model, program=draws.recording(model.program))
        for reduction in reductions(recording, method, normals or method, rng, given):
            if not may_drift and (ridge := flat_ridge(reduction.starts)):
                raise ridge.error
            if either_measure:
                reduction = reduction.for_either_measure({c.name for c in model.constraints})
            target = reduction.target
            settings = Settings.usual(target, target_accept, vectorize)
            constraints = zip(target.density.constraints, target.lifted, strict=True)
            lifted = ", ".join(constraint.name for constraint, lift in constraints if lift)
            draws.attrs = {"lifted": lifted, "solver": target.solver, "seed": _storable(seed)}
            # The second core prepares the rest while the first compiles the sampler.
            pieces = pool.submit(Pieces, reduction, scout_seed)
            recorder = pool.submit(_recorder, target, draws)
            job = Job(reduction, settings, pieces, warmup, seed, report, draws, keeper, Event())
            try:
                run_in_batch(job) if vectorize else run_on_threads(job, recorder, executor)
                break
            except REFUSALS as error:  # A lifted normal term may leave too many pieces.
                if job.started.is_set():
                    raise
                refusal = error
        else:
            raise refusal

        start = reduction.positions(reduction.starts.points[:1])
        noise = reduction.scale * rng.standard_normal((4, target.size))
        scatter, _ = recorder.result()(start + noise)
        is_isolated = reduction.is_isolated
        problems = pool.submit(lambda: list(diagnose(program, draws, scatter, is_isolated)))
        keeper.save()
        failures = _generate(program, draws, seed)
        return problems.result() + failures


def _generate(program: Program, draws: Draws, seed: np.random.SeedSequence) -> list[str]:
    """A failure here must not cost the draws."""
    if not (draws.generates and program.generate):
        return []
    parameters = {name: draws.values[name] for name in program.parameters}
    try:
        draws.generated = program.generate(parameters, seed.spawn(1)[0])
    except CoareaError as error:
        return [f"The generated quantities are left out of the trace. {error}"]
    unknown = sorted(set(draws.var_names or ()) - {*program.names, *draws.generated})
    return [f"`var_names` has {name!r}, which is no variable." for name in unknown]


def _storable(seed: np.random.SeedSequence) -> int | str:
    entropy: Any = seed.entropy
    return entropy if isinstance(entropy, int) and entropy < 2**63 else str(entropy)


def _recorder(target: ReducedTarget, draws: Draws) -> Rowwise:
    width = target.size + sum(value[0, 0].size for value in draws.recorded.values())
    # A chunk of a slow chain has few draws, each of them dear.
    recorder = Rowwise(record, (target, draws.wanted), target.size, width, 1024, may_be_few=True)
    for module in ("arviz_base", "numpyro.diagnostics"):
        import_module(module)
    return recorder
