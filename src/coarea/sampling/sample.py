"""Draw from a model."""

import os
import secrets
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from numbers import Integral, Real
from threading import Event
from typing import TYPE_CHECKING, Any, get_args

import jax
import numpy as np

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import CoareaError, ModelError, SamplingWarning
from coarea.mcmc.chain import Settings
from coarea.model.model import Model, require_model
from coarea.model.program import Arrays, Program
from coarea.reduction.lifting import Method
from coarea.reduction.target import ReducedTarget
from coarea.sampling.chains import Job, run_in_batch, run_on_threads
from coarea.sampling.checkpoint import Keeper, open_checkpoint
from coarea.sampling.diagnostics import diagnose
from coarea.sampling.draws import Draws, record
from coarea.sampling.identity import fingerprints, hash_arrays
from coarea.sampling.init import Init, read_init
from coarea.sampling.pieces import Pieces
from coarea.sampling.progress import progress_bar
from coarea.sampling.remote import check_executor
from coarea.sampling.ridges import REFUSALS, reductions
from coarea.sampling.strain import strains
from coarea.sampling.trace import VERSION, build_trace

if TYPE_CHECKING:
    from xarray import DataTree

# A GPU needs about this many chains to make up for its slow start on each operation.
_MANY_CHAINS = 256


