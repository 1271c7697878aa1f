"""Evaluate expressions."""

from collections import ChainMap
from collections.abc import Callable, Container, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from coarea.frontends.stan.language.syntax import Node, parts, root_name, word
from coarea.frontends.stan.library import builtin, containers, operators
from coarea.frontends.stan.runtime.lanes import Lanes
from coarea.frontends.stan.runtime.memory import Heap, Store, Variable, unassigned
from coarea.frontends.stan.runtime.places import Index, Place
from coarea.frontends.stan.values import (
    RaggedError,
    StanError,
    UnsupportedError,
    Value,
    apply,
    constant,
    elementwise,
    held,
    xp,
)

Scope = MutableMapping[str, Store]


def _run_of(first: Value, count: Value) -> Index:
    return first, Value(first.known("an index") + count.known("a size") - 1)


# Functions that are indexing by another name. So they read only the elements that they return.
_SLICES: dict[str, Callable[..., list[Index]]] = {
    "head": lambda shape, n: [(None, n)],
    "tail": lambda shape, n: [(Value(shape[0] + 1 - n.known("a size")), None)],
    "segment": lambda shape, i, n: [_run_of(i, n)],
    "row": lambda shape, i: [i],
    "col": lambda shape, j: [(None, None), j],
    "sub_row": lambda shape, i, j, n: [i, _run_of(j, n)],
    "sub_col": lambda shape, i, j, n: [_run_of(i, n), j],
    "block": lambda shape, i, j, m, n: [_run_of(i, m), _run_of(j, n)],
}
_SUMS = ("sum", "dot_product", "dot_self")


