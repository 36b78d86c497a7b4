"""Reads a session's reply as it leaves: it hides the scopes, and has the turn saved before the client sees its end."""

import json
from collections.abc import Awaitable, Callable

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from memplane.cluster.serving.replies import dump
from memplane.cluster.serving.sessions.readers import ReplyReader
from memplane.memory.sessions.conversation import Body


class Recorder:
    """An ASGI `send`. vLLM writes one server-sent event to a message."""

    def __init__(self, send: Send, reader: ReplyReader, save: Callable[[Body], Awaitable[bool]]) -> None:
        """If `save` says no, nothing more is sent."""
        self._send = send
        self._reader = reader
        self._save = save
        self._start: Message | None = None
        self._held = b""
        self._is_refused = False

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        if message["type"] == "http.response.start":
            if message["status"] < 400 and "json" in MutableHeaders(scope=message).get("content-type", ""):
                self._start = message
            else:
                await self._send(message)
        elif self._start:
            self._held += body
            if not message.get("more_body"):
                reply = json.loads(self._held)
                self._reader.read_whole(reply)
                await self._pass_on(self._start, {**message, "body": dump(reply)})
        elif body.startswith((b"data: {", b"event: ")):
            events = self._reader.read_event(json.loads(body.partition(b"data: ")[2]))
            await self._pass_on(*({**message, "body": _written(event)} for event in events))
        else:
            await self._pass_on(message)

    async def _pass_on(self, *messages: Message) -> None:
        if reply := self._reader.take_reply():
            self._is_refused = not await self._save(reply)
        for message in () if self._is_refused else messages:
            await self._send(message)


def _written(event: Body) -> bytes:
    name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, dump(event))
