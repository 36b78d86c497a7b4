"""Adds the `memplane` field to vLLM's replies as they leave, whole or streamed."""

import json
import re
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from memplane.cluster.http.errors import error_response
from memplane.cluster.serving.model_call import ModelCall
from memplane.engine.protocols.paths import RESPONSES_PATH
from memplane.wire.errors import ApiError

IGNORED_HEADER = "x-memplane-ignored-fields"
# Inside a JSON string every quote is escaped, and so is a line break, so a model's text can match none of these.
_FINISHED_CHOICE = b'"finish_reason":"'
_USAGE_CHUNK = b'"choices":[]'
_TOOL_CALL = re.compile(rb'"tool_calls":\[\{|"type":"(?:tool_use|function_call|custom_tool_call)"')
_NOTABLE = re.compile(b"|".join([re.escape(_FINISHED_CHOICE), re.escape(_USAGE_CHUNK), _TOOL_CALL.pattern]))
_LAST_EVENTS = (
    b"event: message_delta",
    b"event: message_stop",
    b"event: response.completed",
    b"event: response.incomplete",
)


class Annotator:
    """An ASGI `send`. vLLM writes one server-sent event to a message.

    Nothing is sent before a replica's first token, so that a refusal has its own status even in a stream.
    """

    def __init__(self, send: Send, call: ModelCall, path: str, *, usage_chunk_wanted: bool) -> None:
        self._send = send
        self._call = call
        self._path = path
        self._usage_chunk_wanted = usage_chunk_wanted
        self._start: Message | None = None
        self._held = b""
        self._early: list[Message] | None = []
        self._is_streaming = self._is_whole = False
        self._error: str | None = None

    @property
    def status(self) -> int | None:
        """How the request ended. None if its client left first."""
        if self._call.refusal:
            return self._call.refusal.status
        return (self._start["status"] if self._start else 200) if self._is_whole else None

    @property
    def error(self) -> str | None:
        """Why the request failed, if it did."""
        return self._call.refusal.message if self._call.refusal else self._error

    async def finish(self) -> None:
        """Call once vLLM's application has returned or raised."""
        if refusal := self._call.refusal:
            if self._early is not None:
                await self._refuse(refusal)
            elif self._is_streaming:  # vLLM's /v1/responses would just drop the connection.
                await self._end_stream(refusal)

    async def __call__(self, message: Message) -> None:
        if self._is_streaming and message.get("more_body") and not self._held:
            event = message["body"]
            if not _NOTABLE.search(event) and not event.startswith(_LAST_EVENTS):
                return await self._send(message)
        if self._early is None:
            return await self._pass_on(message)
        self._early.append(message)
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if not self._call.refusal and (self._call.served or is_last):
            early = self._early
            self._early = None
            for each in early:
                await self._pass_on(each)

    async def _refuse(self, refusal: ApiError) -> None:
        response = error_response(refusal, self._path)
        await self._send({"type": "http.response.start", "status": refusal.status, "headers": response.raw_headers})
        await self._send({"type": "http.response.body", "body": response.body})

    async def _end_stream(self, refusal: ApiError) -> None:
        error = {"code": str(refusal.status), "message": refusal.message, "param": refusal.param}
        event = b"event: error\ndata: %s\n\n" % dump({"type": "error", **error, "error": error})
        await self._send({"type": "http.response.body", "body": event})

    async def _pass_on(self, message: Message) -> None:
        self._call.called_tool |= bool(_TOOL_CALL.search(message.get("body", b"")))
        if message["type"] == "http.response.start":
            if self._call.ignored:
                MutableHeaders(scope=message)[IGNORED_HEADER] = ", ".join(self._call.ignored)
            if MutableHeaders(scope=message).get("content-type", "").startswith("application/json"):
                self._start = message  # Its length is about to change.
                return
            self._is_streaming = True
        elif self._start:
            self._held += message.get("body", b"")
            if message.get("more_body"):
                return
            message = {**message, "body": self._whole(self._start["status"], self._held)}
            MutableHeaders(scope=self._start)["content-length"] = str(len(message["body"]))
            await self._send(self._start)
        else:
            message = {**message, "body": self._event(message.get("body", b""))}
            self._is_streaming = message.get("more_body", False)
        self._is_whole = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    def _whole(self, status: int, body: bytes) -> bytes:
        reply = json.loads(body)
        if status < 400:
            return dump(self._annotate(reply))
        error = reply.get("error") or {}
        self._error = error.get("message")
        return bytes(error_response(ApiError(status, error.get("message", ""), error.get("param")), self._path).body)

    def _event(self, event: bytes) -> bytes:
        held = self._held
        self._held = b""
        if event.startswith(_LAST_EVENTS) or (
            self._call.namespaces and event.startswith(b"event: response.output_item")
        ):
            head, _, data = event.partition(b"\ndata: ")
            return b"%s\ndata: %s\n\n" % (head, dump(self._annotate(json.loads(data))))
        if event.startswith(b"data: {") and _USAGE_CHUNK in event:
            chunk = json.loads(event.removeprefix(b"data: "))
            if held:
                chunk = json.loads(held.removeprefix(b"data: ")) | {"usage": chunk["usage"]}
            return b"data: %s\n\n" % dump(self._annotate(chunk))
        if not self._usage_chunk_wanted and event.startswith(b"data: {") and _FINISHED_CHOICE in event:
            # Such clients read `choices[0]` of every chunk, so the usage joins the last chunk that has a choice.
            self._held = event
            return held
        return held + event

    def _annotate(self, reply: dict[str, Any]) -> dict[str, Any]:
        if self._call.applied_edits is not None and reply.get("type") in ("message", "message_delta"):
            reply["context_management"] = {"applied_edits": self._call.applied_edits}
        if "item" in reply:
            self._name_namespace(reply["item"])
            return reply
        if self._path == RESPONSES_PATH:
            response = reply.get("response", reply)
            response.setdefault("store", False)
            for item in response.get("output", ()):
                self._name_namespace(item)
        if field := self._call.reply_field():
            reply["memplane"] = field.model_dump(mode="json")
            if "response" in reply:
                reply["response"]["memplane"] = reply["memplane"]
            if details := (reply.get("usage") or {}).get("prompt_tokens_details"):
                details["cached_tokens"] = field.reused.total  # vLLM counts only one prompt of a batch.
        return reply

    def _name_namespace(self, item: dict[str, Any]) -> None:
        if item["type"] == "custom_tool_call" and item["name"] in self._call.namespaces:
            item["namespace"] = self._call.namespaces[item["name"]]


def dump(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
