"""What analyses return: a table, and some sentences."""

import html
import textwrap
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_ROWS = 60


class Report(ABC):
    """Prints as a table in a terminal and in a notebook."""

    @abstractmethod
    def to_dataframe(self) -> "DataFrame":
        """All the figures, as a pandas table."""

    def _table(self) -> "DataFrame":
        return self.to_dataframe()

    def _paragraphs(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        table = self._table()
        blocks = [
            "\n".join(line if line.startswith(" ") else textwrap.fill(line, 100) for line in lines)
            for lines in map(str.splitlines, self._paragraphs())
        ]
        if len(table):
            text = table.to_string(max_rows=_MAX_ROWS, float_format="{:.4g}".format, na_rep="")
            blocks.insert(0, text)
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        table = self._table().to_html(max_rows=_MAX_ROWS, float_format="{:.4g}".format, na_rep="")
        paragraph = '<p style="white-space: pre-wrap">{}</p>'.format
        return table + "".join(paragraph(html.escape(text)) for text in self._paragraphs())
