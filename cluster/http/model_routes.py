"""The OpenAI and Anthropic routes. Each checks the request, and hands it to its model's copy of vLLM's application."""

import json
import time
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send

from memplane.cluster.http.disconnects import run_until_disconnect
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, Served
from memplane.cluster.serving.replies import Annotator
from memplane.cluster.serving.request_fields import check_fields, take_options
from memplane.cluster.serving.request_log import RequestLog
from memplane.cluster.serving.sessions.implied_pins import ImpliedPin, find_implied_pin
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.turn import take_turn
from memplane.engine.protocols.token_cache import SCOPE
from memplane.kvpool.messages import Pin
from memplane.wire.errors import ApiError

MAX_ID_CHARS = 200
_OPTIONAL_USAGE_PATHS = ("/v1/chat/completions", "/v1/completions")


def model_routes(
    apps: Mapping[str, FastAPI],
    fields: Mapping[str, Collection[str]],
    log: RequestLog,
    shards: ShardWatch,
    sessions: Sessions,
) -> APIRouter:
    """`apps` is by alias; `fields` holds each path's request fields."""
    router, started = APIRouter(), int(time.time())
    for path, known in fields.items():
        forwarder = _Forwarder(apps, path, known, log, shards, sessions)
        router.add_route(path, forwarder, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]

    def card(alias: str) -> dict[str, Any]:
        length = _find(apps, alias).state.max_model_len
        return {"id": alias, "object": "model", "created": started, "owned_by": "memplane", "max_model_len": length}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(alias) for alias in apps], "has_more": False}

    @router.get("/v1/models/{alias:path}")
    async def get_model(alias: str) -> dict[str, Any]:
        return card(alias)

    return router


def _find(apps: Mapping[str, FastAPI], alias: object) -> FastAPI:
    if not isinstance(alias, str):
        raise ApiError(400, f"`model` must be text. Use one of {list(apps)}.", param="model")
    if alias not in apps:
        raise ApiError(404, f"The model {alias[:200]!r} is not served here. Use one of {list(apps)}.", param="model")
    return apps[alias]


class _Forwarder:
    def __init__(
        self,
        apps: Mapping[str, FastAPI],
        path: str,
        fields: Collection[str],
        log: RequestLog,
        shards: ShardWatch,
        sessions: Sessions,
    ) -> None:
        self._apps, self._path, self._fields, self._log, self._shards = apps, path, fields, log, shards
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = (request := Request(scope)).state
        state.caller.require("use")
        if not isinstance(body := state.json, dict):
            raise ApiError(400, 'The body must be a JSON object, such as {"model": ..., "messages": [...]}.')
        request_id = request.headers.get("x-request-id")  # Only a workflow's own calls have none.
        call = ModelCall(
            (request_id or uuid.uuid4().hex)[:MAX_ID_CHARS],
            state.caller.tenant,
            take_options(body),
            request_id is not None,
        )
        if call.options.replica is not None:
            state.caller.require("admin")
        implied = find_implied_pin(call.tenant, call.options.session, body)
        check_fields(body, self._fields)
        SCOPE.set(json.dumps([call.tenant, body.get("cache_salt")]) if call.options.cache == "on" else None)

        usage_chunk_wanted = True
        stream_options = body.get("stream_options") or {}
        if self._path in _OPTIONAL_USAGE_PATHS and body.get("stream") and isinstance(stream_options, dict):
            usage_chunk_wanted = bool(stream_options.get("include_usage"))
            if not usage_chunk_wanted:
                body["stream_options"] = stream_options | {"include_usage": True, "continuous_usage_stats": False}

        state.call = call
        annotator = Annotator(send, call, self._path, usage_chunk_wanted=usage_chunk_wanted)
        if call.options.session or call.options.directives:
            async with take_turn(self._sessions, call, self._path, body, annotator) as recorder:
                await self._forward(scope, receive, recorder, body, call, annotator)
        else:
            body["model"] = body.get("model") or next(iter(self._apps))
            tokenizer = _find(self._apps, body["model"]).state.tokenizer
            await self._sessions.memory.prepare(call, self._path, body, tokenizer, getattr(state, "own", {}))
            await self._forward(scope, receive, annotator, body, call, annotator)
        await annotator.finish()
        for served in call.served if call.called_tool else ():
            self._shards.note_tool_call(served.node, served.report.ticket)
        if implied and call.served and call.options.cache == "on" and not call.spliced:
            self._pin(implied, body["model"], call.served[0])

    async def _forward(
        self, scope: Scope, receive: Receive, send: Send, body: dict[str, Any], call: ModelCall, annotator: Annotator
    ) -> None:
        content = json.dumps(body).encode()
        inner = {key: value for key, value in scope.items() if key in _ASGI_KEYS}
        MutableHeaders(scope=inner)["content-length"] = str(len(content))
        CURRENT_CALL.set(call)
        try:
            await run_until_disconnect(self._apps[body["model"]], inner, content, receive, send)
        except Exception:
            if not call.refusal:
                raise
        finally:
            if not self._path.endswith("/count_tokens"):
                self._log.add(call, body["model"], annotator.status)

    def _pin(self, implied: ImpliedPin, model: str, served: Served) -> None:
        """Whatever becomes of it, the request has been answered."""
        if (info := self._sessions.models[model].info(served.replica)) and info.cache.root:
            pin = Pin(implied.name, served.chunk_keys(), info.cache.num_parts, implied.ttl_s, is_implied=True)
            self._sessions.spawn(self._shards.pin(served.node, pin))


_ASGI_KEYS = {"type", "asgi", "http_version", "method", "scheme", "path", "query_string", "headers", "client", "server"}
