"""Takes Anthropic's `context_management` from a request. Thinking is cleared here, and the rest become directives."""

import asyncio
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from memplane.memory.sessions.context_edits import ClearThinking, ContextEdit, ThinkingTurns
from memplane.memory.sessions.conversation import Body
from memplane.memory.sessions.schema import MAX_DIRECTIVES
from memplane.wire.errors import ApiError

FIELD = "context_management"
_KINDS = {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(ContextEdit)}


class ContextManagement(NamedTuple):
    edits: list[ContextEdit]
    ignored: list[str]
    """Kinds of edit that are newer than this code. Without them, the model only sees more."""


def take_management(body: Body) -> ContextManagement | None:
    given = body.pop(FIELD, None)
    if given is None:
        return None
    edits = given.get("edits") or [] if isinstance(given, dict) else None
    if not isinstance(edits, list) or len(edits) > MAX_DIRECTIVES or not all(isinstance(each, dict) for each in edits):
        raise ApiError(
            400, f'`{FIELD}` must be {{"edits": [...]}}, with at most {MAX_DIRECTIVES} objects.', param=FIELD
        )
    management = ContextManagement([], [])
    for index, edit in enumerate(edits):
        kind = str(edit.get("type"))
        try:
            if kind in _KINDS:
                management.edits.append(_KINDS[kind].model_validate(edit))
            else:
                management.ignored.append(f"{FIELD}.{kind}")
        except ValidationError as error:
            problem = error.errors()[0]
            where = f"{FIELD}.edits.{index}.{problem['loc'][0]}"
            raise ApiError(400, f"{where}: {problem['msg']}. Correct it, or leave it out.", param=where) from None
    return management


async def clear_thinking(body: Body, edit: ClearThinking, tokenizer: Any) -> list[Body]:
    """Returns its entry in `applied_edits`, if it has cleared any. The body's blocks must have been admitted."""
    if not isinstance(edit.keep, ThinkingTurns) or not isinstance(body.get("messages"), list):
        return []
    turns = _thinking_turns(body["messages"])
    cleared = turns[: max(len(turns) - edit.keep.value, 0)]
    thoughts = []
    for message in (message for turn in cleared for message in turn):
        thoughts += [block["thinking"] for block in message["content"] if block["type"] == "thinking"]
        message["content"] = [block for block in message["content"] if block["type"] != "thinking"] or ""
    if not cleared:
        return []
    tokens = await asyncio.to_thread(tokenizer.encode, "".join(thoughts), add_special_tokens=False)
    return [{"type": edit.type, "cleared_thinking_turns": len(cleared), "cleared_input_tokens": len(tokens)}]


def _thinking_turns(messages: list[Any]) -> list[list[Body]]:
    """The messages that have thinking. A turn goes on through its tools' results."""
    turns: list[list[Body]] = [[]]
    for message in (each for each in messages if isinstance(each, dict)):
        content = message.get("content")
        kinds = {block.get("type") for block in content if isinstance(block, dict)} if isinstance(content, list) else ()
        if message.get("role") == "assistant" and "thinking" in kinds:
            turns[-1].append(message)
        elif message.get("role") == "user" and "tool_result" not in kinds:
            turns.append([])
    return [turn for turn in turns if turn]
