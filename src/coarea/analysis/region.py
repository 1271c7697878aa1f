"""The prior probability of the region that a model's bounds leave, by subset simulation.

The limits are widened, and then drawn in by stages that each keep a tenth of the draws (Au and Beck
2001). So a region of any smallness takes a number of runs that follows its logarithm.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from coarea.errors import ImproperError, InfeasibleError, ModelError
from coarea.model.bound import Bound
from coarea.model.problem import Problem
from coarea.model.program import Values
from coarea.planning.stages import judge, reduce, simplified, survey
from coarea.priors.marginal import behind, marginal
from coarea.profiles.plain import affordable_draws, batch_means, draws_of, perturbed, standard_error
from coarea.target.density import join

_KEPT, _MAX_STAGES = 0.1, 300


class Region(NamedTuple):
    log_probability: float = 0.0
    """NaN if the prior is improper without the bounds."""
    error: float = 0.0
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    """With any of its runs."""


def region_of(model: Problem, seed: np.random.SeedSequence) -> Region:
    """Under the prior without the constraints. Call it under `numpy.errstate`."""
    if not (bounds := model.bounds):
        return Region()
    rng = np.random.default_rng(seed.spawn(1)[0])
    inputs = set().union(*(behind(model.program, x.rows) for x in bounds))
    prior = marginal(replace(model.prior(), constraints=(), bounds=()), inputs, rng)
    try:
        reduce(survey(simplified(replace(prior, bounds=bounds))[0], rng), "penalty")
        judge(reduce(survey(simplified(prior)[0], rng), "penalty"))
    except InfeasibleError as error:
        return Region(-np.inf, notes=(f"The bounds cannot be met. {error}",))
    except ImproperError:
        return Region(np.nan, np.nan, ("The prior is improper, so the region has no probability.",))
    except ModelError:  # A search has failed, where the stages may not.
        pass
    if any((x.lower == x.upper).any() for x in bounds):
        return Region(-np.inf, notes=("Two limits are equal, so the region has no volume.",))

    def quantities(_: Values, values: Values) -> Array:
        return join([x.rows.residual(values) for x in bounds])

    lower, upper = np.hstack([[x.lower, x.upper] for x in bounds])
    count = affordable_draws(prior, 5e6, 1000, max(min(2500, 250_000 // len(lower)), 250))
    total, variance, problems, stage = 0.0, 0.0, list[str](), prior
    for _ in range(_MAX_STAGES):
        draws, found = draws_of(stage, quantities, count, seed.spawn(1)[0])
        if stage is prior:
            spreads = np.ptp(np.nanquantile(draws, [0.16, 0.84], axis=0), axis=0) + 1e-300
        excess = np.maximum(lower - draws, draws - upper) / spreads
        excess = np.nan_to_num(excess, nan=np.inf).max(axis=1)
        margin = max(np.quantile(excess, _KEPT, method="higher"), 0.0)
        logs = np.log(perturbed(batch_means(1.0 * (excess <= margin))))
        total, variance = total + logs[0], variance + standard_error(logs) ** 2
        problems += found
        if not margin:
            return Region(float(total), float(np.sqrt(variance)), problems=tuple(problems))
        widths = np.split(margin * spreads, np.cumsum([x.rows.size for x in bounds])[:-1])
        stage = replace(prior, bounds=tuple(map(_widened, bounds, widths)))
    return Region(-np.inf, np.nan, (f"The region has a probability under {np.exp(total):.1g}.",))


def _widened(bound: Bound, widths: np.ndarray) -> Bound:
    return replace(bound, lower=bound.lower - widths, upper=bound.upper + widths)
