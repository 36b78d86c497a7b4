"""Reads a session's reply as it leaves: it hides the scopes, and has the turn saved before the client sees its end."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from memplane.cluster.serving.replies import dump
from memplane.memory.sessions.conversation import Body
from memplane.memory.sessions.scopes import Scopes


class Recorder:
    """An ASGI `send`, for vLLM's chat completions. It writes one server-sent event to a message."""

    def __init__(self, send: Send, scopes: Scopes | None, save: Callable[[Body], Awaitable[bool]]) -> None:
        """If `save` says no, nothing more is sent."""
        self._send, self._scopes, self._save = send, scopes, save
        self._start: Message | None = None
        self._held, self._is_refused = b"", False
        self._texts: list[str] = []
        self._calls: dict[int, Body] = {}

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        if message["type"] == "http.response.start":
            if message["status"] < 400 and "json" in MutableHeaders(scope=message).get("content-type", ""):
                self._start = message
                return
        elif self._start:
            self._held += body
            if message.get("more_body"):
                return
            message = {**message, "body": await self._take(self._held, "message")}
            if not self._is_refused:
                await self._send(self._start)
        elif body.startswith(b"data: {"):
            message = {**message, "body": b"data: %s\n\n" % await self._take(body.removeprefix(b"data: "), "delta")}
        if not self._is_refused:
            await self._send(message)

    async def _take(self, content: bytes, part_name: str) -> bytes:
        reply = json.loads(content)
        for choice in reply.get("choices", ()):
            part, ending = choice[part_name], choice.get("finish_reason")
            text = part.get("content") or ""
            if self._scopes:
                text = self._scopes.feed(text) + (self._scopes.end() if ending else "")
            if text or part.get("content"):
                part["content"] = text
            self._texts.append(text)
            for index, call in enumerate(part.get("tool_calls") or ()):
                self._add_call(call.get("index", index), call)
            if ending and ending not in ("abort", "error"):
                calls = {"tool_calls": list(self._calls.values())} if self._calls else {}
                self._is_refused = not await self._save({"role": "assistant", "content": "".join(self._texts), **calls})
        return dump(reply)

    def _add_call(self, index: int, piece: dict[str, Any]) -> None:
        call = self._calls.setdefault(index, {"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        call["id"] = piece.get("id") or call["id"]
        for name in ("name", "arguments"):
            call["function"][name] += (piece.get("function") or {}).get(name) or ""
