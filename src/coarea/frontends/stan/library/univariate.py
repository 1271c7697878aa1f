"""Log densities of numbers.

Each is the summands that Stan splits it into, since `_lupdf` drops those that are constant.
On data they are computed once, by NumPy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coarea.frontends.stan.library.scalars import (
    log1p_exp,
    log_beta,
    log_choose,
    log_inv_logit,
    times_log,
)
from coarea.frontends.stan.values import Function, xp

log, exp, lgamma = xp.log, xp.exp, xp.gammaln
LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)

DOMAINS: dict[str, Function] = {
    "real": lambda x: x == x,
    "positive": lambda x: x > 0,
    "nonnegative": lambda x: x >= 0,
    "unit": lambda x: (x >= 0) & (x <= 1),
    "proportion": lambda x: (x > 0) & (x < 1),
}


class Family(NamedTuple):
    domains: str
    """Of the variate and of each parameter. Stan rejects anything else."""
    summands: Function
    relation: Function | None = None
    """Stan also rejects arguments that do not meet this condition."""
    support: Function | None = None
    """Where this condition fails, the density is zero and Stan raises no error."""


def _student_t(y: Any, nu: Any, mu: Any, sigma: Any) -> Sequence[Any]:
    constant = lgamma((nu + 1) / 2) - lgamma(nu / 2) - 0.5 * log(nu)
    kernel = -(nu + 1) / 2 * xp.log1p(((y - mu) / sigma) ** 2 / nu)
    return constant, -log(sigma), -0.5 * np.log(np.pi), kernel


def _bernoulli(y: Any, theta: Any) -> Sequence[Any]:
    if theta.size < y.size:
        return times_log(y, theta), times_log(1 - y, 1 - theta)
    return (log((1 - y) + (2 * y - 1) * theta),)


def _binomial(y: Any, n: Any, theta: Any) -> Sequence[Any]:
    return log_choose(n, y), times_log(y, theta), times_log(n - y, 1 - theta)


def _ways(y: Any, phi: Any) -> Any:
    return lgamma(y + phi) - lgamma(phi) - lgamma(y + 1)


def _negative_binomial(y: Any, mu: Any, log_mu: Any, phi: Any) -> Sequence[Any]:
    return _ways(y, phi), y * log_mu, -phi * xp.log1p(mu / phi) - y * log(mu + phi)


def _log_negative_binomial(y: Any, eta: Any, phi: Any) -> Sequence[Any]:
    return _ways(y, phi), y * eta, -(y + phi) * log1p_exp(eta - log(phi)) - y * log(phi)


def _beta(y: Any, a: Any, b: Any) -> Sequence[Any]:
    return -lgamma(a), -lgamma(b), lgamma(a + b), times_log(a - 1, y), times_log(b - 1, 1 - y)


def _gamma(y: Any, a: Any, b: Any) -> Sequence[Any]:
    return -lgamma(a), a * log(b), times_log(a - 1, y), -b * y


def _inv_gamma(y: Any, a: Any, b: Any) -> Sequence[Any]:
    return -lgamma(a), a * log(b), -(a + 1) * log(y), -b / y


def _exp_mod_normal(y: Any, mu: Any, sigma: Any, rate: Any) -> Sequence[Any]:
    tail = np.log(2) + xp.log_ndtr((y - mu) / sigma - rate * sigma)
    return -np.log(2), log(rate), rate * (mu + rate * sigma**2 / 2 - y) + tail


def _located(standard: Function, constant: float = 0.0, more: str = "") -> Family:
    return Family(
        f"real real positive {more}",
        lambda y, mu, sigma, *rest: (
            constant,
            -log(sigma),
            standard((y - mu) * (1 / sigma), *rest),
        ),
    )


def _at_most(y: Any, n: Any, *rest: Any) -> Any:
    return y <= n


def _is_positive(y: Any, *rest: Any) -> Any:
    """The log of a parameter stays exact where the parameter itself rounds to zero."""
    return log(y) > -np.inf


CONTINUOUS = {
    "beta": Family("unit positive positive", _beta),
    "beta_proportion": Family(
        "unit proportion positive", lambda y, m, k: _beta(y, m * k, (1 - m) * k)
    ),
    "cauchy": _located(lambda z: -xp.log1p(z**2), -np.log(np.pi)),
    "chi_square": Family("nonnegative positive", lambda y, nu: _gamma(y, nu / 2, 0.5)),
    "double_exponential": _located(lambda z: -abs(z), -np.log(2)),
    "exp_mod_normal": Family("real real positive positive", _exp_mod_normal),
    "exponential": Family("nonnegative positive", lambda y, b: (log(b), -b * y)),
    "frechet": Family(
        "positive positive positive",
        lambda y, a, s: (log(a), a * log(s), -(a + 1) * log(y), -((s / y) ** a)),
    ),
    "gamma": Family("real positive positive", _gamma, _is_positive),
    "gumbel": _located(lambda z: -z - exp(-z)),
    "inv_chi_square": Family(
        "real positive", lambda y, nu: _inv_gamma(y, nu / 2, 0.5), support=_is_positive
    ),
    "inv_gamma": Family("real positive positive", _inv_gamma, support=_is_positive),
    "logistic": _located(lambda z: -z - 2 * log1p_exp(-z)),
    "loglogistic": Family(
        "positive positive positive",
        lambda y, a, b: (log(b / a), (b - 1) * log(y / a), -2 * log1p_exp(b * log(y / a))),
    ),
    "lognormal": Family(
        "nonnegative real positive",
        lambda y, mu, s: (-LOG_ROOT_TWO_PI, -log(s), -log(y), -0.5 * ((log(y) - mu) / s) ** 2),
        support=_is_positive,
    ),
    "normal": _located(lambda z: -0.5 * z**2, -LOG_ROOT_TWO_PI),
    "pareto": Family(
        "real positive positive",
        lambda y, low, a: (log(a), a * log(low), -(a + 1) * log(y)),
        support=lambda y, low, a: y >= low,
    ),
    "pareto_type_2": Family(
        "real real positive positive",
        lambda y, mu, s, a: (log(a), -log(s), -(a + 1) * xp.log1p((y - mu) / s)),
        lambda y, mu, s, a: y >= mu,
    ),
    "rayleigh": Family(
        "positive positive", lambda y, s: (log(y), -2 * log(s), -0.5 * (y / s) ** 2)
    ),
    "scaled_inv_chi_square": Family(
        "real positive positive",
        lambda y, nu, s: _inv_gamma(y, nu / 2, nu * s**2 / 2),
        support=_is_positive,
    ),
    "skew_double_exponential": Family(
        "real real positive unit",
        lambda y, mu, s, tau: (
            *(np.log(2), -log(s), log(tau * (1 - tau))),
            -2 * xp.where(y < mu, 1 - tau, tau) * abs(y - mu) / s,
        ),
    ),
    "skew_normal": _located(
        lambda z, alpha: np.log(2) + xp.log_ndtr(alpha * z) - 0.5 * z**2, -LOG_ROOT_TWO_PI, "real"
    ),
    "std_normal": Family("real", lambda y: (-LOG_ROOT_TWO_PI, -0.5 * y**2)),
    "student_t": Family("real positive real positive", _student_t),
    "uniform": Family(
        "real real real",
        lambda y, a, b: (-log(b - a),),
        lambda y, a, b: a < b,
        lambda y, a, b: (a <= y) & (y <= b),
    ),
    "von_mises": Family(
        "real real nonnegative",
        lambda y, mu, k: (-2 * LOG_ROOT_TWO_PI, -log(xp.i0e(k)) - k, k * xp.cos(y - mu)),
    ),
    "weibull": Family(
        "real positive positive",
        lambda y, a, s: (log(a), -a * log(s), times_log(a - 1, y), -((y / s) ** a)),
        support=lambda y, a, s: y >= 0,
    ),
}
DISCRETE = {
    "bernoulli": Family("unit unit", _bernoulli),
    "bernoulli_logit": Family("unit real", lambda y, alpha: (log_inv_logit((2 * y - 1) * alpha),)),
    "beta_binomial": Family(
        "real nonnegative positive positive",
        lambda y, n, a, b: (log_choose(n, y), log_beta(y + a, n - y + b), -log_beta(a, b)),
        support=lambda y, n, a, b: (y >= 0) & (y <= n),
    ),
    "binomial": Family("nonnegative nonnegative unit", _binomial, _at_most),
    "binomial_logit": Family(
        "nonnegative nonnegative real",
        lambda y, n, alpha: (log_choose(n, y), y * alpha, -n * log1p_exp(alpha)),
        _at_most,
    ),
    "neg_binomial": Family(
        "nonnegative positive positive", lambda y, a, b: _negative_binomial(y, a / b, log(a / b), a)
    ),
    "neg_binomial_2": Family(
        "nonnegative positive positive", lambda y, mu, phi: _negative_binomial(y, mu, log(mu), phi)
    ),
    "neg_binomial_2_log": Family("nonnegative real positive", _log_negative_binomial),
    "poisson": Family(
        "nonnegative nonnegative", lambda y, rate: (-lgamma(y + 1), times_log(y, rate), -rate)
    ),
    "poisson_log": Family("nonnegative real", lambda y, a: (-lgamma(y + 1), y * a, -exp(a))),
}
FAMILIES = CONTINUOUS | DISCRETE


def is_met(condition: Any) -> bool:
    """Whether the data alone meet it."""
    return isinstance(condition, np.ndarray | np.bool_) and bool(condition.all())


def restricted(value: Any, conditions: Sequence[Any]) -> Any:
    """Minus infinity where a condition fails. Those that the data meet cost nothing."""
    for holds in conditions:
        if not is_met(holds):
            value = xp.where(holds, value, -np.inf)
    return value


def total(summands: Sequence[Any], is_normalised: bool) -> Any:
    """Small summands are added first, and constants before anything that varies."""
    constants = [x for x in summands if isinstance(x, float | np.ndarray)]
    varying = sorted((x for x in summands if not isinstance(x, float | np.ndarray)), key=np.size)
    kept = [sum(constants)] if constants and is_normalised else []
    first, *rest = sorted([*kept, *varying], key=np.size) or [0.0]
    return sum(rest, first)


def conditions(name: str, *arrays: Any, checks_nan: bool = True) -> list[Any]:
    """What Stan requires of the arguments."""
    family = FAMILIES[name]
    pairs = zip(family.domains.split(), arrays, strict=True)
    found = [DOMAINS[domain](x) for domain, x in pairs if checks_nan or domain != "real"]
    return [*found, family.relation(*arrays)] if family.relation else found


def log_density(name: str, is_normalised: bool, y: Any, *parameters: Any) -> Any:
    family, shape = FAMILIES[name], np.broadcast_shapes(y.shape, *(x.shape for x in parameters))
    # A NaN among the arguments shows in the result by itself.
    needed = conditions(name, y, *parameters, checks_nan=False)
    if family.support:
        needed.append(family.support(y, *parameters))
        if not is_met(needed[-1]):
            # In a mixture the slope must be zero there, and the formula's may be NaN.
            y = xp.where(needed[-1], y, float(name in CONTINUOUS))
    value = total(family.summands(y, *parameters), is_normalised)
    return xp.broadcast_to(restricted(value, needed), shape)
