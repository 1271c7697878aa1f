"""Compile JAX functions for one CPU core, once for each structure of their arguments."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import prod
from threading import Lock, Semaphore
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs
from threadpoolctl import ThreadpoolController

from coarea import xla
from coarea.errors import CoareaError, ModelError
from coarea.lapack import has_large_batch, in_small_batches
from coarea.preconditions import check_process, note_compilation
from coarea.xla import QUICK as QUICK

BUFFER_SIZE = 2**13
"""How many numbers a compiled loop can collect cheaply: in a kernel, an update copies them all."""
_NEEDS_RUNTIME = re.compile(r"\.(custom_call|sort|fft|convolution|top_k)\b")
# How JAX words it where an operation has no rule for a transformation.
_NO_RULE = re.compile(
    r"differentiat|derivative|\bjvp\b|transpos\w+ rule|batching rule|\bvmap", re.I
)
# From this many multiplications on, a library's matrix product repays leaving the kernel.
_LARGE_PRODUCT = 100_000
_BATCH_BYTES = 2**19
# Padding is skipped in groups of this many rows.
_GROUP = 4
_FIRST_PROCESS = os.getpid()
_SHIPPING, _BLAS, _WAITING, _PROBING = Lock(), Lock(), Lock(), Lock()
_turns = WeakValueDictionary[Any, Semaphore]()
_by_text = WeakValueDictionary[bytes, Any]()
_blas_limits: list[Any] = []


class Executable:
    """A compiled function of pytrees. XLA sees only their leaves."""

    def __init__(
        self, function: Callable[..., Any], structure: Any, types: tuple[Any, ...]
    ) -> None:
        self._structure, self._types = structure, types
        self._results: Any = None

        def flat(*leaves: Any) -> list[Any]:
            results = function(*jax.tree.unflatten(structure, leaves))
            arrays, self._results = jax.tree.flatten(results)
            return arrays

        with jax.default_device(jax.devices("cpu")[0]):
            self._jitted, self._options, self._compiled = _fastest(flat, types)
        self._portable: Portable | None = None

    @property
    def is_one_kernel(self) -> bool:
        return self._options is xla.ONE_KERNEL

    def __call__(self, *arguments: Any) -> Any:
        leaves = self._compiled(*self._structure.flatten_up_to(arguments))
        return self._results.unflatten(leaves[: self._results.num_leaves])

    def portable(self) -> "Portable":
        with _SHIPPING:
            self._portable = self._portable or self._export()
        return self._portable

    def _export(self) -> "Portable":
        try:
            exported = jax.export.export(self._jitted, platforms=["cpu"])(*self._types)
            code = bytes(exported.serialize())
        except (NotImplementedError, ValueError) as error:
            raise ModelError(
                "The model cannot be sent to another process: it calls back into Python, or into "
                f"a library of its own ({str(error).splitlines()[0]}). Leave `executor` out."
            ) from error
        results = self._results.unflatten([0] * self._results.num_leaves)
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
        like, structure = jax.tree.flatten(self.results)
        leaves = executable(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, leaves[: len(like)])


@lru_cache(maxsize=32)
def _load(code: bytes, options: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    exported = jax.export.deserialize(bytearray(code))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals]
    with jax.default_device(jax.devices("cpu")[0]):
        return xla.build(jax.jit(exported.call).lower(*types), dict(options))


def compiled(function: Callable[..., Any], *arguments: Any) -> Executable:
    """The executable of `function` for arguments like these."""
    check_process()
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
    # A thread that wants what another is compiling waits for it.
    with _WAITING:
        turn = _turns.setdefault((function, structure, types), Semaphore())
    with turn:
        return _compile(function, structure, types)


def jit(function: Callable[..., Any], options: xla.Options | None = None) -> Any:
    """`jax.jit` for the default device. The `options` apply only on a CPU."""
    return _Jitted(function, options or {})


class _Jitted:
    """It starts JAX only when it is used, since a process cannot fork after that."""

    def __init__(self, function: Callable[..., Any], options: xla.Options) -> None:
        self._function, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        with _naming_missing_rules():
            return self._jitted(*arguments)

    def lower(self, *arguments: Any) -> Any:
        return self._jitted.lower(*arguments)

    @cached_property
    def _jitted(self) -> Any:
        check_process()
        note_compilation()
        if jax.default_backend() != "cpu":
            return jax.jit(self._function)
        looped = in_small_batches(jax.jit(self._function))
        return jax.jit(looped, compiler_options=xla.accepted(self._options) or None)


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
        is_needed = jnp.arange(0, len(rows), _GROUP) < count
        results = jax.lax.map(
            lambda x: jax.lax.cond(x[0], mapped, lambda _: zeros, x[1]), (is_needed, groups)
        )
        return jax.tree.map(lambda x: x.reshape(len(rows), *x.shape[2:]), results)

    return first_rows


@lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], structure: Any, types: tuple[Any, ...]) -> Executable:
    note_compilation()
    with _naming_missing_rules():
        return Executable(function, structure, types)


def _fastest(flat: Callable[..., Any], types: tuple[Any, ...]) -> tuple[Any, xla.Options, Any]:
    """The form of a function that runs fastest, the options for it, and its machine code."""
    jitted = jax.jit(flat, keep_unused=True)
    traced = jitted.trace(*types)
    if has_large_batch(traced.jaxpr):
        jitted = jax.jit(in_small_batches(jitted), keep_unused=True)
        traced = jitted.trace(*types)
    with _PROBING:  # Threads that compile side by side would each run the probe.
        has_kernels = xla.makes_kernels()
    if has_kernels and not any(map(_is_slow_in_kernel, equations(traced.jaxpr))):
        kernel = jax.jit(partial(xla.as_one_kernel, jitted), keep_unused=True)
        lowered = kernel.lower(*types)
        if not _NEEDS_RUNTIME.search(text := lowered.as_text()):
            # Other operations that cannot be in a kernel come to light only here.
            with suppress(jax.errors.JaxRuntimeError):
                return kernel, xla.ONE_KERNEL, _built(lowered, text, xla.ONE_KERNEL)
    lowered = traced.lower()
    return jitted, xla.ONE_CORE, _built(lowered, lowered.as_text(), xla.ONE_CORE)


def _built(lowered: Any, text: str, options: xla.Options) -> Any:
    """Programs that could not be proved the same before lowering may yet give the same text."""
    # The text leaves out Python's callbacks, and any arrays that JAX passes on the side.
    inputs = text.partition("public @main(")[2].partition("\n")[0].count("%arg")
    if "callback" in text or inputs != lowered.in_tree.num_leaves:
        return xla.build(lowered, options)
    key = hashlib.sha256(f"{options}{text}".encode()).digest()
    if (machine_code := _by_text.get(key)) is None:
        machine_code = _by_text[key] = xla.build(lowered, options)
    return machine_code


@contextmanager
def _naming_missing_rules() -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, CoareaError) or not _NO_RULE.search(str(error)):
            raise
        raise ModelError(
            f"JAX cannot differentiate or vectorise the model: {str(error).splitlines()[0]}\n"
            "Write a loop with jax.lax.scan, and give a solver or a callback a jax.custom_jvp. "
            "A constraint needs two derivatives, and a callback needs a `vmap_method`."
        ) from error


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
    return copied > 4 * BUFFER_SIZE
