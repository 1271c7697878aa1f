"""Distribution functions, and truncation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coarea.frontends.stan.library import univariate
from coarea.frontends.stan.library.scalars import log1m_exp, log_diff_exp, log_inv_logit
from coarea.frontends.stan.library.univariate import DOMAINS, FAMILIES
from coarea.frontends.stan.values import Function, UnsupportedError, Value, elementwise, xp

log, exp = xp.log, xp.exp
DISCRETE = frozenset(univariate.DISCRETE)
_FRACTION_TERMS = 150


def _log_beta_cdf(a: Any, b: Any, x: Any) -> Any:
    """JAX's incomplete beta function has no slope in a or b, but its continued fraction does."""
    if isinstance(a, float | np.ndarray) and isinstance(b, float | np.ndarray):
        return log(xp.betainc(a, b, x))
    a, b, x = jnp.broadcast_arrays(a, b, x)
    is_inside = (x > 0) & (x < 1)
    ends, x = jnp.where(x <= 0, -np.inf, 0.0), jnp.where(is_inside, x, 0.5)
    is_direct = x < (a + 1) / (a + b + 2)
    a, b, x = (jnp.where(is_direct, *pair) for pair in ((a, b), (b, a), (x, 1 - x)))

    def deepen(tail: Any, m: Any) -> tuple[Any, None]:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        return 1 + odd / (1 + even / tail), None

    fraction, _ = jax.lax.scan(deepen, jnp.ones_like(x), np.arange(_FRACTION_TERMS)[::-1])
    small = a * log(x) + b * xp.log1p(-x) - xp.betaln(a, b) - log(a * fraction)
    return jnp.where(is_inside, jnp.where(is_direct, small, log1m_exp(small)), ends)


def inc_beta(*values: Value) -> Value:
    return elementwise(lambda *x: exp(_log_beta_cdf(*x)), *(x.real() for x in values))


def _student_t(z: Any, nu: Any) -> Any:
    # At the centre the slope below is 0 × ∞, so take the first term of the series there.
    is_central = abs(z) < 1e-5
    away = xp.where(is_central, 1.0, z)
    tail = _log_beta_cdf(nu / 2, 0.5, nu / (nu + away**2)) - np.log(2)
    height = exp(xp.gammaln((nu + 1) / 2) - xp.gammaln(nu / 2)) / xp.sqrt(np.pi * nu)
    central = log(0.5 + height * xp.where(is_central, z, 0.0))
    return xp.where(is_central, central, xp.where(z < 0, tail, log1m_exp(tail)))


def _laplace(z: Any) -> Any:
    return xp.where(z < 0, z - np.log(2), xp.log1p(-0.5 * exp(-xp.where(z < 0, 0.0, z))))


Tails = tuple[Function, Function]


def _symmetric(standard: Function) -> Tails:
    return lambda y, mu, s: standard((y - mu) / s), lambda y, mu, s: standard((mu - y) / s)


def _from_upper(upper: Function) -> Tails:
    return lambda *x: log1m_exp(upper(*x)), upper


def _gamma(shape_and_point: Function) -> Tails:
    return (
        lambda *x: log(xp.gammainc(*shape_and_point(*x))),
        lambda *x: log(xp.gammaincc(*shape_and_point(*x))),
    )


def _beta(shapes_and_point: Function) -> Tails:
    def upper(*arguments: Any) -> Any:
        a, b, x = shapes_and_point(*arguments)
        return _log_beta_cdf(b, a, 1 - x)

    return lambda *x: _log_beta_cdf(*shapes_and_point(*x)), upper


def _binomial(is_upper: bool, y: Any, n: Any, theta: Any) -> Any:
    tails = _beta(lambda y, n, theta: (xp.maximum(n - y, 1.0), y + 1, 1 - theta))
    return xp.where(y < n, tails[is_upper](y, n, theta), -np.inf if is_upper else 0.0)


def _uniform(is_upper: bool, y: Any, a: Any, b: Any) -> Any:
    """Stan gives the same result on both sides of the support."""
    is_inside = (a <= y) & (y <= b)
    share = xp.where(is_inside, (b - y if is_upper else y - a) / (b - a), 1.0)
    return xp.where(is_inside | is_upper, log(share), -np.inf)


