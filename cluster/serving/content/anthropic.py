"""Makes every block of a Messages request one that vLLM puts into the prompt, or refuses it by name.

What has the wrong shape is left for vLLM to describe.
"""

import json
from typing import Any

from memplane.cluster.serving.content.blocks import Block, decode_text, objects, quoted, refusal, titled
from memplane.engine.protocols.patches import OMIT_DEFERRED

# vLLM passes over any other kind in these places.
_KINDS = {
    "the system text": {"text"},
    "a system message": {"text", "tool_addition", "tool_removal"},
    "a user message": {"text", "image", "tool_result"},
    "an assistant message": {"text", "image", "thinking", "tool_use", "tool_result"},
    "a tool result": {"text", "image", "tool_reference"},
    "a document": {"text", "image"},
}
_PLACES = {"system": "a system message", "user": "a user message", "assistant": "an assistant message"}


def admit_blocks(body: dict[str, Any]) -> None:
    if "system" in body:
        body["system"] = _admit(body["system"], "system", "the system text")
    for index, message in enumerate(_messages(body)):
        if "content" in message and (place := _PLACES.get(str(message.get("role")))):
            message["content"] = _admit(message["content"], f"messages.{index}.content", place)


def keep_reminders_in_place(body: dict[str, Any]) -> None:
    """For a template that takes system text only at its start, the user before a later one says it.

    vLLM would add it to the start, and so no token after that could be reused.
    """
    speaker: Block | None = None
    for message in _messages(body):
        if message.get("role") != "system":
            speaker = message if message.get("role") == "user" else None
        elif speaker is not None:
            blocks = _as_blocks(message.get("content"))
            texts = [block for block in blocks if block.get("type") == "text"]
            speaker["content"] = _as_blocks(speaker.get("content"))
            speaker["content"] += texts
            message["content"] = [block for block in blocks if block.get("type") != "text"]


def load_tools_in_place(body: dict[str, Any]) -> None:
    """For a template that knows no deferred tools, each stands only where a tool result refers to it.

    In the list at the prompt's start, each tool that is found would change all tokens after it.
    """
    tools = {str(tool.get("name")): tool for _, tool in objects(body, "tools") if tool.get("defer_loading")}
    kwargs = body.get("chat_template_kwargs") or {}
    if tools and isinstance(kwargs, dict):
        body["chat_template_kwargs"] = kwargs | {OMIT_DEFERRED: True}
    results = (block for message in _messages(body) for _, block in objects(message, "content"))
    for block in (block for result in results for _, block in objects(result, "content")):
        if block.get("type") == "tool_reference":
            name = str(block.get("tool_name") or block.get("name"))
            tool = tools.pop(name, {"name": name})  # Only once, or a short body could make a vast prompt.
            shown = {key: tool[key] for key in ("name", "description", "input_schema") if key in tool}
            block.clear()
            block |= _text(json.dumps(shown, ensure_ascii=False))


def _messages(body: dict[str, Any]) -> list[Block]:
    messages = body.get("messages")
    return messages if isinstance(messages, list) and all(isinstance(each, dict) for each in messages) else []


def _as_blocks(content: Any) -> list[Block]:
    return content if isinstance(content, list) else [_text(content)]


def _admit(content: Any, where: str, place: str) -> Any:
    if not isinstance(content, list):
        return content
    return [each for index, block in enumerate(content) for each in _blocks_for(block, f"{where}.{index}", place)]


def _blocks_for(block: Any, where: str, place: str) -> list[Block]:
    if not isinstance(block, dict):
        raise refusal(where, "not an object", 'Send {"type": "text", "text": ...}')
    kind = str(block.get("type"))
    if kind == "document":
        return _admit(_document(block, where), where, place)
    if kind == "search_result":
        heading = titled("", title=block.get("title"), source=block.get("source"))
        return _admit([_text(heading), *_as_blocks(block.get("content"))], where, place)
    if kind == "tool_reference" and kind not in _KINDS[place]:
        return _admit([_text(block.get("tool_name"))], where, place)
    if kind not in _KINDS[place]:
        raise refusal(where, f"a block of type {quoted(kind)} in {place}")
    if kind in ("text", "thinking") and not isinstance(block.get(kind), str):
        raise refusal(where, f"a `{kind}` block with no `{kind}`", "Give it one")
    if kind == "image" and _source(block).get("type", "base64") not in ("base64", "url"):
        raise refusal(where, "an image with no data or URL", "Send it in base64")
    if kind == "tool_result":
        content = _admit(block.get("content"), f"{where}.content", "a tool result")
        if block.get("is_error") is True:  # No chat template reads the flag.
            content = [_text("Error:"), *_as_blocks(content or [])]
        return [block | {"content": content}]
    return [block]


def _document(block: Block, where: str) -> list[Block]:
    source = _source(block)
    labels = {"title": block.get("title"), "context": block.get("context")}
    match source.get("type"):
        case "text" if isinstance(source.get("data"), str):
            return [_text(titled(source["data"], **labels))]
        case "base64":
            return [_text(titled(decode_text(where, source.get("media_type"), source.get("data")), **labels))]
        case "content":
            parts = _admit(_as_blocks(source.get("content")), f"{where}.source.content", "a document")
            return [_text(titled("", **labels)), *parts]
    raise refusal(where, "a `document` block that does not hold its text")


def _source(block: Block) -> Block:
    source = block.get("source")
    return source if isinstance(source, dict) and source else {"type": None}


def _text(text: object) -> Block:
    return {"type": "text", "text": text}
