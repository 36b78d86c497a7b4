"""Where memory goes in the body of each protocol's request, and what its last message says."""

from typing import Any

from memplane.memory.prompt import before
from memplane.wire.errors import ApiError

_SYSTEM_FIELDS = {"/v1/responses": "instructions", "/v1/messages": "system", "/v1/messages/count_tokens": "system"}


def put_memory(path: str, body: dict[str, Any], memory: str) -> None:
    """Before the caller's own system text, so that agents with different instructions share its KV."""
    if body.get("truncate_prompt_tokens") is not None or body.get("truncation") == "auto":
        raise ApiError(400, "Truncation would cut the capsules from the prompt. Leave it out.", param="memplane")
    if field := _SYSTEM_FIELDS.get(path):
        body[field] = before(memory, body.get(field))
    elif path == "/v1/completions":
        prompts = prompt if isinstance(prompt := body.get("prompt"), list) else [prompt]
        if not prompts or not all(isinstance(each, str) for each in prompts):
            raise ApiError(400, "Capsules and subjects need a prompt of text. Send text, not tokens.", param="prompt")
        body["prompt"] = [f"{memory}\n\n{each}" for each in prompts]
    elif not isinstance(messages := body.get("messages"), list) or not messages:
        raise ApiError(400, "`messages` must be a list with a message in it.", param="messages")
    elif isinstance(messages[0], dict) and messages[0].get("role") == "system":
        messages[0]["content"] = before(memory, messages[0].get("content"))
    else:
        messages.insert(0, {"role": "system", "content": memory})


def last_text(body: dict[str, Any]) -> str:
    """Of the last message that has any."""
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    texts = map(_text_of, reversed(turns) if isinstance(turns, list) else [turns])
    if text := next((text for text in texts if text.strip()), None):
        return text
    raise ApiError(400, "`recall` needs a message with text to match. Add one.", param="memplane.recall")


def _text_of(part: object) -> str:
    if isinstance(part, list):
        return "\n".join(map(_text_of, part))
    if isinstance(part, dict):
        return _text_of(part.get("text") or part.get("content") or part.get("output"))
    return part if isinstance(part, str) else ""
