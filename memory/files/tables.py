"""Reads CSV, as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from memplane.memory.files import markdown
from memplane.memory.files.errors import UnreadableFile

_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r"sep=(.)[\r\n]+", re.IGNORECASE)
SAMPLED_ROWS = 50


def to_markdown(text: str) -> str:
    """Rows with one cell that stand above the header are paragraphs."""
    declared = _DECLARED.match(text)
    text = text[declared.end() :] if declared else text
    try:
        delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda each: _regularity(text, each))
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise UnreadableFile(f"is not readable CSV ({error}). Look for a quote that is never closed.") from None
    wide = [at for at, row in enumerate(rows) if sum(map(bool, row)) > 1]
    if not wide:
        return markdown.table(rows[0], rows[1:]) if rows else ""
    titles = [markdown.paragraph("".join(row)) for row in rows[: wide[0]]]
    return markdown.joined([*titles, markdown.table(rows[wide[0]], rows[wide[0] + 1 :])])


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        if any(cells := [cell.strip() for cell in row]):
            yield cells


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows it cuts into the same number of cells."""
    widths = Counter(len(row) for row in islice(_rows(text[: 1 << 16], delimiter), SAMPLED_ROWS) if len(row) > 1)
    return max(widths.values(), default=0)
