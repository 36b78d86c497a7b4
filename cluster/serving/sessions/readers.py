"""For each protocol: takes the scopes out of a reply's text, and gathers the reply as a chat's message."""

import json
from abc import ABC, abstractmethod

from memplane.memory.sessions.conversation import Body
from memplane.memory.sessions.scopes import Scopes
from memplane.memory.sessions.store import Stored


class ReplyReader(ABC):
    """Its methods change what they are given."""

    def __init__(self, scopes: Scopes | None) -> None:
        self._scopes = scopes
        self._texts: list[str] = []
        self._calls: dict[int, Body] = {}
        self._is_complete = False

    @abstractmethod
    def read_whole(self, reply: Body) -> None: ...

    @abstractmethod
    def read_event(self, event: Body) -> list[Body]:
        """Returns the events to send for it."""

    def take_reply(self) -> Body | None:
        """Once, when it has ended well."""
        if not self._is_complete:
            return None
        self._is_complete = False
        calls = {"tool_calls": list(self._calls.values())} if self._calls else {}
        return {"role": "assistant", "content": "".join(self._texts), **calls}

    def before_saving(self, stored: Stored) -> None:  # noqa: B027 - only some have more to store.
        """Its conversation ends with the reply. It may block."""

    def _show(self, text: str, *, is_last: bool = False) -> str:
        if self._scopes:
            text = self._scopes.feed(text) + (self._scopes.end() if is_last else "")
        self._texts.append(text)
        return text

    def _add_to_call(self, index: int, call_id: str | None, name: str | None, arguments: str | None) -> None:
        call = self._calls.setdefault(index, {"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        call["id"] = call_id or call["id"]
        call["function"]["name"] += name or ""
        call["function"]["arguments"] += arguments or ""


class ChatReader(ReplyReader):
    def read_whole(self, reply: Body) -> None:
        self._read(reply, "message")

    def read_event(self, event: Body) -> list[Body]:
        self._read(event, "delta")
        return [event]

    def _read(self, reply: Body, part_name: str) -> None:
        for choice in reply.get("choices", ()):
            part = choice[part_name]
            ending = choice.get("finish_reason")
            text = self._show(part.get("content") or "", is_last=bool(ending))
            if text or part.get("content"):
                part["content"] = text
            for index, call in enumerate(part.get("tool_calls") or ()):
                function = call.get("function") or {}
                index = call.get("index", index)
                self._add_to_call(index, call.get("id"), function.get("name"), function.get("arguments"))
            self._is_complete = bool(ending) and ending not in ("abort", "error")


class MessagesReader(ReplyReader):
    _is_in_text = False

    def read_whole(self, reply: Body) -> None:
        for index, block in enumerate(reply["content"]):
            if block["type"] == "text":
                block["text"] = self._show(block["text"], is_last=True)
            elif block["type"] == "tool_use":
                self._add_to_call(index, block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
        self._is_complete = bool(reply.get("stop_reason"))

    def read_event(self, event: Body) -> list[Body]:
        block = event.get("content_block", {})
        delta = event.get("delta", {})
        if event["type"] == "content_block_start":
            self._is_in_text = block["type"] == "text"
            if block["type"] == "tool_use":
                self._add_to_call(event["index"], block["id"], block["name"], None)
        elif delta.get("type") == "text_delta":
            delta["text"] = self._show(delta["text"])
        elif delta.get("type") == "input_json_delta":
            self._add_to_call(event["index"], None, None, delta["partial_json"])
        elif event["type"] == "content_block_stop" and self._is_in_text and (rest := self._show("", is_last=True)):
            return [event | {"type": "content_block_delta", "delta": {"type": "text_delta", "text": rest}}, event]
        self._is_complete = event["type"] == "message_delta" and bool(delta.get("stop_reason"))
        return [event]
