"""Reads CSV, as spreadsheets save it."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from memplane.memory.files import markdown
from memplane.memory.files.errors import UnreadableFile

_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r"sep=(.)[\r\n]+", re.IGNORECASE)
_VALUE = re.compile(r"[\W_]*\d[\W\d_]*|[^\s@]+@[^\s@]+|https?://\S+|[A-Z]{1,4}-\d+")
_PERIOD = re.compile(r"(?:19|20)\d\d(?:[-/]\d\d){0,2}|\d\d?[./]\d\d?[./]\d{2,4}")
SAMPLED_ROWS = 50


def to_markdown(text: str) -> str:
    """The header is the first row that fills most columns, unless it is data. Rows above it are paragraphs."""
    declared = _DECLARED.match(text)
    text = text[declared.end() :] if declared else text
    try:
        delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda each: _regularity(text, each))
        _check_quotes(text, delimiter, first_line=2 if declared else 1)
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise UnreadableFile(f"is not readable CSV ({error}). Look for a quote that is never closed.") from None
    if not rows:
        return ""
    widths = [sum(map(bool, row)) for row in rows[:SAMPLED_ROWS]]
    usual = max(statistics.multimode(widths))
    header = next(at for at, width in enumerate(widths) if 2 * width > usual)
    titles = [markdown.paragraph(" ".join(filter(None, row)).lstrip("# ")) for row in rows[:header]]
    rows = rows[header:]
    table = markdown.table([], rows) if begins_with_data(rows) else markdown.table(rows[0], rows[1:])
    return markdown.joined([*titles, table])


def begins_with_data(rows: Sequence[Sequence[str]]) -> bool:
    """Its first row has a number or an address above another. A year or a date may head a column of other numbers."""
    return any(
        _VALUE.fullmatch(top) and _VALUE.fullmatch(cell) and (_PERIOD.fullmatch(cell) or not _PERIOD.fullmatch(top))
        for row in rows[1:2]
        for top, cell in zip(rows[0], row, strict=False)
    )


def names_values(rows: Sequence[Sequence[str]]) -> bool:
    """Whether there is a number or an address under a cell of the first row."""
    return any(top and _VALUE.fullmatch(cell) for top, cell in zip(rows[0], rows[1], strict=False))


def _check_quotes(text: str, delimiter: str, first_line: int) -> None:
    """A stray quote is harmless within a line, but a row of several lines must be quoted properly."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for _ in reader:
        if reader.line_num > start + 1:
            try:
                list(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            except csv.Error:
                line = first_line + start
                raise UnreadableFile(f"has a quote in line {line} that is not closed. Close it.") from None
        start = reader.line_num


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        if any(cells := [cell.strip() for cell in row]):
            yield cells


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows it cuts into the same number of cells."""
    widths = Counter(len(row) for row in islice(_rows(text[: 1 << 16], delimiter), SAMPLED_ROWS) if len(row) > 1)
    return max(widths.values(), default=0)
