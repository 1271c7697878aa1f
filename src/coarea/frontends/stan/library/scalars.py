"""Functions of numbers, which Stan applies to each element of a container."""

from functools import partial
from typing import Any

import numpy as np

from coarea.frontends.stan.values import Function, Value, constant, elementwise, xp

SQRT_TWO = np.sqrt(2.0)
# A product of more consecutive numbers overflows.
_MAX_FACTORS = 200


def log1p_exp(x: Any) -> Any:
    # `abs` and `maximum` would get the slope wrong at zero.
    return xp.where(x > 0, x, 0.0) + xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def log_inv_logit(x: Any) -> Any:
    return -log1p_exp(-x)


def log1m_exp(x: Any) -> Any:
    is_near = x > -np.log(2)
    near, far = xp.where(is_near, x, -1.0), xp.where(is_near, -1.0, x)
    return xp.where(is_near, xp.log(-xp.expm1(near)), xp.log1p(-xp.exp(far)))


def log_add_exp(x: Any, y: Any) -> Any:
    larger, smaller = xp.where(x > y, x, y), xp.where(x > y, y, x)
    return larger + xp.log1p(xp.exp(xp.where(smaller == -np.inf, -np.inf, smaller - larger)))


def log_diff_exp(x: Any, y: Any) -> Any:
    return x + log1m_exp(y - x)


def times_log(count: Any, x: Any) -> Any:
    """count × log x, which is 0 for a count of 0."""
    if not isinstance(count, np.ndarray):
        return count * xp.log(xp.where((count == 0) & (x == 0), 1.0, x))
    if count.all():
        return count * xp.log(x)
    if x.size < count.size:
        return xp.where(count == 0, 0.0, count * xp.log(x))
    return count * xp.log(xp.where(count == 0, 1.0, x))


def log_beta(a: Any, b: Any) -> Any:
    return xp.gammaln(a) + xp.gammaln(b) - xp.gammaln(a + b)


def log_choose(n: Any, k: Any) -> Any:
    return xp.gammaln(n + 1.0) - xp.gammaln(k + 1.0) - xp.gammaln(n - k + 1.0)


def _factorial(step: int, x: Any, n: Any) -> Any:
    """x (x + step) (x + 2 step) … with n factors, of any signs."""
    count = min(n.max(initial=0), _MAX_FACTORS) if isinstance(n, np.ndarray) else _MAX_FACTORS
    k = np.arange(count)
    return xp.where(k < n[..., None], x[..., None] + step * k, 1.0).prod(axis=-1)


def sqrt(x: Any) -> Any:
    """As in Stan, the slope at zero is zero. An underflow would otherwise spoil the gradient."""
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


_SAME_NAME = "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh digamma erf erfc exp exp2"
_SAME_NAME += " expm1 floor fmax fmin fmod hypot log log10 log1p log2 logit sin sinh square"
_SAME_NAME += " tan tanh trunc"
_ON_REALS: dict[str, Function] = {name: getattr(xp, name) for name in _SAME_NAME.split()} | {
    "Phi": xp.ndtr,
    "Phi_approx": lambda x: xp.expit(0.07056 * x**3 + 1.5976 * x),
    "beta": lambda a, b: xp.exp(log_beta(a, b)),
    "binary_log_loss": lambda y, p: -xp.log(xp.where(y == 0, 1 - p, p)),
    "choose": lambda n, k: xp.rint(xp.exp(log_choose(n, k))).astype(int),
    "falling_factorial": partial(_factorial, -1),
    "fdim": lambda x, y: xp.where(x > y, x - y, 0.0),
    "fma": lambda x, y, z: x * y + z,
    "gamma_p": xp.gammainc,
    "gamma_q": xp.gammaincc,
    "int_step": lambda x: (x > 0).astype(int),
    "inv": lambda x: 1 / x,
    "inv_Phi": xp.ndtri,
    "inv_cloglog": lambda x: -xp.expm1(-xp.exp(x)),
    "inv_erfc": lambda x: -xp.ndtri(x / 2) / SQRT_TWO,
    "inv_logit": xp.expit,
    "inv_sqrt": lambda x: 1 / xp.sqrt(x),
    "inv_square": lambda x: 1 / x**2,
    "is_inf": lambda x: xp.isinf(x).astype(int),
    "is_nan": lambda x: xp.isnan(x).astype(int),
    "lbeta": log_beta,
    "lchoose": log_choose,
    "ldexp": lambda x, n: x * xp.exp2(n),
    "lgamma": xp.gammaln,
    "lmultiply": lambda a, b: a * xp.log(xp.where((a == 0) & (b == 0), 1.0, b)),
    "log1m": lambda x: xp.log1p(-x),
    "log1m_exp": log1m_exp,
    "log1m_inv_logit": lambda x: -log1p_exp(x),
    "log1p_exp": log1p_exp,
    "log_diff_exp": log_diff_exp,
    "log_falling_factorial": lambda x, n: xp.gammaln(x + 1) - xp.gammaln(x - n + 1),
    "log_inv_logit": log_inv_logit,
    "log_inv_logit_diff": lambda x, y: log_inv_logit(x) + log_inv_logit(-y) + log1m_exp(y - x),
    "log_rising_factorial": lambda x, n: xp.gammaln(x + n) - xp.gammaln(x),
    "rising_factorial": partial(_factorial, 1),
    "round": lambda x: xp.sign(x) * xp.floor(xp.abs(x) + 0.5),
    "sqrt": sqrt,
    "std_normal_qf": xp.ndtri,
    "step": lambda x: xp.where(x < 0, 0.0, 1.0),
    "tgamma": xp.gamma,
    "trigamma": lambda x: xp.polygamma(1, x),
}
_CONSTANTS = {
    "e": np.e,
    "log10": np.log(10.0),
    "log2": np.log(2.0),
    "machine_precision": np.finfo(float).eps,
    "negative_infinity": -np.inf,
    "not_a_number": np.nan,
    "pi": np.pi,
    "positive_infinity": np.inf,
    "sqrt2": SQRT_TWO,
}


def _evaluate(name: str, *values: Value) -> Value:
    if not values:
        return constant(_CONSTANTS[name])
    return elementwise(_ON_REALS[name], *(value.real() for value in values))


FUNCTIONS: dict[str, Function] = {name: partial(_evaluate, name) for name in _ON_REALS | _CONSTANTS}
FUNCTIONS["abs"] = partial(elementwise, xp.abs)
