"""Recovers the text of a DOCX file that Pandoc passes over."""

import io
import re
import zipfile
import zlib
from xml.parsers import expat

from memplane.memory.files.errors import UnreadableFile

MAX_UNPACKED_BYTES = 256 << 20
_STORY = re.compile(r"word/(document|footnotes|endnotes|header|footer)\d*\.xml")
_FIELD_TAG = re.compile(rb"""</?w:fldSimple(?:\s+[\w:]+=(?:"[^"<]*"|'[^'<]*'))*\s*/?>""")
_PAGE_NUMBER = re.compile(r"[\W\d]{0,4}|page \d+( of \d+)?", re.IGNORECASE)
_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, ValueError, RuntimeError, EOFError, OSError, LookupError)


def prepare(content: bytes) -> tuple[bytes, list[str], list[str]]:
    """The file with its fields' values as plain text; its text boxes, headers and footers; and what is left out."""
    prepared = io.BytesIO()
    asides = []
    left_out = []
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(prepared, "w") as target:
            if sum(member.file_size for member in source.infolist()) > MAX_UNPACKED_BYTES:
                raise UnreadableFile(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Split it.")
            for name in dict.fromkeys(source.namelist()):
                with source.open(name) as member:
                    part = member.read(MAX_UNPACKED_BYTES)
                if story := _STORY.fullmatch(name):
                    asides += _asides(part, is_margin=story[1] in ("header", "footer"))
                    part = _FIELD_TAG.sub(b"", part)
                elif name == "word/comments.xml" and b"<w:comment " in part:
                    left_out.append("its comments")
                target.writestr(name, part)
    except _DAMAGE:
        raise UnreadableFile("is not readable DOCX. Save it again, with no password.") from None
    return prepared.getvalue(), list(dict.fromkeys(asides)), left_out


def _asides(part: bytes, *, is_margin: bool) -> list[str]:
    """The paragraphs in text boxes, or all those of a margin."""
    pieces: list[str] = []
    path: list[str] = []
    num_boxes = int(is_margin)

    def start(name: str, _: object) -> None:
        nonlocal num_boxes
        path.append(name)
        num_boxes += name == "w:txbxContent"
        if num_boxes and name in ("w:p", "w:tab", "w:br"):
            pieces.append("\n" if name == "w:p" else " ")

    def end(name: str) -> None:
        nonlocal num_boxes
        path.pop()
        num_boxes -= name == "w:txbxContent"

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = lambda text: pieces.append(text) if num_boxes and path[-1] == "w:t" else None
    parser.Parse(part, True)
    lines = (" ".join(line.split()) for line in "".join(pieces).split("\n"))
    return [line for line in lines if line and not (is_margin and _PAGE_NUMBER.fullmatch(line))]
