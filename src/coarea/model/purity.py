"""Rewrite a program so that all it computes is in the results of its operations.

Whatever reads a program follows its data from operation to operation. A write to a `jax.Ref` has
no result to follow, and a typed random key is no array that NumPy can hold.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from coarea.compilation import equations
from coarea.errors import ModelError
from coarea.model.freezing import apply
from coarea.model.signature import is_key

_WRITES = {"swap", "addupdate"}


def pure(jaxpr: Jaxpr) -> Jaxpr:
    """The same program. Each call starts from what a `Ref` made outside of it holds now."""
    if not (any(map(is_key, jaxpr.consts)) or any(map(_is_ref, jaxpr.constvars)) or _writes(jaxpr)):
        return jaxpr
    contents = [
        jax.random.key_data(x) if is_key(x) else x[...] if _is_ref(variable) else x
        for variable, x in zip(jaxpr.constvars, jaxpr.consts, strict=True)
    ]

    def run(*inputs: Any) -> list[Any]:
        constants = [
            jax.random.wrap_key_data(data, impl=jax.random.key_impl(x)) if is_key(x) else data
            for x, data in zip(jaxpr.consts, contents, strict=True)
        ]
        return _run(jaxpr, constants, inputs)[0]

    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def carries(scan: JaxprEqn) -> slice:
    """Where they are among the inputs: after the constants, and before what is stacked."""
    (body,) = jaxprs_in_params(scan.params)

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    end = unstacked(scan.invars, body.invars)
    return slice(end - unstacked(scan.outvars, body.outvars), end)


def _run(jaxpr: Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """The results, and the inputs as they are left. A `Ref` is passed as the value it holds."""
    variables: list[Any] = [*jaxpr.constvars, *jaxpr.invars]
    known = dict(zip(variables, [*constants, *inputs], strict=True))

    def read(variables: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else known[x] for x in variables]

    for equation in jaxpr.eqns:
        results, left = _step(equation, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
        known.update((v, x) for v, x in zip(equation.invars, left, strict=False) if _is_ref(v))
    return read(jaxpr.outvars), read(jaxpr.invars)


def _call(jaxpr: Jaxpr, *inputs: Any) -> tuple[Any, Any]:
    return _run(jaxpr, jaxpr.consts, inputs)


def _step(equation: JaxprEqn, inputs: list[Any]) -> tuple[Any, Any]:
    """The results of one operation, and as many of its inputs as it may have changed."""
    name, parameters = equation.primitive.name, equation.params
    if name in ("new_ref", "freeze", "free_ref"):
        return inputs[: len(equation.outvars)], ()
    if name == "empty_ref":
        return [jnp.zeros(parameters["ty"].shape, parameters["ty"].dtype)], ()
    if not any(map(_is_ref, equation.invars)):
        return apply(equation.replace(params=jax.tree.map(_nested, parameters)), *inputs), ()
    if name == "get" or name in _WRITES:
        return _access(equation, *inputs)
    if name in ("jit", "remat2"):
        return _call(parameters["jaxpr"], *inputs)
    if name == "cond":
        branches = [partial(_call, x) for x in parameters["branches"]]
        results, left = lax.switch(inputs[0], branches, *inputs[1:])
        return results, [inputs[0], *left]
    if name in ("scan", "while"):
        return (_scan if name == "scan" else _while)(equation, inputs)
    raise ModelError(f"A jax.Ref is passed to `{name}`, where coarea cannot follow it: use arrays.")


def _access(equation: JaxprEqn, held: Any, *rest: Any) -> tuple[Any, Any]:
    name, held = equation.primitive.name, jnp.asarray(held)
    indices, tree = rest[name in _WRITES :], equation.params["tree"]
    flat, places = held[None], 0
    if jax.tree.unflatten(tree, indices):
        # JAX itself says which elements are meant, by reading their numbers.
        numbers = jax.new_ref(lax.iota(int, held.size).reshape(held.shape))
        flat, places = held.ravel(), primitives.get_p.bind(numbers, *indices, tree=tree)
    if name == "get":
        return [flat[places]], ()
    written = flat.at[places].set(rest[0]) if name == "swap" else flat.at[places].add(rest[0])
    return [flat[places]] * (name == "swap"), [written.reshape(held.shape)]


def _scan(equation: JaxprEqn, inputs: list[Any]) -> tuple[Any, Any]:
    parameters, carried = equation.params, carries(equation)
    first, count = carried.start, carried.stop - carried.start
    refs = [i for i in range(first) if _is_ref(equation.invars[i])]

    def constants(held: dict[int, Any]) -> list[Any]:
        return [held.get(i, inputs[i]) for i in range(first)]

    def step(state: Any, sliced: Any) -> Any:
        results, left = _call(parameters["jaxpr"], *constants(state[0]), *state[1], *sliced)
        return ({i: left[i] for i in refs}, results[:count]), (
            results[count:],
            left[carried.stop :],
        )

    start = {i: inputs[i] for i in refs}, inputs[carried]
    (held, final), (stacked, sliced) = lax.scan(
        step, start, inputs[carried.stop :], parameters["length"], parameters["reverse"]
    )
    return [*final, *stacked], [*constants(held), *inputs[carried], *sliced]


def _while(equation: JaxprEqn, inputs: list[Any]) -> tuple[Any, Any]:
    parameters = equation.params
    first = parameters["cond_nconsts"]
    last = first + parameters["body_nconsts"]
    # The test may read a `Ref` that the body writes, so each is carried once.
    variables = equation.invars[:last]
    order = list(dict.fromkeys(filter(_is_ref, variables)))

    def constants(held: list[Any]) -> list[Any]:
        pairs = zip(variables, inputs, strict=False)
        return [held[order.index(v)] if _is_ref(v) else x for v, x in pairs]

    def step(state: Any) -> Any:
        results, left = _call(parameters["body_jaxpr"], *constants(state[0])[first:], *state[1])
        after = {v: x for v, x in zip(variables[first:], left, strict=False) if _is_ref(v)}
        return [after.get(v, x) for v, x in zip(order, state[0], strict=True)], results

    def goes_on(state: Any) -> Any:
        return _call(parameters["cond_jaxpr"], *constants(state[0])[:first], *state[1])[0][0]

    start = [inputs[variables.index(v)] for v in order], inputs[last:]
    held, final = lax.while_loop(goes_on, step, start)
    return final, constants(held)


def _nested(value: Any) -> Any:
    if not (isinstance(value, Jaxpr) and _writes(value)):
        return value
    return jax.make_jaxpr(lambda *inputs: _call(value, *inputs)[0])(*value.in_avals)


def _writes(jaxpr: Jaxpr) -> bool:
    return any(x.primitive.name in _WRITES for x in equations(jaxpr))


def _is_ref(variable: Any) -> bool:
    return isinstance(variable.aval, jax.ref.AbstractRef)
