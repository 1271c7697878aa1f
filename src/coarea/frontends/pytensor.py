"""Turn a PyTensor graph into a JAX function, or name the operation that has no JAX form."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pymc.distributions import multivariate
from pymc.logprob.utils import CheckParameterValue, local_check_parameter_to_ninf_switch
from pytensor.compile import SharedVariable
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.type import RandomType

from coarea.errors import ModelError


class Graph:
    """Named outputs of some inputs, with shared variables fixed at the values they have now."""

    def __init__(self, inputs: list[Any], outputs: Mapping[tuple[str, str], Any]) -> None:
        """An output's key is its role and its variable's name."""
        self._keys, fixed, self._numbers = list(outputs), dict[Any, Any](), {}
        for shared in ancestors(list(outputs.values())):
            if not isinstance(shared, SharedVariable) or isinstance(shared.type, RandomType):
                continue
            value = np.array(shared.get_value())
            # A constant that is a single number would become a part of the compiled program.
            is_number = value.ndim == 0 and value.dtype.kind == "f"
            fixed[shared] = shared.type() if is_number else pt.constant(value)
            if is_number:
                self._numbers[fixed[shared]] = value.reshape(1)
        results = clone_replace(list(outputs.values()), fixed, rebuild_strict=False)
        for (_, name), result in zip(outputs, results, strict=True):
            if any(isinstance(x.type, RandomType) for x in ancestors([result])):
                raise ModelError(
                    f"{name!r} depends on random numbers, as from a minibatch, a simulator or "
                    "`.dist()`. Exact sampling needs a fixed density of all the data."
                )
        self._graph = FunctionGraph([*inputs, *self._numbers], results, clone=True)
        self._function: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> dict[str, dict[str, Any]]:
        """The outputs, by role and then by name."""
        self._function = self._function or self._translate()
        numbers = [jnp.asarray(x)[0] for x in self._numbers.values()]
        results = self._function(*arguments, *numbers)
        grouped: dict[str, dict[str, Any]] = {}
        for (role, name), result in zip(self._keys, results, strict=True):
            grouped.setdefault(role, {})[name] = jnp.asarray(result)
        return grouped

    def _translate(self) -> Callable[..., Any]:
        in2out(local_check_parameter_to_ninf_switch).rewrite(self._graph)
        in2out(_drop_assertion).rewrite(self._graph)
        in2out(_drop_bounds_of_sigmoid).rewrite(self._graph)
        JAX.excluding("fusion").optimizer.rewrite(self._graph)
        in2out(_drop_assertion, _share_softplus).rewrite(self._graph)
        try:
            with jax.ensure_compile_time_eval():  # Masks and sizes must stay concrete.
                return jax_funcify(self._graph)
        except (NotImplementedError, ImportError, AttributeError) as error:
            raise next(self._refusals(), error) from error

    def _refusals(self) -> Iterator[ModelError]:
        for node in self._graph.toposort():
            try:
                jax_funcify(node.op, node=node)
            except (NotImplementedError, ImportError, AttributeError) as error:
                pairs = zip(self._keys, self._graph.outputs, strict=True)
                name = next(name for (_, name), x in pairs if set(node.outputs) & {*ancestors([x])})
                yield ModelError(
                    f"The operation {node.op}, in {name!r}, has no JAX form: {error}. Write it "
                    "with other operations, or register one with PyTensor's `jax_funcify`."
                )


@node_rewriter([CheckAndRaise])
def _drop_assertion(_: Any, node: Any) -> list[Any] | None:
    """Compiled code cannot raise. What PyMC checks of parameters has become -inf by now."""
    is_known_false = any(isinstance(x, pt.TensorConstant) and not x.data for x in node.inputs[1:])
    if is_known_false and not isinstance(node.op, CheckParameterValue):
        raise ModelError(f"An assertion in the PyMC model fails: {node.op.msg}")
    return [node.inputs[0]]


@node_rewriter([pt.le, pt.ge])
def _drop_bounds_of_sigmoid(_: Any, node: Any) -> list[Any] | None:
    """PyMC checks that a probability lies in [0, 1] even if it is given as a logit."""
    value, bound = node.inputs
    if not (value.owner and value.owner.op == pt.sigmoid):
        return None
    limit = pt.get_underlying_scalar_constant_value(bound, raise_not_constant=False)
    is_met = not isinstance(limit, pt.TensorVariable) and limit == (node.op == pt.le)
    return [pt.ones_like(value.owner.inputs[0] + bound, dtype=bool)] if is_met else None


@node_rewriter([pt.softplus])
def _share_softplus(_: Any, node: Any) -> list[Any]:
    """PyTensor's takes three exponentials. Here softplus(x) and softplus(-x) share one."""
    (x,) = node.inputs
    is_negated = x.owner is not None and x.owner.op == pt.neg
    inner = x.owner.inputs[0] if is_negated else x
    tail = pt.log1p(pt.exp(pt.switch(inner > 0, -inner, inner)))
    return [
        (pt.switch(inner > 0, *((0, x) if is_negated else (x, 0))) + tail).astype(node.out.dtype)
    ]


if hasattr(multivariate, "PosDefMatrix"):  # PyMC 5 does this in a module that alters XLA's flags.

    @jax_funcify.register(multivariate.PosDefMatrix)
    def _is_positive_definite(op: Any, **_: Any) -> Callable[..., Any]:
        return lambda matrix: jnp.isfinite(jnp.linalg.cholesky(matrix)).all(axis=(-2, -1))
