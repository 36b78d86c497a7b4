"""Reads a reply of the Responses API, to keep it in its session."""

from collections.abc import Callable
from copy import deepcopy

from memplane.cluster.serving.sessions.readers import ReplyReader
from memplane.engine.protocols.translator import messages_of
from memplane.memory.sessions.conversation import Body
from memplane.memory.sessions.scopes import Scopes
from memplane.memory.sessions.store import Stored


class ResponsesReader(ReplyReader):
    """Its events repeat the text several times, each time whole."""

    def __init__(
        self, scopes: Scopes | None, about: Body, keep: Callable[[Stored, Body], None], *, keeps_thoughts: bool
    ) -> None:
        """`about` has the fields of the response that vLLM does not know."""
        super().__init__(scopes)
        self._response: Body = {}
        self._unread = deepcopy(scopes)
        self._about = about
        self._keep = keep
        self._keeps_thoughts = keeps_thoughts
        self._num_added = 0

    def read_whole(self, reply: Body) -> None:
        reply |= self._about
        self._hide_in_items(reply["output"])
        self._response = reply
        self._is_complete = reply["status"] in ("completed", "incomplete")

    def read_event(self, event: Body) -> list[Body]:
        events = [event]
        if "response" in event:
            self.read_whole(event["response"])
        elif "item" in event:
            self._hide_in_items([event["item"]])
        elif "part" in event:
            self._hide_in_part(event["part"])
        elif event["type"] == "response.output_text.delta":
            event["delta"] = self._show(event["delta"])
        elif event["type"] == "response.output_text.done":
            text = event.pop("text")
            if rest := self._show("", is_last=True):
                events.insert(0, event | {"type": "response.output_text.delta", "delta": rest})
            event["text"] = self._visible(text)
        for offset, each in enumerate(events):
            each["sequence_number"] = each.get("sequence_number", 0) + self._num_added + offset
        self._num_added += len(events) - 1
        return events

    def take_reply(self) -> Body | None:
        if not (reply := super().take_reply()):
            return None
        if not self._keeps_thoughts:
            self._response = self._response | {"output": _without_thoughts(self._response["output"])}
        messages = messages_of(self._response["output"])
        reply["content"] = "".join(message["content"] for message in messages)
        if thoughts := "".join(message.get("reasoning", "") for message in messages):
            reply["reasoning"] = thoughts
        if calls := [call for message in messages for call in message.get("tool_calls", ())]:
            reply["tool_calls"] = calls
        return reply

    def before_saving(self, stored: Stored) -> None:
        self._keep(stored, self._response)

    def _hide_in_items(self, items: list[Body]) -> None:
        for part in (part for item in items if item["type"] == "message" for part in item["content"]):
            self._hide_in_part(part)

    def _hide_in_part(self, part: Body) -> None:
        if part["type"] == "output_text":
            part["text"] = self._visible(part["text"])

    def _visible(self, text: str) -> str:
        scopes = deepcopy(self._unread)
        return scopes.feed(text) + scopes.end() if scopes else text


def _without_thoughts(items: list[Body]) -> list[Body]:
    """A client may still refer to such an item."""
    return [item | {"content": None, "summary": []} if item["type"] == "reasoning" else item for item in items]
