"""Cuts a document into passages, in such a way that an edit moves no cut that lies far from it."""

import re
import unicodedata
import zlib
from collections.abc import Iterator

MAX_PASSAGES = 10_000
MAX_CHARS = 1000
USUAL_CHARS = 600
_HEADING = re.compile(r"#{1,6} ")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[\u3002\n])")


def split(text: str) -> list[str]:
    """A passage is a paragraph, with the headings before it. A long one is cut between sentences."""
    lines = unicodedata.normalize("NFC", text).splitlines()
    passages, headings = list[str](), []
    for paragraph in re.split(r"\n{2,}", "\n".join(line.rstrip() for line in lines).strip("\n")):
        headings.append(paragraph)
        if not all(map(_HEADING.match, paragraph.split("\n"))):
            passages += _cut("\n".join(headings))
            headings = []
    return passages + list(_cut("\n".join(headings)))


def _cut(paragraph: str) -> Iterator[str]:
    """A sentence's own checksum says whether a passage ends with it."""
    piece = ""
    for sentence in _sentences(paragraph) if len(paragraph) > MAX_CHARS else [paragraph]:
        if len(piece) + len(sentence) > MAX_CHARS and piece.strip():
            yield piece.strip()
            piece = ""
        piece += sentence
        if (
            zlib.crc32(sentence.strip().encode()) % USUAL_CHARS < len(sentence.strip())
            and len(piece) > USUAL_CHARS // 4
        ):
            yield piece.strip()
            piece = ""
    if piece.strip():
        yield piece.strip()


def _sentences(paragraph: str) -> Iterator[str]:
    for sentence in _SENTENCE_END.split(paragraph):
        start = 0
        while len(sentence) - start > MAX_CHARS:
            end = sentence.rfind(" ", start + 1, start + MAX_CHARS)
            end = end if end > 0 else start + MAX_CHARS
            yield sentence[start:end]
            start = end
        yield sentence[start:]
