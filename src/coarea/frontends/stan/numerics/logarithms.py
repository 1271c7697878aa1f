"""Take the log of a parameter's distance to its bound from its coordinate, not from its value.

A sixth of Beta(0.03, 0.03) lies where p rounds to 1, so that `log(1 - p)` would be minus infinity.
With p = inv_logit(u), it is `-log1p_exp(u)`, wherever in the program it is taken.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from coarea.frontends.stan.library.scalars import log1m_exp
from coarea.frontends.stan.numerics.ranges import REARRANGING
from coarea.model.traced import Traced, trace

_MAX_DEPTH = 40
_ROUNDING = 4 * np.finfo(float).eps


def with_exact_logs(function: Traced, example: Any, what: str) -> Traced:
    """The same function in exact arithmetic. `example` and `what` are as for `trace`."""

    def rewritten(argument: Any) -> Any:
        results = _Run(function, jax.tree.leaves(argument)).results()
        return jax.tree.unflatten(jax.tree.structure(function.types), results)

    return trace(rewritten, example, what).select(lambda result: result)


class _Run:
    def __init__(self, function: Traced, arguments: list[Any]) -> None:
        self._jaxpr = jaxpr = function.code.jaxpr
        self._data = dict(zip(jaxpr.constvars, function.constants, strict=True))
        self._values = self._data | dict(zip(jaxpr.invars, arguments, strict=True))
        self._origins = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        self._logs: dict[tuple[Any, float, float], Any] = {}

    def results(self) -> list[Any]:
        for equation in self._jaxpr.eqns:
            name, exact = equation.primitive.name, None
            if name in ("log", "log1p"):
                exact = self._log(equation.invars[0], 0.0 if name == "log" else -1.0, 1.0, 0)
            operands = [self._read(x) for x in equation.invars]
            results = self._apply(equation, operands) if exact is None else [exact]
            self._values.update(zip(equation.outvars, results, strict=True))
        return [self._read(x) for x in self._jaxpr.outvars]

    def _read(self, variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else self._values[variable]

    def _apply(self, equation: JaxprEqn, operands: Sequence[Any]) -> Any:
        inputs: list[Any] = [Var(x.aval) for x in equation.invars]
        alone = self._jaxpr.replace(
            constvars=[],
            invars=inputs,
            eqns=[equation.replace(invars=inputs)],
            outvars=equation.outvars,
        )
        return jax.core.eval_jaxpr(alone, [], *operands)

    def _log(self, variable: Any, bound: float, side: float, depth: int) -> Any:
        """log(side × (variable - bound)); None if there is no better way than to subtract."""
        if isinstance(variable, Literal) or variable not in self._origins or depth > _MAX_DEPTH:
            return None
        if (key := (variable, bound, side)) not in self._logs:
            found = self._follow(self._origins[variable], bound, side, depth + 1)
            shape = variable.aval.shape
            self._logs[key] = found if found is None else jnp.broadcast_to(found, shape)
        return self._logs[key]

    def _follow(self, equation: JaxprEqn, bound: float, side: float, depth: int) -> Any:
        name = equation.primitive.name
        if name in ("exp", "logistic"):
            return _of_bijector(name, self._read(equation.invars[0]), bound, side)
        if affine := self._affine(equation):
            variable, slope, intercept = affine
            inner = self._log(variable, (bound - intercept) / slope, side * np.sign(slope), depth)
            return inner if inner is None or abs(slope) == 1 else inner + np.log(abs(slope))
        is_choice = name == "jit" and equation.params["name"] == "_where"
        if not (is_choice or name in REARRANGING):
            return None
        first, last = (1, None) if is_choice else (0, 1 if name == "gather" else None)
        moved = equation.invars[first:last]
        if any(getattr(x.aval, "dtype", None) != np.float64 for x in moved):
            return None
        logs = [self._log(x, bound, side, depth) for x in moved]
        unknown = [x for x, log in zip(moved, logs, strict=True) if log is None]
        # A pool of assorted elements is mostly read in part, so the logs of all would be wasted.
        is_assorted = not is_choice and any(self._datum(x) is None for x in unknown)
        if len(unknown) == len(moved) or is_assorted:
            return None
        operands = [self._read(x) for x in equation.invars]
        operands[first:last] = [
            _safe_log(side * (x - bound)) if log is None else log
            for x, log in zip(operands[first:last], logs, strict=True)
        ]
        return self._apply(equation, operands)[0]

    def _affine(self, equation: JaxprEqn) -> tuple[Any, float, float] | None:
        """The operand, slope and intercept, if the equation is so simple."""
        operands: list[Any] = equation.invars or [None]
        name, (x, *rest) = equation.primitive.name, operands
        if name == "neg" or (name == "convert_element_type" and x.aval.dtype == np.float64):
            return x, -1.0 if name == "neg" else 1.0, 0.0
        if name not in ("add", "sub", "mul", "div"):
            return None
        if (c := self._number(rest[0])) is not None:
            forms = {"add": (1.0, c), "sub": (1.0, -c), "mul": (c, 0.0), "div": (c and 1 / c, 0.0)}
        elif (c := self._number(x)) is not None:
            x, forms = rest[0], {"add": (1.0, c), "sub": (-1.0, c), "mul": (c, 0.0)}
        else:
            return None
        slope, intercept = forms.get(name, (0.0, 0.0))
        return (x, slope, intercept) if slope else None

    def _number(self, variable: Any) -> float | None:
        """The one finite number that all its elements are, if they are."""
        if (array := self._datum(variable)) is None or not array.size:
            return None
        first = float(array.flat[0])
        return first if np.isfinite(first) and (array == first).all() else None

    def _datum(self, variable: Any) -> np.ndarray | None:
        """The data that it is a copy of, if it is."""
        if isinstance(variable, Literal) or variable in self._data:
            return np.asarray(self._read(variable), float)
        origin = self._origins.get(variable)
        copies = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
        return self._datum(origin.invars[0]) if origin and origin.primitive.name in copies else None


def _of_bijector(name: str, u: Any, bound: float, side: float) -> Any:
    is_lower, is_upper = bound == 0 and side > 0, abs(bound - 1) <= _ROUNDING and side < 0
    if not (is_lower or is_upper):
        return None
    if name == "logistic":
        # Both sides share this part. `abs` and `minimum` would get the slope wrong at zero.
        shared = jnp.log1p(jnp.exp(jnp.where(u > 0, -u, u)))
        return (jnp.where(u > 0, 0.0, u) if is_lower else jnp.where(u > 0, -u, 0.0)) - shared
    if is_lower:
        return u
    return jnp.where(u < 0, log1m_exp(jnp.where(u < 0, u, -1.0)), _outside(u))


def _safe_log(x: Any) -> Any:
    """Elements that are dropped later may be zero, and must not make the gradient NaN."""
    return jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1.0)), _outside(x))


def _outside(distance: Any) -> Any:
    return jnp.where(distance == 0, -np.inf, np.nan)
