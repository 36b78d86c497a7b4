"""Reads DOCX, HTML and reStructuredText with Pandoc, and writes its syntax tree as plain Markdown.

Pandoc's own Markdown would keep raw markup and addresses, and lose any table with a list or a merged cell in it.
"""

import json
import re
import subprocess
import textwrap
from collections.abc import Iterator
from typing import Any

from memplane.memory.capsule import MAX_DOCUMENT_CHARS
from memplane.memory.files import docx, markdown, markup, tables
from memplane.memory.files.errors import UnreadableFile

MAX_HEAP_MIB = 1024
TIMEOUT_S = 60
MAX_COLUMNS = 256
_OUT_OF_MEMORY = 251
_ABSOLUTE = re.compile(r"\w+:|//")
_NAVIGATION = re.compile(r"(?:\w+-)?nav(?:bar|igation|header|footer)?|toc|toctree-wrapper|breadcrumbs?")
_WORDS = ("Header", "Emph", "Strong", "Underline", "SmallCaps", "Superscript", "Subscript", "Quoted", "Span", "Cite")
_GENERATED_ANCHORS = ("#_Toc", "#ftn.")  # Of Word's contents and DocBook's footnotes.
_PAGE_FIELDS = ("subtitle", "author", "date", "abstract", "description")
_QUOTES = {"SingleQuote": "'", "DoubleQuote": '"'}
_MARKS = {"Superscript": "^{}", "Subscript": "_{}", "Strikeout": "~~{}~~"}
Node = dict[str, Any]


def from_docx(content: bytes) -> tuple[str, list[str]]:
    """With what is left out, as for the other two."""
    prepared, asides, left_out = docx.prepare(content)
    text = _to_markdown(prepared, "docx")
    lines = set(text.split("\n"))
    return markdown.joined([text, *(each for each in map(markdown.paragraph, asides) if each not in lines)]), left_out


def from_html(text: str) -> tuple[str, list[str]]:
    prepared, left_out = markup.prepare_html(text)
    return _to_markdown(prepared.encode(), "html"), left_out


def from_rst(text: str) -> tuple[str, list[str]]:
    prepared, left_out = markup.prepare_rst(text)
    return markup.restore_rst(_to_markdown(prepared.encode(), "rst")), left_out


def _to_markdown(content: bytes, source_format: str) -> str:
    try:
        tree = json.loads(_parse(content, source_format))
        fields = {name: _field(value) for name, value in tree["meta"].items()}
        heading = markdown.heading(1, fields.pop("title", ""))
        shown = [name for name in fields if fields[name] and (source_format != "html" or name in _PAGE_FIELDS)]
        front = markdown.paragraph("\n".join(f"{name.capitalize()}: {fields[name]}" for name in shown))
        _drop_navigation(tree["blocks"], is_in_menu=False)
        body = markdown.joined([front, _blocks(tree["blocks"])])
    except RecursionError:
        raise UnreadableFile("is nested too deeply. Save it as PDF or as text.") from None
    return markdown.joined([heading, body]) if body else ""


def _field(node: Node) -> str:
    match node["t"]:
        case "MetaInlines":
            return _text(node["c"])
        case "MetaBlocks":
            return _blocks(node["c"])
        case "MetaList":
            return ", ".join(map(_field, node["c"]))
        case "MetaMap":
            return ", ".join(map(_field, node["c"].values()))
    return str(node["c"])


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
            return markdown.paragraph(_text(content))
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
    return _item("-", f"{_text(term).strip()}\n{meaning}".strip())


def _drop_navigation(nodes: list[Any], *, is_in_menu: bool) -> None:
    """That is a link within the site, with no other word, in a part marked as a menu or a table of contents."""
    target = _lone_link(nodes)
    if target is not None and (target.startswith(_GENERATED_ANCHORS) or (is_in_menu and not _ABSOLUTE.match(target))):
        nodes.clear()
    for node in nodes:
        if isinstance(node, list):
            _drop_navigation(node, is_in_menu=is_in_menu)
        elif isinstance(node, dict) and isinstance(node.get("c"), list) and node["t"] not in _WORDS:
            is_menu = node["t"] == "Div" and _is_menu(*node["c"][0])
            _drop_navigation(node["c"], is_in_menu=is_in_menu or is_menu)


def _is_menu(name: str, classes: list[str], attributes: list[list[str]]) -> bool:
    return any(_NAVIGATION.fullmatch(each.lower()) for each in (name, *classes, dict(attributes).get("role", "")))


def _lone_link(nodes: list[Any]) -> str | None:
    """Its target."""
    if not all(isinstance(each, dict) for each in nodes):
        return None
    shown = [each for each in nodes if not _is_blank(each)]
    if len(shown) != 1:
        return None
    if shown[0]["t"] == "Span":
        return _lone_link(shown[0]["c"][1])
    return shown[0]["c"][2][0] if shown[0]["t"] == "Link" else None


def _is_blank(node: Node) -> bool:
    return node["t"] in ("Space", "SoftBreak", "LineBreak") or (node["t"] == "Str" and node["c"].isspace())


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
    num_heads = len(head) or int(len(grid) > 1 and _has_unmarked_header(rows[0][1], grid))
    names = [" ".join(dict.fromkeys(column)) for column in zip(*grid[:num_heads], strict=True)]
    body = [row for row in grid[num_heads:] if any(row)]
    return markdown.joined([_blocks(caption), markdown.table(names, body) if body or any(names) else ""])


def _has_unmarked_header(cells: list[Any], grid: list[list[str]]) -> bool:
    words = [each for cell in cells for node in cell[4] if node["t"] in ("Para", "Plain") for each in node["c"]]
    is_bold = bool(words) and all(each["t"] in ("Strong", "Space") for each in words)
    return is_bold or (len(grid[0]) > 2 and tables.names_values(grid) and not tables.begins_with_data(grid))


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
                held[at] = " ".join(map(_cell, nodes)).strip() if at == column else ""
                held_until[at] = number + height
            column += span
        row = [text if until > number else "" for text, until in zip(held, held_until, strict=True)]
        num_chars += width + sum(map(len, row))
        if num_chars > MAX_DOCUMENT_CHARS:
            raise UnreadableFile(f"has more than {MAX_DOCUMENT_CHARS:,} characters. Split it.")
        yield row


def _cell(node: Node) -> str:
    return _text(node["c"]) if node["t"] in ("Para", "Plain") else _block(node)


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
