"""Compile JAX functions for one CPU core, once for each structure of their arguments."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

# Chains occupy the cores, so one program must not spread over them.
_ONE_CORE = {"xla_cpu_multi_thread_eigen": False}
_ONE_KERNEL: dict[str, Any] = {
    **_ONE_CORE,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
    # Where this option exists, a scatter can join the kernel only with it off.
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}),
}
_NEEDS_RUNTIME = re.compile(r"\.(custom_call|sort|fft|convolution|top_k)\b")
# From this many multiplications on, a library's matrix product repays leaving the kernel.
_LARGE_PRODUCT = 100_000
_BATCH_BYTES = 2**19


def compiled(function: Callable[..., Any], *arguments: Any, hot: bool = True) -> Callable[..., Any]:
    """The executable of `function` for arguments like these.

    A function that is not `hot` runs so briefly that optimising it would cost more than it saves.
    """
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple(jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x)) for x in leaves)
    return _compile(function, structure, types, hot)


def on_cpu(tree: Any) -> Any:
    """Move arrays to where executables run, so that a call does not copy them again."""
    return jax.device_put(tree, jax.devices("cpu")[0])


class Rowwise:
    """`function(context, row)` applied to each row of a matrix, with one executable."""

    def __init__(self, function: Callable[..., Any], context: Any, width: int, cost: int, batch: int = 64) -> None:
        """`cost` is about how many numbers one row's result holds."""
        self._context = on_cpu(context)
        self._batch = int(np.clip(_BATCH_BYTES // (8 * max(cost, 1)), 1, batch))
        rows = np.zeros((self._batch, width))
        self._executable = compiled(_mapped(function), self._context, rows, hot=False)

    def __call__(self, rows: np.ndarray) -> Any:
        count = len(rows)
        padded = np.concatenate([rows, rows[np.zeros(-count % self._batch, int)]])
        batches = [
            self._executable(self._context, padded[start : start + self._batch])
            for start in range(0, count, self._batch)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)


@lru_cache
def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, rows: jax.lax.map(lambda row: function(context, row), rows)


@lru_cache(maxsize=128)
def _compile(
    function: Callable[..., Any], structure: Any, types: tuple[Any, ...], hot: bool
) -> Callable[..., Any]:
    """Emit the whole program as one kernel where XLA can.

    XLA otherwise dispatches each operation on its own, which takes longer than the arithmetic
    of a small model. The tag is the one XLA puts on loops that it finds small enough itself.
    """
    arguments = jax.tree.unflatten(structure, types)
    effort = {} if hot else {"xla_backend_optimization_level": 1}
    inner = jax.jit(lambda *arguments: function(*arguments))

    def one_kernel(*arguments: Any) -> Any:
        (first, *rest), outputs = jax.tree.flatten(inner(*arguments))
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(outputs, [first, *rest])

    with jax.default_device(jax.devices("cpu")[0]):
        traced = jax.jit(one_kernel).trace(*arguments)
        if not any(map(_is_large_product, _equations(traced.jaxpr.jaxpr))):
            lowered = traced.lower()
            if not _NEEDS_RUNTIME.search(lowered.as_text()):
                try:
                    return lowered.compile(_ONE_KERNEL | effort)
                except jax.errors.JaxRuntimeError:
                    pass  # This XLA cannot put some operation in a kernel.
        return inner.lower(*arguments).compile(_ONE_CORE | effort)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)


def _is_large_product(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    (contracted, _), _ = equation.params["dimension_numbers"]
    left: Any = equation.invars[0].aval
    result: Any = equation.outvars[0].aval
    is_matrix = sum(length > 1 for length in result.shape) > 1
    return is_matrix and result.size * prod(left.shape[i] for i in contracted) >= _LARGE_PRODUCT
