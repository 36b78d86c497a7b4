"""Cuts a document along its structure, into passages that can be understood alone. An edit moves no distant cut.

- A passage begins with the document's title and the two nearest headings.
- Paragraphs under one heading stay together while they fit. With no heading, each is a passage.
- A paragraph keeps the list or code that follows it. Each part of a long list repeats the words that led into it.
- Each row of a table is a passage, with the names of its columns: `Plan: Pro; Price: 5`.
- Long code is cut between definitions, and each part of a long definition repeats its first line.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

from memplane.memory.blocks import ITEM, Block, blocks_of, cells_of

MAX_PASSAGES = 10_000
MAX_SIZE = 1000
MAX_CONTEXT_CHARS = 160
MAX_HEADINGS = 3
MAX_CONNECTIVE_SIZE = 40
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f\u0964])(?=\s)|(?<=[\u3002\uff01\uff1f])")
_TOP_LEVEL = re.compile(r"(?<=\n\n)(?=\S)")
_COLONS = (":", "\uff1a")


class Passage(NamedTuple):
    headings: str
    """Those above it, each with its line break."""
    body: str
    is_row: bool = False
    """Whether it is a row of a table."""

    @property
    def text(self) -> str:
        return self.headings + self.body


def split(text: str, stands_alone: Callable[[Passage], bool] = lambda passage: False) -> list[Passage]:
    """It stops at one more than MAX_PASSAGES."""
    return list(islice(_joined(_passages(blocks_of(text)), stands_alone), MAX_PASSAGES + 1))


def sentences(text: str, max_size: int) -> Iterator[str]:
    """Together they are the text. One that is too long is cut between lines or words."""
    return chain.from_iterable(_fitted(each, max_size) for each in _SENTENCE_END.split(text) if each)


def size_of(text: str) -> int:
    """A Latin letter counts 1, a Cyrillic one 1.5 and a Chinese character 2, which is nearer to their tokens."""
    return (len(text) + len(text.encode(errors="replace"))) // 2


def _joined(passages: Iterable[Passage], stands_alone: Callable[[Passage], bool]) -> Iterator[Passage]:
    """Paragraphs under one heading lean on each other, so they stay together while they fit."""
    last = None
    is_open = False
    for passage in passages:
        may_join = bool(passage.headings) and not passage.is_row and not stands_alone(passage)
        body = f"{last.body}\n\n{passage.body}" if last else ""
        if last and is_open and may_join and last.headings == passage.headings and size_of(body) <= MAX_SIZE:
            last = Passage(last.headings, body)
        else:
            yield from [last] if last else []
            last = passage
        is_open = may_join and not _ends_part(passage.body, 4 * MAX_SIZE)
    yield from [last] if last else []


def _ends_part(unit: str, usual_size: int) -> bool:
    """Its own checksum decides, so that cuts fall in the same places again soon after an edit."""
    return zlib.crc32(unit.strip().encode(errors="replace")) % usual_size < size_of(unit.strip())


def _passages(blocks: Iterable[Block]) -> Iterator[Passage]:
    trail: list[Block] = []
    group: list[Block] = []
    group_size = 0
    is_bare = False  # Whether no passage has the last heading yet.
    for block in chain(blocks, [Block("heading", [])]):
        if group and not _belongs(block, group, group_size):
            yield from (Passage(_headings(trail), body, group[-1].kind == "table") for body in _bodies(group))
            group = []
            group_size = 0
            is_bare = False
        if block.kind == "heading":
            if is_bare and (block.level <= trail[-1].level or len(trail) >= MAX_HEADINGS):
                yield Passage(_headings(trail[:-1]), trail[-1].text)
            trail = [*(each for each in trail if each.level < block.level), block]
            is_bare = len(block.text) <= MAX_CONTEXT_CHARS
            if is_bare:
                continue
            block = Block("paragraph", block.lines)
        group.append(block)
        group_size += size_of(block.text) + 1


def _headings(trail: Sequence[Block]) -> str:
    """The document's title, and the nearest."""
    distinct = list({each.text.lstrip("# "): each.text for each in trail}.values())
    shown = [*distinct[:1], *distinct[1:][1 - MAX_HEADINGS :]]
    return "".join(f"{each[:MAX_CONTEXT_CHARS]}\n" for each in shown)


def _belongs(block: Block, group: Sequence[Block], group_size: int) -> bool:
    """A paragraph keeps the lists, code and tables that follow it, and such words between them as "For example:"."""
    if block.kind == "heading" or group[-1].kind == "table":
        return False
    if block.kind != "paragraph":
        return True
    size = size_of(block.text)
    if group[-1].kind == "paragraph" and group[-1].text.endswith(_COLONS):
        return True
    is_connective = block.text.endswith(_COLONS) and size <= MAX_CONNECTIVE_SIZE
    goes_on = group[-1].kind != "paragraph" and (block.text[0].islower() or block.text[0] == " ")
    return (is_connective or goes_on) and group_size + size <= MAX_SIZE


