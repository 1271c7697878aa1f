"""Cut a traced program loose from the Python objects that it came from.

JAX keeps views of the arrays that a function reads, and traces a derivative rule only when it
first needs it. By then the arrays, or the variables that the rule closes over, may have changed.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, primitives

from coarea.compilation import equations
from coarea.model.signature import FROZEN, WITH_RULES, Signature, is_key, is_known, signature

# Rules may call ever new and ever longer functions with rules. This many are followed, if they are
# no longer than the first or than this many operations. The rest are taken to differ.
_MAX_FUNCTIONS, _SHORT = 6, 150


def frozen(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, with its own copy of each array and derivative rule."""
    return _Copier(lambda equation: _Family(equation).sealed(), {}).program(jaxpr)


def _copied(constant: Any) -> Any:
    """A JAX array needs copying too, since it may share its memory with one of NumPy's."""
    if isinstance(constant, jax.core.Tracer) or is_key(constant):
        return constant
    return np.array(constant) if isinstance(constant, np.ndarray | jax.Array) else constant


def apply(equation: JaxprEqn, *inputs: Any) -> list[Any]:
    """The results of one operation."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


class _Copier:
    """Copies programs. One in which nothing could change is kept, and with it JAX's caches.

    `seal` replaces a call that has a rule. `seen` holds the copies so far, if they may be reused.
    """

    def __init__(self, seal: Callable[[JaxprEqn], JaxprEqn], seen: dict[Any, Any] | None) -> None:
        self._seal, self._seen = seal, seen

    def program(self, jaxpr: Jaxpr) -> Jaxpr:
        steps, results = list(map(self._equation, jaxpr.eqns)), list(map(_atom, jaxpr.outvars))
        if _are_same(steps, jaxpr.eqns) and _are_same(results, jaxpr.outvars) and not jaxpr.consts:
            return jaxpr
        return jaxpr.replace(eqns=steps, outvars=results, consts=list(map(_copied, jaxpr.consts)))

    def parameter(self, value: Any) -> Any:
        if isinstance(value, tuple):
            parts = list(map(self.parameter, value))
            return value if _are_same(parts, value) else getattr(value, "_make", tuple)(parts)
        if not isinstance(value, Jaxpr) or value in FROZEN:
            return value
        seen = {} if self._seen is None else self._seen
        if value not in seen:
            seen[value] = self.program(value)
            FROZEN.setdefault(seen[value])
        return seen[value]

    def _equation(self, equation: JaxprEqn) -> JaxprEqn:
        inputs = list(map(_atom, equation.invars))
        if equation.primitive in WITH_RULES:
            return self._seal(equation).replace(invars=inputs, outvars=equation.outvars)
        values = list(map(self.parameter, equation.params.values()))
        if not (_are_same(inputs, equation.invars) and _are_same(values, equation.params.values())):
            parameters = dict(zip(equation.params, values, strict=True))
            equation = equation.replace(invars=inputs, params=parameters)
        if is_known(equation):
            return equation
        return _unique(equation).replace(invars=inputs, outvars=equation.outvars)


class _Family:
    """A function with a derivative rule, and all such functions that its derivatives call.

    A rule usually calls its own function. Two functions with the same program and the same rule
    become one here, which closes that loop, and so fixes the derivatives of every order.
    """

    def __init__(self, first: JaxprEqn) -> None:
        self._first, self._longest = first, max(_length(first), _SHORT)
        self._members: dict[Signature, JaxprEqn] = {}
        self._calls: list[Signature] = []
        self._waiting = deque[list[Any]]()
        self._copier = _Copier(self._adopt, None)

    def sealed(self) -> JaxprEqn:
        """A call of the first function, whose signature covers the whole family."""
        call = self._adopt(self._first)
        while self._waiting:
            rules = self._waiting.popleft()
            rules[:] = map(self._copier.parameter, rules)
        for index, member in enumerate(self._members.values()):
            FROZEN[member.params["jaxpr"]] = signature(index, self._calls)
        return call

    def _adopt(self, equation: JaxprEqn) -> JaxprEqn:
        has_room = len(self._members) < _MAX_FUNCTIONS and _length(equation) <= self._longest
        if not (rules := has_room and _traced_rules(equation)):
            self._calls.append(signature(object()))
            primal = self._copier.parameter(equation.params["call_jaxpr"])
            return _unique(equation.replace(params=equation.params | {"call_jaxpr": primal}))
        self._calls.append(key := signature(equation.params["call_jaxpr"], rules))
        if key not in self._members:
            primal = jaxpr_as_fun(self._copier.parameter(equation.params["call_jaxpr"]))
            self._members[key] = _call(_with_rules(equation, primal, rules), equation)
            self._waiting.append(rules)
        return self._members[key]


def _length(call: JaxprEqn) -> int:
    return sum(1 for _ in equations(call.params["call_jaxpr"]))


def _traced_rules(equation: JaxprEqn) -> list[Any] | None:
    """The programs of a call's rule: forward, or forward and backward. None if none can be had."""
    if equation.params["symbolic_zeros"]:  # It is another rule for each set of inputs that vary.
        return None
    types: list[Any] = [x.aval for x in equation.invars]
    count, function = equation.params["num_consts"], partial(apply, equation)

    def forward(*inputs: Any) -> Any:
        return jax.vjp(partial(function, *inputs[:count]), *inputs[count:])

    # A rule may fail, and be of no harm unless that derivative is asked for.
    with suppress(Exception):
        if equation.primitive is primitives.custom_jvp_call_p:
            tangents = [x.to_tangent_aval() for x in types]
            rules = [jax.make_jaxpr(partial(jax.jvp, function))(types, tangents)]
        else:
            first, (_, pullback) = jax.make_jaxpr(forward, return_shape=True)(*types)
            cotangents = [x.aval.to_tangent_aval() for x in equation.outvars]
            rules = [first, jax.make_jaxpr(lambda f, x: f(x))(pullback, cotangents)]
        if not any(isinstance(x, jax.core.Tracer) for rule in rules for x in rule.consts):
            return rules
    return None


