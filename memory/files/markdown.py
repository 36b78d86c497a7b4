"""Writes text into Markdown, so that it stays text."""

import re
from collections.abc import Iterable, Sequence

_STRUCTURE = re.compile(r"^(?= {0,3}#{1,6} |[ \t]*(?:```|~~~)|[-=]{3,}[ \t]*$)", re.MULTILINE)


def paragraph(text: str) -> str:
    return _STRUCTURE.sub(r"\\", text.strip())


def heading(level: int, text: str) -> str:
    return f"{'#' * min(level, 6)} {' '.join(text.split())}" if text.strip() else ""


def code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`{3,}", text)), default=2))
    return f"{fence}\n{text.rstrip()}\n{fence}" if text.strip() else ""


def table(names: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_row(names), "|---|", *map(_row, rows)])


def joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
