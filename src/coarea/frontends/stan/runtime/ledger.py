"""What the statements add to the log density."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from coarea.frontends.stan.language.syntax import Node
from coarea.frontends.stan.runtime.memory import Store

Role = Literal["density", "target", "jacobian", "guard", "domain", "tail"]
"""A guard is written in the program, and a domain is that of a built-in function.

A tail adds nothing to the density: it notes the log of a probability that Stan may get inexactly.
"""


@dataclass(frozen=True, eq=False)
class Entry:
    """One execution of a statement, or of one summand of a `target +=`, in some lanes."""

    node: Node
    role: Role
    count: int
    """Of the lanes. An array with one lane stands for them all."""
    term: Any
    saw_data: bool = False
    label: str = ""
    """A density's distribution, or what a guard watches."""
    written: Node | None = None
    """A density's left side, or the summands of an increment."""
    subject: Any = None
    """Its value."""
    variable: Store | None = None
    """What the left side is, or is a part of."""
    normal: tuple[Any, ...] = ()
    """The location and scale, if the term is exactly a normal log density."""
    has_fixed_arguments: bool = False

    def map(self, function: Callable[[Any], Any]) -> "Entry":
        normal = tuple(map(function, self.normal))
        return replace(
            self, term=function(self.term), subject=function(self.subject), normal=normal
        )