def _with_rules(equation: JaxprEqn, primal: Callable[..., Any], rules: list[Any]) -> Any:
    """`rules` is read only when a derivative is taken, so it can be completed until then."""
    count, constants = len(equation.outvars), [None] * equation.params["num_consts"]

    def forward(*inputs: Any) -> Any:
        results = jaxpr_as_fun(rules[0])(*inputs)
        return results[:count], results[count:]

    def backward(residuals: Any, cotangents: Any) -> Any:
        return (*constants, *jaxpr_as_fun(rules[1])(*residuals, *cotangents))

    function: Any
    if len(rules) == 1:
        function = jax.custom_jvp(lambda *inputs: primal(*inputs))
        function.defjvp(lambda inputs, tangents: forward(*inputs, *tangents))
    else:
        function = jax.custom_vjp(lambda *inputs: primal(*inputs))
        function.defvjp(forward, backward)
    return function


def _unique(equation: JaxprEqn) -> JaxprEqn:
    """A call of the operation that is the same as itself, and as nothing else."""
    call = _call(partial(apply, equation), equation)
    FROZEN[call.params["jaxpr"]] = signature(object())
    return call


def _call(function: Callable[..., Any], like: JaxprEqn) -> JaxprEqn:
    """A `jit` keeps its program when it is traced again, so that program's signature is kept."""

    def sealed(*inputs: Any) -> Any:
        return function(*inputs)

    (call,) = jax.make_jaxpr(jax.jit(sealed))(*(x.aval for x in like.invars)).eqns
    return call


def _atom(atom: Any) -> Any:
    if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
        return Literal(atom.val.copy(), atom.aval)
    return atom


def _are_same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