_NORMAL = _symmetric(xp.log_ndtr)
# The logs of P(Y ≤ y) and of P(Y > y).
TAILS: dict[str, Tails] = {
    "bernoulli": _from_upper(lambda y, theta: xp.where(y < 1, log(theta), -np.inf)),
    "beta": _beta(lambda y, a, b: (a, b, y)),
    "binomial": (partial(_binomial, False), partial(_binomial, True)),
    "cauchy": _symmetric(lambda z: log(xp.arctan2(1.0, -z) / np.pi)),
    "chi_square": _gamma(lambda y, nu: (nu / 2, y / 2)),
    "double_exponential": _symmetric(_laplace),
    "exponential": _from_upper(lambda y, b: -b * y),
    "frechet": _from_upper(lambda y, a, s: -((s / y) ** a))[::-1],
    "gamma": _gamma(lambda y, a, b: (a, b * y)),
    "gumbel": _from_upper(lambda y, mu, s: -exp((mu - y) / s))[::-1],
    "inv_chi_square": _gamma(lambda y, nu: (nu / 2, 0.5 / y))[::-1],
    "inv_gamma": _gamma(lambda y, a, b: (a, b / y))[::-1],
    "logistic": _symmetric(log_inv_logit),
    "lognormal": (lambda y, *x: _NORMAL[0](log(y), *x), lambda y, *x: _NORMAL[1](log(y), *x)),
    "neg_binomial": _beta(lambda y, a, b: (a, y + 1, b / (1 + b))),
    "neg_binomial_2": _beta(lambda y, mu, phi: (phi, y + 1, phi / (mu + phi))),
    "normal": _NORMAL,
    "pareto": _from_upper(lambda y, low, a: a * log(xp.minimum(low / y, 1.0))),
    "pareto_type_2": _from_upper(lambda y, mu, s, a: -a * xp.log1p((y - mu) / s)),
    "poisson": _gamma(lambda y, rate: (y + 1, rate))[::-1],
    "rayleigh": _from_upper(lambda y, s: -0.5 * (y / s) ** 2),
    "std_normal": (xp.log_ndtr, lambda y: xp.log_ndtr(-y)),
    "student_t": (
        lambda y, nu, mu, s: _student_t((y - mu) / s, nu),
        lambda y, nu, mu, s: _student_t((mu - y) / s, nu),
    ),
    "uniform": (partial(_uniform, False), partial(_uniform, True)),
    "weibull": _from_upper(lambda y, a, s: -((y / s) ** a)),
}


# Unlike the densities, most of these reject a variate outside the support.
_VARIATES = {"beta": "unit", "frechet": "positive"} | dict.fromkeys(
    (
        *("chi_square", "exponential", "gamma", "inv_chi_square", "inv_gamma", "lognormal"),
        *("pareto", "pareto_type_2", "rayleigh", "weibull"),
    ),
    "nonnegative",
)


def conditions(family: str, y: Any, *parameters: Any, checks_nan: bool = True) -> list[Any]:
    """What Stan requires of the arguments."""
    domains = _VARIATES.get(family, "real"), *FAMILIES[family].domains.split()[1:]
    pairs = zip(domains, (y, *parameters), strict=True)
    found = [DOMAINS[domain](x) for domain, x in pairs if checks_nan or domain != "real"]
    relation = FAMILIES[family].relation if family in ("pareto_type_2", "uniform") else None
    return [*found, relation(y, *parameters)] if relation else found


def log_tail(family: str, suffix: str, values: list[Value]) -> Value:
    """`lcdf` or `lccdf`, element by element."""
    if family not in TAILS:
        raise UnsupportedError(f"the function '{family}_{suffix}'")
    is_upper, is_positive = suffix == "lccdf", family in _VARIATES and family != "pareto_type_2"

    def tail(y: Any, *parameters: Any) -> Any:
        # The formulas have no slope where there is no mass below.
        is_below = y < 0 if family in DISCRETE else y <= 0 if is_positive else False
        if isinstance(y, np.ndarray) and not np.any(is_below):
            value = TAILS[family][is_upper](y, *parameters)
        else:
            value = TAILS[family][is_upper](xp.where(is_below, 0.5, y), *parameters)
            value = xp.where(is_below, 0.0 if is_upper else -np.inf, value)
        for holds in conditions(family, y, *parameters, checks_nan=False):
            value = value if univariate.is_met(holds) else xp.where(holds, value, np.nan)
        return value

    return elementwise(tail, *(x.real() for x in values))


def log_mass(
    lower: Value | None, upper: Value | None, tail: Callable[[str, Value], Value], is_discrete: bool
) -> Value | None:
    """The log probability between the ends of a truncation; None if it has no ends."""
    below = lower and (elementwise(lambda x: x - 1, lower) if is_discrete else lower)
    if below and upper:
        return elementwise(log_diff_exp, tail("lcdf", upper), tail("lcdf", below))
    return tail("lccdf", below) if below else upper and tail("lcdf", upper)


def truncated(
    term: Value, mass: Value, y: Value, lower: Value | None, upper: Value | None
) -> Value:
    term = elementwise(lambda term, mass: term - mass, term, mass)
    for end, sign in ((lower, 1), (upper, -1)):
        if end:
            is_inside = elementwise(lambda y, end, sign=sign: sign * (y - end) >= 0, y, end)
            term = elementwise(lambda x, holds: univariate.restricted(x, [holds]), term, is_inside)
    return term
