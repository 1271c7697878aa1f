"""The text of a program, with its includes in place and the origin of each line."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from coarea.errors import ModelError

MAX_NESTING = 100
MAX_CHARACTERS = 1_000_000
_STRING_OR_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_INCLUDE = re.compile(r'"[^"\n]*"|#include[ \t]*(?:"([^"\n]*)"|<([^>\n]*)>|(\S+))')


@dataclass(frozen=True)
class Source:
    lines: tuple[str, ...]
    """Without their comments."""
    origins: tuple[str, ...]
    """Of each line, as "model.stan:12"."""

    @cached_property
    def text(self) -> str:
        return "\n".join(self.lines)

    def where(self, line: int) -> str:
        return self.origins[min(max(line, 1), len(self.origins)) - 1]

    def quote(self, line: int, column: int) -> str:
        """The line, with a mark under the column."""
        text = self.lines[min(max(line, 1), len(self.lines)) - 1].replace("\t", " ")
        start = max(column - 60, 0)
        return f"  {text[start : start + 96]}\n  {' ' * (column - start)}^"


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        # Only comments may hold accents, so their encoding does not matter.
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"Cannot read {what} {str(path)[:200]!r}: {reason}.") from None
    if "\0" in text:
        raise ModelError(f"{path} is not UTF-8 text. If it is UTF-16, save it as UTF-8.")
    return text


def read_source(path: str | os.PathLike[str]) -> Source:
    path = Path(path)
    lines, origins, size = [], [], 0
    for line, origin in _expand(path, path.parent, ()):
        lines.append(line)
        origins.append(origin)
        size += len(line) + 1
        if size > MAX_CHARACTERS:
            raise ModelError(
                f"{origin}: the program has more than {MAX_CHARACTERS:,} characters, which is the "
                "limit. Move tables of numbers to the data."
            )
    source = Source(tuple(lines), tuple(origins))
    check_brackets(source)
    return source


def check_brackets(source: Source) -> None:
    """Stan's own parser is recursive, so it must not see deep nesting."""
    depth = 0
    for line, origin in zip(source.lines, source.origins, strict=True):
        for token in re.findall(r'"[^"]*"|[][(){}]', line):
            depth += (token in "([{") - (token in ")]}")
            if depth > MAX_NESTING:
                raise too_deep(origin)


def too_deep(where: str) -> ModelError:
    return ModelError(
        f"{where}: the code is nested more than {MAX_NESTING} levels deep, which is the limit. "
        "Give some of its parts names of their own."
    )


def _expand(path: Path, root: Path, including: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    text = _STRING_OR_COMMENT.sub(_blank_comment, read_text(path, "the Stan program"))
    name = Path(os.path.relpath(path, root)).as_posix()
    including = (*including, path.resolve())
    for number, line in enumerate(text.split("\n"), 1):
        origin, done = f"{name}:{number}", 0
        for match in filter(lambda match: match.lastindex, _INCLUDE.finditer(line)):
            wanted = match[match.lastindex or 0]
            found = [x for x in (root / wanted, path.parent / wanted) if os.path.isfile(x)]
            if not found:
                raise ModelError(f"{origin}: the included file {wanted!r} is not in {root}.")
            if found[0].resolve() in including:
                raise ModelError(f"{origin}: {wanted!r} includes itself.")
            if len(including) > MAX_NESTING:
                raise too_deep(origin)
            yield line[done : match.start()], origin
            yield from _expand(found[0], root, including)
            done = match.end()
        yield line[done:], origin


def _blank_comment(match: re.Match[str]) -> str:
    text = match[0]
    is_closed_comment = text.startswith("//") or (len(text) > 3 and text.endswith("*/"))
    return re.sub(r"[^\n]", " ", text) if is_closed_comment else text
