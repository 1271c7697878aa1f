"""JAX forms of the functions in PyMC's densities for which PyTensor has none, or a poor one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special
from pymc.distributions.dist_math import SplineWrapper
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify


class JaxCall(Op):
    """A function of one array, in a PyTensor graph that only JAX runs."""

    def __init__(self, function: Callable[[Array], Array], longer_by: int = 0) -> None:
        """The result has the argument's shape, with a last axis that is `longer_by` more."""
        self.function, self._longer_by = function, longer_by

    def make_node(self, *inputs: Any) -> Apply:
        (x,) = inputs
        shape = list(x.type.shape)
        if self._longer_by and shape[-1] is not None:
            shape[-1] += self._longer_by
        return Apply(self, [x], [pt.tensor(dtype="float64", shape=tuple(shape))])

    def do_constant_folding(self, *_: Any) -> bool:
        return False

    def perform(self, *_: Any) -> None:
        raise NotImplementedError


def _log1mexp(x: Array) -> Array:
    """log(1 - exp(x)). PyTensor's has a gradient of NaN where exp(x) rounds to 1."""
    is_far = x < -np.log(2)
    far, near = jnp.where(is_far, x, -1.0), jnp.where(is_far, -1.0, x)
    return jnp.where(is_far, jnp.log1p(-jnp.exp(far)), jnp.log(-jnp.expm1(near)))


@jax.custom_jvp
def _betainc(a: Array, b: Array, x: Array) -> Array:
    """JAX's has no derivative in a or b. Central differences give those to about nine digits."""
    return special.betainc(a, b, x)


@partial(_betainc.defjvp, symbolic_zeros=True)
def _betainc_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (a, b, x), (da, db, dx) = primals, tangents
    value = _betainc(a, b, x)
    change = jnp.zeros_like(value)
    if not isinstance(da, SymbolicZero):
        change += da * _slope(lambda a: _betainc(a, b, x), a)
    if not isinstance(db, SymbolicZero):
        change += db * _slope(lambda b: _betainc(a, b, x), b)
    if not isinstance(dx, SymbolicZero):
        change += jax.jvp(partial(special.betainc, a, b), (x,), (dx,))[1]
    return value, change


def _slope(function: Callable[[Array], Array], at: Array) -> Array:
    step = 1e-5 * jnp.minimum(at, jnp.sqrt(at))
    return (function(at + step) - function(at - step)) / (2 * step)


@jax_funcify.register(SplineWrapper)
def _interpolate(op: Any, **_: Any) -> Callable[..., Any]:
    knots, heights = op.spline.get_knots(), op.spline.get_coeffs()
    if len(knots) != len(heights) or op.spline.ext != 1:
        raise NotImplementedError("only the linear spline of `pm.Interpolated` has one")
    return lambda x: jnp.interp(x, knots, heights, left=0.0, right=0.0)


@jax_funcify.register(ps.BetaInc)
def _incomplete_beta(op: Any, **_: Any) -> Callable[..., Any]:
    return lambda *given: _betainc(*(jnp.asarray(x, float) for x in given))


# PyTensor hashes a function, which NumPyro's transforms do not allow, but their methods do.
jax_funcify.register(JaxCall, lambda op, **_: op.function.__call__)
jax_funcify.register(ps.Log1mexp, lambda op, **_: _log1mexp)
