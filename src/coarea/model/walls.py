"""Find, in a program's operations, the comparisons outside which a term of the density is -∞.

All front ends come to this form: Stan's bounds on transformed parameters, a uniform statement on an
unbounded parameter, and a factor such as `where(z > 0, 0, -inf)`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from coarea.model.ranges import Range, ranges_of
from coarea.model.traced import RESHAPES, Traced

_KEEPING_ALL = {*RESHAPES, "concatenate", "stack", "transpose"}

type _Masks = tuple[tuple[Any, bool], ...]
"""Truth values of the data, each with what it is at the elements that are meant."""
type _Tests = Iterator[tuple[Any, bool, _Masks]]
"""Comparisons, each with what it must give, and where."""


class Wall(NamedTuple):
    """The density is zero unless lesser ≤ greater. Its parts are variables of a program."""

    term: str
    lesser: Any
    greater: Any
    comparison: Any
    holds: bool
    """What the comparison gives within the wall."""
    where: np.ndarray
    """Which of its elements are walls."""


def find_walls(run: Traced, terms: Iterable[str]) -> list[Wall]:
    """Of these terms of an `inlined` run, apart from those that no parameters can cross."""
    reader, walls = _Reader(run), []
    for term in sorted(terms):
        for comparison, holds, masks in reader.avoiding(run.variables.terms[term], -np.inf, ()):
            name, sides = reader.made(comparison)
            lesser, greater = sides if name.startswith("l") == holds else sides[::-1]
            where = np.ones(comparison.aval.size, bool)
            for mask, value in masks:
                where &= np.ravel(run.intermediates(mask).given({})).astype(bool) == value
            if where.any():
                where = where.reshape(comparison.aval.shape)
                walls.append(Wall(term, lesser, greater, comparison, holds, where))
    return walls


class _Reader:
    """It follows a variable back to the comparisons that decide it."""

    def __init__(self, run: Traced) -> None:
        self._run, self._ranges, self._varying = run, ranges_of(run), set(run.code.jaxpr.invars)
        self._makers = {x: equation for equation in run.code.jaxpr.eqns for x in equation.outvars}
        for equation in run.code.jaxpr.eqns:
            if not all(map(self._is_data, equation.invars)):
                self._varying.update(equation.outvars)

    def made(self, variable: Any) -> tuple[str, list[Any]]:
        maker = None if self._is_data(variable) else self._makers.get(variable)
        if maker and maker.primitive.name == "gather" and self._is_shuffle(maker):
            return "transpose", maker.invars[:1]
        return (maker.primitive.name, maker.invars) if maker else ("", [])

    def avoiding(self, variable: Any, void: float, masks: _Masks) -> _Tests:
        """What must be so for no element of a variable to be `void`, which is -∞ or 0."""
        name, inputs = self._made_under(variable, masks)
        if variable.aval.dtype == bool:
            yield from self._being(variable, True, masks) if void == 0 else ()
        elif name == "select_n":
            yield from self._choosing(inputs, void, masks, lambda x, y: self.avoiding(x, void, y))
        elif name == "log" and void:
            yield from self.avoiding(inputs[0], 0.0, masks)
        elif name in _KEEPING_ALL or (void and name in ("add", "sub", "reduce_sum")):
            for x in inputs[: 1 if name == "sub" else None]:
                yield from self.avoiding(x, void, masks)

    def _being(self, variable: Any, holds: bool, masks: _Masks) -> _Tests:
        """What must be so for all elements of a truth value to be `holds`."""
        name, inputs = self._made_under(variable, masks)
        if self._is_always(variable, holds):
            return
        own, *data = sorted(inputs, key=self._is_data) or [None]
        is_masked = len(data) == 1 and self._is_data(data[0]) and self._is_truth(data[0])
        if name in ("lt", "le", "gt", "ge") and inputs[0].aval.dtype.kind == "f":
            yield variable, holds, masks
        elif name == "select_n":
            yield from self._choosing(
                inputs, not holds, masks, lambda x, y: self._being(x, holds, y)
            )
        elif name == "not":
            yield from self._being(own, not holds, masks)
        elif name in _KEEPING_ALL or name.removeprefix("reduce_") == ("and" if holds else "or"):
            for x in inputs:
                yield from self._being(x, holds, masks)
        elif name in ("and", "or") and is_masked:
            yield from self._being(own, holds, (*masks, (data[0], not holds)))
        elif name in ("eq", "ne") and is_masked and self._is_truth(own):
            for value in (False, True):
                wanted = value == (holds == (name == "eq"))
                if self._is_always(data[0], value):
                    yield from self._being(own, wanted, masks)
                elif not self._is_always(data[0], not value):
                    yield from self._being(own, wanted, (*masks, (data[0], value)))

    def _choosing(
        self, inputs: list[Any], value: float, masks: _Masks, rest: Callable[[Any, _Masks], _Tests]
    ) -> _Tests:
        """What a choice between two branches needs to avoid a value. `rest` follows a branch."""
        for holds in (False, True) if len(inputs) == 3 else ():
            if self._is_always(inputs[2 - holds], value):
                yield from self._being(inputs[0], holds, masks)
                yield from rest(inputs[1 + holds], masks)
            elif self._is_data(inputs[0]):
                yield from rest(inputs[1 + holds], (*masks, (inputs[0], holds)))

    def _made_under(self, variable: Any, masks: _Masks) -> tuple[str, list[Any]]:
        """A mask can be followed only while the elements keep their places."""
        name, inputs = self.made(variable)
        is_moved = name in _KEEPING_ALL - RESHAPES or name.startswith("reduce")
        is_lost = is_moved or any(x.aval.size not in (1, variable.aval.size) for x, _ in masks)
        return ("", []) if masks and is_lost else (name, inputs)

    def _is_shuffle(self, gather: Any) -> bool:
        """Whether a gather keeps every element of a vector."""
        (operand, indices), (result,) = gather.invars, gather.outvars
        if not (
            operand.aval.shape == result.aval.shape == (indices.aval.size,)
            and self._is_data(indices)
        ):
            return False
        places = np.ravel(self._run.intermediates(indices).given({}))
        return np.array_equal(np.sort(places), np.arange(len(places)))

    def _is_data(self, variable: Any) -> bool:
        return isinstance(variable, Literal) or variable not in self._varying

    def _is_truth(self, variable: Any) -> bool:
        """Whether it is a boolean, or a whole number that is 0 or 1."""
        low, high, _ = self._ranges(variable) or Range(-1, 2)
        return variable.aval.dtype.kind in "biu" and low >= 0 and high <= 1

    def _is_always(self, variable: Any, value: float) -> bool:
        return (self._ranges(variable) or Range(np.nan, np.nan))[:2] == (value, value)
