"""Draw from a model."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from coarea.compilation import Rowwise, one_blas_thread
from coarea.errors import ModelError, SamplingWarning
from coarea.mcmc.chain import Chain, Kernel, Settings
from coarea.model.model import Model, require_model
from coarea.reduction.reduce import reduce
from coarea.reduction.rows import Method
from coarea.reduction.target import ReducedTarget
from coarea.sampling.chains import allocate, collect, warm_up
from coarea.sampling.diagnostics import diagnose
from coarea.sampling.init import Init, read_init
from coarea.sampling.pieces import Pieces, recall_strays
from coarea.sampling.progress import progress_bar
from coarea.sampling.trace import build_trace

if TYPE_CHECKING:
    from xarray import DataTree

TARGET_ACCEPT = 0.9
_MAX_HALVINGS = 8


def sample(
    model: Model,
    *,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: int | None = None,
    init: Init | None = None,
    method: Method = "auto",
    target_accept: float = TARGET_ACCEPT,
    progress: bool | None = None,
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
        The mean acceptance that warm-up aims for. A higher one gives shorter steps.
    progress
        Whether to show a progress bar. By default, terminals and notebooks get one.

    Returns
    -------
    xarray.DataTree
        In ArviZ's layout: `posterior`, `sample_stats`, and `observed_data` if there is any.
    """
    require_model(model, "sample")
    for name, count, least in (("draws", draws, 1), ("warmup", warmup, 0), ("chains", chains, 1)):
        check_integer(name, count, least)
    if method not in get_args(Method):
        raise ModelError(f"`method` must be 'auto', 'manifold' or 'penalty', not {method!r}.")
    if not (isinstance(target_accept, Real) and 0 < target_accept < 1):
        raise ModelError(f"`target_accept` must lie between 0 and 1, not {target_accept!r}.")
    trace, problems = run(
        model, draws, warmup, chains, seed_sequence(seed), init, method, target_accept, progress
    )
    for problem in problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return trace


def run(
    model: Model,
    draws: int,
    warmup: int,
    chains: int,
    seed: np.random.SeedSequence,
    init: Init | None = None,
    method: Method = "auto",
    target_accept: float = TARGET_ACCEPT,
    progress: bool | None = False,
) -> tuple["DataTree", list[str]]:
    """The trace, and what is wrong with it."""
    search_seed, scout_seed, *chain_seeds = seed.spawn(2 + chains)
    program, rng = model.program, np.random.default_rng(search_seed)
    given = None if init is None else read_init(program, init, chains)
    result = allocate(program, chains, draws)
    settings = Settings(float(target_accept), _MAX_HALVINGS if model.constraints else 0)

    with (
        one_blas_thread(),
        progress_bar(progress, chains * (warmup + draws)) as report,
        ThreadPoolExecutor(1) as pool,
    ):
        reduction = reduce(model, method, rng, given)
        target, scale = reduction.target, reduction.scale
        # The second core prepares the rest while the first compiles the sampler.
        pieces, record = pool.submit(Pieces, reduction, scout_seed), pool.submit(_recorder, target)
        kernel = Kernel(target, target.size, settings)
        kernel, starts = pieces.result().prepare(kernel, chains)
        runs = [Chain(kernel, x, scale, seed) for x, seed in zip(starts, chain_seeds, strict=True)]
        warm_up(runs, warmup, report)
        recall_strays(runs)
        pieces.result().bridge_bottlenecks(runs)
        collect(runs, record.result(), result, report)

    scatter, _ = record.result()(starts[0] + scale * rng.standard_normal((4, target.size)))
    problems = list(
        diagnose(program, result, scatter, isolated=target.rank >= target.density.layout.size)
    )
    constraints = zip(target.density.constraints, target.lifted, strict=True)
    lifted = ", ".join(constraint.name for constraint, lift in constraints if lift)
    return build_trace(model, result, {"lifted": lifted, "solver": target.solver}), problems


def check_integer(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise ModelError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def seed_sequence(seed: int | None) -> np.random.SeedSequence:
    if seed is not None:
        check_integer("seed", seed, 0)
    return np.random.SeedSequence(seed)


def _recorder(target: ReducedTarget) -> Rowwise:
    width = sum(value.size for value in target.density.traced_values.types.values())
    record = Rowwise(ReducedTarget.record, target, target.size, width, batch=1024)
    for module in ("arviz_base", "arviz_stats.base"):
        import_module(module)
    return record