def _bodies(group: Sequence[Block]) -> Iterator[str]:
    """Where it must be cut, each part of a list, code or a table begins with the words that led into it."""
    body = lead = ""
    for block in group:
        if block.kind != "table" and size_of(body) + size_of(block.text) < MAX_SIZE:
            body = f"{body}\n{block.text}" if body else block.text
        else:
            opening = f"{lead}\n" if lead and block.kind != "paragraph" else ""
            if opening and f"\n{body}".endswith(f"\n{lead}"):
                body = body.removesuffix(lead).rstrip()
            if body:
                yield body
            for number, part in enumerate(_parts(block)):
                if number:
                    yield body
                body = opening + part
        if block.kind == "paragraph":
            lead = _lead(block.text)
    yield body


def _lead(paragraph: str) -> str:
    if len(paragraph) <= MAX_CONTEXT_CHARS:
        return paragraph
    *_, last = sentences(paragraph[-MAX_CONTEXT_CHARS:], MAX_SIZE)
    return last.strip() if len(last) < MAX_CONTEXT_CHARS else f"...{last.split(maxsplit=1)[-1]}"


def _parts(block: Block) -> Iterable[str]:
    """At least one."""
    if block.kind == "table":
        return _rows(block)
    if size_of(block.text) <= MAX_SIZE:
        return [block.text]
    if block.kind == "code":
        return _definitions(block)
    if block.kind == "list":
        return _packed(chain.from_iterable(_whole_or_sentences(item) for item in _items(block)))
    return _packed(sentences(block.text, MAX_SIZE))


def _rows(table: Block) -> Iterator[str]:
    """Each cell follows the name of its column."""
    names = [f"{name[:MAX_CONTEXT_CHARS]}: " if name else "" for name in cells_of(table.lines[0])]
    rows = [row for row in table.lines[1:] if row.strip("| ")]
    if not rows:
        yield from _packed(sentences(table.lines[0], MAX_SIZE))
    for row in rows:
        cells = [name + cell for name, cell in zip(chain(names, repeat("")), cells_of(row), strict=False) if cell]
        text = "; ".join(cells) or row
        first, *others = [text] if size_of(text) <= MAX_SIZE else _packed(sentences(text, MAX_SIZE))
        yield first
        yield from (f"{text[:MAX_CONTEXT_CHARS].partition('; ')[0]}\n{part}" for part in others)


def _items(block: Block) -> Iterator[str]:
    starts = [at for at, line in enumerate(block.lines) if not at or (ITEM.match(line) and line[0] != " ")]
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        yield "\n".join(block.lines[start:end]) + "\n"


def _whole_or_sentences(text: str) -> Iterable[str]:
    return [text] if size_of(text) <= MAX_SIZE else sentences(text, MAX_SIZE)


def _definitions(code: Block) -> Iterator[str]:
    """Code is cut where a line with no indent follows a blank one. Each part of a long definition names it."""
    short: list[str] = []
    for definition in _TOP_LEVEL.split(code.text):
        if size_of(definition) <= MAX_SIZE:
            short.append(definition)
            continue
        yield from _packed(short)
        short = []
        lines = definition.splitlines(keepends=True)
        name = next((line.rstrip()[:MAX_CONTEXT_CHARS] for line in lines if line[0].isalpha()), "")
        for part in _packed(chain.from_iterable(_fitted(line, MAX_SIZE) for line in lines)):
            yield part if name in part else f"{name}\n{part}"
    yield from _packed(short)


def _packed(units: Iterable[str]) -> Iterator[str]:
    part = ""
    for unit in units:
        if size_of(part) + size_of(unit) > MAX_SIZE:
            yield from filter(None, [_trimmed(part)])
            part = ""
        part += unit
        if _ends_part(unit, MAX_SIZE // 2) and size_of(part) > MAX_SIZE // 4:
            yield _trimmed(part)
            part = ""
    yield from filter(None, [_trimmed(part)])


def _trimmed(part: str) -> str:
    """Code keeps the indent of its first line."""
    return part.rstrip().lstrip("\n") if part.startswith(("  ", "\t", "\n")) else part.strip()


def _fitted(text: str, max_size: int) -> Iterator[str]:
    start = 0
    while start < len(text):
        most = text[start : start + max_size]
        while size_of(most) > max_size:
            most = most[: len(most) * max_size // size_of(most)]
        length = len(most)
        if start + length < len(text):
            length = most.rfind("\n") + 1 or most.rfind(" ") + 1 or length
        yield text[start : start + length]
        start += length
