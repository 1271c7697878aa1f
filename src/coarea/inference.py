"""Draw from a model."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args

import jax

from coarea.arguments import check_integer, seed_sequence
from coarea.errors import CoareaError, ModelError, SamplingWarning
from coarea.model.problem import Problem, require_model
from coarea.planning.init import Init, read_init
from coarea.planning.lifting import Method
from coarea.priors.keep import settled
from coarea.sampling.checkpoint import open_checkpoint
from coarea.sampling.draws import Draws
from coarea.sampling.identity import fingerprints, hash_arrays
from coarea.sampling.remote import check_executor
from coarea.sampling.run import run
from coarea.sampling.strain import extended, strains, watched
from coarea.sampling.trace import VERSION, build_trace

if TYPE_CHECKING:
    from xarray import DataTree

# A GPU needs about this many chains to make up for its slow start on each operation.
_MANY_CHAINS = 256


def sample(
    model: Problem,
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
        default is 0.9 for NUTS on a curved level set, and 0.8 otherwise.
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
    # It runs again only if the draws lie beyond the estimate of a prior.
    sampled: Problem | None = settled(model)
    while sampled is not None:
        result, keeper = Draws(model.program, chains, draws, thin, var_names, **more), None
        with ExitStack() as stack:
            if checkpoint is not None:
                if isinstance(executor, ProcessPoolExecutor):
                    # Workers forked later would hold the lock, even as orphans.
                    executor.submit(int)
                given = [] if init is None else [read_init(model.program, init, chains)]
                identity = {
                    "coarea": VERSION,
                    "jax": jax.__version__,
                    **fingerprints(sampled),
                    **{name: int(count) for name, count, _ in counts},
                    "seed": None if seed is None else int(seed),
                    "init": hash_arrays(given),
                    "method": method,
                    "target_accept": target_accept and float(target_accept),
                    "var_names": list(result.values),
                    "vectorize": vectorize,
                    "log_likelihood": log_likelihood,
                }
                keeper = stack.enter_context(open_checkpoint(checkpoint, identity, entropy, result))
                entropy, checkpoint = keeper.seed, os.path.join(checkpoint, "extended")
            options = seed_sequence(entropy), init, method, target_accept, progress, vectorize
            try:
                problems = run(sampled, result, warmup, *options, executor=executor, keeper=keeper)
                trace = build_trace(model, result)
                problems += strains(model, result.values)
            except KeyboardInterrupt:
                if not result.attrs or result.done.min() < thin:
                    raise
                trace, problems = _interrupted(model, result)
                break
        try:
            sampled = extended(sampled, result.values)
        except CoareaError as error:
            sampled = None
            problems += [f"The draws are biased: they lie beyond the estimate of a prior. {error}"]
    for problem in problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return trace


def _interrupted(model: Problem, draws: Draws) -> tuple["DataTree", list[str]]:
    draws.attrs["incomplete"] = 1
    trace, wanted = build_trace(model, draws), draws.iterations // draws.thin
    length = trace["sample_stats"].sizes["draw"]
    return trace, [
        f"Sampling was interrupted, so the trace is incomplete: it has {length:,} of the "
        f"{wanted:,} draws of each chain, and they have not been checked. With `checkpoint`, the "
        "same call goes on from there."
    ]
