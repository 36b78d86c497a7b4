"""The OpenAI and Anthropic routes. Each checks the request, and hands it to its model's copy of vLLM's protocols."""

import asyncio
import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from memplane.cluster.http.disconnects import until_disconnect
from memplane.cluster.http.errors import as_api_error
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving import metrics
from memplane.cluster.serving.content import anthropic, openai, responses_settings
from memplane.cluster.serving.content.templates import fit_to_template
from memplane.cluster.serving.context_management import clear_thinking, take_management
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, ServedPrompt
from memplane.cluster.serving.replies import Annotator
from memplane.cluster.serving.request_fields import check_fields, find_model, take_options
from memplane.cluster.serving.request_log import CALLERS_HEADERS, RequestLog
from memplane.cluster.serving.responses.service import Responses
from memplane.cluster.serving.responses.state import take_state
from memplane.cluster.serving.sessions.implied_pins import ImpliedPin, find_implied_pin
from memplane.cluster.serving.sessions.new_messages import check_fields_of_turn
from memplane.cluster.serving.sessions.readers import ChatReader, MessagesReader
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.turn import count_turn, take_turn
from memplane.cluster.serving.token_rates import TokenCharge, TokenRates
from memplane.engine.protocols.app import REQUEST_TYPES, Protocols
from memplane.engine.protocols.paths import CHAT_PATH, COMPLETIONS_PATH, COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH
from memplane.engine.protocols.token_cache import SCOPE
from memplane.kvpool.messages import Pin
from memplane.memory.sessions.context_edits import ClearThinking
from memplane.wire.errors import ApiError

_OPTIONAL_USAGE_PATHS = (CHAT_PATH, COMPLETIONS_PATH)
_FIELDS = {path: frozenset(kind.model_fields) for path, kind in REQUEST_TYPES.items()}


def model_list_routes(models: Mapping[str, Protocols]) -> APIRouter:
    """`models` is by alias."""
    router = APIRouter(tags=["models"])
    started = int(time.time())

    def card(alias: str) -> dict[str, Any]:
        length = find_model(models, alias).max_tokens
        return {"id": alias, "object": "model", "created": started, "owned_by": "memplane", "max_model_len": length}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """List the names that a request may give as `model`.

        Any key may ask. Every alias and adapter is listed. `max_model_len` is the shortest context among the model's
        replicas.
        """
        return {"object": "list", "data": [card(alias) for alias in models], "has_more": False}

    @router.get("/v1/models/{alias:path}")
    async def get_model(alias: Annotated[str, Path(description="A name from the list.")]) -> dict[str, Any]:
        """Show one model.

        Any key may ask.
        """
        return card(alias)

    return router


