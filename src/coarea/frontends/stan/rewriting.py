"""Edit a program so that stanli's result can be compared. Its lines keep their numbers."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files

from coarea.frontends.stan import types
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import (
    Node,
    branches,
    declarations,
    parts,
    root_name,
    sections,
    text_of,
    word,
)
from coarea.frontends.stan.library.odes import SOLVERS

Edit = tuple[int, int, str]
_PRECISE = ", 1e-10, 1e-13, 100000"
_PLACEHOLDERS = {
    "KERNEL": ("exp_quad", "exponential", "matern32", "matern52"),
    "WEIGHTS": ("vector", "row_vector", "array[] real"),
}


def precise(source: Source, program: Node) -> Source:
    """With tight tolerances. At looser ones two solvers differ, which would hide a fault."""
    return _edited(source, [*_tolerances(program)])


def comparable(
    source: Source, program: Node, empty: Sequence[Node], without: str, is_second_try: bool
) -> Source:
    """Precise, in coordinates that coarea knows, and with stand-ins for what stanli cannot do.

    The block `without` and the `empty` densities are left out.
    """
    stand_ins = _stand_ins(is_second_try)
    edits = [*_tolerances(program), *_plain_types(source, program), *_prints(program)]
    edits += [*_jacobians(program), *_renamed_calls(program, stand_ins)]
    # stanli takes an empty array of integers for one of reals.
    edits += [
        (x.meta.start_pos, x.meta.end_pos, "{}" if x.data == "tilde" else "0.0") for x in empty
    ]
    if block := sections(program).get(without):
        edits.append((block.meta.start_pos, block.meta.end_pos, ""))
    used: dict[str, str] = {}
    pending = [text for *_, text in edits]
    while pending:
        for name in sorted(set(re.findall(r"\w+", pending.pop())) & stand_ins.keys() - used.keys()):
            used[name] = stand_ins[name]
            pending.append(used[name])
    if used:
        edits.append(_definitions(program, " ".join(used.values())))
    return _edited(source, edits)


def transformed_data(source: Source, program: Node) -> Source:
    """A program without parameters, which generates "coarea_x" for each transformed datum x."""
    section, text = sections(program)["transformed data"], source.text
    copies = " ".join(
        f"{text_of(kind, source)} coarea_{name} = {name};" for name, kind in declarations(section)
    )
    end = section.meta.end_pos
    return _edited(
        source, [(end, len(text), f" generated quantities {{ {copies} }}"), *_prints(program)]
    )


def _edited(source: Source, edits: list[Edit]) -> Source:
    text, pieces, done = source.text, [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        if start >= done:  # Otherwise it lies within a part that was replaced.
            pieces += [text[done:start], new, "\n" * text.count("\n", start, end)]
            done = end
    return Source(tuple("".join([*pieces, text[done:]]).split("\n")), source.origins)


def _tolerances(program: Node) -> Iterator[Edit]:
    generated = sections(program).get("generated quantities")
    for call in program.find_data("call"):
        name, arguments = parts(call)[0], parts(parts(call)[1])
        if name not in SOLVERS or (generated and call.meta.start_pos > generated.meta.start_pos):
            continue
        is_old = name.startswith("integrate")
        before = 7 if is_old else 4
        after = before + 3 * (len(arguments) > 7 if is_old else name.endswith("_tol"))
        # An argument's own span leaves out its parentheses.
        start, end = (arguments[i - 1].meta.container_end_pos for i in (before, after))
        yield start, end, _PRECISE
        if name == "integrate_ode" or (not is_old and after == before):
            yield name.end_pos, name.end_pos, "_rk45" if is_old else "_tol"


def _plain_types(source: Source, program: Node) -> Iterator[Edit]:
    """As plain vectors and matrices, the parameters have the same values under any transform."""
    section = sections(program).get("parameters")
    for kind in section.find_data("type") if section else ():
        _, base, _, sizes = parts(kind)
        if word(base) in types.STRUCTURED:
            is_matrix = types.STRUCTURED[word(base)][0] == "rc"
            yield base.meta.start_pos, base.meta.end_pos, "matrix" if is_matrix else "vector"
            if is_matrix and len(parts(sizes)) == 1:
                end = sizes.meta.end_pos - 1
                size = source.text[sizes.meta.start_pos + 1 : end].replace("\n", " ")
                yield end, end, f", {size}"


def _prints(program: Node) -> Iterator[Edit]:
    """stanli would write to the process's output."""
    for statement in program.find_data("effect"):
        if parts(parts(statement)[0])[0] == "print":
            yield statement.meta.start_pos, statement.meta.end_pos, "{}"


def _jacobians(program: Node) -> Iterator[Edit]:
    increments = [
        x for x in program.find_data("assignment") if root_name(parts(x)[0]) == "jacobian"
    ]
    if not increments:
        return
    for node in increments:
        yield (
            node.meta.start_pos,
            parts(node)[1].meta.end_pos,
            "{ real coarea_zero = coarea_jacobian_lp(",
        )
        yield node.meta.end_pos - 1, node.meta.end_pos, "); }"
    defined = {parts(x)[1] for x in program.find_data("function")}
    for name in program.scan_values(lambda x: isinstance(x, str) and x in defined):
        if name.endswith("_jacobian"):
            yield name.end_pos, name.end_pos, "_lp"


def _renamed_calls(program: Node, stand_ins: dict[str, str]) -> Iterator[Edit]:
    defined = {parts(x)[1] for x in program.find_data("function")}
    for name, arguments in map(parts, program.find_data("call")):
        is_pair = name == "log_mix" and len(parts(arguments)) == 3
        stand_in = f"coarea_{name}{'_of_two' * is_pair}"
        if stand_in in stand_ins and name not in defined:
            yield name.start_pos, name.end_pos, stand_in


@cache
def _stand_ins(with_all: bool) -> dict[str, str]:
    """Each on one line, by name."""
    text = (files(__package__) / "stand_ins.stan").read_text("utf-8")
    text = re.sub(r"//.*\n", "", text if with_all else text.partition("// ON DEMAND")[0])
    found: dict[str, str] = {}
    for paragraph in filter(None, (" ".join(x.split()) for x in text.split("\n\n"))):
        key = next((x for x in _PLACEHOLDERS if x in paragraph), "")
        for code in [paragraph.replace(key, x) for x in _PLACEHOLDERS.get(key, ())] or [paragraph]:
            name = re.findall(r"coarea_\w+", code)[0]
            found[name] = f"{found.get(name, '')} {code}"
    return found


def _definitions(program: Node, code: str) -> Edit:
    if functions := sections(program).get("functions"):
        return functions.meta.end_pos - 1, functions.meta.end_pos - 1, code
    start = branches(program)[0].meta.start_pos
    return start, start, f"functions {{ {code} }} "
