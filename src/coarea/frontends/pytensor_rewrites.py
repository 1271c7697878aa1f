"""Rewrite a PyTensor graph so that JAX gives it the value and gradient that PyMC does."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue, local_check_parameter_to_ninf_switch
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import JAX
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from coarea.errors import ModelError

# Functions that a `switch` commonly keeps from where their derivatives are not finite.
_FRAGILE = (
    *(ps.Erf, ps.Erfc, ps.Erfcx, ps.GammaInc, ps.GammaIncC, ps.BetaInc),
    *(ps.Log1mexp, ps.Sqrt, ps.Pow),
)


def prepare_for_jax(graph: FunctionGraph) -> None:
    """Optimise the graph in place."""
    _resolve_checks(graph)
    in2out(_drop_bounds_of_sigmoid).rewrite(graph)
    JAX.excluding("fusion").optimizer.rewrite(graph)
    in2out(_drop_assertion).rewrite(graph)
    _shield_branches(graph)


def _resolve_checks(graph: FunctionGraph) -> None:
    _in_inner_graphs(_resolve_checks, graph)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    in2out(_drop_assertion).rewrite(graph)


def _in_inner_graphs(rewrite: Callable[[FunctionGraph], None], graph: FunctionGraph) -> None:
    """Apply a rewrite to copies of the bodies of loops and calls: the user's model shares them."""
    for node in graph.toposort():
        op: Any = node.op
        if not isinstance(node.op, Scan | OpFromGraph):
            continue
        rewrite(inner := op.fgraph.unfreeze())
        op = op.clone_with_inner_graph(inner)
        again = Apply(op, node.inputs, [x.clone() for x in node.outputs])
        graph.replace_all(list(zip(node.outputs, again.outputs, strict=True)))


def _shield_branches(graph: FunctionGraph) -> None:
    """Keep the derivative of the branch that a `switch` does not take out of the gradient.

    JAX multiplies it by 0, which is NaN where it overflows, as in a normal's far tail. So the
    branch gets its inputs through the same `switch`, which drops that NaN on its way back.
    """
    _in_inner_graphs(_shield_branches, graph)
    for node in graph.toposort():
        if not isinstance(_scalar_op(node.outputs[0]), ps.Switch) or node not in graph.apply_nodes:
            continue
        test, *branches = node.inputs
        if any(isinstance(x, pt.TensorConstant) and np.isneginf(x.data).all() for x in branches):
            continue  # Where there is no density, no gradient is needed.
        shielded = [
            _shielded(x, test, is_first) if _is_fragile(x) else x
            for x, is_first in zip(branches, (True, False), strict=True)
        ]
        if shielded != branches:
            graph.replace(node.out, node.out.type.filter_variable(node.op(test, *shielded)))


def _scalar_op(x: Any) -> Any:
    return x.owner.op.scalar_op if x.owner and isinstance(x.owner.op, Elemwise) else None


def _is_fragile(branch: Any) -> bool:
    cone = walk([branch], lambda x: x.owner.inputs if _scalar_op(x) else None)
    return any(isinstance(_scalar_op(x), _FRAGILE) for x in cone)


def _shielded(branch: Any, test: Any, is_first: bool) -> Any:
    """A copy of the elementwise operations that end in `branch`, with their inputs shielded."""

    @cache
    def copy(x: Any) -> Any:
        if isinstance(x, pt.TensorConstant) or not x.dtype.startswith("float"):
            return x
        if _scalar_op(x):
            return x.owner.op(*map(copy, x.owner.inputs))
        one = np.ones((), x.dtype)
        return pt.switch(test, x, one) if is_first else pt.switch(test, one, x)

    return copy(branch)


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
