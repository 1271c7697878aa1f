"""Constraints and bounds whose sides and scale are Stan expressions, as on the command line."""

from itertools import batched, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coarea.errors import ModelError
from coarea.frontends.stan.blocks import LANE, Blocks
from coarea.frontends.stan.language.source import Source, check_brackets
from coarea.frontends.stan.language.syntax import UnparsedError, parse, parts
from coarea.frontends.stan.reference import check_types
from coarea.frontends.stan.translation import interpreting
from coarea.frontends.stan.values import StanError, Value
from coarea.model.constraint import Measure
from coarea.model.program import Values
from coarea.model.quantity import Quantity
from coarea.public import Model


class Expression:
    """A Stan expression in a program's data and parameters, as a function of `p`."""

    def __init__(self, blocks: Blocks, model: Model, text: str, where: str) -> None:
        self.text, self._blocks, self._where = " ".join(text.split()), blocks, where
        source = Source((self.text,), (where,))
        self._node = _parsed(source, "expression", "a Stan expression")
        _check_types(blocks, source)
        self.fixed: np.ndarray | None = None
        """Its value, if it depends on no parameter."""
        self.shape = jax.eval_shape(self.__call__, model.program.values.types).shape

    def __call__(self, values: Values) -> Any:
        machine = self._blocks.machine()
        for name, kind in self._blocks.types.items():
            array = values[name] if name in values else np.zeros(kind.shape)
            machine.define(name, Value(array[None], kind.axes), LANE)
        try:
            with interpreting(self._where):
                value = machine.unless_rejected(machine.evaluate(self._node, LANE).real())
                for left, operator, right in map(parts, self._node.find_data("binary")):
                    if operator == "/":
                        _refuse_rounding(*(machine.evaluate(x, LANE) for x in (left, right)))
        except StanError as error:
            raise ModelError(f"{self._where}: {error}") from None
        self.fixed = value.array[0] if value.is_data else None
        return jnp.reshape(value.array, value.shape)


def constrain(
    blocks: Blocks, model: Model, equation: str, scale: str | None, measure: Measure
) -> Model:
    where = f"the constraint {equation[:80]!r}"
    source = Source((" ".join(equation.split()),), (where,))
    texts, signs = _sides(source)
    sides = [Expression(blocks, model, text, where) for text in texts]
    if signs != ["="]:
        for pair, sign in zip(pairwise(sides), signs, strict=True):
            quantity, value, name, is_swapped = _difference(model, *pair, where)
            side = "upper" if sign.startswith("<") != is_swapped else "lower"
            model = model.bound(quantity, **{side: value}, name=name)
        return model
    quantity, value, name, _ = _difference(model, sides[0], sides[1], where)
    width: Any = scale and Expression(blocks, model, scale, f"the scale {scale[:80]!r}")
    width = width.fixed if width and width.fixed is not None else width or None
    return model.constrain(quantity, value, scale=width, measure=measure, name=name)


def _sides(source: Source) -> tuple[list[str], list[str]]:
    """The texts of an equation or of a chain of inequalities, and the signs between them."""
    wanted = 'two Stan expressions with "=", "<=" or ">=" between, as in "z = 1"'
    tree, text = _parsed(source, "relation", wanted), source.text
    if len(parts(tree)) == 2:
        at = text.index("=", parts(tree)[0].meta.end_pos)
        return [text[:at], text[at + 1 :]], ["="]
    (node,), signs = parts(tree), list[Any]()
    # In "(a < b) < c", the first comparison is a side.
    while node.data == "binary" and (sign := parts(node)[1]) in ("<", "<=", ">", ">="):
        if text.count("(", 0, sign.start_pos) > text.count(")", 0, sign.start_pos):
            break
        node, signs = parts(node)[0], [sign, *signs]
    if not signs:
        raise ModelError(f"Cannot read {source.where(1)}: it must be {wanted}.")
    ends = [0, *(x for sign in signs for x in (sign.start_pos, sign.end_pos)), len(text)]
    return [text[start:stop] for start, stop in batched(ends, 2, strict=True)], list(
        map(str, signs)
    )


def _difference(
    model: Model, left: Expression, right: Expression, where: str
) -> tuple[Quantity, np.ndarray, str, bool]:
    """A quantity, the value to compare it with, its name, and whether it is the right side."""
    if left.shape != right.shape and left.shape and right.shape:
        raise ModelError(f"{where}: its sides have the sizes {[*left.shape]} and {[*right.shape]}.")
    if is_swapped := left.fixed is not None:
        left, right = right, left
    quantity: Quantity
    if right.fixed is not None and len(right.shape) <= len(left.shape):
        name, value = left.text, right.fixed
        quantity = name if name in model.program.names else left
    else:
        name, value = f"{left.text} - ({right.text})", np.zeros(())
        quantity = lambda p: left(p) - right(p)  # noqa: E731
    return quantity, value, name, is_swapped


def _refuse_rounding(left: Value, right: Value) -> None:
    if all(x.is_int and x.is_data for x in (left, right)) and np.any(left.array % right.array):
        raise StanError("Stan rounds a quotient of integers. Write 1.0 / 2, or `%/%` to round.")


def _parsed(source: Source, start: str, wanted: str) -> Any:
    check_brackets(source)
    try:
        return parse(source, start)
    except UnparsedError:
        raise ModelError(f"Cannot read {source.where(1)}: it must be {wanted}.") from None


def _check_types(blocks: Blocks, expression: Source) -> None:
    """As the only statement of the program's model block."""
    source = blocks.source
    later = [blocks.sections[x] for x in ("model", "generated quantities") if x in blocks.sections]
    before = source.text[: later[0].meta.start_pos if later else None].split("\n")
    lines = (*before, "model { print(", expression.text, "); }")
    check_types(Source(lines, source.origins[: len(before)] + expression.origins * 3))
