"""Parse a program, and answer questions about its tree."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from lark import Lark, Tree, UnexpectedInput

from coarea.errors import ModelError
from coarea.frontends.stan.language.source import MAX_NESTING, Source, too_deep

Node = Tree[Any]
LOOPS = ("for_range", "for_each", "while_loop")


class UnparsedError(ModelError):
    """Either Stan's compiler has a better message, or the syntax is not supported."""


@cache
def _parser() -> Lark:
    return Lark.open(
        "grammar.lark",
        rel_to=__file__,
        parser="lalr",
        start=["program", "relation", "expression"],
        propagate_positions=True,
    )


def parse(source: Source, start: str = "program") -> Node:
    try:
        tree = _parser().parse(source.text, start)
    except UnexpectedInput as error:
        raise UnparsedError(
            f"{source.where(error.line)}: coarea cannot read this syntax. It does not support "
            f"tuples or complex numbers.\n{source.quote(error.line, max(error.column - 1, 0))}"
        ) from None
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > 2 * MAX_NESTING and not node.meta.empty:
            raise too_deep(source.where(node.meta.line))
        pending += [(child, depth + 1) for child in branches(node)]
    return tree


def parts(node: Node) -> list[Any]:
    return node.children


def branches(node: Node) -> list[Node]:
    return [child for child in node.children if isinstance(child, Tree)]


def word(node: Node) -> str:
    """The keyword or the name that a node consists of."""
    return " ".join(parts(node))


def sections(program: Node) -> dict[str, Node]:
    return {word(parts(section)[0]): section for section in branches(program)}


def declarations(section: Node | None) -> Iterator[tuple[str, Node]]:
    """The name and the type of each variable at the top level of a section."""
    for statement in branches(section) if section else ():
        if statement.data == "declaration":
            kind, *declared = parts(statement)
            yield from ((str(parts(one)[0]), kind) for one in declared)


def text_of(node: Node, source: Source) -> str:
    return " ".join(source.text[node.meta.start_pos : node.meta.end_pos].split())


def root_name(node: Node) -> str | None:
    """The variable that an expression is, or is a part of."""
    while node.data == "indexed":
        node = parts(node)[0]
    return word(node) if node.data == "variable" else None


def jumps(node: Node) -> frozenset[str]:
    """Which of `break`, `continue` and `return` may leave this statement."""
    if "jumps" not in vars(node.meta):
        found = frozenset({str(node.data)} & {"break", "continue", "return"})
        found = found.union(*map(jumps, branches(node)))
        vars(node.meta)["jumps"] = found & {"return"} if node.data in LOOPS else found
    return vars(node.meta)["jumps"]


def summands(node: Node, sign: int = 1) -> Iterator[tuple[int, Node]]:
    if node.data == "binary" and parts(node)[1] in "+-":
        left, operator, right = parts(node)
        yield from summands(left, sign)
        yield from summands(right, sign if operator == "+" else -sign)
    else:
        yield sign, node


def increments(assignment: Node) -> list[tuple[int, Node]] | None:
    """What `x += e`, `x -= e` or `x = x + e` adds; None for any other assignment."""
    target, operator, value = parts(assignment)
    if word(operator) in ("+=", "-="):
        return [(1 if word(operator) == "+=" else -1, value)]
    first, *rest = summands(value)
    return rest if word(operator) == "=" and rest and first == (1, target) else None


def assigned(body: Node) -> dict[str, bool]:
    """The variables that a statement assigns, and whether it does nothing but add to them."""
    mentions: dict[str | None, int] = {}
    for node in body.iter_subtrees_topdown():
        if node.data == "variable":
            mentions[word(node)] = mentions.get(word(node), 0) + 1
    targets = []
    for node in body.find_data("assignment"):
        targets.append(name := root_name(parts(node)[0]))
        if increments(node):
            mentions[name] -= 2 if word(parts(node)[1]) == "=" else 1
    return {name: not mentions[name] for name in targets if name}
