"""Find a built-in function by its name."""

import re
from functools import partial
from typing import Any

from coarea.frontends.stan.library import (
    containers,
    cumulative,
    matrices,
    multivariate,
    scalars,
    univariate,
)
from coarea.frontends.stan.library.operators import INFIX, multiply
from coarea.frontends.stan.values import Function, UnsupportedError, Value, apply, elementwise, xp

FUNCTIONS: dict[str, Function] = {
    **scalars.FUNCTIONS,
    **containers.FUNCTIONS,
    **matrices.FUNCTIONS,
    "add": INFIX["+"],
    "divide": INFIX["/"],
    "elt_divide": INFIX["./"],
    "elt_multiply": INFIX[".*"],
    "hmm_marginal": partial(apply, multivariate.hmm_marginal, ""),
    "inc_beta": cumulative.inc_beta,
    "multiply": multiply,
    "subtract": INFIX["-"],
}
# Each is the family on the right, with a linear predictor for its location.
REGRESSIONS = {
    "bernoulli_logit_glm": "bernoulli_logit",
    "binomial_logit_glm": "binomial_logit",
    "categorical_logit_glm": "categorical_logit",
    "neg_binomial_2_log_glm": "neg_binomial_2_log",
    "normal_id_glm": "normal",
    "ordered_logistic_glm": "ordered_logistic",
    "poisson_log_glm": "poisson_log",
}
SUFFIXED = re.compile(r"(\w+)_(lu?p[dm]f|lcdf|lccdf|cdf)")


def find(name: str) -> Function:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if not (match := SUFFIXED.fullmatch(name)):
        raise UnsupportedError(f"the function {name!r}")
    family, suffix = match.groups()

    def summed(*values: Value) -> Value:
        if "cdf" in suffix:
            logs = cumulative.log_tail(
                family, suffix.replace("cdf", "lcdf", suffix == "cdf"), [*values]
            )
        else:
            logs = log_density(family, [*values], "u" not in suffix)
        result: Value = FUNCTIONS["sum"](logs) if logs.axes else logs
        return elementwise(xp.exp, result) if suffix == "cdf" else result

    return summed


def plain(family: str, values: list[Value]) -> tuple[str, list[Value]]:
    """A regression as its family."""
    if family not in REGRESSIONS:
        return family, values
    position = 1 + (family == "binomial_logit_glm")
    before, (x, *rest) = values[:position], values[position:]
    if family == "ordered_logistic_glm":
        return REGRESSIONS[family], [*before, multiply(x, rest[0]), rest[1]]
    intercept, product = rest[0], multiply(x, rest[1])
    if product.axes == "rc":
        predictor = apply(lambda x, intercept: x + intercept[:, None], "ar", product, intercept)
    else:
        predictor = INFIX["+"](intercept, product)
    return REGRESSIONS[family], [*before, predictor, *rest[2:]]


def log_density(family: str, values: list[Value], is_normalised: bool) -> Value:
    """Of each variate."""
    family, values = plain(family, values)
    if family in univariate.FAMILIES:
        function = partial(univariate.log_density, family, is_normalised)
        return elementwise(function, *(x.real() for x in values))
    if family not in multivariate.FAMILIES:
        raise UnsupportedError(f"the distribution {family!r}")

    def density(*arrays: Any) -> Any:
        summands, conditions = multivariate.FAMILIES[family](*arrays)
        value = univariate.total(summands, is_normalised) + xp.zeros(summands[-1].shape)
        value = univariate.restricted(value, conditions)
        return value[:, 0] if value.shape[1:] == (1,) else value

    result = apply(density, "", *values)
    return Value(result.array, "a" * len(result.shape))