def sample(
    model: Model,
    *,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: int | None = None,
    init: Init | None = None,
    method: Method = "auto",
    target_accept: float | None = None,
    progress: bool | None = None,
    var_names: str | Sequence[str] | None = None,
    thin: int = 1,
    vectorize: bool | None = None,
    log_likelihood: bool = False,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> "DataTree":
    """Sample a model with NUTS on the set where its constraints hold.

    Parameters
    ----------
    draws, warmup
        Iterations of each chain. Warm-up tunes the step size and the metric, and is not kept.
    chains
        They run side by side on all cores.
    seed
        The same seed gives the same draws.
    init
        A dict of values for some or all parameters, or a list of one for each chain. It is
        projected on the constraints. By default, coarea finds dispersed starting points.
    method
        How soft constraints are sampled: "manifold" lifts them, "penalty" leaves them in the
        density, and "auto" chooses for each. It changes the speed, never the distribution.
    target_accept
        The mean acceptance that warm-up aims for. A higher one gives shorter steps. The
        default is 0.9 on a curved level set, and 0.8 otherwise.
    progress
        Whether to show a progress bar. By default, terminals and notebooks get one.
    var_names
        The parameters and derived quantities to keep. The default is all.
    thin
        Keep every so many of the draws.
    vectorize
        Whether to run the chains as one batch on JAX's default device, with orbits of a shared
        length. By default, 256 chains or more are run so if that device is a GPU.
    log_likelihood
        Whether to add a group with the log likelihood of each observation, for ArviZ's `loo`.
    executor
        Runs the chains, for example on a cluster. The draws are the same as without it.
    checkpoint
        A folder to save progress in. The same call goes on from there, to the same draws.

    Returns
    -------
    xarray.DataTree
        In ArviZ's layout: `posterior`, `sample_stats`, and `observed_data` if there is any.
        After Ctrl-C it holds the draws so far, and `attrs["incomplete"]` is 1.
    """
    require_model(model, "sample")
    counts = ("draws", draws, 1), ("warmup", warmup, 0), ("chains", chains, 1), ("thin", thin, 1)
    for name, count, least in counts:
        check_integer(name, count, least)
    if thin > draws:
        raise ModelError(f"`thin` is {thin}, so none of the {draws} draws would be kept.")
    if method not in get_args(Method):
        raise ModelError(f"`method` must be 'auto', 'manifold' or 'penalty', not {method!r}.")
    if not (target_accept is None or (isinstance(target_accept, Real) and 0 < target_accept < 1)):
        raise ModelError(f"`target_accept` must lie between 0 and 1, not {target_accept!r}.")
    check_executor(executor)
    if vectorize is None:
        vectorize = jax.default_backend() != "cpu" and chains >= _MANY_CHAINS and not executor
    elif not isinstance(vectorize, bool):
        raise ModelError(f"`vectorize` must be True, False or None, not {vectorize!r}.")
    if vectorize and executor:
        raise ModelError("A batch runs on one device: leave out `vectorize` or `executor`.")
    if not isinstance(log_likelihood, bool):
        raise ModelError(f"`log_likelihood` must be True or False, not {log_likelihood!r}.")
    if log_likelihood and not (model.has_likelihood and model.program.likelihood):
        raise ModelError("`log_likelihood` needs a model with observed data, and this has none.")
    result = Draws(
        model.program, chains, draws, thin, var_names, generate=True, log_likelihood=log_likelihood
    )
    sequence, keeper = seed_sequence(seed), None
    with ExitStack() as stack:
        if checkpoint is not None:
            if isinstance(executor, ProcessPoolExecutor):
                executor.submit(int)  # Workers forked later would hold the lock, even as orphans.
            given = [] if init is None else [read_init(model.program, init, chains)]
            identity = {
                "coarea": VERSION,
                "jax": jax.__version__,
                **fingerprints(model),
                **{name: int(count) for name, count, _ in counts},
                "seed": None if seed is None else int(seed),
                "init": hash_arrays(given),
                "method": method,
                "target_accept": target_accept and float(target_accept),
                "var_names": list(result.values),
                "vectorize": vectorize,
                "log_likelihood": log_likelihood,
            }
            entropy: Any = sequence.entropy
            keeper = stack.enter_context(open_checkpoint(checkpoint, identity, entropy, result))
            sequence = seed_sequence(keeper.seed)
        options = init, method, target_accept, progress, vectorize
        try:
            trace, problems = run(
                model, result, warmup, sequence, *options, executor=executor, keeper=keeper
            )
            problems += strains(model, result.values)
        except KeyboardInterrupt:
            if not result.attrs or result.done.min() < thin:
                raise
            trace, problems = _interrupted(model, result)
    for problem in problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return trace


def _interrupted(model: Model, draws: Draws) -> tuple["DataTree", list[str]]:
    draws.attrs["incomplete"] = 1
    trace, wanted = build_trace(model, draws), draws.iterations // draws.thin
    length = trace["sample_stats"].sizes["draw"]
    return trace, [
        f"Sampling was interrupted, so the trace is incomplete: it has {length:,} of the "
        f"{wanted:,} draws of each chain, and they have not been checked. With `checkpoint`, the "
        "same call goes on from there."
    ]


def run(
    model: Model,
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
) -> tuple["DataTree", list[str]]:
    """Fill `draws`. Returns the trace, and what is wrong with it.

    `normals` is the method for the normal terms of the density, if it is not `method`.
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
        recording = replace(model.settled, program=draws.recording(model.settled.program))
        for reduction in reductions(recording, method, normals or method, rng, given):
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
        is_isolated = target.rank >= target.density.layout.size
        problems = pool.submit(lambda: list(diagnose(program, draws, scatter, is_isolated)))
        keeper.save()
        generated, failures = _generate(program, draws, seed)
        trace = build_trace(model, draws, generated)
        return trace, problems.result() + failures


def _generate(
    program: Program, draws: Draws, seed: np.random.SeedSequence
) -> tuple[Arrays, list[str]]:
    """A failure here must not cost the draws."""
    if not (draws.generates and program.generate):
        return {}, []
    parameters = {name: draws.values[name] for name in program.parameters}
    try:
        generated = program.generate(parameters, seed.spawn(1)[0])
    except CoareaError as error:
        return {}, [f"The generated quantities are left out of the trace. {error}"]
    unknown = sorted(set(draws.var_names or ()) - {*program.names, *generated})
    return generated, [f"`var_names` has {name!r}, which is no variable." for name in unknown]


def _storable(seed: np.random.SeedSequence) -> int | str:
    entropy: Any = seed.entropy
    return entropy if isinstance(entropy, int) and entropy < 2**63 else str(entropy)


def check_integer(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise ModelError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def seed_sequence(seed: int | None) -> np.random.SeedSequence:
    if seed is not None:
        check_integer("seed", seed, 0)
    # It is recorded in the trace, and netCDF holds no wider integer.
    return np.random.SeedSequence(secrets.randbits(63) if seed is None else int(seed))


def _recorder(target: ReducedTarget, draws: Draws) -> Rowwise:
    width = target.size + sum(value[0, 0].size for value in draws.recorded.values())
    recorder = Rowwise(record, (target, draws.wanted), target.size, width, batch=1024)
    for module in ("arviz_base", "arviz_stats.base"):
        import_module(module)
    return recorder
