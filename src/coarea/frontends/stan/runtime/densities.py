"""Run the statements that add to the log density."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from lark import Tree

from coarea.frontends.stan.language.syntax import Node, parts, root_name, summands
from coarea.frontends.stan.library import accuracy, builtin, cumulative, operators
from coarea.frontends.stan.runtime import calls
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.ledger import Entry, Role
from coarea.frontends.stan.values import Value, apply, elementwise, xp

if TYPE_CHECKING:
    from coarea.frontends.stan.runtime.statements import Machine

DENSITY_CALL = re.compile(r"(\w+)_l(u?)p[dm]f")


def tilde(machine: "Machine", node: Node, lanes: Lanes) -> None:
    subject, family, arguments, truncation = parts(node)
    with _owning(machine, node):
        ends = truncation and [x and machine.evaluate(x, lanes) for x in parts(truncation)]
        _density(machine, node, str(family), [subject, *parts(arguments)], lanes, False, ends)


def increment(machine: "Machine", expression: Node, lanes: Lanes, is_jacobian: bool) -> None:
    """Each density in the sum is a statement of its own, and the rest is one more."""
    signed = list(summands(expression))
    stated = [x for sign, x in signed if sign > 0 and not is_jacobian and _density_call(x)]
    others = [(sign, x) for sign, x in signed if not any(x is y for y in stated)]
    with _owning(machine, expression):
        values = [machine.evaluate(x, lanes) for _, x in others]
        if any(value.axes for value in values):
            # A scalar that is added to a container counts once for each element.
            values += [machine.evaluate(x, lanes) for x in stated]
            others, stated = others + [(1, x) for x in stated], []
    saw_data = machine.saw_data
    for node in stated:
        family, dropped = _density_call(node).groups()
        with _owning(machine, node):
            _density(machine, node, family, parts(parts(node)[1]), lanes, not dropped, None)
    if values:
        total = values[0] if others[0][0] > 0 else operators.PREFIX["-"](values[0])
        for (sign, _), value in zip(others[1:], values[1:], strict=True):
            total = operators.INFIX["+" if sign > 0 else "-"](total, value)
        role: Role = "jacobian" if is_jacobian else "target"
        rest = Tree("summands", [x for _, x in others])
        _enter(machine, expression, role, total.real(), lanes, saw_data=saw_data, written=rest)


def guard(
    machine: "Machine", node: Node, label: str, holds: Value, lanes: Lanes, role: Role = "guard"
) -> None:
    """The density is zero unless the condition holds."""
    term = apply(lambda x: xp.where(x, 0.0, -np.inf), holds.axes, holds)
    _enter(machine, node, role, term, lanes, label=label)


def note_tail(machine: "Machine", node: Node, logs: Value, lanes: Lanes) -> None:
    """Note the logs of probabilities that Stan computes with an absolute error of rounding."""
    _enter(machine, node, "tail", logs, lanes)


@contextmanager
def _owning(machine: "Machine", node: Node) -> Iterator[None]:
    """The domains of the functions that a statement calls are prior or likelihood as it is."""
    ledger, start = machine.ledger, len(machine.ledger)
    yield
    ledger[start:] = [replace(x, node=node) if x.role == "domain" else x for x in ledger[start:]]


def _density_call(node: Node) -> Any:
    return node.data == "call" and DENSITY_CALL.fullmatch(parts(node)[0])


def _unshaped(node: Node) -> Node:
    is_reshaping = node.data == "call" and parts(node)[0].startswith("to_")
    return _unshaped(parts(parts(node)[1])[0]) if is_reshaping else node


def _density(
    machine: "Machine",
    node: Node,
    family: str,
    arguments: list[Node],
    lanes: Lanes,
    is_normalised: bool,
    ends: list[Value | None] | None,
) -> None:
    values = [machine.evaluate(x, lanes) for x in arguments]
    subject, *parameters = values

    def defined(suffix: str, *arguments: Value) -> Value | None:
        name = f"{family}_{suffix}"
        is_defined = calls.defined_name(name) in machine.functions
        return calls.invoke(machine, name, arguments, lanes) if is_defined else None

    # Stan drops constants from `~`, which shows only if some parameters skip the statement.
    is_normalised = is_normalised or lanes.mask is None
    prefix = "lp" if is_normalised else "lup"
    own = defined(f"{prefix}df", *values) or defined(f"{prefix}mf", *values)
    term = own or builtin.log_density(family, values, is_normalised)
    if not own and (logs := accuracy.log_tails(f"{family}_lpdf", values)):
        note_tail(machine, node, logs, lanes)
    if ends:

        def tail(suffix: str, end: Value) -> Value:
            found = defined(suffix, end, *parameters)
            return found or cumulative.log_tail(family, suffix, [end, *parameters])

        is_discrete = f"{family}_lpmf" in machine.functions or family in cumulative.DISCRETE
        if mass := cumulative.log_mass(ends[0], ends[1], tail, is_discrete):
            note_tail(machine, node, mass, lanes)
            term = cumulative.truncated(term, mass, subject, ends[0], ends[1])
    is_plain = not (own or ends or lanes.mask)
    stated, (_, *parameters) = builtin.plain(family, values) if is_plain else ("", values)
    variable = machine.scope.get(root_name(_unshaped(arguments[0])) or "")
    _enter(
        machine,
        node,
        "density",
        term,
        lanes,
        label=stated,
        variable=variable and variable.original,
        written=arguments[0],
        subject=subject.array,
        normal=tuple(x.real().array for x in parameters) if stated == "normal" else (),
        has_fixed_arguments=all(x.is_data for x in parameters),
    )


def _enter(
    machine: "Machine", node: Node, role: Role, term: Value, lanes: Lanes, **details: Any
) -> None:
    if lanes.mask:
        term = elementwise(lambda taken, x: xp.where(taken, x, 0.0), lanes.mask, term)
    machine.ledger.append(Entry(node, role, lanes.count, term.array, **details))
