"""Ordinary differential equations, by adaptive steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from coarea.frontends.stan.values import Function, Value, apply, by_lane

_STIFF = ("bdf", "adams")
SOLVERS = frozenset(
    {f"ode_{method}{suffix}" for method in ("rk45", "ckrk", *_STIFF) for suffix in ("", "_tol")}
    | {"integrate_ode", "integrate_ode_rk45", "integrate_ode_bdf", "integrate_ode_adams"}
)
_MAX_STEPS = 100_000
# Dormand and Prince (1980). The last row gives the solution, and `_ERROR` its distance from the
# one of order 4.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_SUBSTEPS = (2, 3, 4, 5, 6, 7, 8)

Slope = Callable[[Array, Array], Array]


def solve(name: str, function: Callable[..., Value], values: list[Value]) -> Value:
    """`values` are the solver's arguments after the function."""
    is_stiff, is_old = any(method in name for method in _STIFF), name.startswith("integrate")
    start, extra = [x.real() for x in values[:3]], values[3:]
    controls, extra = (extra[3:], extra[:3]) if is_old else (extra[:3], extra[3:])
    if not is_old and not name.endswith("_tol"):
        controls, extra = [], values[3:]
    default = 1e-10 if is_stiff else 1e-6
    given = [float(x.known("a tolerance")[0]) for x in controls]
    relative, absolute, limit = given or (default, default, _MAX_STEPS)
    stepper = (_extrapolate, len(_SUBSTEPS)) if is_stiff else (_dormand_prince, 5)
    state_axes = start[0].axes

    def solution(*arrays: Any) -> Array:
        is_free = [isinstance(x, jax.Array) for x in arrays]

        def of_free(*free: Array) -> Array:
            remaining = iter(free)
            state, time, times, *rest = (
                next(remaining) if flag else x for x, flag in zip(arrays, is_free, strict=True)
            )
            passed = [Value(x[None], like.axes) for x, like in zip(rest, extra, strict=True)]

            def slope(t: Array, y: Array) -> Array:
                result = function(Value(t[None]), Value(y[None], state_axes), *passed)
                return jnp.asarray(result.array[0], float)

            return _integrate(slope, *stepper, (relative, absolute, limit), state, time, times)

        free = [x for x, flag in zip(arrays, is_free, strict=True) if flag]
        return _forward_differentiated(of_free)(*free) if free else of_free()

    arguments = [*start, *extra]
    return apply(
        by_lane(lambda *arrays: solution(*map(_kept, arrays))), "a" + state_axes, *arguments
    )


def _kept(array: Any) -> Any:
    """Indexing one lane of NumPy's gives a scalar, which is not an array."""
    return array if isinstance(array, jax.Array) else np.asarray(array)


def _forward_differentiated(function: Function) -> Function:
    """A loop of unknown length has no reverse mode, but a product with its Jacobian does."""
    wrapped = jax.custom_jvp(function)

    def with_jacobians(*inputs: Array) -> Any:
        reals = tuple(i for i, x in enumerate(inputs) if x.dtype.kind == "f")
        return jax.jacfwd(lambda *x: (function(*x),) * 2, reals, has_aux=True)(*inputs)

    @wrapped.defjvp
    def rule(inputs: Any, tangents: Any) -> Any:
        jacobians, result = _forward_differentiated(with_jacobians)(*inputs)
        tangents = [dx for x, dx in zip(inputs, tangents, strict=True) if x.dtype.kind == "f"]

        def along(_: Array, blocks: Any) -> Array:
            pairs = zip(blocks, tangents, strict=True)
            return sum(jnp.tensordot(block, dx, dx.ndim) for block, dx in pairs)  # type: ignore[return-value]

        return result, jax.tree.map(along, result, jacobians)

    return wrapped


def _integrate(
    slope: Slope, step: Function, order: int, controls: Any, state: Any, time: Any, times: Any
) -> Array:
    """The state at each of the times; NaN from where the steps run out."""
    relative, absolute, limit = controls
    slope = jax.jit(slope)

    def attempt(end: Array, carried: Any) -> Any:
        t, y, size, count, _ = carried
        is_last = t + size >= end
        h = jnp.where(is_last, end - t, size)
        new, error = step(slope, t, y, h)
        ratio = jnp.max(abs(error) / (absolute + relative * jnp.maximum(abs(y), abs(new))))
        ratio = jax.lax.stop_gradient(jnp.where(jnp.isnan(ratio), np.inf, ratio))
        is_good = ratio <= 1
        # The slopes in the parameters share these steps, so stay well within the tolerance.
        proposed = jax.lax.stop_gradient(h) * jnp.clip(0.7 * ratio ** (-1 / order), 0.1, 5.0)
        size = jnp.where(is_good & is_last, jnp.maximum(size, proposed), proposed)
        t, y = jnp.where(is_good, t + h, t), jnp.where(is_good, new, y)
        return t, y, size, count + 1, is_good & is_last

    def goes_on(carried: Any) -> Array:
        t, y, size, count, is_done = carried
        return ~is_done & (count < min(limit, _MAX_STEPS)) & (t + size > t) & ~jnp.isnan(y).any()

    def interval(carried: Any, end: Array) -> tuple[Any, Array]:
        _, y, size, _, is_done = jax.lax.while_loop(
            goes_on, partial(attempt, end), (*carried, 0, False)
        )
        y = jnp.where(is_done & (end >= carried[0]), y, np.nan)
        return (end, y, size), y

    first = jax.lax.stop_gradient(jnp.asarray(times[-1] - time)) / 100
    return jax.lax.scan(interval, (jnp.asarray(time), jnp.asarray(state), first), times)[1]


def _dormand_prince(slope: Slope, t: Array, y: Array, h: Array) -> tuple[Array, Array]:
    slopes = [slope(t, y)]
    for weights in _STAGES:
        new = y + h * sum(w * k for w, k in zip(weights, slopes, strict=True) if w)
        slopes.append(slope(t + h * sum(weights), new))
    return new, h * sum(w * k for w, k in zip(_ERROR, slopes, strict=True) if w)


def _extrapolate(slope: Slope, t: Array, y: Array, h: Array) -> tuple[Array, Array]:
    """Linearly implicit Euler steps of several sizes, extrapolated to size zero."""
    jacobian, counts = jax.jacfwd(slope, 1)(t, y), np.array(_SUBSTEPS)

    def euler(count: Array) -> Array:
        matrix = jnp.eye(len(y)) - h / count * jacobian
        inverse = h / count * (1 / matrix if len(y) == 1 else jnp.linalg.inv(matrix))

        def substep(i: Array, change: Array) -> Array:
            return change + inverse @ slope(t + h * (i + 1) / count, y + change)

        return jax.lax.fori_loop(0, count, substep, jnp.zeros_like(y))

    def at_zero(counts: np.ndarray) -> np.ndarray:
        return np.array([np.prod([n / (n - m) for m in counts if m != n]) for n in counts])

    changes = jax.lax.map(euler, counts)
    best = at_zero(counts)
    return y + best @ changes, (best - np.append(0, at_zero(counts[1:]))) @ changes
