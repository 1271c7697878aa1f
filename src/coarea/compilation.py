"""Compile JAX functions for one CPU core, once for each structure of their arguments."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from threading import Lock, Semaphore
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs
from threadpoolctl import ThreadpoolController

from coarea.errors import ModelError
from coarea.lapack import has_large_batch, in_small_batches

# Chains occupy the cores, so one program must not spread over them.
_ONE_CORE: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    # Level 3 takes up to twice as long to compile, and runs no faster.
    "xla_backend_optimization_level": 2,
}
_ONE_KERNEL = _ONE_CORE | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    # A sum rewritten as a tree is not vectorised.
    "xla_disable_hlo_passes": "small-while-loop-hoisting,tree_reduction_rewriter",
}
# From JAX 0.11 on, an update inside a kernel copies the whole array.
_UPDATES_IN_PLACE = jax.__version_info__ < (0, 11)
QUICK: dict[str, Any] = {"xla_backend_optimization_level": 2}
"""Options for `jax.jit` that shorten compiling on a CPU."""
if _UPDATES_IN_PLACE:
    QUICK["xla_cpu_use_fusion_emitters"] = False
    # With these off, a scatter becomes a loop, which a kernel can hold.
    _ONE_KERNEL["xla_cpu_use_fusion_emitters"] = False
BUFFER_SIZE = 2**17 if _UPDATES_IN_PLACE else 2**13
"""How many numbers a compiled loop can collect at no cost."""
_NEEDS_RUNTIME = re.compile(r"\.(custom_call|sort|fft|convolution|top_k)\b")
# From this many multiplications on, a library's matrix product repays leaving the kernel.
_LARGE_PRODUCT = 100_000
_BATCH_BYTES = 2**19
# Padding is skipped in groups of this many rows.
_GROUP = 4
_FIRST_PROCESS = os.getpid()
_SHIPPING, _BLAS, _WAITING = Lock(), Lock(), Lock()
_turns = WeakValueDictionary[Any, Semaphore]()
_blas_limits: list[Any] = []


class Executable:
    """The result is the last of those that `jitted` returns."""

    def __init__(self, jitted: Any, lowered: Any, types: Any, options: dict[str, Any]) -> None:
        self._jitted, self._types, self._options = jitted, types, options
        self._compiled = lowered.compile(options)
        self._portable: Portable | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)[-1]

    def portable(self) -> "Portable":
        with _SHIPPING:
            self._portable = self._portable or self._export()
        return self._portable

    def _export(self) -> "Portable":
        leaves, structure = jax.tree.flatten(self._types)
        flat = jax.jit(lambda *x: jax.tree.leaves(self._jitted(*jax.tree.unflatten(structure, x))))
        try:
            code = bytes(jax.export.export(flat, platforms=["cpu"])(*leaves).serialize())
        except (NotImplementedError, ValueError) as error:
            raise ModelError(
                "The model cannot be sent to another process: it calls back into Python, or into "
                f"a library of its own ({str(error).splitlines()[0]}). Leave `executor` out."
            ) from error
        results = jax.tree.map(lambda _: 0, self._jitted.eval_shape(*self._types))
        return Portable(code, tuple(self._options.items()), results)


@dataclass(frozen=True)
class Portable:
    """An executable that pickles. It is compiled anew where it arrives, for the processor there."""

    code: bytes
    options: tuple[tuple[str, Any], ...]
    results: Any
    """A pytree like them."""

    def __call__(self, *arguments: Any) -> Any:
        with _SHIPPING:
            executable = _load(self.code, self.options)
        leaves = executable(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.results), leaves)[-1]


@lru_cache(maxsize=32)
def _load(code: bytes, options: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    exported = jax.export.deserialize(bytearray(code))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals]
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(exported.call).lower(*types).compile(dict(options))


def compiled(function: Callable[..., Any], *arguments: Any) -> Executable:
    """The executable of `function` for arguments like these."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
    # A thread that wants what another is compiling waits for it.
    with _WAITING:
        turn = _turns.setdefault((function, structure, types), Semaphore())
    with turn:
        return _compile(function, structure, types)


def jit(function: Callable[..., Any], options: dict[str, Any] | None = None) -> Any:
    """`jax.jit` for the default device. The `options` apply only on a CPU."""
    if jax.default_backend() != "cpu":
        return jax.jit(function)
    return jax.jit(in_small_batches(jax.jit(function)), compiler_options=options)


