"""The calls whose result Stan itself may get wrong, so that it is no reference there."""

from typing import Any

import numpy as np

from coarea.frontends.stan.library import builtin, cumulative
from coarea.frontends.stan.values import Function, Value, apply, constant, elementwise, xp

FAR_TAIL = -16
"""Stan subtracts probabilities from 1, which leaves too few digits of one with a smaller log."""
_LINKS: dict[str, Function] = {"Phi": lambda x: -(x**2) / 2, "inv_logit": lambda x: -abs(x)}
_WITH_A_TAIL = ("exp_mod_normal", "ordered_probit", "skew_normal")


def _log_separations(matrix: Any) -> Any:
    """Eigenvalues that nearly repeat leave their vectors to rounding, as a far tail does."""
    eigenvalues = xp.linalg("eigvalsh", matrix)
    return xp.log(xp.diff(eigenvalues) / abs(eigenvalues).max(axis=1, keepdims=True))


def log_tails(name: str, values: list[Value]) -> Value | None:
    """The logs of the probabilities that a call computes; minus infinity where Stan is wrong."""
    if name in _LINKS:
        return elementwise(_LINKS[name], values[0].real())
    if name == "eigenvectors_sym" and not values[0].is_data:
        return apply(_log_separations, "r", *values)
    if not (match := builtin.SUFFIXED.fullmatch(name)):
        return None
    family, suffix = match.groups()
    if family == "ordered_probit" and values[0].axes and not values[1].axes:
        return constant(-np.inf)  # Stan reads only the first outcome.
    if "cdf" not in suffix:
        return builtin.log_density(family, values, True) if family in _WITH_A_TAIL else None
    logs = cumulative.log_tail(family, "lccdf" if suffix == "lccdf" else "lcdf", values)
    if suffix == "cdf":
        return elementwise(lambda x: xp.minimum(x, xp.log(-x)), logs)
    if suffix == "lccdf" and logs.axes:
        # Stan returns 0 for all the variates if one of them is below the support.
        return elementwise(lambda x: xp.where(x == 0, -np.inf, x), logs)
    return logs
