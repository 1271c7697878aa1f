"""Constraints whose sides and scale are Stan expressions, as on the command line."""

from collections.abc import Callable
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
    tree = _parsed(source, "equation", 'two Stan expressions with one "=" between, as in "z = 1"')
    sign = source.text.index("=", parts(tree)[0].meta.end_pos)
    left, right = (
        Expression(blocks, model, text, where)
        for text in (source.text[:sign], source.text[sign + 1 :])
    )
    if left.shape != right.shape and left.shape and right.shape:
        raise ModelError(f"{where}: its sides have the sizes {[*left.shape]} and {[*right.shape]}.")
    if left.fixed is not None:
        left, right = right, left
    quantity: Callable[[Values], Any] | str
    if right.fixed is not None and len(right.shape) <= len(left.shape):
        name, value = left.text, right.fixed
        quantity = name if name in model.program.names else left
    else:
        name, value = f"{left.text} - ({right.text})", np.zeros(())
        quantity = lambda p: left(p) - right(p)  # noqa: E731
    width: Any = scale and Expression(blocks, model, scale, f"the scale {scale[:80]!r}")
    width = width.fixed if width and width.fixed is not None else width or None
    return model.constrain(quantity, value, scale=width, measure=measure, name=name)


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
