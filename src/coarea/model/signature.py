"""Prove that two JAX programs compute the same, so that one executable can serve both.

A printed program would not do: it leaves out callbacks, derivative rules and nested arrays.
"""

import hashlib
from dataclasses import fields, is_dataclass
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, primitives

WITH_RULES = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}
"""Calls whose derivatives are Python functions, which JAX traces only once it needs them."""
_PUBLIC = {
    x
    for module in (primitives, jax.lax, jax.lax.linalg)
    for x in vars(module).values()
    if isinstance(x, Primitive)
}
_UNEXPORTED = {"empty", "freeze", "new_ref", "platform_index", "pure_callback"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes}


class Signature(NamedTuple):
    """Equal signatures prove that two programs are the same. Unequal ones prove nothing."""

    digest: bytes
    objects: tuple[Any, ...]
    """What cannot be hashed by its contents."""


FROZEN: WeakKeyDictionary[Jaxpr, Signature | None] = WeakKeyDictionary()
"""The nested programs that can no longer change, each with its signature once that is known."""


def is_known(equation: JaxprEqn) -> bool:
    """Whether an operation's parameters say all about it. A library's may read any Python state."""
    if inner := equation.params.get("_prim"):  # JAX writes some operations as classes.
        is_plain = not any(map(callable, jax.tree.leaves(inner.params)))
        return is_plain and type(inner).__module__.startswith("jax.")
    return equation.primitive in _PUBLIC or equation.primitive.name in _UNEXPORTED


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def signature(*values: Any) -> Signature:
    """The signature of programs and plain values. It omits the rules of calls that have any."""
    writer = _Writer()
    return writer.signed(writer.encoded(values))


def open_signature(jaxpr: Jaxpr) -> Signature:
    """The signature of a program whose constants are arguments, and so no part of it."""
    writer = _Writer()
    return writer.signed(writer.operations(jaxpr))


def _nested_signature(program: Jaxpr) -> Signature:
    if (known := FROZEN.get(program)) is None:
        writer = _Writer()
        known = writer.signed([writer.operations(program), writer.encoded(program.consts)])
        if program in FROZEN:
            FROZEN[program] = known
    return known


class _Itself:
    """A stand-in that is equal only to another for the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


class _Writer:
    """Turns values into nested lists of plain ones, which print in full."""

    def __init__(self) -> None:
        self._objects: dict[Any, int] = {}

    def signed(self, encoded: Any) -> Signature:
        return Signature(hashlib.sha256(repr(encoded).encode()).digest(), tuple(self._objects))

    def encoded(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Signature:
            return ["signature", value.digest, *map(self._number, value.objects)]
        if kind is MethodType:  # Each look-up makes a new one.
            return ["method", *(self._number(_Itself(x)) for x in (value.__self__, value.__func__))]
        if isinstance(value, tuple | list) and not callable(value):
            return [kind.__name__, *map(self.encoded, value)]
        if isinstance(value, Jaxpr):
            return self.encoded(_nested_signature(value))
        if is_key(value):
            return ["key", self.encoded(jax.random.key_data(value))]
        if _is_numeric(value):
            array = np.asarray(value)
            return [
                self._number(array.dtype),
                array.shape,
                hashlib.sha256(array.tobytes()).digest(),
            ]
        if not kind.__module__.startswith(("jax.", "jaxlib.", "numpy.dtypes")):
            return ["object", self._number(_Itself(value))]
        if is_dataclass(value):  # It may hold a user's callback, whose `==` proves nothing.
            return [
                self._number(kind),
                *(self.encoded(getattr(value, x.name)) for x in fields(value)),
            ]
        # JAX's own caches rest on the `==` of its objects.
        return ["object", self._number(value if _is_hashable(value) else _Itself(value))]

    def _number(self, value: Any) -> int:
        return self._objects.setdefault(value, len(self._objects))

    def operations(self, jaxpr: Jaxpr) -> Any:
        places: dict[Any, int] = {}

        def define(variables: Any) -> list[int]:
            for variable in variables:
                places[variable] = len(places)
            return [self._number(x.aval) for x in variables]

        def read(x: Any) -> Any:
            if isinstance(x, Literal):
                return [self._number(x.aval), self.encoded(x.val)]
            return places[x]

        inputs = define(jaxpr.constvars), define(jaxpr.invars)
        steps = [
            (self._operation(x), [*map(read, x.invars)], define(x.outvars)) for x in jaxpr.eqns
        ]
        return [inputs, steps, [*map(read, jaxpr.outvars)]]

    def _operation(self, equation: JaxprEqn) -> Any:
        primitive, parameters = equation.primitive, equation.params
        if primitive in WITH_RULES:
            parameters = {name: parameters[name] for name in ("call_jaxpr", "num_consts")}
        return [
            self._number(primitive if is_known(equation) else object()),
            self._number(equation.ctx),
            *((name, self.encoded(parameters[name])) for name in sorted(parameters)),
        ]


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return not isinstance(value, jax.core.Tracer) and value.dtype != object
    return isinstance(value, int | float | complex) and not callable(value)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
