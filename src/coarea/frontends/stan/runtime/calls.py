"""Call the program's own functions, and the built-in ones that take a function."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from coarea.frontends.stan import types
from coarea.frontends.stan.language.syntax import Node, parts, word
from coarea.frontends.stan.library import containers, odes
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.memory import Store
from coarea.frontends.stan.values import UnsupportedError, Value, constant

if TYPE_CHECKING:
    from coarea.frontends.stan.runtime.statements import Machine


@dataclass
class Result:
    lanes: Lanes
    is_int: bool
    store: Store | None = None


def call(machine: "Machine", name: str, arguments: list[Node], lanes: Lanes) -> Value | None:
    """None if it is a plain built-in function."""
    if defined_name(name) in machine.functions:
        values, from_data = [], []
        for argument in arguments:
            before, machine.saw_data = machine.saw_data, False
            values.append(machine.evaluate(argument, lanes))
            from_data.append(machine.saw_data)
            machine.saw_data |= before
        return invoke(machine, name, values, lanes, from_data)
    if name == "target":
        raise UnsupportedError("reading `target()`")
    if name not in odes.SOLVERS and name not in _HIGHER_ORDER:
        return None
    function, values = word(arguments[0]), [machine.evaluate(x, lanes) for x in arguments[1:]]
    if name in odes.SOLVERS:
        return odes.solve(name, lambda *values: _apart(machine, function, values), values)
    return _HIGHER_ORDER[name](lambda *values: invoke(machine, function, values, lanes), *values)


def defined_name(name: str) -> str:
    return re.sub(r"_lup([dm]f)$", r"_lp\1", name)


def invoke(
    machine: "Machine", name: str, values: Any, lanes: Lanes, from_data: list[bool] | None = None
) -> Value | None:
    """None if no definition fits: the program may overload a built-in function."""
    fitting = [
        (cost, number, definition)
        for number, definition in enumerate(machine.functions[defined_name(name)])
        if (cost := _promotions(definition, values)) is not None
    ]
    if not fitting:
        return None
    returned, _, _, body = parts(definition := min(fitting)[2])
    outer, result = machine.result, Result(lanes, types.signature(returned)[1])
    flags = from_data or [machine.saw_data] * len(values)
    with machine.scoped({}):
        for (kind, formal), value, flag in zip(_formals(definition), values, flags, strict=True):
            machine.define(formal, value if types.signature(kind)[1] else value.real(), lanes, flag)
        machine.flag("return", lanes)
        machine.result, keeps = result, machine.keeps_constants
        machine.keeps_constants |= name.endswith(("_lpdf", "_lpmf"))
        try:
            machine.run([body], lanes)
        finally:
            machine.result, machine.keeps_constants = outer, keeps
    return Value(result.store.read(lanes), result.store.axes) if result.store else constant(np.nan)


def _formals(definition: Node) -> list[tuple[Node, str]]:
    formals = parts(definition)[2]
    return [(kind, str(name)) for kind, name in map(parts, parts(formals))] if formals else []


def _promotions(definition: Node, values: list[Value]) -> int | None:
    """How many integers the call would turn into reals; None if the types do not fit."""
    wanted = [types.signature(kind) for kind, _ in _formals(definition)]
    if [axes for axes, _ in wanted] != [value.axes for value in values]:
        return None
    changes = [value.is_int - is_int for (_, is_int), value in zip(wanted, values, strict=True)]
    return None if -1 in changes else sum(changes)


def _apart(machine: "Machine", name: str, values: Any) -> Value:
    """Run a function inside a solver. A `reject` there makes its result NaN."""
    inner = type(machine)(machine.source, machine.functions)
    result: Any = invoke(inner, name, values, Lanes())
    return inner.unless_rejected(result)


def _reduce_sum(function: Any, items: Value, grain_size: Value, *shared: Value) -> Any:
    if not items.shape[0]:
        return constant(0.0)
    return function(items, constant(1), constant(items.shape[0]), *shared)


def _map_rect(function: Any, shared: Value, *jobs: Value) -> Value:
    results = [
        function(shared, *(containers.item(x, job) for x in jobs))
        for job in range(jobs[0].shape[0])
    ]
    return containers.concatenate(results, "r", 1) if results else constant(np.zeros(0), "r")


_HIGHER_ORDER: dict[str, Any] = {
    "reduce_sum": _reduce_sum,
    "reduce_sum_static": _reduce_sum,
    "map_rect": _map_rect,
}
