"""What a request of the Responses API asks the server to keep, and what it continues from."""

from typing import Any

from pydantic import BaseModel, StrictBool, ValidationError

from memplane.memory.sessions.conversation import Body
from memplane.storage.records import Name
from memplane.wire.errors import ApiError

_MEDIA = ("input_image", "input_audio", "input_video", "image_url", "audio_url", "video_url")


class ConversationId(BaseModel):
    id: Name


class StateFields(BaseModel):
    store: StrictBool | None = None
    previous_response_id: Name | None = None
    conversation: Name | ConversationId | None = None

    @property
    def conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, ConversationId) else self.conversation


def take_state(body: Body) -> StateFields:
    """vLLM must see none of it, or it would look in a store of its own."""
    try:
        state = StateFields.model_validate({name: body.pop(name, None) for name in StateFields.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ApiError(400, f"{problem['loc'][0]}: {problem['msg']}.", param=str(problem["loc"][0])) from None
    body["store"] = False
    return state


def items_of(body: Body) -> list[Any]:
    return body["input"] if isinstance(body.get("input"), list) else []


def reference_in(item: object) -> str | None:
    """The id of the item that this one stands for."""
    if not isinstance(item, dict) or "role" in item or item.get("type") not in (None, "item_reference"):
        return None
    return str(item["id"]) if "id" in item else None


def why_not_kept(body: Body) -> str | None:
    """Sessions hold text, in whole messages. A stored response has an id of ours, and no copy of its prompt."""
    items = [item for item in items_of(body) if isinstance(item, dict)]
    contents = [item.get(name) for item in items for name in ("content", "output")]
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    if any(part.get("type") in _MEDIA for part in parts):
        return "holds media"
    last = items[-1] if items else {}
    if last.get("type", "message") in ("message", "reasoning") and last.get("status") in ("in_progress", "incomplete"):
        return "ends in an unfinished message"
    return next((f"has `{name}`" for name in ("request_id", "enable_response_messages") if body.get(name)), None)
