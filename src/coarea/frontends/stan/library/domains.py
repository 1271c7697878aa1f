"""The arguments for which a built-in function raises an error in Stan.

After an error Stan rejects the whole point, even if nothing uses the function's result.
"""

from collections.abc import Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np

from coarea.frontends.stan.library import builtin, cumulative, multivariate, univariate
from coarea.frontends.stan.library.matrices import cholesky, diagonal, is_symmetric
from coarea.frontends.stan.library.multivariate import is_simplex
from coarea.frontends.stan.library.scalars import log_choose
from coarea.frontends.stan.values import Function, Value, apply, flat, padded, xp

_MAX_INT = 2**31 - 1


def _within(x: Any, low: float, high: float) -> Any:
    return (x >= low) & (x <= high)


def _is_finite(x: Any) -> Any:
    return abs(x) < np.inf


def _is_positive_definite(x: Any, *_: Any) -> list[Any]:
    return [diagonal(cholesky(x)) > 0]


def _log_mix(weights: Any, *densities: Any) -> list[Any]:
    is_pair = len(densities) == 2
    return [_within(weights, 0, 1), *(x == x if is_pair else _is_finite(x) for x in densities)]


def _kernel(*arrays: Any) -> list[Any]:
    return [*(x == x for x in arrays[:-2]), *(x > 0 for x in arrays[-2:])]


# Where Stan lets NaN pass, the condition is a negation.
_OF_NUMBERS: dict[str, Function] = {
    "Phi": lambda x: [x == x],
    "acosh": lambda x: [~(x < 1)],
    "atanh": lambda x: [~(x < -1), ~(x > 1)],
    "binary_log_loss": lambda y, p: [(y != 0) | ~(p > 1)],
    "choose": lambda n, k: [n >= 0, k >= 0, ~(log_choose(n, k) > np.log(_MAX_INT))],
    "falling_factorial": lambda x, n: [x == x, n >= 0],
    "gamma_p": lambda a, x: [~(a <= 0), ~(x < 0)],
    "gamma_q": lambda a, x: [a > 0, x >= 0],
    "inc_beta": lambda a, b, x: [a >= 0, b >= 0, a + b > 0, _within(x, 0, 1)],
    "inv_Phi": lambda p: [_within(p, 0, 1)],
    "inv_erfc": lambda x: [~(x <= 0), ~(x >= 2)],
    "lbeta": lambda a, b: [~(a < 0), ~(b < 0)],
    "lchoose": lambda n, k: [~(n < -1), ~(k < -1), ~(n + 1 < k)],
    "log1m": lambda x: [~(x > 1)],
    "log1p": lambda x: [~(x < -1)],
    "log_falling_factorial": lambda x, n: [~(x <= 0)],
    "log_rising_factorial": lambda x, n: [~(x <= 0)],
    "rising_factorial": lambda x, n: [x == x, n >= 0],
    "std_normal_qf": lambda p: [_within(p, 0, 1)],
    "tgamma": lambda x: [~(x <= 0) | (x != xp.floor(x))],
}
_OF_CONTAINERS: dict[str, Function] = {
    "chol2inv": lambda x: [xp.triu(x, 1) == 0],
    "eigenvalues_sym": lambda x: [is_symmetric(x)],
    "eigenvectors_sym": lambda x: [is_symmetric(x)],
    "hmm_marginal": lambda _, transitions, start: [is_simplex(transitions), is_simplex(start)],
    "inverse_spd": _is_positive_definite,
    "log_determinant_spd": _is_positive_definite,
    "log_mix": _log_mix,
    "matrix_power": lambda x, n: [_is_finite(x)],
    "mdivide_left_spd": _is_positive_definite,
    "mdivide_right_spd": lambda y, x: _is_positive_definite(x),
    "quad_form_sym": lambda x, y: [is_symmetric(x)],
    "sort_asc": lambda x: [x == x],
    "sort_desc": lambda x: [x == x],
    **{f"one_hot_{x}": lambda n, k: [k >= 1, k <= n] for x in ("array", "row_vector", "vector")},
    **{f"gp_{x}_cov": _kernel for x in ("exp_quad", "exponential", "matern32", "matern52")},
    **{
        f"linspaced_{x}": lambda n, low, high: [_is_finite(low), _is_finite(high), low <= high]
        for x in ("array", "row_vector", "vector")
    },
}


def accepts(name: str, values: list[Value], result: Value) -> Value | None:
    """Whether Stan accepts the arguments, in each lane; None if it accepts any."""
    if name == "cholesky_decompose":
        return _in_each_lane(lambda factor: [diagonal(factor) > 0], [result])
    if name in _OF_NUMBERS:
        return _elementwise(_OF_NUMBERS[name], values)
    if name in _OF_CONTAINERS:
        return _in_each_lane(_OF_CONTAINERS[name], values)
    if not (match := builtin.SUFFIXED.fullmatch(name)):
        return None
    family, values = builtin.plain(match[1], values)
    if "cdf" in match[2]:
        return _elementwise(partial(cumulative.conditions, family), values)
    if family in univariate.FAMILIES:
        return _elementwise(partial(univariate.conditions, family), values)
    return _in_each_lane(lambda *x: multivariate.FAMILIES[family](*x)[1], values)


def _elementwise(conditions: Function, values: list[Value]) -> Value:
    rank = 1 + max(len(x.axes) for x in values)
    return _in_each_lane(lambda *x: conditions(*(padded(y, rank) for y in x)), values)


def _in_each_lane(conditions: Function, values: Sequence[Value]) -> Value:
    def all_hold(*arrays: Any) -> Any:
        tests = [flat(x).all(axis=1) for x in conditions(*arrays)]
        unmet = [x for x in tests if not univariate.is_met(x)]
        # What fails on data alone is an error of the program, whatever the parameters are.
        on_data = [x for x in unmet if isinstance(x, np.ndarray) and not x.any()]
        return reduce(and_, on_data or unmet or [np.ones(1, bool)])

    return apply(all_hold, "", *values)
