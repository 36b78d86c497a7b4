"""Makes every part of a chat or a Responses request one that vLLM puts into the prompt, or refuses it by name.

What has the wrong shape is left for vLLM to describe.
"""

from typing import Any

from memplane.cluster.serving.content.blocks import Block, decode_text, objects, quoted, refusal, titled
from memplane.engine.protocols.translator import PART_KINDS

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHT_KEYS = {"reasoning_text": "text", "summary_text": "text"}


def admit_messages(body: dict[str, Any]) -> None:
    for where, message in objects(body, "messages"):
        for name, fix in (("function_call", "Send it in `tool_calls`"), ("audio", "Send its transcript")):
            if message.get(name):
                raise refusal(f"{where}.{name}", f"an earlier reply's `{name}`", fix)
        _admit_parts(message, "content", where, "text")


def admit_items(body: dict[str, Any], field: str = "input") -> None:
    for where, item in objects(body, field):
        if item.get("type") == "reasoning":
            _join_parts(item, "content", where, _THOUGHT_KEYS, "reasoning_text")
            _join_parts(item, "summary", where, _THOUGHT_KEYS, "summary_text")
        elif item.get("role") == "assistant":
            _join_parts(item, "content", where, _TEXT_KEYS, "output_text")
        else:
            _admit_parts(item, "content", where, "input_text")
            _admit_parts(item, "output", where, "input_text")


def keep_developer_in_place(body: dict[str, Any]) -> None:
    """For a template that has no such role, the user says what a developer adds later on.

    vLLM would add it to the start, and so no token after that could be reused.
    """
    has_begun = False
    for _, item in objects(body, "input"):
        if has_begun and item.get("role") == "developer" and "content" in item:
            item["role"] = "user"
        has_begun |= item.get("role") in ("user", "assistant")


def _admit_parts(holder: Block, field: str, where: str, text_kind: str) -> None:
    for place, part in objects(holder, field, f"{where}."):
        kind = str(part.get("type"))
        if kind in ("file", "input_file"):
            text = _file_text(part.get("file", part), place)
            part.clear()
            part |= {"type": text_kind, "text": text}
        elif kind in _TEXT_KEYS:
            _text_of(part, place, _TEXT_KEYS)
        elif kind == "input_image" and not part.get("image_url"):
            raise refusal(place, "an image with no `image_url`", "Send it as a data URL")
        elif "type" in part and kind not in PART_KINDS:
            raise refusal(place, f"a part of type {quoted(kind)}")


def _join_parts(item: Block, field: str, where: str, keys: dict[str, str], kind: str) -> None:
    """vLLM reads only the first."""
    parts = item.get(field)
    if isinstance(parts, list) and parts:
        texts = [_text_of(part, f"{where}.{field}.{index}", keys) for index, part in enumerate(parts)]
        item[field] = [{"type": kind, "text": "\n".join(texts)}]


def _text_of(part: Any, where: str, keys: dict[str, str]) -> str:
    kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
    if kind not in keys:
        raise refusal(where, f"an earlier reply's part of type {quoted(kind)}")
    if not isinstance(text := part.get(keys[kind]), str):
        raise refusal(where, f"a `{kind}` part with no `{keys[kind]}`", "Give it one")
    return text


def _file_text(file: Any, where: str) -> str:
    data = file.get("file_data") if isinstance(file, dict) else None
    if not isinstance(data, str) or not data.startswith("data:"):
        raise refusal(where, "a file that is not a data URL", "Send `data:text/plain;base64,...` in `file_data`")
    head, _, encoded = data.removeprefix("data:").partition(",")
    return titled(decode_text(where, head.partition(";")[0], encoded), title=file.get("filename"))
