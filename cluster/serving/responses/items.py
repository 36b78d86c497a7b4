"""A session's messages as items of the Responses API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Query
from pydantic import BaseModel

from memplane.memory.sessions.conversation import Body, Slot, text_of
from memplane.storage.records import digest_of
from memplane.wire.errors import ApiError


class Item(NamedTuple):
    number: int
    """Of its message."""
    body: Body


class ItemPage(BaseModel):
    object: Literal["list"] = "list"
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool


@dataclass
class _Paging:
    limit: Annotated[int, Query(ge=1, le=100, description="The most items in a page.")] = 20
    order: Annotated[Literal["asc", "desc"], Query(description="`desc` puts the newest first.")] = "desc"
    after: Annotated[str | None, Query(description="For the next page, the `last_id` of this one.")] = None


Paging = Annotated[_Paging, Depends()]


def list_items(session_id: str, slots: Sequence[Slot], outputs: Mapping[int, list[Body]]) -> list[Item]:
    """As the model now sees them. A reply that is unchanged has the very items that it was sent as."""
    items = []
    for slot in slots:
        is_unchanged = slot.status == "active" and slot.first in outputs
        bodies = outputs[slot.first] if is_unchanged else _items_of(session_id, slot)
        items += [Item(slot.first, body) for body in bodies]
    return items


def find_item(items: Sequence[Item], item_id: str, param: str | None = None) -> int:
    for place, item in enumerate(items):
        if item.body["id"] == item_id:
            return place
    raise ApiError(404, f"There is no item {item_id[:80]!r} here. Take an id from the list of items.", param=param)


def page_of(items: Sequence[Item], paging: Paging) -> ItemPage:
    items = items if paging.order == "asc" else items[::-1]
    rest = items if paging.after is None else items[find_item(items, paging.after, "after") + 1 :]
    return whole_page(rest[: paging.limit], has_more=len(rest) > paging.limit)


def whole_page(items: Sequence[Item], *, has_more: bool = False) -> ItemPage:
    ids = [item.body["id"] for item in items] or [None]
    return ItemPage(data=[item.body for item in items], first_id=ids[0], last_id=ids[-1], has_more=has_more)


def without_item(message: Body, item: Body) -> Body | None:
    """None if nothing else is left of the message."""
    if message["role"] != "assistant":
        return None
    if "call_id" in item:
        calls = [call for call in message.get("tool_calls", ()) if call.get("id") != item["call_id"]]
        change: Body = {"tool_calls": calls}
    else:
        change = {"reasoning" if item["type"] == "reasoning" else "content": None}
    left = {name: value for name, value in (message | change).items() if value}
    return {"content": ""} | left if left.keys() & {"content", "tool_calls", "reasoning"} else None


def _items_of(session_id: str, slot: Slot) -> list[Body]:
    def item(prefix: str, kind: str, **fields: Any) -> Body:
        name = digest_of([session_id, slot.first, kind, fields.get("call_id")])[:32]
        return {"id": f"{prefix}_{name}", "type": kind, "status": "completed", **fields}

    if not (body := slot.body):
        return []
    text = "\n".join(entry.text for entry in slot.summaries) or text_of(body)
    if body["role"] == "tool":
        return [item("fco", "function_call_output", call_id=body.get("tool_call_id"), output=text)]
    if body["role"] != "assistant":
        return [item("msg", "message", role=body["role"], content=[{"type": "input_text", "text": text}])]
    items = []
    if thoughts := body.get("reasoning"):
        items.append(item("rs", "reasoning", summary=[], content=[{"type": "reasoning_text", "text": thoughts}]))
    if text or not (thoughts or body.get("tool_calls")):
        part = {"type": "output_text", "text": text, "annotations": []}
        items.append(item("msg", "message", role="assistant", content=[part]))
    for call in body.get("tool_calls") or ():
        function = {name: call["function"].get(name) for name in ("name", "arguments")}
        items.append(item("fc", "function_call", call_id=call.get("id"), **function))
    return items
