"""Run statements."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from lark import Tree

from coarea.errors import CoareaError, ModelError
from coarea.frontends.stan import types
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import (
    Node,
    increments,
    jumps,
    parts,
    root_name,
    text_of,
    word,
)
from coarea.frontends.stan.library import accuracy, domains, operators
from coarea.frontends.stan.runtime import calls, densities
from coarea.frontends.stan.runtime.expressions import Evaluator, grouping
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.ledger import Entry
from coarea.frontends.stan.runtime.loops import Loop
from coarea.frontends.stan.runtime.memory import Variable, unassigned
from coarea.frontends.stan.runtime.overlays import Accumulator
from coarea.frontends.stan.runtime.places import Place
from coarea.frontends.stan.values import (
    RaggedError,
    StanError,
    Value,
    constant,
    elementwise,
    mismatch,
    xp,
)

MAX_ITERATIONS = 200_000
"""Of loops that run one at a time."""
MAX_STATEMENTS = 10_000
"""Executions that depend on parameters. Each becomes part of the compiled program."""


class Machine(Evaluator):
    def __init__(self, source: Source, functions: dict[str, list[Node]]) -> None:
        super().__init__(functions)
        self.source = source
        self.ledger: list[Entry] = []
        self.result: calls.Result | None = None
        """Of the function that is running."""
        self.keeps_constants = False
        """Within a density that was called with its constants, `_lupdf` has them too."""
        self._is_steered_by_data = False
        self._iterations = 0

    def run(self, statements: Sequence[Node], lanes: Lanes) -> None:
        running: Lanes | None = lanes
        for statement in statements:
            if running is None:
                return
            outer, self.saw_data = self.saw_data, self._is_steered_by_data
            with self.at(statement), grouping(running):
                getattr(self, f"_{statement.data}")(statement, running)
            self.saw_data |= outer
            if statement is not statements[-1]:
                running = self.not_jumped(jumps(statement), running)

    @contextmanager
    def at(self, node: Node, name: str = "") -> Iterator[None]:
        """Give any fault its file and line."""
        try:
            yield
        except CoareaError, RaggedError, RecursionError:
            raise
        except Exception as error:
            cause = str(error)
            if not isinstance(error, StanError):
                cause = f"coarea cannot evaluate this statement: {cause or type(error).__name__}"
            code = f"{text_of(node, self.source)} {name}".strip()
            raise ModelError(
                f"{self.source.where(node.meta.line)}: {cause}\n  {code[:96]}"
            ) from error

    def call(self, name: str, arguments: list[Node], lanes: Lanes) -> Value:
        result = calls.call(self, name, arguments, lanes)
        name = calls.defined_name(name) if self.keeps_constants else name
        return result or super().call(name, arguments, lanes)

    def check_call(
        self, name: str, node: Node, values: list[Value], result: Value, lanes: Lanes
    ) -> None:
        if logs := accuracy.log_tails(name, values):
            densities.note_tail(self, node, logs, lanes)
        holds = domains.accepts(name, values, result)
        if holds is None or (holds.is_data and holds.array.all()):
            return
        if holds.is_data and lanes.mask is None:
            raise StanError(f"an argument of {name!r} is outside its domain.")
        densities.guard(self, node, "domain", holds, lanes, "domain")

    def unless_rejected(self, value: Value) -> Value:
        """NaN if anything that has run so far rejects the point."""
        guards = [xp.sum(x.term) for x in self.ledger if x.role in ("guard", "domain")]
        return (
            Value(xp.where(sum(guards) == 0, value.array, np.nan), value.axes) if guards else value
        )

    def iterate(self, body: Node, lanes: Lanes, bound: dict[str, Value]) -> None:
        self._iterations += 1
        if (
            self._iterations > MAX_ITERATIONS
            or len(self.heap.arrays) + len(self.ledger) > MAX_STATEMENTS
        ):
            raise StanError(
                f"this loop can only run one iteration at a time, and the limit for such loops is "
                f"{MAX_ITERATIONS:,} iterations on data, or {MAX_STATEMENTS:,} assignments and "
                "density statements on parameters. Give its iterations the same sizes, and no "
                "`break` or `return`."
            )
        with self.scoped():
            for name, value in bound.items():
                self.define(name, value, lanes)
            if "continue" in jumps(body):
                self.flag("continue", lanes)
            self.run([body], lanes)

    def flag(self, jump: str, lanes: Lanes) -> None:
        """A jump sets a variable named by its keyword, and later statements skip those lanes."""
        self.define(jump, constant(0), lanes)

    def not_jumped(self, kinds: frozenset[str], lanes: Lanes) -> Lanes | None:
        running: Lanes | None = lanes
        for kind in sorted(kinds):
            if running:
                self._is_steered_by_data |= self.scope[kind].from_data
                running = running.split(Value(self.scope[kind].read(running)))[1]
        return running

    def assign(self, place: Place, value: Value, lanes: Lanes) -> None:
        if value.shape != place.shape:
            raise mismatch(place, value)
        store = place.store
        store.from_data |= self.saw_data
        value = value if store.is_int else value.real()
        if lanes.mask and lanes.depth > store.depth:
            before = Value(store.read(lanes, place.offsets), place.axes)
            value = elementwise(xp.where, lanes.mask, value, before)
        store.write(lanes, place.offsets, value.array)

    def declared(self, node: Node, lanes: Lanes) -> types.Type:
        with grouping(lanes):
            return types.Type.of(node, lambda size: self.evaluate_size(size, lanes).size())

    def bounds(self, node: Node, lanes: Lanes) -> dict[str, Value]:
        written = [parts(x) for x in parts(parts(node)[2])] if parts(node)[2] else []
        return {str(name): self.evaluate(x, lanes).real() for name, x in written}

    def _block(self, node: Node, lanes: Lanes) -> None:
        steered = self._is_steered_by_data
        with self.scoped():
            self.run(parts(node), lanes)
        if not jumps(node):
            self._is_steered_by_data = steered

    def _profile(self, node: Node, lanes: Lanes) -> None:
        self.run(parts(node)[1:], lanes)

    def _declaration(self, node: Node, lanes: Lanes) -> None:
        written, *declared = parts(node)
        kind = self.declared(written, lanes)
        for name, initial in map(parts, declared):
            self.define(str(name), unassigned(kind.shape, kind.axes, kind.is_int), lanes)
            if initial is not None:
                self.assign(Place.of(name, self.scope[name]), self.evaluate(initial, lanes), lanes)

    def _assignment(self, node: Node, lanes: Lanes) -> None:
        target, operator, expression = parts(node)
        if root_name(target) not in self.scope:
            densities.increment(self, expression, lanes, is_jacobian=word(target) == "jacobian")
            return
        place = self.locate(target, lanes)
        if isinstance(place.store, Accumulator):
            for sign, summand in increments(node) or ():
                self._accumulate(place, sign, self.evaluate(summand, lanes), lanes)
            return
        value = self.evaluate(expression, lanes)
        if word(operator) != "=":
            value = operators.INFIX[word(operator)[:-1]](self.read(place, lanes), value)
        self.assign(place, value, lanes)

    def _accumulate(self, place: Place, sign: int, value: Value, lanes: Lanes) -> None:
        store, offsets = place.store, place.offsets
        store.from_data |= self.saw_data
        zero = Value(np.zeros((1, *place.shape), int if store.is_int else float), place.axes)
        value = operators.INFIX["+" if sign > 0 else "-"](zero, value)
        if lanes.mask:
            value = elementwise(xp.where, lanes.mask, value, zero)
        store.add(lanes, store.offsets if offsets is None else offsets, value.array)

    def _tilde(self, node: Node, lanes: Lanes) -> None:
        densities.tilde(self, node, lanes)

    def _effect(self, node: Node, lanes: Lanes) -> None:
        name, arguments = parts(parts(node)[0])
        if name in ("reject", "fatal_error"):
            if lanes.mask is None:
                words = (self._spoken(x, lanes) for x in parts(arguments))
                raise StanError(f"the program rejects its input: {''.join(words)}")
            densities.guard(self, node, "reject", constant(False), lanes)
        elif name != "print":
            self.evaluate(parts(node)[0], lanes)

    def _spoken(self, node: Node, lanes: Lanes) -> str:
        if node.data == "string":
            return word(node)[1:-1]
        value = self.evaluate(node, lanes)
        return str(value.array[0].tolist()) if value.is_data else text_of(node, self.source)

    def _branch(self, node: Node, lanes: Lanes) -> None:
        test, *arms = parts(node)
        condition, steered = self.evaluate(test, lanes), self._is_steered_by_data
        self._is_steered_by_data = self.saw_data
        try:
            for arm, some in zip(arms, lanes.split(condition), strict=True):
                if arm is not None and some:
                    self.run([arm], some)
        finally:
            self._is_steered_by_data = steered

    def _for_range(self, node: Node, lanes: Lanes) -> None:
        name, first, last, body = parts(node)
        ends = self.evaluate_size(first, lanes), self.evaluate_size(last, lanes)
        Loop(self, str(name), *ends, body, lanes).run()

    def _for_each(self, node: Node, lanes: Lanes) -> None:
        name, container, body = parts(node)
        items: Any = self.evaluate(container, lanes)
        if items.axes == "rc":
            items = self.call("to_vector", [container], lanes)
        # No Stan name has a space in it.
        names: list[Any] = [Tree("variable", [x]) for x in ("all items", "item number")]
        children: list[Any] = [str(name), Tree("indexed", names), body]
        binding = Tree("item", children, body.meta)
        with self.scoped():
            self.define("all items", items, lanes, self.saw_data)
            Loop(self, "item number", constant(1), constant(items.shape[0]), binding, lanes).run()

    def _item(self, node: Node, lanes: Lanes) -> None:
        name, item, body = parts(node)
        self.define(name, self.evaluate(item, lanes), lanes, self.saw_data)
        self.run([body], lanes)

    def _while_loop(self, node: Node, lanes: Lanes) -> None:
        test, body = parts(node)
        with self.scoped():
            self.flag("break", lanes)
            while running := self.not_jumped(jumps(body) - {"continue"}, lanes):
                condition = self.evaluate(test, running)
                condition.known("a `while` condition")
                running = running.where(condition)
                if running is None:
                    return
                self.iterate(body, running, {})

    def _jump(self, node: Node, lanes: Lanes) -> None:
        self.assign(Place.of(str(node.data), self.scope[str(node.data)]), constant(1), lanes)

    _break = _continue = _jump

    def _return(self, node: Node, lanes: Lanes) -> None:
        result: Any = self.result
        if (expression := parts(node)[0]) is not None:
            value = self.evaluate(expression, lanes)
            if result.store is None:
                blank = unassigned(value.shape, value.axes, result.is_int)
                result.store = Variable(self.heap, result.lanes, blank)
            if value.shape != result.store.shape and not lanes.are(result.lanes):
                with grouping(result.lanes):
                    is_here = np.isin(np.arange(result.lanes.count), lanes.rows_in(result.lanes))
                    raise RaggedError(is_here)
            self.assign(Place.of("the result", result.store), value, lanes)
        self._jump(node, lanes)
