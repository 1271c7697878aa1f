"""Keep batches of matrices out of XLA's thread pool, where they can deadlock.

jaxlib hands the parts of a large batch to the pool, and waits for them on a thread of that pool.
Once every thread waits so, none is left to do the work. Small batches stay on their thread.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun, subjaxprs

# jaxlib splits a batch from this many operations on.
_SPLIT = 200_000
# Bounds on the operations for one matrix, in units of rows × columns × the larger of the two.
_WORK = dict.fromkeys(["cholesky", "lu", "triangular_solve"], 3)
_WORK |= dict.fromkeys(["qr", "geqrf", "geqp3", "householder_product", "ormqr"], 20)
_WORK |= dict.fromkeys(["eig", "eigh", "svd", "schur", "hessenberg"], 100)
_WORK |= dict.fromkeys(["tridiagonal", "tridiagonal_solve"], 30)


def has_large_batch(jaxpr: Jaxpr) -> bool:
    return any(map(_is_large, jaxpr.eqns)) or any(map(has_large_batch, subjaxprs(jaxpr)))


def in_small_batches(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with loops for its large batches. Apply it after any `vmap` or `grad`."""

    def looped(*arguments: Any) -> Any:
        program, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(types), leaves)

    return looped


def _batch(equation: JaxprEqn) -> tuple[tuple[int, ...], int]:
    """Its shape, and how many of its matrices may go together."""
    shapes: list[Any] = [variable.aval.shape for variable in equation.invars]  # type: ignore[attr-defined]
    batch = max(shapes, key=len)[:-2]
    size = max(prod(x[len(batch) :]) * max(x[len(batch) :]) for x in shapes)
    return batch, max(_SPLIT // (_WORK[equation.primitive.name] * size + 1), 1)


def _is_large(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _WORK:
        return False
    batch, most = _batch(equation)
    return prod(batch) > most


def _rewritten(program: Any) -> Any:
    """Anything but a program with a large batch comes back as it is."""
    if not (isinstance(program, Jaxpr) and has_large_batch(program)):
        return program
    return program.replace(eqns=[_rewritten_equation(x) for x in program.eqns])


def _rewritten_equation(equation: JaxprEqn) -> JaxprEqn:
    if not _is_large(equation):
        return equation.replace(params=jax.tree.map(_rewritten, equation.params))
    types = [variable.aval for variable in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(partial(_loop, equation)))(*types).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _loop(equation: JaxprEqn, *operands: Any) -> Any:
    batch, most = _batch(equation)
    rows = [x.reshape(prod(batch), *x.shape[len(batch) :]) for x in operands]
    results = jax.lax.map(
        lambda x: equation.primitive.bind(*x, **equation.params), rows, batch_size=most
    )
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)
