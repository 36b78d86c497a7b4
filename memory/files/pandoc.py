"""Reads DOCX, HTML and reStructuredText with Pandoc, and writes its syntax tree as plain Markdown.

Pandoc's own Markdown would keep raw markup and addresses, and lose any table with a list or a merged cell in it.
"""

import io
import json
import re
import subprocess
import textwrap
import zipfile
from collections.abc import Iterator
from typing import Any

from memplane.memory.capsule import MAX_DOCUMENT_CHARS
from memplane.memory.files import markdown
from memplane.memory.files.errors import UnreadableFile

MAX_HEAP_MIB = 1024
MAX_UNPACKED_BYTES = 256 << 20
TIMEOUT_S = 60
MAX_COLUMNS = 256
_OUT_OF_MEMORY = 251
_ABSOLUTE = re.compile(r"\w+:|//")
_QUOTES = {"SingleQuote": "'", "DoubleQuote": '"'}
_MARKS = {"Superscript": "^{}", "Subscript": "_{}", "Strikeout": "~~{}~~"}
Node = dict[str, Any]


def to_markdown(content: bytes, source_format: str) -> str:
    if source_format == "docx":
        _check_archive(content)
    try:
        tree = json.loads(_parse(content, source_format))
        title = tree["meta"].get("title", {})
        heading = markdown.heading(1, _text(title["c"])) if title.get("t") == "MetaInlines" else ""
        body = _blocks(tree["blocks"])
    except RecursionError:
        raise UnreadableFile("is nested too deeply. Save it as PDF or as text.") from None
    return markdown.joined([heading, body]) if body else ""


