"""Ask XLA for fast code on one core, and do without whatever a later XLA no longer offers."""

import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

Options = Mapping[str, Any]

# Chains occupy the cores, so one program must not spread over them.
ONE_CORE: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    # Level 3 takes up to twice as long to compile, and runs no faster.
    "xla_backend_optimization_level": 2,
}
ONE_KERNEL = ONE_CORE | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    # A sum rewritten as a tree is not vectorised.
    "xla_disable_hlo_passes": "small-while-loop-hoisting,tree_reduction_rewriter",
}
QUICK: dict[str, Any] = {"xla_backend_optimization_level": 2}
"""Options for `jit` that shorten compiling on a CPU."""
_KERNEL_TAGS = {"xla_cpu_small_call": "true", "inlineable": "false"}
_KERNEL_CALL = re.compile(r' call\(.*xla_cpu_small_call="true"')


def build(lowered: Any, options: Options) -> Any:
    """Compile a lowered program with those of the options that XLA has."""
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError:
        if (fewer := accepted(options)) == options:
            raise
    return lowered.compile(fewer)


def accepted(options: Options) -> dict[str, Any]:
    """Those of the options that XLA has. It warns once of each that is missing."""
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> list[jax.Array]:
    """Have XLA emit the call as one kernel, by the tag that it gives to tiny loops itself.

    XLA otherwise dispatches each operation on its own, which takes several times as long as
    the arithmetic of a small model. The function's list of results gains one more, at the end.
    """

    @jax.jit
    def kernel(*inputs: jax.Array) -> tuple[jax.Array, Any]:
        # XLA aborts on a kernel that ignores an input, so this one reads them all.
        touched = sum(x.ravel()[0].astype(float) for x in inputs)
        remaining = iter(inputs)
        filled = [next(remaining) if x.size else np.zeros(x.shape, x.dtype) for x in arguments]
        return jnp.asarray(touched), function(*filled)

    touched, results = kernel(*(x for x in arguments if x.size))
    return [*results, set_xla_metadata(touched, **_KERNEL_TAGS)]


@cache
def makes_kernels() -> bool:
    """Whether `as_one_kernel` has its effect on a tiny program. It warns once if not."""
    kernel = jax.jit(partial(as_one_kernel, lambda x: [x + x]))
    try:
        text = build(_on_a_number(kernel), ONE_KERNEL).as_text()
    except jax.errors.JaxRuntimeError:
        text = ""
    if not (is_kept := bool(_KERNEL_CALL.search(text))):
        _warn("cannot compile a program as one kernel", "small models sample several times slower")
    return is_kept


@cache
def _is_accepted(name: str, value: Any) -> bool:
    try:
        _on_a_number(jax.jit(lambda x: x)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        _warn(f"does not take the compiler option {name}={value!r}", "coarea may be slower")
        return False
    return True


def _on_a_number(jitted: Any) -> Any:
    with jax.default_device(jax.devices("cpu")[0]):
        return jitted.lower(np.zeros(()))


def _warn(cause: str, effect: str) -> None:
    warnings.warn(
        f"JAX {jax.__version__} {cause}, so {effect}. The results are as valid. For the full "
        "speed, upgrade coarea or install an earlier JAX.",
        stacklevel=1,
    )
