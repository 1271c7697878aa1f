"""Edit a program so that stanli's result can be compared. Its lines keep their numbers."""

from collections.abc import Iterator

from coarea.frontends.stan import types
from coarea.frontends.stan.language.source import Source
from coarea.frontends.stan.language.syntax import Node, branches, parts, root_name, sections, word
from coarea.frontends.stan.library.odes import SOLVERS

Edit = tuple[int, int, str]
_ADDER = "coarea_jacobian_lp"
_ADDED_TYPES = ("real", "vector", "row_vector", "matrix", "array[] real")
_PRECISE = ", 1e-10, 1e-13, 100000"


def precise(source: Source, program: Node) -> Source:
    """With tight tolerances. At looser ones two solvers differ, which would hide a fault."""
    return _edited(source, [*_tolerances(program)])


def comparable(source: Source, program: Node) -> Source:
    """Precise, in coordinates that coarea knows, and without `jacobian +=`, which stanli lacks."""
    edits = [*_tolerances(program), *_plain_types(source, program), *_jacobians(program)]
    return _edited(source, edits)


def _edited(source: Source, edits: list[Edit]) -> Source:
    text = source.text
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + "\n" * text[start:end].count("\n") + text[end:]
    return Source(tuple(text.split("\n")), source.origins)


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


def _jacobians(program: Node) -> Iterator[Edit]:
    increments = [
        x for x in program.find_data("assignment") if root_name(parts(x)[0]) == "jacobian"
    ]
    if not increments or any(parts(x)[0] == "jacobian" for x in program.find_data("declared")):
        return
    for node in increments:
        yield node.meta.start_pos, parts(node)[1].meta.end_pos, f"{_ADDER}("
        yield node.meta.end_pos - 1, node.meta.end_pos - 1, ")"
    defined = {parts(x)[1] for x in program.find_data("function")}
    for name in program.scan_values(lambda x: isinstance(x, str) and x in defined):
        if name.endswith("_jacobian"):
            yield name.end_pos, name.end_pos, "_lp"
    adders = " ".join(f"void {_ADDER}({x} x) {{ target += x; }}" for x in _ADDED_TYPES)
    if functions := sections(program).get("functions"):
        yield functions.meta.end_pos - 1, functions.meta.end_pos - 1, adders
    else:
        start = branches(program)[0].meta.start_pos
        yield start, start, f"functions {{ {adders} }} "