def on_cpu(tree: Any) -> Any:
    """Move arrays to where executables run, so that a call does not copy them again."""
    return jax.device_put(tree, jax.devices("cpu")[0])


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_forked() -> bool:
    """Then JAX's threads are gone, and a call into it may never return."""
    return os.getpid() != _FIRST_PROCESS


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Idle BLAS threads spin, which takes the cores away from the chains."""
    # The limit is the process's, so the last thread to leave restores what the first one found.
    with _BLAS:
        _blas_limits.append(_thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _BLAS:
            _blas_limits.pop().restore_original_limits()


@lru_cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Rowwise:
    """`function(context, row)` applied to each row of a matrix, with one executable."""

    def __init__(
        self,
        function: Callable[..., Any],
        context: Any,
        width: int,
        cost: int,
        batch: int = 64,
        in_turn: bool = False,
        may_be_few: bool = False,
    ) -> None:
        """`cost` is about how many numbers one row's result holds.

        A long chain of tiny operations compiles and runs faster on rows `in_turn`. Where the rows
        `may_be_few`, the padding that fills their batch is skipped.
        """
        self._context = on_cpu(context)
        self._batch = int(np.clip(_BATCH_BYTES // (8 * max(cost, 1)), 1, batch))
        if may_be_few:
            self._batch -= self._batch % min(self._batch, _GROUP)
        mapped = _grouped(function) if may_be_few else _mapped(function, in_turn)
        self._executable = compiled(mapped, self._context, np.zeros((self._batch, width)), 0)

    def __call__(self, rows: np.ndarray) -> Any:
        count = len(rows)
        padded = np.concatenate([rows, rows[:1].repeat(-count % self._batch, 0)])
        batches = [
            self._executable(self._context, padded[start : start + self._batch], count - start)
            for start in range(0, count, self._batch)
        ]
        return jax.tree.map(lambda *x: np.concatenate([*map(np.asarray, x)])[:count], *batches)


@lru_cache
def _mapped(function: Callable[..., Any], in_turn: bool) -> Callable[..., Any]:
    if in_turn:
        return lambda context, rows, _: jax.lax.map(partial(function, context), rows)
    return lambda context, rows, _: jax.vmap(partial(function, context))(rows)


@lru_cache
def _grouped(function: Callable[..., Any]) -> Callable[..., Any]:
    def first_rows(context: Any, rows: jax.Array, count: jax.Array) -> Any:
        groups = rows.reshape(-1, min(len(rows), _GROUP), rows.shape[1])
        mapped = jax.jit(jax.vmap(partial(function, context)))
        zeros = jax.tree.map(jnp.zeros_like, mapped.eval_shape(groups[0]))
        is_needed = np.arange(0, len(rows), _GROUP) < count
        results = jax.lax.map(
            lambda x: jax.lax.cond(x[0], mapped, lambda _: zeros, x[1]), (is_needed, groups)
        )
        return jax.tree.map(lambda x: x.reshape(len(rows), *x.shape[2:]), results)

    return first_rows


@lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], structure: Any, types: tuple[Any, ...]) -> Executable:
    arguments = jax.tree.unflatten(structure, types)
    jitted = jax.jit(lambda *arguments: (function(*arguments),))
    with jax.default_device(jax.devices("cpu")[0]):
        traced = jitted.trace(*arguments)
        if has_large_batch(traced.jaxpr.jaxpr):
            jitted = jax.jit(in_small_batches(jitted))
            traced = jitted.trace(*arguments)
        if not any(map(_is_slow_in_kernel, equations(traced.jaxpr.jaxpr))):
            kernel = jax.jit(partial(_as_one_kernel, jitted))
            lowered = kernel.lower(*arguments)
            if not _NEEDS_RUNTIME.search(lowered.as_text()):
                # Other operations that cannot be in a kernel come to light only here.
                with suppress(jax.errors.JaxRuntimeError):
                    return Executable(kernel, lowered, arguments, _ONE_KERNEL)
        return Executable(jitted, traced.lower(), arguments, _ONE_CORE)


def _as_one_kernel(function: Callable[..., Any], *arguments: Any) -> tuple[jax.Array, Any]:
    """Have XLA emit the call as one kernel, by the tag that it gives to tiny loops itself.

    XLA otherwise dispatches each operation on its own, which takes several times as long as
    the arithmetic of a small model.
    """
    leaves, structure = jax.tree.flatten(arguments)

    @jax.jit
    def kernel(*inputs: jax.Array) -> tuple[jax.Array, Any]:
        # XLA aborts on a kernel that ignores an input, so this one reads them all.
        touched = sum(x.ravel()[0].astype(float) for x in inputs)
        remaining = iter(inputs)
        filled = [next(remaining) if x.size else np.zeros(x.shape, x.dtype) for x in leaves]
        return jnp.asarray(touched), function(*jax.tree.unflatten(structure, filled))[0]

    touched, result = kernel(*(x for x in leaves if x.size))
    return set_xla_metadata(touched, xla_cpu_small_call="true", inlineable="false"), result


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of nested programs too."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def _is_slow_in_kernel(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    inputs: list[Any] = [variable.aval for variable in equation.invars]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        is_matrix = sum(length > 1 for length in outputs[0].shape) > 1
        terms = prod(inputs[0].shape[axis] for axis in contracted)
        return is_matrix and outputs[0].size * terms >= _LARGE_PRODUCT
    if name == "dynamic_update_slice":
        copied = outputs[0].size
    elif name.startswith("scatter"):
        copied = outputs[0].size * prod(inputs[1].shape[:-1])
    elif name == "scan":
        length = equation.params["length"]
        copied = length * sum(x.size for x in outputs if x.shape[:1] == (length,))
    else:
        return False
    return not _UPDATES_IN_PLACE and copied > 4 * BUFFER_SIZE
