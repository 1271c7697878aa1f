"""What `check` finds, and how it words what it measured of one map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from coarea.analysis.jacobians import Change
from coarea.analysis.maps import Map, Maps

Kind = Literal[
    "linear",
    "bijection",
    "many_to_one",
    "over_identified",
    "redundant",
    "singular",
    "infeasible",
    "missing_jacobian",
    "wrong_jacobian",
    "tilted_prior",
    "improper",
    "conflict",
    "bound",
]
_FAULTS: tuple[Kind, ...] = ("singular", "infeasible", "tilted_prior", "improper", "conflict")
_FAULTS += ("missing_jacobian", "wrong_jacobian")
_NOT_DUE = " Its inputs have a prior of their own, so no Jacobian is due."
_ON_DATA = (
    " But if its left side transforms data by parameters, as (y - mu) / sigma does, the Jacobian "
    "with respect to the data is due, and `check` has not judged that."
)


@dataclass(frozen=True)
class Finding:
    kind: Kind
    quantity: str
    message: str
    source: str = ""
    """Of a statement in a Stan program, as "model.stan:12"."""

    @property
    def is_fault(self) -> bool:
        return self.kind in _FAULTS


def describe(
    one: Map, maps: Maps, sources: Mapping[str, str], is_infeasible: bool
) -> Iterator[Finding]:
    name, m, n = one.name, one.n_outputs, one.n_inputs
    shape = _shape(one)
    finding = partial(_finding, one)
    if one.is_linear:
        yield finding(
            "linear",
            f"{name!r} is linear in the parameters, so ½ log det G is constant, both measures "
            "agree, and no adjustment changes anything.",
        )
    if m > n and (one.is_soft or is_infeasible):
        yield finding(
            "over_identified",
            f"{shape}: more equations than parameters. That is a valid likelihood at any positive "
            "scale, but there is in general no rigid limit, and no Jacobian or Gram term."
            + _ON_DATA
            * one.is_statement,
        )
    elif one.rank < m and not is_infeasible:
        effect = "Each still counts as evidence" if one.is_soft else "The others can stay"
        yield finding(
            "redundant",
            f"{name!r} has {m} equations, of which {one.rank} are independent. {effect}.",
        )

    if one.change:
        partners = [x for x in maps if x.change is one.change and x is not one]
        yield from _describe_change(one, one.change, partners, sources)
    elif one.is_injective:
        yield finding("bijection", f"{shape}, one to one.{_NOT_DUE} {one.variation}")
    elif one.rank < n:
        yield _many_to_one(one)
    elif m == n:
        yield finding(
            "many_to_one",
            f"{shape}, with several inverse branches, so a Jacobian alone would not give it a "
            f"stated distribution. {one.variation}",
        )


def _describe_change(
    one: Map, change: Change, partners: list[Map], sources: Mapping[str, str]
) -> Iterator[Finding]:
    name, inputs = one.name, ", ".join(change.inputs)
    is_partial = sum(x.n_outputs for x in (one, *partners)) < change.n_inputs
    clauses = [f"together with {', '.join(repr(x.name) for x in partners)}"] * bool(partners)
    clauses += ["given its other inputs"] * is_partial
    fact = f"{name!r} maps {inputs} one to one" if clauses else f"{_shape(one)}, one to one"
    fact = ", ".join([fact, *clauses])
    places = dict.fromkeys(sources[x] for x in change.terms if x in sources)
    at = f", at {' and '.join(places)}" if places else ""
    is_missing = one.is_soft and not one.is_surface and change.verdict == "missing"
    remedy = f"{name!r} has that distribution", one.jacobian_line

    if is_partial and change.verdict not in ("right", "wrong"):
        # With a prior on some inputs, the statement may well be meant as a constraint.
        remark = (
            f" But {fact}, and nothing else gives {inputs} a prior: with log abs det J in "
            "those, it would have the distribution that is stated for it."
        )
        yield _many_to_one(one, remark * is_missing)
        return
    remark = {
        "right": f" Its Jacobian is in the density already{at}, and it is correct.",
        "prior": _NOT_DUE,
    }.get(change.verdict, "")
    yield _finding(one, "bijection", f"{fact}.{remark} {one.variation}")
    if is_missing:
        yield _finding(
            one,
            "missing_jacobian",
            f"{fact}, and nothing else gives those a prior. Without the term log abs det J, "
            f"{name!r} does not have the distribution that is stated for it. {one.variation}",
            remedy,
        )
    elif one.is_statement and change.verdict == "wrong":
        yield _finding(
            one,
            "wrong_jacobian",
            f"{fact}, and the term that is added by hand{at}, is not log abs det J: they differ "
            f"with a standard deviation of {change.error_sd:.2g} over dispersed points. So "
            f"{name!r} does not have the distribution that is stated for it. If the term is a "
            "prior, write it with `~` or `_lpdf`.",
            remedy,
        )


def _shape(one: Map) -> str:
    count = f"{one.n_inputs} number{'s' * (one.n_inputs != 1)}"
    return f"{one.name!r} maps {count} ({', '.join(one.inputs)}) to {one.n_outputs}"


def _many_to_one(one: Map, remark: str = "") -> Finding:
    rank = f" with rank {one.rank}" * (one.n_outputs >= one.n_inputs > one.rank)
    fact = f"{_shape(one)}{rank}, many to one, so it has no Jacobian determinant."
    return _finding(one, "many_to_one", f"{fact}{remark} {one.variation}")


def _finding(one: Map, kind: Kind, fact: str, *meanings: tuple[str, str]) -> Finding:
    lines = [f"  {meaning}: {code}" for meaning, code in [*meanings, *one.readings]]
    opening = f"{one.source}: " * bool(one.source) + f"{fact} {one.as_written} You may have meant:"
    return Finding(kind, one.name, "\n".join([opening, *lines]), one.source)
