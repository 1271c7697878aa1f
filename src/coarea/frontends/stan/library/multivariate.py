"""Log densities that take vectors or matrices, as summands and conditions."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from coarea.frontends.stan.library.containers import log_softmax, log_sum_exp
from coarea.frontends.stan.library.matrices import cholesky, diagonal, solve_lower
from coarea.frontends.stan.library.scalars import log1m_exp, log_beta, log_inv_logit, times_log
from coarea.frontends.stan.library.univariate import LOG_ROOT_TWO_PI
from coarea.frontends.stan.values import Function, StanError, by_lane, padded, spread, take, xp

log, lgamma = xp.log, xp.gammaln
Density = tuple[Sequence[Any], Sequence[Any]]


def is_simplex(x: Any) -> Any:
    return (x >= 0).all(axis=-1) & (abs(x.sum(axis=-1) - 1) <= 1e-8)


def _vectors(*arrays: Any) -> list[Any]:
    """As (lanes, vectors, length), whether or not each is an array of vectors."""
    counts = {x.shape[1] for x in arrays if x.ndim == 3}
    if len({x.shape[-1] for x in arrays}) > 1 or len(counts) > 1:
        sizes = " and ".join(str(list(x.shape[1:])) for x in arrays)
        raise StanError(f"the sizes {sizes} do not match.")
    return [x if x.ndim == 3 else x[:, None] for x in arrays]


def _half_log_det(factor: Any) -> Any:
    return log(diagonal(factor)).sum(axis=1)


def _is_regular(factor: Any) -> Any:
    return (log(diagonal(factor)) > -np.inf).all(axis=1)


def _is_factor(x: Any) -> Any:
    return _is_regular(x) & (xp.triu(x, 1) == 0).all(axis=(1, 2))


def _whitened(y: Any, mu: Any, factor: Any) -> Any:
    y, mu, _ = _vectors(y, mu, factor[:, 0])
    return (solve_lower(factor, xp.swapaxes(y - mu, 1, 2)) ** 2).sum(axis=1)


def _normal(y: Any, mu: Any, factor: Any, is_given: bool = True) -> Density:
    constant = -y.shape[-1] * LOG_ROOT_TWO_PI
    summands = constant, -_half_log_det(factor)[:, None], -0.5 * _whitened(y, mu, factor)
    if is_given and y.ndim == mu.ndim == 2:  # Stan checks the factor only for arrays of vectors.
        return summands, ()
    return summands, [(_is_factor if is_given else _is_regular)(factor)[:, None]]


def _normal_precision(y: Any, mu: Any, precision: Any) -> Density:
    y, mu = _vectors(y, mu)
    squares = (((y - mu) @ precision) * (y - mu)).sum(axis=2)
    factor = cholesky(precision)
    summands = -y.shape[-1] * LOG_ROOT_TWO_PI, _half_log_det(factor)[:, None], -0.5 * squares
    return summands, [_is_regular(factor)[:, None]]


def _student_t(y: Any, nu: Any, mu: Any, factor: Any) -> Density:
    k, nu = y.shape[-1], 1.0 * nu[:, None]
    constant = lgamma((nu + k) / 2) - lgamma(nu / 2) - k / 2 * log(nu)
    kernel = -(nu + k) / 2 * xp.log1p(_whitened(y, mu, factor) / nu)
    summands = constant, -k / 2 * np.log(np.pi), -_half_log_det(factor)[:, None], kernel
    return summands, [nu > 0, _is_factor(factor)[:, None]]


def _dirichlet(theta: Any, alpha: Any) -> Density:
    theta, alpha = _vectors(theta, alpha)
    constant = lgamma(alpha.sum(axis=2)) - lgamma(alpha).sum(axis=2)
    kernel = times_log(alpha - 1, theta).sum(axis=2)
    return (constant, kernel), [is_simplex(theta), (alpha > 0).all(axis=2)]


def _chosen(y: Any, table: Any, count: int | None = None) -> Any:
    """The y-th entry of the last axis. `table` is (lanes, n), or (lanes, len(y), n)."""
    count = count or table.shape[-1]
    if not isinstance(y, np.ndarray):
        table = table if table.ndim > y.ndim else table[:, None]
        return xp.where(y[..., None] - 1 == np.arange(table.shape[-1]), table, 0.0).sum(axis=-1)
    if ((y < 1) | (y > count)).any():
        wrong = y[(y < 1) | (y > count)][0]
        raise StanError(f"the outcome {wrong} is out of range: it must be between 1 and {count}.")
    starts = np.arange(table.size, step=table.shape[-1]).reshape(table.shape[:-1])
    return take(
        table, padded(starts, max(y.ndim, starts.ndim)) + padded(y - 1, max(y.ndim, starts.ndim))
    )


def _categorical(y: Any, theta: Any) -> Density:
    return (log(_chosen(y, theta)),), [padded(is_simplex(theta), y.ndim)]


def _ordered(probit: bool, y: Any, eta: Any, cuts: Any) -> Density:
    rank = max(y.ndim, eta.ndim, cuts.ndim - 1)
    y, eta, last = padded(y, rank), padded(eta, rank), cuts.shape[-1] + 1
    # The repeated ends stand in for infinite cut points, whose slopes would be NaN.
    lower = eta - _chosen(y, xp.concatenate([cuts[..., :1] - 1, cuts], axis=-1))
    upper = eta - _chosen(y, xp.concatenate([cuts, cuts[..., -1:] + 1], axis=-1))
    if probit:
        first, final = xp.log_ndtr(-upper), xp.log_ndtr(lower)
        near, far = (
            xp.log_ndtr(xp.where(upper > 0, -x, z)) for x, z in ((upper, lower), (lower, upper))
        )
        middle = near + log1m_exp(far - near)
    else:
        first, final = log_inv_logit(-upper), log_inv_logit(lower)
        middle = first + final + log1m_exp(upper - lower)
    value = xp.where(y == 1, first, xp.where(y == last, final, middle))
    return (value,), [padded((xp.diff(cuts) > 0).all(axis=-1), rank)]


def _multinomial(y: Any, kernel: Any, *conditions: Any) -> Density:
    ways = lgamma(y.sum(axis=1) + 1.0) - lgamma(y + 1.0).sum(axis=1)
    return (ways, kernel.sum(axis=1)), [(y >= 0).all(axis=1), *conditions]


def _dirichlet_multinomial(y: Any, alpha: Any) -> Density:
    size = alpha.sum(axis=1, keepdims=True)
    shared = (lgamma(size) - lgamma(size + y.sum(axis=1, keepdims=True))) / y.shape[1]
    return _multinomial(y, lgamma(y + alpha) - lgamma(alpha) + shared, (alpha > 0).all(axis=1))


def _lkj(factor: Any, eta: Any, is_factor: bool) -> Density:
    rest = np.arange(factor.shape[1] - 1, 0, -1.0)
    shape = eta[:, None] + (rest - 1) / 2
    log_volume = (rest * ((2 * shape - 1) * np.log(2) + log_beta(shape, shape))).sum(axis=1)
    powers = 2 * eta[:, None] - 2 + is_factor * (rest - 1)
    conditions = [eta > 0, _is_factor(factor)]
    if not is_factor:
        conditions.append((abs((factor**2).sum(axis=2) - 1) <= 1e-8).all(axis=1))
    return (-log_volume, (powers * log(diagonal(factor)[:, 1:])).sum(axis=1)), conditions


def _wishart(sign: int, is_factor: bool, w: Any, nu: Any, s: Any) -> Density:
    """The inverse Wishart for a negative sign."""
    k, nu = w.shape[1], 1.0 * nu
    w, s = (w, s) if is_factor else (cholesky(w), cholesky(s))
    log_gamma = lgamma(nu[:, None] / 2 - np.arange(k) / 2).sum(axis=1)
    summands = [
        -nu * k / 2 * np.log(2) - log_gamma - k * (k - 1) / 4 * np.log(np.pi),
        -sign * nu * _half_log_det(s),
        (sign * nu - k - 1) * _half_log_det(w),
        -0.5 * ((solve_lower(s, w) if sign > 0 else solve_lower(w, s)) ** 2).sum(axis=(1, 2)),
    ]
    if is_factor:
        summands += [k * np.log(2), (np.arange(k, 0, -1) * log(diagonal(w))).sum(axis=1)]
    return summands, [nu > k - 1, _is_factor(w), _is_factor(s)]


def hmm_marginal(log_omegas: Any, transitions: Any, start: Any) -> Any:
    def forward(log_omegas: Any, transitions: Any, start: Any) -> Any:
        def step(logs: Any, emitted: Any) -> tuple[Any, None]:
            top = jax.lax.stop_gradient(logs.max())
            return log(xp.exp(logs - top) @ transitions) + top + emitted, None

        logs, _ = jax.lax.scan(step, log(start) + log_omegas[:, 0], log_omegas.T[1:])
        return log_sum_exp(logs, 0)

    is_valid = is_simplex(start) & is_simplex(transitions).all(axis=1)
    value = by_lane(forward)(log_omegas, transitions, start)
    return xp.where(is_valid, spread(value, max(len(value), len(is_valid))), -np.inf)


FAMILIES: dict[str, Function] = {
    "categorical": _categorical,
    "categorical_logit": lambda y, beta: ((_chosen(y, log_softmax(beta)),), ()),
    "dirichlet": _dirichlet,
    "dirichlet_multinomial": _dirichlet_multinomial,
    "inv_wishart": lambda *x: _wishart(-1, False, *x),
    "inv_wishart_cholesky": lambda *x: _wishart(-1, True, *x),
    "lkj_corr": lambda y, eta: _lkj(cholesky(y), eta, False),
    "lkj_corr_cholesky": lambda y, eta: _lkj(y, eta, True),
    "multi_normal": lambda y, mu, sigma: _normal(y, mu, cholesky(sigma), is_given=False),
    "multi_normal_cholesky": _normal,
    "multi_normal_prec": _normal_precision,
    "multi_student_t": lambda y, nu, mu, sigma: _student_t(y, nu, mu, cholesky(sigma)),
    "multi_student_t_cholesky": _student_t,
    "multinomial": lambda y, theta: _multinomial(y, times_log(y, theta), is_simplex(theta)),
    "multinomial_logit": lambda y, gamma: _multinomial(y, y * log_softmax(gamma)),
    "ordered_logistic": lambda *x: _ordered(False, *x),
    "ordered_probit": lambda *x: _ordered(True, *x),
    "wishart": lambda *x: _wishart(1, False, *x),
    "wishart_cholesky": lambda *x: _wishart(1, True, *x),
}
