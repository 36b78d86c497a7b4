"""Turns what an MCP tool answers into an outcome. Text is kept, and what is not text is named."""

import base64
import json
from typing import Any, assert_never

from mcp_types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
)

from memplane.agents.workflow import MAX_LINE_CHARS, Outcome, shortened, stored_result

MAX_ERROR_CHARS = 1000
MAX_RESULT_BYTES = 256 * 1024


def outcome_of(reply: CallToolResult) -> Outcome:
    if reply.structured_content is None:
        result: Any = "\n".join(map(_as_text, reply.content))
        beside = ""
    else:
        result = json.loads(json.dumps(reply.structured_content), parse_constant=str)  # JSON has no NaN.
        beside = "\n".join(_as_text(block) for block in _not_in(result, reply.content))
    whole = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    if reply.is_error:
        said = f"{beside}\n{whole}" if beside else whole
        return Outcome("failed", f"The tool reported an error: {shortened(said, MAX_ERROR_CHARS)}")
    cuts = []
    if (size := len(whole.encode())) > MAX_RESULT_BYTES:
        cuts.append(f"The result took {size} bytes, and was cut to {MAX_RESULT_BYTES}.")
        result = _cut(whole)
    if (size := len(beside.encode())) > MAX_RESULT_BYTES:
        cuts.append(f"The text beside the result took {size} bytes, and was cut to {MAX_RESULT_BYTES}.")
        beside = _cut(beside)
    return Outcome("executed", " ".join(cuts) or None, stored_result(result, beside or None))


def _as_text(block: ContentBlock) -> str:
    match block:
        case TextContent():
            return block.text
        case ImageContent() | AudioContent():
            return _label(block.type, block.mime_type, _size(block.data), "not shown")
        case ResourceLink():
            size = None if block.size is None else f"{block.size} bytes"
            label = _label("resource link", block.uri, block.title or block.name, block.mime_type, size)
            return f"{label} {block.description}" if block.description else label
        case EmbeddedResource(resource=resource):
            if not isinstance(resource, BlobResourceContents):
                return f"{_label('resource', resource.uri, resource.mime_type)}\n{resource.text}"
            if (text := _decoded(resource)) is None:
                return _label("resource", resource.uri, resource.mime_type, _size(resource.blob), "not shown")
            return f"{_label('resource', resource.uri, resource.mime_type)}\n{text}"
        case _:
            assert_never(block)


def _label(kind: str, *facts: str | None) -> str:
    return f"[{kind}: {', '.join(filter(None, facts))}]"


def _size(encoded: str) -> str:
    return f"{len(''.join(encoded.split()).rstrip('=')) * 3 // 4} bytes"


def _decoded(resource: BlobResourceContents) -> str | None:
    """If its type says that it is text."""
    kind = (resource.mime_type or "").partition(";")[0].strip().lower()
    if not kind.startswith("text/") and not kind.endswith(("json", "xml", "yaml")):
        return None
    try:
        return base64.b64decode(resource.blob).decode("utf-8-sig")
    except ValueError:
        return None


def _not_in(structured: Any, blocks: list[ContentBlock]) -> list[ContentBlock]:
    """Most servers send their structured result again as text: whole, as its one field, or item by item."""
    copied = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        copied += structured.values()
    if isinstance(copied[-1], list):
        copied += copied[-1]
    copies = {json.dumps(each, sort_keys=True) for each in copied}
    return [block for block in blocks if not isinstance(block, TextContent) or copies.isdisjoint(_readings(block.text))]


def _readings(text: str) -> list[str]:
    try:
        return [json.dumps(text), json.dumps(json.loads(text, parse_constant=str), sort_keys=True)]
    except (ValueError, RecursionError):
        return [json.dumps(text)]


def _cut(text: str) -> str:
    """After a whole line, if it can: half of a path is another path."""
    kept = text.encode()[:MAX_RESULT_BYTES].decode(errors="ignore")
    lines, _, rest = kept.rpartition("\n")
    return lines if len(rest) <= MAX_LINE_CHARS else kept
