"""What `check` finds, and how it words what it measured of one map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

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
]
_FAULTS: tuple[Kind, ...] = ("singular", "infeasible", "tilted_prior", "improper", "conflict")
_FAULTS += ("missing_jacobian", "wrong_jacobian")
_NOT_DUE = " Its inputs have a prior of their own, so no Jacobian is due."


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
    shape = f"{name!r} maps {n} number{'s' * (n != 1)} ({', '.join(one.inputs)}) to {m}"

    def finding(kind: Kind, fact: str, *meanings: tuple[str, str]) -> Finding:
        lines = [f"  {meaning}: {code}" for meaning, code in [*meanings, *one.readings]]
        opening = f"{fact} {one.as_written} You may have meant:"
        return _located(Finding(kind, name, "\n".join([opening, *lines])), one.source)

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
            "scale, but there is in general no rigid limit, and no Jacobian or Gram term.",
        )
    elif one.rank < m and not is_infeasible:
        effect = "Each still counts as evidence" if one.is_soft else "The others can stay"
        yield finding(
            "redundant",
            f"{name!r} has {m} equations, of which {one.rank} are independent. {effect}.",
        )

    no_determinant = f"{shape}, many to one, so it has no Jacobian determinant."
    if change := one.change:
        members = [x for x in maps if x.change is change]
        partners = ", ".join(repr(x.name) for x in members if x is not one)
        inputs = ", ".join(change.inputs)
        is_partial = sum(x.n_outputs for x in members) < change.n_inputs
        fact = f"{name!r} maps {inputs} one to one"
        fact += (
            f", together with {partners}" * bool(partners) + ", given its other inputs" * is_partial
        )
        fact = fact if partners or is_partial else f"{shape}, one to one"
        places = dict.fromkeys(sources[x] for x in change.terms if x in sources)
        at = f", at {' and '.join(places)}" if places else ""
        remark = {
            "right": f" Its Jacobian is in the density already{at}, and it is correct.",
            "prior": _NOT_DUE,
        }.get(change.verdict, "")
        is_missing = one.is_soft and not one.is_surface and change.verdict == "missing"
        if is_partial and change.verdict not in ("right", "wrong"):
            # With a prior on some inputs, the statement may well be meant as a constraint.
            remark = (
                f" But {fact}, and nothing else gives {inputs} a prior: with log abs det J in "
                "those, it would have the distribution that is stated for it."
            )
            yield finding("many_to_one", f"{no_determinant}{remark * is_missing} {one.variation}")
        elif not one.is_linear or one.is_injective or partners:
            yield finding("bijection", f"{fact}.{remark} {one.variation}")
        if is_missing and not is_partial:
            yield finding(
                "missing_jacobian",
                f"{fact}, and nothing else gives those a prior. Without the term "
                f"log abs det J, {name!r} does not have the distribution that is stated for it. "
                f"{one.variation}",
                (f"{name!r} has that distribution", one.jacobian_line),
            )
        elif one.is_statement and change.verdict == "wrong":
            yield finding(
                "wrong_jacobian",
                f"{fact}, and the term that is added by hand{at}, is not log abs det J: they "
                f"differ with a standard deviation of {change.error_sd:.2g} over dispersed "
                f"points. So {name!r} does not have the distribution that is stated for it. If "
                "the term is a prior, write it with `~` or `_lpdf`.",
                (f"{name!r} has that distribution", one.jacobian_line),
            )
    elif one.is_injective:
        yield finding("bijection", f"{shape}, one to one.{_NOT_DUE} {one.variation}")
    elif one.rank < n:
        yield finding("many_to_one", f"{no_determinant} {one.variation}")
    elif m == n:
        yield finding(
            "many_to_one",
            f"{shape}, with several inverse branches, so a Jacobian alone would not give it a "
            f"stated distribution. {one.variation}",
        )


def _located(finding: Finding, source: str) -> Finding:
    return (
        replace(finding, source=source, message=f"{source}: {finding.message}")
        if source
        else finding
    )
