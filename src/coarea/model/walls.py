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
_SUMS = {*_KEEPING_ALL, "add", "reduce_sum"}

type _Tests = Iterator[tuple[Any, bool]]
"""Comparisons, each with what it must give."""


class Wall(NamedTuple):
    """The density is zero unless lesser ≤ greater. Its parts are variables of a program."""

    term: str
    lesser: Any
    greater: Any
    comparison: Any
    holds: bool
    """What the comparison gives within the wall."""


def find_walls(run: Traced, terms: Iterable[str]) -> list[Wall]:
    """Of these terms of an `inlined` run, apart from those that no parameters can cross."""
    ranges = ranges_of(run)
    makers = {x: equation for equation in run.code.jaxpr.eqns for x in equation.outvars}

    def made(variable: Any) -> tuple[str, list[Any]]:
        maker = None if isinstance(variable, Literal) else makers.get(variable)
        return (maker.primitive.name, maker.invars) if maker else ("", [])

    def is_always(variable: Any, value: float) -> bool:
        return (ranges(variable) or Range(np.nan, np.nan))[:2] == (value, value)

    def conditions(variable: Any, void: float) -> _Tests:
        """What must be so for no element of a variable to be `void`, which is -∞ or 0."""
        name, inputs = made(variable)
        if variable.aval.dtype == bool:
            yield from comparisons(variable, True) if void == 0 else ()
        elif name == "select_n":
            yield from avoiding(inputs, void, lambda x: conditions(x, void))
        elif name == "log" and void:
            yield from conditions(inputs[0], 0.0)
        elif name in (_SUMS if void else _KEEPING_ALL) or (name == "sub" and void):
            for x in inputs[: 1 if name == "sub" else None]:
                yield from conditions(x, void)

    def avoiding(inputs: list[Any], value: float, rest: Callable[[Any], _Tests]) -> _Tests:
        """What a choice between two branches needs, if one of them always has this value."""
        for holds in (False, True) if len(inputs) == 3 else ():
            if is_always(inputs[2 - holds], value):
                yield from comparisons(inputs[0], holds)
                yield from rest(inputs[1 + holds])

    def comparisons(variable: Any, holds: bool) -> _Tests:
        """What must be so for all elements of a truth value to be `holds`."""
        name, inputs = made(variable)
        if is_always(variable, holds):
            return
        if name in ("lt", "le", "gt", "ge") and inputs[0].aval.dtype.kind == "f":
            yield variable, holds
        elif name == "select_n":
            yield from avoiding(inputs, not holds, lambda x: comparisons(x, holds))
        elif name == "not" or (name in ("eq", "ne") and is_always(inputs[1], 0)):
            yield from comparisons(inputs[0], holds == (name == "ne"))
        elif name in _KEEPING_ALL or name.removeprefix("reduce_") == ("and" if holds else "or"):
            for x in inputs:
                yield from comparisons(x, holds)

    walls = {}
    for term in sorted(terms):
        for comparison, holds in conditions(run.variables.terms[term], -np.inf):
            name, sides = made(comparison)
            lesser, greater = sides if name.startswith("l") == holds else sides[::-1]
            walls[comparison] = Wall(term, lesser, greater, comparison, holds)
    return [x for x in walls.values() if run.intermediates(x.comparison).reads()]
