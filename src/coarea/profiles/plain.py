"""Plain draws of one function of a model, and errors by batch means."""

from dataclasses import replace

import numpy as np

from coarea.model.edits import Function, with_derived
from coarea.model.problem import Problem
from coarea.planning.lifting import Method
from coarea.planning.stages import Options
from coarea.sampling.draws import Draws
from coarea.sampling.run import plan_for, run

CHAINS, STRETCHES = 4, 5
BATCHES = CHAINS * STRETCHES
_WARMUP = 400
_RECORDED = "recorded value"


def draws_of(
    model: Problem,
    function: Function,
    count: int,
    seed: np.random.SeedSequence,
    method: Method = "auto",
) -> tuple[np.ndarray, list[str]]:
    """The `count` draws of each chain in turn, as rows, and what is wrong with them."""
    model = with_derived(model, _RECORDED, function)
    model = replace(model, program=replace(model.program, generate=None))
    draws = Draws(model.program, CHAINS, count, var_names=[_RECORDED])
    plan = plan_for(model, draws, _WARMUP, seed, Options(method, may_drift=True))
    problems = run(plan, draws, _WARMUP, seed)
    return draws.values[_RECORDED].reshape(CHAINS * count, -1), problems


def affordable_draws(model: Problem, work: float, least: int, most: int, rows: int = 0) -> int:
    """For each chain, so that they take about this much arithmetic, with `rows` more equations."""
    m, n = rows + sum(c.size for c in model.constraints), model.program.layout.size
    step = 100 + model.log_terms.work + n * (m + 1) * (2 + m / 8)
    return int(np.clip(work / step, least, most)) // STRETCHES * STRETCHES


def batch_means(draws: np.ndarray) -> np.ndarray:
    return draws.reshape(BATCHES, -1, *draws.shape[1:]).mean(axis=1)


def perturbed(batches: np.ndarray) -> np.ndarray:
    """The mean of the batches, then that mean moved a little by each batch, and then not at all.

    These run along a new last axis. Whatever is computed from them, column by column, has the
    `standard_error` of its columns. The last is there to carry an error that is not random.
    """
    mean = batches.mean(axis=0)
    moved = mean + (batches - mean) / np.sqrt(BATCHES * (BATCHES - 1))
    return np.stack([mean, *moved, mean], axis=-1)


def standard_error(columns: np.ndarray) -> np.ndarray:
    return np.linalg.norm(columns - columns[..., :1], axis=-1)


def with_disagreement(batches: np.ndarray) -> np.ndarray:
    """Spread out about their mean, by as much as chains differ beyond what batches show."""
    mean = batches.mean(axis=0)
    return mean + disagreement(batches.reshape(BATCHES, -1)) * (batches - mean)


def disagreement(batches: np.ndarray) -> float:
    """How many times larger errors are than batches suggest, from how chains differ.

    `batches` is (BATCHES, many independent estimates).
    """
    total = batches.var(axis=0, ddof=1)
    between = STRETCHES * batches.reshape(CHAINS, STRETCHES, -1).mean(axis=1).var(axis=0, ddof=1)
    varies = total > 1e-20 * np.mean(batches**2, axis=0)
    return float(np.sqrt(max(np.mean(between[varies] / total[varies]), 1))) if varies.any() else 1.0
