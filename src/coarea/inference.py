"""Plan how to sample a model, and draw from it."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args

import jax
import numpy as np

from coarea.arguments import check_integer, seed_sequence
from coarea.compilation import one_blas_thread
from coarea.errors import CoareaError, ModelError, SamplingWarning
from coarea.mcmc.chain import USUAL_DEPTH
from coarea.model.problem import Problem, require_model
from coarea.planning.init import Init, read_init
from coarea.planning.lifting import Method
from coarea.planning.plan import Plan
from coarea.planning.stages import Options, make_plan
from coarea.priors.keep import settled
from coarea.progress import progress_bar
from coarea.sampling.checkpoint import open_checkpoint
from coarea.sampling.draws import Draws
from coarea.sampling.identity import Identity
from coarea.sampling.remote import check_executor
from coarea.sampling.run import plan_for, run
from coarea.sampling.strain import extended, strains, watched
from coarea.sampling.trace import build_trace

if TYPE_CHECKING:
    from xarray import DataTree

# A GPU needs about this many chains to make up for its slow start on each operation.
_MANY_CHAINS = 256
# A million steps for one draw.
_DEEPEST = 20


def prepare(
    model: Problem,
    *,
    seed: int | None = None,
    init: Init | None = None,
    method: Method = "auto",
    search: bool = True,
    allow_improper: bool = False,
    progress: bool | None = None,
) -> Plan:
    """Decide all that comes before warm-up: the target, the starts, and the moves between modes.

    The arguments are those of `sample`. With one seed, sampling the plan and sampling the model
    give the same draws, unless the run is too short to afford a usual search.

    Returns
    -------
    Plan
        Print it to see the decisions, or pass it to `sample` any number of times.
    """
    require_model(model, "prepare")
    options = _options(model, init, None, method, search, allow_improper)
    with one_blas_thread(), progress_bar(progress, 0) as report:
        return make_plan(
            settled(model), _planning(seed_sequence(seed).entropy), replace(options, report=report)
        )


def sample(
    model: Problem | Plan,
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
    max_treedepth: int = USUAL_DEPTH,
    search: bool = True,
    allow_improper: bool = False,
) -> "DataTree":
    """Sample a model with NUTS on the set where its constraints hold.

    Parameters
    ----------
    model
        A model, or a plan from `prepare`. A plan has settled `init`, `method`, `search` and
        `allow_improper` already.
    draws, warmup
        Iterations of each chain. Warm-up tunes the step size and the metric, and is not kept.
    chains
        They run side by side on all cores.
    seed
        The same seed gives the same draws, on any number of cores.
    init
        A dict of values for some or all parameters, or a list of one for each chain. It is
        projected on the constraints, and does not change the distribution. By default, coarea
        finds dispersed starting points.
    method
        How soft constraints are sampled: "manifold" lifts them, "penalty" leaves them in the
        density, and "auto" chooses for each. It changes the speed, never the distribution.
    target_accept
        The mean acceptance that warm-up aims for. A higher one gives shorter steps. The
        default is 0.9 for NUTS on a curved level set, 0.65 if that has corners, and 0.8
        otherwise.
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
        A folder to save progress in. The same call goes on from there, on any later release too,
        and a larger `draws` extends the run.
    max_treedepth
        A trajectory is doubled at most so many times, up to 20.
    search
        Whether pilot chains look for further components and modes. Without them, each chain stays
        in the one that it starts in.
    allow_improper
        Whether to sample a model that seems improper, with a warning in place of the refusal.

    Returns
    -------
    xarray.DataTree
        In ArviZ's layout: `posterior`, `sample_stats`, and `observed_data` if there is any.
        After Ctrl-C it holds the draws so far, and `attrs["incomplete"]` is 1.
    """
    plan = model if isinstance(model, Plan) else None
    model = model.model if isinstance(model, Plan) else model
    require_model(model, "sample")
    counts = ("draws", draws, 1), ("warmup", warmup, 0), ("chains", chains, 1), ("thin", thin, 1)
    for name, count, least in counts:
        check_integer(name, count, least)
    if thin > draws:
        raise ModelError(f"`thin` is {thin}, so none of the {draws} draws would be kept.")
    options = _options(model, init, chains, method, search, allow_improper)
    if plan and (init is not None or method != "auto" or not search or allow_improper):
        raise ModelError(
            "With a plan, pass `init`, `method`, `search` and `allow_improper` to `prepare`."
        )
    options = replace(options, init=plan.init, method=plan.method) if plan else options
    check_integer("max_treedepth", max_treedepth, 1)
    if max_treedepth > _DEEPEST:
        raise ModelError(f"`max_treedepth` must be at most {_DEEPEST}, not {max_treedepth}.")
    if not (target_accept is None or (isinstance(target_accept, Real) and 0 < target_accept < 1)):
        raise ModelError(f"`target_accept` must lie between 0 and 1, not {target_accept!r}.")
    check_executor(executor)
    if vectorize is None:
        vectorize = jax.default_backend() != "cpu" and chains >= _MANY_CHAINS and not executor
    elif not isinstance(vectorize, bool):
        raise ModelError(f"`vectorize` must be True, False or None, not {vectorize!r}.")
    if vectorize and executor:
        raise ModelError("A batch runs on one device: leave out `vectorize` or `executor`.")
    _check_flag("log_likelihood", log_likelihood)
    unknown = [model.program.sources[name] for name in sorted(model.program.unclassified)]
    for where in unknown + model.program.hidden_data() if log_likelihood else ():
        raise ModelError(
            f"The statement at {where} seems to hold data, but `log_likelihood` would leave it "
            "out. Put the data alone on its left side, as in y ~ normal(mu, sigma). If it is a "
            "prior, write it with `~`, as in phi[i] - phi[j] ~ normal(0, 1)."
        )
    if log_likelihood and not (model.has_likelihood and model.program.likelihood):
        raise ModelError("`log_likelihood` needs a model with observed data, and this has none.")
    more: Any = {"generate": True, "log_likelihood": log_likelihood, "watched": watched(model)}
    entropy: Any = seed_sequence(seed).entropy
    settings = {
        **{name: int(count) for name, count, _ in counts if name != "draws"},
        "seed": None if seed is None else int(seed),
        "init": options.init is not None,
        "method": options.method,
        "target_accept": target_accept and float(target_accept),
        "vectorize": vectorize,
        "log_likelihood": log_likelihood,
        "max_treedepth": int(max_treedepth),
        "search": search,
    }
    # It runs again only if the draws lie beyond the estimate of a prior.
    sampled: Problem | None = settled(model)
    while sampled is not None:
        result, keeper = Draws(model.program, chains, draws, thin, var_names, **more), None
        with ExitStack() as stack:
            if checkpoint is not None:
                if isinstance(executor, ProcessPoolExecutor):
                    # Workers forked later would hold the lock, even as orphans.
                    with suppress(RuntimeError):  # The chains report that it is closed.
                        executor.submit(int)
                identity = Identity(model, sampled, result, options.init)
                stored = settings | {"var_names": sorted(result.values)}
                keeper = stack.enter_context(open_checkpoint(checkpoint, identity, stored, entropy))
                entropy, checkpoint = keeper.seed, os.path.join(checkpoint, "extended")
            report = stack.enter_context(
                progress_bar(progress, chains * (warmup + result.iterations))
            )
            try:
                try:
                    if plan is None or plan.model is not sampled:
                        reporting = replace(options, report=report)
                        plan = plan_for(sampled, result, warmup, _planning(entropy), reporting)
                except CoareaError as error:
                    if not keeper or result.done.min() < thin:
                        raise
                    cause = f"The stored run cannot be planned again. {error}"
                    trace, problems = _unchecked(model, result, cause)
                    problems += keeper.warnings
                    break
                problems = run(
                    plan,
                    result,
                    warmup,
                    seed_sequence(entropy),
                    target_accept=target_accept,
                    max_treedepth=max_treedepth,
                    report=report,
                    vectorize=vectorize,
                    executor=executor,
                    keeper=keeper,
                    verify=True,
                )
                trace = build_trace(model, result)
                problems += strains(model, result.values)
            except KeyboardInterrupt:
                if not result.attrs or result.done.min() < thin:
                    raise
                cause = "Sampling was interrupted. With `checkpoint`, the same call goes on."
                trace, problems = _unchecked(model, result, cause)
                break
        try:
            sampled = extended(sampled, result.values)
        except CoareaError as error:
            sampled = None
            problems += [f"The draws are biased: they lie beyond the estimate of a prior. {error}"]
    for problem in problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return trace


def _options(
    model: Problem,
    init: Init | None,
    chains: int | None,
    method: Method,
    search: bool,
    allow_improper: bool,
) -> Options:
    if method not in get_args(Method):
        raise ModelError(f"`method` must be 'auto', 'manifold' or 'penalty', not {method!r}.")
    _check_flag("search", search)
    _check_flag("allow_improper", allow_improper)
    given = None if init is None else read_init(model.program, init, chains)
    return Options(method, init=given, search=search, allow_improper=allow_improper)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ModelError(f"`{name}` must be True or False, not {value!r}.")


def _planning(entropy: Any) -> np.random.SeedSequence:
    """A stream that the chains of a run with the same seed do not share."""
    return np.random.SeedSequence(entropy, spawn_key=[2**31])


def _unchecked(model: Problem, draws: Draws, cause: str) -> tuple["DataTree", list[str]]:
    """The draws so far, with no diagnostics and no generated quantities."""
    draws.attrs["incomplete"] = 1
    trace, wanted = build_trace(model, draws), draws.iterations // draws.thin
    length = trace["sample_stats"].sizes["draw"]
    return trace, [
        f"The trace is incomplete: it has {length:,} of the {wanted:,} draws of each chain, and "
        f"they have not been checked. {cause}"
    ]
