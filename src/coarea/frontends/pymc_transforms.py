"""PyMC's transforms, with values that are marked with their exact distances from their bounds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array
from pymc.logprob import transforms
from pytensor.graph.basic import Variable

from coarea.frontends.bijectors import HalfLine, Interval, shares
from coarea.frontends.pytensor_functions import JaxCall

type Bijector = Callable[[Array], Array]


def marking(variable: Any, transform: Any) -> Any:
    """The same transform, computed by one of `bijectors.py` if there is one for it."""
    bijector = _bijector(variable, transform)
    return transform if bijector is None else _Marking(transform, bijector)


def _bijector(variable: Any, transform: Any) -> Bijector | None:
    kind = type(transform)
    if kind is transforms.LogTransform:
        return HalfLine(0.0)
    if kind is transforms.LogOddsTransform:
        return Interval(0.0, 1.0)
    if kind is transforms.SimplexTransform:
        return _simplex
    if getattr(kind, "backward", None) is not transforms.IntervalTransform.backward:
        return None
    lower, upper = map(_number, transform.get_a_and_b(variable.owner.inputs)[:2])
    if lower is None or upper is None or (np.isinf(lower) and np.isinf(upper)):
        return None
    if np.isinf(lower) or np.isinf(upper):
        return HalfLine(lower) if np.isinf(upper) else HalfLine(upper, -1.0)
    return Interval(lower, upper)


def _number(bound: Any) -> float | None:
    value = pt.get_underlying_scalar_constant_value(
        pt.as_tensor_variable(bound), raise_not_constant=False
    )
    return None if isinstance(value, Variable) else float(value)


def _simplex(x: Array) -> Array:
    logits = jnp.concatenate([x, -x.sum(axis=-1, keepdims=True)], axis=-1)
    return shares(jax.nn.log_softmax(logits))


class _Marking(transforms.Transform):
    def __init__(self, transform: Any, bijector: Bijector) -> None:
        self._transform, self._op = transform, JaxCall(bijector, int(bijector is _simplex))
        self.name, self.ndim_supp = transform.name, transform.ndim_supp

    def forward(self, value: Any, *inputs: Any) -> Any:
        return self._transform.forward(value, *inputs)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self._op(value)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        if isinstance(bijector := self._op.function, Interval):  # It shares the value's logs.
            return JaxCall(lambda x: bijector.log_abs_det_jacobian(x, None))(value)
        if bijector is _simplex:  # PyMC's own overflows.
            simplex = self.backward(value)
            return pt.log(simplex.shape[-1]) + pt.log(simplex).sum(axis=-1)
        return self._transform.log_jac_det(value, *inputs)
