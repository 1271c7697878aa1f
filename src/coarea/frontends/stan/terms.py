"""Gather a run's entries into one named term for each statement."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import Node, parts, root_name, text_of
from coarea.frontends.stan.library.univariate import CONTINUOUS
from coarea.frontends.stan.runtime.densities import DENSITY_CALL
from coarea.frontends.stan.runtime.ledger import Entry
from coarea.frontends.stan.runtime.memory import Store
from coarea.frontends.stan.values import padded, xp
from coarea.model.program import Values

# A parameter that is tied this closely to others is constrained by them, more than declared.
_TIGHT = 0.1
_MAX_NAME = 60
LEAST_TAIL = "log of the least tail"
"""Its name among the values of a program that is compared with Stan's."""


@dataclass
class Terms:
    source: Source
    variables: dict[str, Store]
    """At the top level of the program."""
    parameters: dict[str, bool]
    """Whether each is declared without bounds."""
    terms: Values = field(default_factory=dict)
    subjects: Values = field(default_factory=dict)
    normals: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    likelihood: set[str] = field(default_factory=set)
    unclassified: set[str] = field(default_factory=set)
    proper: set[str] = field(default_factory=set)
    empty: list[Node] = field(default_factory=list)
    """The densities that have no variates."""
    accepts: Values = field(default_factory=dict)
    """For a term: whether the functions that its statement calls accept their arguments."""
    placeholders: set[str] = field(default_factory=set)
    """The terms that are zero, and exist only for that: those of assignments."""
    least_tail: Any = 0.0
    _names: dict[int, str] = field(default_factory=dict)
    """Of a term of each statement."""

    def gather(self, ledger: list[Entry]) -> None:
        self._gather_statements([x for x in ledger if x.role not in ("domain", "tail")])
        guards: dict[str, list[Any]] = {}
        for entry in (x for x in ledger if x.role == "domain"):
            name = self._names.get(id(entry.node), f"domain (line {self._line(entry)})")
            if name not in self.terms:
                self.placeholders.add(self._add(name, entry, 0.0))
            guards.setdefault(name, []).append(entry.term)
        self.accepts = {name: (jnp.concatenate(x) == 0).all() for name, x in guards.items()}
        if tails := [x.term.reshape(-1) for x in ledger if x.role == "tail"]:
            logs = jnp.concatenate(tails)
            self.least_tail = jnp.where(jnp.isnan(logs), 0.0, logs).min(initial=0.0)

    def guarded(self) -> tuple[Values, dict[str, tuple[Any, Any]]]:
        """The terms and normals that `accepts` names, with no density where it is false."""
        terms, normals = {}, {}
        for name, holds in self.accepts.items():
            terms[name] = jnp.where(holds, self.terms[name], -np.inf)
            if name in self.normals:
                normals[name] = (
                    jnp.where(holds, self.normals[name][0], np.nan),
                    self.normals[name][1],
                )
        return terms, normals

    def _gather_statements(self, ledger: list[Entry]) -> None:
        statements: dict[Any, list[Entry]] = {}
        for entry in ledger:
            # A statement in a function may be about data in one call, and a parameter in the next.
            about = isinstance(entry.subject, np.ndarray), entry.label
            statements.setdefault((id(entry.node), entry.role, about), []).append(entry)
        used = {id(entry.node) for entry in ledger if entry.term.size or entry.role != "density"}
        self.empty = [*{id(x.node): x.node for x in ledger if id(x.node) not in used}.values()]
        for entries in statements.values():
            term = _gathered(entries, [entry.term for entry in entries])
            if not term.size:
                continue
            if entries[0].role == "density":
                self._density(entries, term)
            elif not (isinstance(term, np.ndarray) and np.isfinite(term).all()):
                self._increment(entries, term)

    def _increment(self, entries: list[Entry], term: Any) -> None:
        first = entries[0]
        calls = [
            x
            for x in (first.written or first.node).find_data("call")
            if DENSITY_CALL.fullmatch(parts(x)[0])
        ]
        subjects = {root_name(parts(parts(call)[1])[0]) for call in calls}
        # `check` takes a term called "target" or "jacobian" for a hand-written adjustment.
        kind = first.label or ("densities" if calls else first.role)
        name = self._add(f"{kind} (line {self._line(first)})", first, term)
        if first.role == "target" and any(entry.saw_data for entry in entries):
            is_mixture = subjects and all(map(self._is_observed, subjects))
            (self.likelihood if is_mixture else self.unclassified).add(name)

    def _is_observed(self, name: str | None) -> bool:
        store = self.variables.get(name or "")
        return bool(store and store.from_data and isinstance(store.read(store.home), np.ndarray))

    def _density(self, entries: list[Entry], term: Any) -> None:
        first: Any = entries[0]
        subject = _gathered(entries, [entry.subject for entry in entries])
        named = [
            x for x, store in self.variables.items() if all(e.variable is store for e in entries)
        ]
        variable = named[0] if named else ""
        is_whole = bool(variable) and subject.size == self.variables[variable].size
        is_tied = (
            bool(first.normal) and not first.has_fixed_arguments and _is_tight(first.normal[1])
        )
        text = text_of(first.written, self.source)[:_MAX_NAME]
        if variable in self.parameters and is_tied:
            text = f"{text} (line {self._line(first)})"
        elif is_whole:
            text = variable
        name = self._add(text, first, term, may_be_variable=is_whole)
        if variable not in self.parameters:
            self.subjects[name] = jnp.asarray(subject)
        elif name == variable and self._is_proper(entries, variable):
            self.proper.add(name)
        if isinstance(subject, np.ndarray):
            self.likelihood.add(name)
        if first.normal:
            residuals, scales = zip(*map(_residual_and_scale, entries), strict=True)
            self.normals[name] = tuple(
                jnp.asarray(_gathered(entries, x)) for x in (residuals, scales)
            )  # type: ignore[assignment]

    def _is_proper(self, entries: list[Entry], name: str) -> bool:
        """A density whose arguments are data integrates to a constant, even within bounds."""
        first: Any = entries[0]
        if all(entry.label and entry.has_fixed_arguments for entry in entries):
            return True
        # Otherwise it must be about the whole of a parameter that it does not mention again.
        mentions = [x for x in first.node.find_data("variable") if parts(x)[0] == name]
        is_known = first.label in CONTINUOUS and len(entries) == len(mentions) == 1
        others = {str(parts(x)[0]) for x in first.node.find_data("variable")} - {name}
        is_direct = all(x in self.parameters or self._is_observed(x) for x in others)
        return is_known and is_direct and self.parameters[name]

    def _add(self, name: str, entry: Entry, term: Any, may_be_variable: bool = False) -> str:
        if name in self.terms or (name in self.variables and not may_be_variable):
            name = f"{name} (line {self._line(entry)})"
        while name in self.terms:
            name += "'"
        self.terms[name] = jnp.asarray(term, float)
        self._names[id(entry.node)] = name
        self.sources[name] = self.source.where(entry.node.meta.line)
        return name

    def _line(self, entry: Entry) -> str:
        return self.source.where(entry.node.meta.line).rpartition(":")[2]


def _is_tight(scale: Any) -> bool:
    return isinstance(scale, np.ndarray) and bool((scale < _TIGHT).all())


def _residual_and_scale(entry: Entry) -> tuple[Any, Any]:
    subject, location, scale = (padded(x, entry.term.ndim) for x in (entry.subject, *entry.normal))
    return tuple(xp.broadcast_to(x, entry.term.shape) for x in (subject - location, scale))  # type: ignore[return-value]


def _gathered(entries: list[Entry], arrays: Any) -> Any:
    """A statement that ran once keeps its shape. Otherwise its lanes are laid end to end."""
    if len(entries) == entries[0].count == 1:
        return arrays[0].reshape(arrays[0].shape[1:])
    pieces = [
        xp.broadcast_to(x, shape := (entry.count, *x.shape[1:])).reshape(prod(shape))
        for entry, x in zip(entries, arrays, strict=True)
    ]
    return xp.concatenate(pieces) if pieces[1:] else pieces[0]