class Evaluator:
    def __init__(self, functions: dict[str, list[Node]]) -> None:
        self.heap = Heap()
        self.scope: Scope = {}
        self.functions = functions
        self.loop: Lanes | None = None
        """The lanes of the innermost loop that runs all at once."""
        self.saw_data = False
        """Whether the statement that is running has read anything that the data have a part in."""

    @contextmanager
    def scoped(self, outer: Scope | None = None) -> Iterator[None]:
        before = self.scope
        self.scope = ChainMap({}, before if outer is None else outer)
        try:
            yield
        finally:
            self.scope = before

    def define(self, name: str, value: Value, lanes: Lanes, from_data: bool = False) -> None:
        self.scope[name] = Variable(self.heap, lanes, value, from_data)

    def evaluate(self, node: Node, lanes: Lanes) -> Value:
        with grouping(lanes):
            return getattr(self, f"_{node.data}")(node, lanes)

    def evaluate_size(self, node: Node, lanes: Lanes) -> Value:
        """A size or a loop bound says how much data there is, not what was observed."""
        before, value = self.saw_data, self.evaluate(node, lanes)
        self.saw_data = before
        return value

    def locate(self, node: Node, lanes: Lanes, may_fill: bool = False) -> Place:
        if node.data == "variable":
            place = Place.of(word(node), self.scope[word(node)])
            return replace(place, is_changing=place.store.home is self.loop)
        if node.data == "indexed":
            inner, *indexes = parts(node)
            return self.locate(inner, lanes).indexed(
                [self._index(x, lanes) for x in indexes], may_fill
            )
        if node.data == "call" and self._is_built_in(parts(node)[0], _SLICES):
            name, (inner, *rest) = parts(node)[0], parts(parts(node)[1])
            place, numbers = self.locate(inner, lanes), [self.evaluate(x, lanes) for x in rest]
            if any(x.is_data and (x.array < 0).any() for x in numbers):
                raise StanError(f"an argument of {str(name)!r} is negative.")
            return place.indexed(_SLICES[name](place.shape, *numbers), may_fill)
        return Place.of("the expression", Variable(self.heap, lanes, self.evaluate(node, lanes)))

    def read(self, place: Place, lanes: Lanes) -> Value:
        self.saw_data |= place.store.from_data
        value = Value(place.store.read(lanes, place.offsets), place.axes)
        if lanes.mask and lanes.depth > place.store.depth and not value.is_data:
            return apply(held, value.axes, lanes.mask, value)
        return value

    def call(self, name: str, arguments: list[Node], lanes: Lanes) -> Value:
        if name in _SUMS:
            return builtin.find(name)(*self._filled(arguments, lanes))
        if name in containers.SIZES and root_name(arguments[0]):
            return containers.SIZES[name](self.locate(arguments[0], lanes))
        function, values = builtin.find(name), [self.evaluate(x, lanes) for x in arguments]
        result: Value = function(*values)
        if arguments:
            self.check_call(name, arguments[0], values, result, lanes)
        return result

    def check_call(
        self, name: str, node: Node, values: list[Value], result: Value, lanes: Lanes
    ) -> None:
        """Reject the point unless the arguments of this built-in function are in its domain."""
        raise NotImplementedError

    def _is_built_in(self, name: str, among: Container[str]) -> bool:
        return name in among and name not in self.functions

    def _filled(self, arguments: list[Node], lanes: Lanes) -> list[Value]:
        """Slices whose length differs between lanes, with zeros after their ends."""
        places = [self.locate(x, lanes, may_fill=True) for x in arguments]
        masks: list[Any] = [place.is_used for place in places]
        values = [self.read(place, lanes) for place in places]
        for mask in (x for x in masks if x is not None):
            if not all(np.array_equal(mask, x) for x in masks) or len(places[0].axes) > 1:
                raise RaggedError(mask.sum(axis=1))
            return [apply(xp.where, x.axes, Value(mask), x, constant(0)) for x in values]
        return values

    def _index(self, node: Node, lanes: Lanes) -> Index:
        if node.data == "everything":
            return None, None
        if node.data == "span":
            first, last = (x and self.evaluate_size(x, lanes) for x in parts(node))
            return first, last
        return self.evaluate(node, lanes)

    def _number(self, node: Node, lanes: Lanes) -> Value:
        digits = word(node).replace("_", "")
        return constant(int(digits) if digits.isdigit() else float(digits))

    def _variable(self, node: Node, lanes: Lanes) -> Value:
        if word(node) not in self.scope:
            raise UnsupportedError(f"passing the function {word(node)!r} here")
        return self.read(self.locate(node, lanes), lanes)

    def _indexed(self, node: Node, lanes: Lanes) -> Value:
        return self.read(self.locate(node, lanes), lanes)

    def _call(self, node: Node, lanes: Lanes) -> Value:
        name, arguments = parts(node)
        if self._is_built_in(name, _SLICES):
            return self._indexed(node, lanes)
        return self.call(str(name), parts(arguments), lanes)

    def _array(self, node: Node, lanes: Lanes) -> Value:
        return containers.stack("a", [self.evaluate(x, lanes) for x in parts(parts(node)[0])])

    def _row(self, node: Node, lanes: Lanes) -> Value:
        items = [self.evaluate(x, lanes).real() for x in parts(parts(node)[0])]
        if not items:
            return constant(np.zeros(0), "c")
        return containers.stack("r" if items[0].axes else "c", items)

    def _transposed(self, node: Node, lanes: Lanes) -> Value:
        return operators.transpose(self.evaluate(parts(node)[0], lanes))

    def _prefix(self, node: Node, lanes: Lanes) -> Value:
        operator, operand = parts(node)
        return operators.PREFIX[operator](self.evaluate(operand, lanes))

    def _binary(self, node: Node, lanes: Lanes) -> Value:
        left, operator, right = parts(node)
        return operators.INFIX[operator](self.evaluate(left, lanes), self.evaluate(right, lanes))

    def _logical(self, node: Node, lanes: Lanes) -> Value:
        left, operator, right = parts(node)

        def rest(some: Lanes) -> Value:
            return operators.INFIX["!="](self.evaluate(right, some), constant(0))

        arms = (rest, lambda _: constant(0)) if operator == "&&" else (lambda _: constant(1), rest)
        return self._choose(self.evaluate(left, lanes), arms, lanes)

    def _conditional(self, node: Node, lanes: Lanes) -> Value:
        condition, yes, no = parts(node)
        arms = (lambda some: self.evaluate(yes, some)), (lambda some: self.evaluate(no, some))
        return self._choose(self.evaluate(condition, lanes), arms, lanes)

    def _choose(self, condition: Value, arms: tuple[Any, Any], lanes: Lanes) -> Value:
        """Each arm runs only where it is chosen, since it may be an error elsewhere."""
        pairs = zip(arms, lanes.split(condition), strict=True)
        results = [(arm(some), some) for arm, some in pairs if some]
        values = [value for value, _ in results]
        if len(values) == 1:
            return values[0]
        if not condition.is_data:
            return elementwise(lambda test, x, y: xp.where(test != 0, x, y), condition, *values)
        if values[0].shape != values[1].shape:
            raise RaggedError(condition.array != 0)
        is_int = all(value.is_int for value in values)
        merged = Variable(self.heap, lanes, unassigned(values[0].shape, values[0].axes, is_int))
        for value, some in results:
            merged.write(some, None, (value if is_int else value.real()).array)
        return Value(merged.read(lanes), merged.axes)


@contextmanager
def grouping(lanes: Lanes) -> Iterator[None]:
    """Tell the enclosing loop which lanes turned out to be ragged."""
    try:
        yield
    except RaggedError as error:
        error.lanes = error.lanes or lanes
        raise
