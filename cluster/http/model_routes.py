"""The OpenAI and Anthropic routes. Each checks the request, and hands it to its model's copy of vLLM's protocols."""

import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from starlette.types import Receive, Scope, Send

from memplane.cluster.http.disconnects import until_disconnect
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, Served
from memplane.cluster.serving.replies import Annotator
from memplane.cluster.serving.request_fields import check_fields, take_options
from memplane.cluster.serving.request_log import RequestLog
from memplane.cluster.serving.sessions.implied_pins import ImpliedPin, find_implied_pin
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.turn import take_turn
from memplane.engine.protocols.app import REQUEST_TYPES, Protocols
from memplane.engine.protocols.token_cache import SCOPE
from memplane.kvpool.messages import Pin
from memplane.wire.errors import ApiError

_OPTIONAL_USAGE_PATHS = ("/v1/chat/completions", "/v1/completions")
_FIELDS = {path: frozenset(kind.model_fields) for path, kind in REQUEST_TYPES.items()}


def model_list_routes(models: Mapping[str, Protocols]) -> APIRouter:
    """`models` is by alias."""
    router = APIRouter()
    started = int(time.time())

    def card(alias: str) -> dict[str, Any]:
        length = _find(models, alias).max_tokens
        return {"id": alias, "object": "model", "created": started, "owned_by": "memplane", "max_model_len": length}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(alias) for alias in models], "has_more": False}

    @router.get("/v1/models/{alias:path}")
    async def get_model(alias: str) -> dict[str, Any]:
        return card(alias)

    return router


def _find(models: Mapping[str, Protocols], alias: object) -> Protocols:
    if not isinstance(alias, str):
        raise ApiError(400, f"`model` must be text. Use one of {list(models)}.", param="model")
    if alias not in models:
        raise ApiError(404, f"The model {alias[:200]!r} is not served here. Use one of {list(models)}.", param="model")
    return models[alias]


class ModelRoutes:
    """An ASGI application for every path of REQUEST_TYPES. It raises ApiError before it has sent anything."""

    def __init__(
        self, models: Mapping[str, Protocols], log: RequestLog, shards: ShardWatch, sessions: Sessions
    ) -> None:
        self._models = models
        self._log = log
        self._shards = shards
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        state = scope["state"]
        caller = state["caller"]
        body = state["json"]
        caller.require("use")
        if not isinstance(body, dict):
            raise ApiError(400, 'The body must be a JSON object, such as {"model": ..., "messages": [...]}.')
        request_id = state.get("request_id")  # Only the cluster's own calls have none.
        call = ModelCall(request_id or uuid.uuid4().hex, caller.tenant, take_options(body), request_id is not None)
        state["call"] = call
        if call.options.replica is not None:
            caller.require("admin")
        implied = find_implied_pin(call.tenant, call.options.session, body)
        check_fields(body, _FIELDS[path])
        SCOPE.set(json.dumps([call.tenant, body.get("cache_salt")]) if call.options.cache == "on" else None)

        annotator = Annotator(send, call, path, usage_chunk_wanted=_ask_for_usage(path, body))
        if call.options.session or call.options.directives:
            async with take_turn(
                self._sessions, caller.viewer(call.options.subject), call, path, body, annotator
            ) as recorder:
                await self._answer(scope, receive, recorder, call, annotator)
        else:
            body["model"] = body.get("model") or next(iter(self._models))
            tokenizer = _find(self._models, body["model"]).tokenizer
            await self._sessions.memory.prepare(call, path, body, tokenizer, state.get("own", {}))
            await self._answer(scope, receive, annotator, call, annotator)
        await annotator.finish()
        for served in call.served if call.called_tool else ():
            self._shards.note_tool_call(served.node, served.report.ticket)
        if implied and call.served and call.options.cache == "on" and not call.spliced:
            self._sessions.spawn(self._pin(implied, call.served[0]))

    async def _answer(self, scope: Scope, receive: Receive, send: Send, call: ModelCall, annotator: Annotator) -> None:
        body = scope["state"]["json"]
        model = body["model"]
        CURRENT_CALL.set(call)
        try:
            async with until_disconnect(receive):
                outlet = scope.get("outlet") if send is annotator else None  # A session must read its own reply.
                await self._models[model].answer(scope, body, send, outlet)
        except ApiError as error:
            call.refusal = call.refusal or error
        except Exception:
            if not call.refusal:
                raise
        finally:
            if not scope["path"].endswith("/count_tokens"):
                self._log.add(call, model, annotator.status)

    async def _pin(self, implied: ImpliedPin, served: Served) -> None:
        """Whatever becomes of it, the request has been answered."""
        cache = served.info.cache
        if cache.root:
            pin = Pin(implied.name, served.chunk_keys(), cache.num_parts, implied.ttl_s, is_implied=True)
            with suppress(ApiError):
                await self._shards.pin(served.node, pin._replace(with_checkpoint=cache.has_checkpoints))


def _ask_for_usage(path: str, body: dict[str, Any]) -> bool:
    """The `memplane` field rides with a stream's usage. Returns whether the client wanted a chunk for that."""
    options = body.get("stream_options") or {}
    is_optional = path in _OPTIONAL_USAGE_PATHS and body.get("stream") and isinstance(options, dict)
    if not is_optional or options.get("include_usage"):
        return True
    body["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
    return False
