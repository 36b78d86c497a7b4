"""Finds the blocks of a Markdown text in one pass. Plain text is paragraphs."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

_HEADING = re.compile(r" {0,3}(#{1,6}) ")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_RULE = re.compile(r" {0,3}([-*_])(?: ?\1){2,}")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_DIVIDER = re.compile(r"(?=.*\|)(?=.*-)[-:| ]+")
_CELL_EDGE = re.compile(r"(?<!\\)\|")
_METADATA = re.compile(r"([\w-]+) ?[:=](?: (.*))?")
ITEM = re.compile(r" {0,3}(?:[-*+\u2022]|\d{1,3}[.)]) ")


class Block(NamedTuple):
    kind: Literal["heading", "paragraph", "list", "code", "table"]
    lines: Sequence[str]
    level: int = 0
    """Of a heading. That of a title in the front matter is 0."""

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def blocks_of(text: str) -> Iterator[Block]:
    text = unicodedata.normalize("NFC", text.removeprefix("\ufeff")).replace("\xa0", " ")
    lines = [line.rstrip() for line in text.splitlines()]
    start = _end_of_front_matter(lines)
    for line in lines[:start]:
        field = _METADATA.fullmatch(line)
        if field and field[1].lower() == "title" and field[2]:
            yield Block("heading", ["# " + field[2].strip("\"' ")])
    while start < len(lines):
        if lines[start] and not _RULE.fullmatch(lines[start]):
            block, start = _block_at(lines, start)
            yield block
        else:
            start += 1


def cells_of(row: str) -> list[str]:
    cells = _CELL_EDGE.split(row.strip().removeprefix("|"))
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _end_of_front_matter(lines: Sequence[str]) -> int:
    if len(lines) < 3 or lines[0] not in ("---", "+++") or not _METADATA.fullmatch(lines[1]):
        return 0
    for number, line in enumerate(lines[1:], 1):
        if line == lines[0]:
            return number + 1 if any(lines[number + 1 :]) else 0
        if line and line[0] not in " -#[" and not _METADATA.fullmatch(line):
            break
    return 0


def _block_at(lines: Sequence[str], start: int) -> tuple[Block, int]:
    """And where it ends."""
    line = lines[start]
    following = lines[start + 1] if start + 1 < len(lines) else ""
    if fence := _FENCE.match(line):
        end = _end_of_code(lines, start, fence[1])
        return Block("code", lines[start:end]), end
    if heading := _HEADING.match(line):
        return Block("heading", [line.strip()], len(heading[1])), start + 1
    if _starts_table(lines, start):
        end = next((at for at in range(start + 2, len(lines)) if "|" not in lines[at]), len(lines))
        return Block("table", [line, *lines[start + 2 : end]]), end
    if ITEM.match(line):
        end = _end_of_list(lines, start)
        return Block("list", [each for each in lines[start:end] if each]), end
    if _UNDERLINE.fullmatch(following):
        level = 1 if following[0] == "=" else 2
        return Block("heading", [f"{'#' * level} {line.strip()}"], level), start + 2
    ends = (at for at in range(start + 1, len(lines)) if _interrupts(lines, at) or ITEM.match(lines[at]))
    end = next(ends, len(lines))
    return Block("paragraph", lines[start:end]), end


def _starts_table(lines: Sequence[str], at: int) -> bool:
    return "|" in lines[at] and at + 1 < len(lines) and bool(_DIVIDER.fullmatch(lines[at + 1]))


def _interrupts(lines: Sequence[str], at: int) -> bool:
    return not lines[at] or bool(_HEADING.match(lines[at]) or _FENCE.match(lines[at])) or _starts_table(lines, at)


def _end_of_code(lines: Sequence[str], start: int, fence: str) -> int:
    for at in range(start + 1, len(lines)):
        if lines[at].lstrip().startswith(fence) and not lines[at].strip().strip(fence[0]):
            return at + 1
    return len(lines)


def _end_of_list(lines: Sequence[str], start: int) -> int:
    at = start + 1
    while at < len(lines):
        line = lines[at]
        is_indented = line.startswith(("  ", "\t"))
        if is_indented and (fence := _FENCE.match(line)):
            at = _end_of_code(lines, at, fence[1])
        elif not line or is_indented or ITEM.match(line) or (lines[at - 1] and not _interrupts(lines, at)):
            at += 1
        else:
            break
    return at