class ModelRoutes:
    """An ASGI application for every path of REQUEST_TYPES. It raises ApiError before it has sent anything."""

    def __init__(
        self,
        models: Mapping[str, Protocols],
        log: RequestLog,
        rates: TokenRates,
        shards: ShardWatch,
        sessions: Sessions,
        responses: Responses,
    ) -> None:
        self._models = models
        self._log = log
        self._rates = rates
        self._shards = shards
        self._sessions = sessions
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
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
        CALLERS_HEADERS.set(scope["headers"])
        try:
            await self._serve(scope, receive, send, call)
        except Exception as error:
            if not call.is_logged and scope["path"] != COUNT_PATH:
                self._log_refusal(call, body, as_api_error(error, Request(scope)))
            raise

    async def _serve(self, scope: Scope, receive: Receive, send: Send, call: ModelCall) -> None:
        path = scope["path"]
        state = scope["state"]
        body = state["json"]
        if call.may_be_refused and path != COUNT_PATH:
            self._check_rate(call, body)
        implied = find_implied_pin(call.tenant, call.options.session, body)
        asked = take_state(body) if path == RESPONSES_PATH else None
        await self._admit(call, path, body)
        SCOPE.set(json.dumps([call.tenant, body.get("cache_salt")]) if call.options.cache == "on" else None)

        annotator = Annotator(send, call, path, usage_chunk_wanted=_ask_for_usage(path, body))
        viewer = state["caller"].viewer(call.options.subject)
        if asked and self._responses.keeps_state(asked, call, body):
            async with self._responses.take_turn(viewer, call, asked, body, annotator) as recorder:
                await self._answer(scope, receive, recorder, call, annotator)
        elif call.options.session or call.options.directives or call.context_edits:
            check_fields_of_turn(path, body, is_kept=bool(call.options.session))
            if path == COUNT_PATH:
                count = await count_turn(self._sessions, viewer, call, path, body)
                return await JSONResponse({"input_tokens": count})(scope, receive, annotator)
            reader = ChatReader if path == CHAT_PATH else MessagesReader
            async with take_turn(self._sessions, viewer, call, path, body, annotator, reader) as recorder:
                await self._answer(scope, receive, recorder, call, annotator)
        else:
            body["model"] = body.get("model") or next(iter(self._models))
            tokenizer = find_model(self._models, body["model"]).tokenizer
            fit_to_template(path, body, self._sessions.translator(body["model"]))
            await self._sessions.memory.prepare(call, path, body, tokenizer, state.get("own", {}))
            await self._answer(scope, receive, annotator, call, annotator)
        await annotator.finish()
        for served in call.served if call.called_tool else ():
            self._shards.note_tool_call(served.node, served.report.prompt_id)
        if implied and call.served and call.options.cache == "on" and not call.spliced:
            self._sessions.spawn(self._pin(implied, call.served[0]))

    def _check_rate(self, call: ModelCall, body: dict[str, Any]) -> None:
        """Before any work is done for it. It is checked again once its tokens are known."""
        try:
            self._rates.check(call.tenant)
        except ApiError:
            find_model(self._models, body.get("model") or next(iter(self._models)))  # No wait would mend a wrong name.
            raise

    def _log_refusal(self, call: ModelCall, body: dict[str, Any], refusal: ApiError) -> None:
        """Only under a model that is served, since the name becomes a metric's label."""
        model = body.get("model") or next(iter(self._models))
        if isinstance(model, str) and model in self._models:
            self._log.add(call, model, refusal.status, refusal.message)

    async def _admit(self, call: ModelCall, path: str, body: dict[str, Any]) -> None:
        """Whatever in `body` vLLM would silently drop is refused, rewritten, or recorded as ignored."""
        is_anthropic = path in (MESSAGES_PATH, COUNT_PATH)
        management = take_management(body) if is_anthropic else None
        ignored = check_fields(body, _FIELDS[path])
        if path == CHAT_PATH:
            openai.admit_messages(body)
        elif path == RESPONSES_PATH:
            responses_settings.apply_updates(body)
            openai.admit_items(body)
            tools = responses_settings.admit_tools(body)
            ignored += tools.ignored
            call.namespaces = tools.namespaces
        elif is_anthropic:
            anthropic.admit_blocks(body)
        if management:
            ignored += management.ignored
            call.applied_edits = []
            tokenizer = find_model(self._models, body.get("model") or next(iter(self._models))).tokenizer
            for edit in management.edits:
                if isinstance(edit, ClearThinking):
                    call.applied_edits += await clear_thinking(body, edit, tokenizer)
                else:
                    call.context_edits.append(edit)
        if ignored:
            call.ignored = metrics.note_ignored(ignored)

    async def _answer(self, scope: Scope, receive: Receive, send: Send, call: ModelCall, annotator: Annotator) -> None:
        body = scope["state"]["json"]
        model = body["model"]
        CURRENT_CALL.set(call)
        charge = None
        has_crashed = False
        if call.tenant in self._rates.per_minute and not scope["state"].get("own", {}).get("is_upkeep"):
            charge = TokenCharge(self._rates, call, body)
            call.on_prompt = charge.take_prompt
        try:
            async with until_disconnect(receive):
                outlet = scope.get("outlet") if call.generated is None else None  # Or a session reads each token.
                await self._models[model].answer(scope, body, send, outlet)
            if annotator.status is None:  # The prompts of a batch end in tasks of their own, and count their tokens.
                await asyncio.sleep(0)
        except ApiError as error:
            call.refusal = call.refusal or error
        except Exception:
            if not call.refusal:
                has_crashed = True  # The caller logs it.
                raise
        finally:
            if charge:
                charge.settle()
            if scope["path"] != COUNT_PATH and not has_crashed:
                self._log.add(call, model, annotator.status, annotator.error)

    async def _pin(self, implied: ImpliedPin, served: ServedPrompt) -> None:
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
