"""Reads a file as Markdown, by the ending of its name."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from memplane.memory.capsule import MAX_DOCUMENT_CHARS
from memplane.memory.files import markdown, pandoc, pdf, tables
from memplane.memory.files.errors import UnreadableFile

MAX_FILE_BYTES = 64 << 20
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
_MARKUP = dict.fromkeys((".html", ".htm", ".xhtml"), pandoc.from_html) | {".rst": pandoc.from_rst}
_TABLES = (".csv", ".tsv")
_SOURCE = (
    *(".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".cu", ".cs", ".go", ".rs", ".zig", ".swift", ".m", ".dart"),
    *(".java", ".kt", ".scala", ".clj", ".hs", ".ml", ".ex", ".exs", ".erl", ".lua", ".r", ".jl", ".sql", ".proto"),
    *(".py", ".pyi", ".rb", ".php", ".pl", ".sh", ".bash", ".zsh", ".ps1", ".tf", ".css", ".scss"),
    *(".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue", ".svelte"),
)
_BINARY = (".doc", ".odt", ".rtf", ".epub", ".xls", ".xlsx", ".ods", ".ppt", ".pptx")
_DOCUMENTS = (*TEXT_SUFFIXES, ".pdf", ".docx", *_MARKUP, *_TABLES)
SUFFIXES = (*_DOCUMENTS, *_SOURCE)
DOCUMENT_SUFFIXES = (*_DOCUMENTS, *_BINARY)
"""Whether or not they can be read."""


class Document(NamedTuple):
    text: str
    left_out: Sequence[str] = ()
    """The parts whose text could not be read."""


def read(path: Path) -> Document:
    """A file of no known kind is taken for text. Raises UnreadableFile."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableFile(f"cannot be read: {error.strerror}. Check its name and permissions.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UnreadableFile(f"is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    document = _convert(path, content) if content else Document("")
    if not document.text.strip():
        raise UnreadableFile("is empty. Leave it out.")
    _check_length(document.text)
    return document


def _convert(path: Path, content: bytes) -> Document:
    suffix = path.suffix.lower()
    if suffix in _BINARY:
        raise UnreadableFile("is of a kind that memplane does not read. Save it as DOCX, CSV or PDF.")
    if suffix == ".pdf":
        return Document(*pdf.to_markdown(content))
    if suffix == ".docx":
        return Document(*pandoc.from_docx(content))
    text = _decode(content)
    if suffix in _MARKUP:
        return Document(*_MARKUP[suffix](text))
    _check_length(text)
    if suffix in _TABLES or suffix in _SOURCE:
        body = tables.to_markdown(text) if suffix in _TABLES else markdown.code(text)
        name = path.name.encode(errors="replace").decode()
        return Document(body and markdown.joined([markdown.heading(1, name), body]))
    return Document(text)


def _decode(content: bytes) -> str:
    try:
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        pass
    raise UnreadableFile("is not UTF-8 text. Save it as UTF-8.")


def _check_length(text: str) -> None:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise UnreadableFile(f"has more than {MAX_DOCUMENT_CHARS:,} characters. Split it.")
