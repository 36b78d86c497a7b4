"""Reads a PDF as Markdown. Headings are known by their size, and paragraphs by the space between them.

A running header is kept once. Page numbers and the table of contents are dropped. A table's rows are read as lines.
"""

import io
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from memplane.memory.blocks import ITEM
from memplane.memory.capsule import MAX_DOCUMENT_CHARS
from memplane.memory.files import markdown
from memplane.memory.files.errors import UnreadableFile

MAX_PAGES = 5000
MARGIN = 0.1  # Of a page's height, at its top and its bottom.
HEADING_SCALE = 1.15
MAX_HEADING_CHARS = 200
MAX_LEADING = 2.2  # In font sizes: double spacing.
MAX_PAGE_OFFSET = 30  # Between the number that a page shows and its place in the file.
_NUMBER = re.compile(r"\d{1,5}")
_ROMAN = re.compile(r"[ivx]{1,6}")
_BARE_NUMBER = re.compile(r"\W*(?:\d{1,5}|[ivx]{1,6})\W*")
_LABEL = re.compile(r"(?!p[aá]g|p\.|seite|s\.|стр|sid|str|blz)[^\W\d]+(?: no| nr)?[ .:#-]+\d+", re.IGNORECASE)
_LEADERS = re.compile(r"\.(?: ?\.){3}")


@dataclass
class _Line:
    page: int
    height: float
    size: float
    is_in_margin: bool
    text: str = ""


def to_markdown(content: bytes) -> tuple[str, list[str]]:
    """With what is left out."""
    from pypdf import PdfReader, errors

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    lines: list[_Line] = []
    scanned = []
    num_chars = 0
    try:
        pages = PdfReader(io.BytesIO(content)).pages
        if len(pages) > MAX_PAGES:
            raise UnreadableFile(f"has more than {MAX_PAGES} pages. Split it.")
        for number, page in enumerate(pages, 1):
            found = _lines_of(page, number)
            lines += found
            scanned += [number] if not found and page.images else []
            num_chars += sum(len(line.text) for line in found)
            if num_chars > MAX_DOCUMENT_CHARS:
                raise UnreadableFile(f"has more than {MAX_DOCUMENT_CHARS:,} characters. Split it.")
    except UnreadableFile:
        raise
    except errors.FileNotDecryptedError:
        raise UnreadableFile("needs a password. Save a copy without one.") from None
    except Exception as error:  # noqa: BLE001 - pypdf lets many kinds through from a damaged file.
        raise UnreadableFile(f"is not a readable PDF ({type(error).__name__}). Save it again.") from None
    if not lines:
        raise UnreadableFile("has no text; it may be a scan. Run it through OCR first.")
    left_out = [f"{len(scanned)} page(s) that have pictures but no text, from page {scanned[0]}"] if scanned else []
    return _written(_without_running_lines(lines) or lines), left_out


def _lines_of(page: Any, number: int) -> list[_Line]:
    """A line has the place and the size of its largest letters."""
    lines = [_Line(number, 0, 0, False)]
    bottom = float(page.mediabox.bottom)
    page_height = float(page.mediabox.height) or 1

    def visit(text: str, outer: Sequence[float], inner: Sequence[float], _: object, font_size: float) -> None:
        height = inner[4] * outer[1] + inner[5] * outer[3] + outer[5]
        size = round(abs(font_size) * math.hypot(*inner[2:4]) * math.hypot(*outer[2:4]), 1)
        for at, piece in enumerate(text.encode(errors="replace").decode().split("\n")):
            if at:
                lines.append(_Line(number, 0, 0, False))
            line = lines[-1]
            line.text += piece
            if piece.strip() and size > line.size:
                line.height = height - at * size
                line.size = size
                line.is_in_margin = not MARGIN < (line.height - bottom) / page_height < 1 - MARGIN

    page.extract_text(visitor_text=visit)
    return [line for line in lines if line.text.strip()]


def _without_running_lines(lines: Sequence[_Line]) -> list[_Line]:
    """Those recur at one height in the margin, but for the page's number. The first of each stays."""

    def forms(line: _Line) -> set[tuple[int, str]]:
        text = line.text.strip()
        if not line.is_in_margin or len(text) > MAX_HEADING_CHARS:
            return set()
        numbers = () if _LABEL.fullmatch(text) else _NUMBER.finditer(text)  # "Invoice 7" is no page.
        offsets = ((n, int(n[0]) - line.page) for n in numbers)
        paged = (f"{text[: n.start()]}<{by}>{text[n.end() :]}" for n, by in offsets if abs(by) <= MAX_PAGE_OFFSET)
        return {(round(line.height), each) for each in ("<i>" if _ROMAN.fullmatch(text) else text, *paged)}

    counts = Counter(form for line in lines for form in forms(line))
    least = 2 if lines[-1].page <= 3 else 3
    kept = []
    seen: set[tuple[int, str]] = set()
    for line in lines:
        running = {form for form in forms(line) if counts[form] >= least}
        is_page_number = _BARE_NUMBER.fullmatch(line.text) and any("<" in text for _, text in running)
        if not is_page_number and not running & seen:
            kept.append(line)
        seen |= running
    return kept


def _written(lines: Sequence[_Line]) -> str:
    num_chars: Counter[float] = Counter()
    for line in lines:
        num_chars[line.size] += len(line.text)
    body_size = num_chars.most_common(1)[0][0]
    large = sorted((size for size in num_chars if size > HEADING_SCALE * body_size), reverse=True)
    levels = {size: level for level, size in enumerate(large, 1)}
    runs = list(_runs(lines, body_size))
    texts = ["\n".join(line.text.strip() for line in run) for run in runs]
    is_heading = [
        run[0].size in levels and len(text) <= MAX_HEADING_CHARS for run, text in zip(runs, texts, strict=True)
    ]
    headings = {"".join(text.split()) for text, is_one in zip(texts, is_heading, strict=True) if is_one}
    return markdown.joined(
        markdown.heading(levels[run[0].size], text)
        if is_one
        else markdown.paragraph(_without_contents(text, headings, lines[-1].page))
        for run, text, is_one in zip(runs, texts, is_heading, strict=True)
    )


def _runs(lines: Sequence[_Line], body_size: float) -> Iterator[list[_Line]]:
    """Each is a paragraph, a heading or a row."""
    steps = Counter(round(a.height - b.height) for a, b in pairwise(lines) if a.size == b.size == body_size)
    usual = next((step for step, _ in steps.most_common() if 0 < step <= MAX_LEADING * body_size), 1.2 * body_size)
    run = [lines[0]]
    for last, line in pairwise(lines):
        if line.page == last.page:
            goes_on = -line.size < last.height - line.height <= 1.2 * usual * line.size / (body_size or 1)
        else:
            goes_on = last.text.rstrip()[-1] not in ".!?:" and line.text.lstrip()[0].islower()
        if not goes_on or abs(line.size - last.size) > 0.1 * last.size or ITEM.match(line.text):
            yield run
            run = []
        run.append(line)
    yield run


def _without_contents(text: str, headings: set[str], num_pages: int) -> str:
    """A line of a table of contents is a heading, a row of dots, and a page."""

    def is_entry(line: str) -> bool:
        title, *rest = _LEADERS.split(line, maxsplit=1)
        page = "".join(rest).lstrip(". ").rstrip()
        is_page = _ROMAN.fullmatch(page) or (_NUMBER.fullmatch(page) and int(page) <= num_pages)
        return bool(is_page) and "".join(title.split()) in headings

    return "\n".join(line for line in text.split("\n") if not is_entry(line))
