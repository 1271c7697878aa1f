"""Edit a program so that stanli's result can be compared. Its lines keep their numbers."""

import re
from collections.abc import Iterator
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


def precise(source: Source, program: Node) -> Source:
    """With tight tolerances. At looser ones two solvers differ, which would hide a fault."""
    return _edited(source, [*_tolerances(program)])


def comparable(source: Source, program: Node, empty: list[Node]) -> Source:
    """Precise, in coordinates that coarea knows, and with stand-ins for what stanli lacks."""
    stand_ins = _stand_ins()
    edits = [*_tolerances(program), *_plain_types(source, program), *_prints(program)]
    edits += [*_jacobians(program), *_renamed_calls(program, stand_ins)]
    # stanli takes an empty array of integers for one of reals.
    edits += [
        (x.meta.start_pos, x.meta.end_pos, "{}" if x.data == "tilde" else "0.0") for x in empty
    ]
    if used := sorted(
        {name for *_, text in edits for name in re.findall(r"\w+", text)} & stand_ins.keys()
    ):
        edits.append(_definitions(program, " ".join(stand_ins[name] for name in used)))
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
        is_native = name in defined or (name == "log_mix" and len(parts(arguments)) == 3)
        if f"coarea_{name}" in stand_ins and not is_native:
            yield name.start_pos, name.end_pos, f"coarea_{name}"


def _stand_ins() -> dict[str, str]:
    """Each on one line, by name."""
    text = re.sub(r"//.*", "", (files(__package__) / "stand_ins.stan").read_text("utf-8"))
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return {re.findall(r"coarea_\w+", x)[0]: x for x in paragraphs if x}


def _definitions(program: Node, code: str) -> Edit:
    if functions := sections(program).get("functions"):
        return functions.meta.end_pos - 1, functions.meta.end_pos - 1, code
    start = branches(program)[0].meta.start_pos
    return start, start, f"functions {{ {code} }} "
