"""Reads a file as Markdown, by the ending of its name."""

from pathlib import Path
from typing import NamedTuple

from memplane.memory.capsule import MAX_DOCUMENT_CHARS
from memplane.memory.files import markdown, pandoc, pdf, tables
from memplane.memory.files.errors import UnreadableFile

MAX_FILE_BYTES = 64 << 20
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
_MARKUP = {".html": "html", ".htm": "html", ".xhtml": "html", ".rst": "rst"}
_TABLES = (".csv", ".tsv")
_SOURCE = (
    *(".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".cu", ".cs", ".go", ".rs", ".zig", ".swift", ".m", ".dart"),
    *(".java", ".kt", ".scala", ".clj", ".hs", ".ml", ".ex", ".exs", ".erl", ".lua", ".r", ".jl", ".sql", ".proto"),
    *(".py", ".pyi", ".rb", ".php", ".pl", ".sh", ".bash", ".zsh", ".ps1", ".tf", ".css", ".scss"),
    *(".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue", ".svelte"),
)
SUFFIXES = (*TEXT_SUFFIXES, ".pdf", ".docx", *_MARKUP, *_TABLES, *_SOURCE)
_BINARY = (".doc", ".odt", ".rtf", ".epub", ".xls", ".xlsx", ".ods", ".ppt", ".pptx")


class Document(NamedTuple):
    text: str
    scanned_pages: tuple[int, ...] = ()
    """Those of a PDF that have pictures but no text."""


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
        return Document(pandoc.to_markdown(content, "docx"))
    text = _decode(content)
    if suffix in _MARKUP:
        return Document(pandoc.to_markdown(text.encode(), _MARKUP[suffix]))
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
