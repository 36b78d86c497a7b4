"""Reads CSV, as spreadsheets save it."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from memplane.memory.files import markdown
from memplane.memory.files.errors import UnreadableFile

_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r"sep=(.)[\r\n]+", re.IGNORECASE)
SAMPLED_ROWS = 50


def to_markdown(text: str) -> str:
    """The header is the first row that fills most columns. Rows above it are paragraphs."""
    declared = _DECLARED.match(text)
    text = text[declared.end() :] if declared else text
    try:
        delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda each: _regularity(text, each))
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise UnreadableFile(f"is not readable CSV ({error}). Look for a quote that is never closed.") from None
    if not rows:
        return ""
    widths = [sum(map(bool, row)) for row in rows[:SAMPLED_ROWS]]
    usual = max(statistics.multimode(widths))
    header = next(at for at, width in enumerate(widths) if 2 * width > usual)
    titles = [markdown.paragraph(" ".join(filter(None, row)).lstrip("# ")) for row in rows[:header]]
    return markdown.joined([*titles, markdown.table(rows[header], rows[header + 1 :])])


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        if any(cells := [cell.strip() for cell in row]):
            yield cells


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows it cuts into the same number of cells."""
    widths = Counter(len(row) for row in islice(_rows(text[: 1 << 16], delimiter), SAMPLED_ROWS) if len(row) > 1)
    return max(widths.values(), default=0)