def _check_archive(content: bytes) -> None:
    """One that lies about its sizes meets the limit of the heap instead."""
    try:
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise UnreadableFile("is not readable DOCX. Save it again, with no password.") from None
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise UnreadableFile(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Split it.")


def _parse(content: bytes, source_format: str) -> bytes:
    """In its sandbox Pandoc reads no other file and no address, whatever the document includes."""
    limits = ["+RTS", f"-M{MAX_HEAP_MIB}m", "-RTS", "--sandbox"]
    command = ["pandoc", *limits, "--quiet", "--from", source_format, "--to", "json"]
    try:
        done = subprocess.run(command, input=content, capture_output=True, timeout=TIMEOUT_S, check=False)
    except FileNotFoundError:
        raise UnreadableFile("needs Pandoc to be read. Install it, as with `apt-get install pandoc`.") from None
    except subprocess.TimeoutExpired:
        raise UnreadableFile(f"takes more than {TIMEOUT_S} s to read. Split it.") from None
    if done.returncode == _OUT_OF_MEMORY:
        raise UnreadableFile(f"takes more than {MAX_HEAP_MIB} MiB to read. Split it.")
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").split())[:200]
        raise UnreadableFile(f"is not readable {source_format.upper()} ({cause}). Save it again.")
    return done.stdout


def _blocks(nodes: list[Node]) -> str:
    return markdown.joined(map(_block, nodes))


def _block(node: Node) -> str:
    content: Any = node.get("c")
    match node["t"]:
        case "Para" | "Plain":
            return "" if _is_navigation(content) else markdown.paragraph(_text(content))
        case "LineBlock":
            return markdown.paragraph("\n".join(map(_text, content)))
        case "Header":  # Below the title.
            return markdown.heading(content[0] + 1, _text(content[2]))
        case "CodeBlock":
            return markdown.code(content[1])
        case "BlockQuote":
            return _blocks(content)
        case "Div":
            return _blocks(content[1])
        case "Figure":
            return _blocks([*content[1][1], *content[2]])
        case "BulletList":
            return "\n".join(filter(None, (_item("-", _blocks(item)) for item in content)))
        case "OrderedList":
            items = enumerate(content[1], content[0][0])
            return "\n".join(filter(None, (_item(f"{number}.", _blocks(item)) for number, item in items)))
        case "DefinitionList":
            return "\n".join(filter(None, (_definition(term, meanings) for term, meanings in content)))
        case "Table":
            return _table(content)
    return ""  # Rules and raw markup.


def _item(marker: str, text: str) -> str:
    return text and f"{marker} {textwrap.indent(text, '  ').lstrip()}"


def _definition(term: list[Node], meanings: list[list[Node]]) -> str:
    meaning = markdown.joined(map(_blocks, meanings))
    if _is_navigation(term) and not meaning:
        return ""
    return _item("-", f"{_text(term).strip()}\n{meaning}".strip())


def _is_navigation(inlines: list[Node]) -> bool:
    """A link within the site, and no other word: an entry of a menu or of a table of contents."""
    shown = [each for each in inlines if each["t"] not in ("Space", "SoftBreak", "LineBreak")]
    if len(shown) != 1:
        return False
    if shown[0]["t"] == "Span":
        return _is_navigation(shown[0]["c"][1])
    return shown[0]["t"] == "Link" and not _ABSOLUTE.match(shown[0]["c"][2][0])


def _table(content: list[Any]) -> str:
    _, (_, caption), columns, (_, head), bodies, (_, foot) = content
    rows = [*head, *(row for _, _, inner_head, body in bodies for row in (*inner_head, *body)), *foot]
    cells = [cell[4] for _, row in rows for cell in row]
    if any(node["t"] in ("Table", "Header") for cell in cells for node in cell):  # It only lays the page out.
        return markdown.joined(map(_blocks, [caption, *cells]))
    if not head and len(columns) == 2 and rows and any(cell[2] == len(rows) > 1 for cell in rows[0][1]):  # A side note.
        return markdown.joined([_blocks(caption), "\n".join(filter(None, map(_blocks, cells)))])
    if len(columns) > MAX_COLUMNS:
        raise UnreadableFile(f"has a table of more than {MAX_COLUMNS} columns. Split it.")
    grid = list(_grid(rows, len(columns)))
    num_heads = len(head) or int(len(columns) > 2 and len(grid) > 1)
    names = [" ".join(dict.fromkeys(column)) for column in zip(*grid[:num_heads], strict=True)]
    body = [row for row in grid[num_heads:] if any(row)]
    return markdown.joined([_blocks(caption), markdown.table(names, body) if body or any(names) else ""])


def _grid(rows: list[Any], width: int) -> Iterator[list[str]]:
    """A cell that spans rows is in each of them."""
    held = [""] * width
    held_until = [0] * width
    num_chars = 0
    for number, (_, cells) in enumerate(rows):
        column = 0
        for _, _, height, span, nodes in cells:
            column = next((at for at in range(column, width) if held_until[at] <= number), width)
            for at in range(column, min(column + span, width)):
                held[at] = _cell(nodes) if at == column else ""
                held_until[at] = number + height
            column += span
        row = [text if until > number else "" for text, until in zip(held, held_until, strict=True)]
        num_chars += width + sum(map(len, row))
        if num_chars > MAX_DOCUMENT_CHARS:
            raise UnreadableFile(f"has more than {MAX_DOCUMENT_CHARS:,} characters. Split it.")
        yield row


def _cell(nodes: list[Node]) -> str:
    """A link that is alone in a cell is still its value."""
    return " ".join(_text(node["c"]) if node["t"] in ("Para", "Plain") else _block(node) for node in nodes).strip()


def _text(inlines: list[Node]) -> str:
    return "".join(map(_inline, inlines))


def _inline(node: Node) -> str:
    content: Any = node.get("c")
    match node["t"]:
        case "Str":
            return content
        case "Space" | "SoftBreak":
            return " "
        case "LineBreak":
            return "\n"
        case "Code" | "Math":
            return content[1]
        case "Emph" | "Strong" | "Underline" | "SmallCaps":
            return _text(content)
        case "Superscript" | "Subscript" | "Strikeout":
            return _MARKS[node["t"]].format(_text(content))
        case "Quoted":
            return _QUOTES[content[0]["t"]] + _text(content[1]) + _QUOTES[content[0]["t"]]
        case "Link" | "Span" | "Cite" | "Image":
            return _text(content[1])
        case "Note":
            return f" ({' '.join(_blocks(content).split())})"
    return ""  # Raw markup.
