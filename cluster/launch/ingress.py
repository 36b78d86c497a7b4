"""The Ray Serve deployment that answers HTTP."""

import asyncio
from collections.abc import Collection
from typing import Any

import httpx
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client.core import Metric
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from memplane.actors.listening import listen_on_node_address
from memplane.actors.observing import log_as_json, own_metrics
from memplane.actors.start_errors import explained
from memplane.cluster.config.schema import Config
from memplane.cluster.console.routes import console_routes
from memplane.cluster.http.access_log import AccessLog
from memplane.cluster.http.auth import Caller, Keyring
from memplane.cluster.http.cache_routes import PoolSwitch, cache_routes
from memplane.cluster.http.errors import error_response
from memplane.cluster.http.gateway import Gateway
from memplane.cluster.http.memory_routes import memory_routes
from memplane.cluster.http.metrics_routes import metrics_routes
from memplane.cluster.http.model_routes import model_routes
from memplane.cluster.http.session_routes import session_routes
from memplane.cluster.http.status_routes import status_routes
from memplane.cluster.http.workflow_routes import workflow_routes
from memplane.cluster.routing.fleet import TICK_S
from memplane.cluster.routing.replica_set import ReplicaSet
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.memory.service import Memory
from memplane.cluster.serving.model_call import ReplyField
from memplane.cluster.serving.request_fields import Options
from memplane.cluster.serving.request_log import RequestLog, RequestRecord, request_routes
from memplane.cluster.serving.sessions.service import Sessions
from memplane.storage.database import OUTAGES, open_database
from memplane.wire.errors import ApiError


@serve.ingress()
class Ingress:
    def __init__(self, config: Config, replicas: list[DeploymentHandle], worker: DeploymentHandle) -> None:
        listen_on_node_address()
        log_as_json()
        self._config, self._replicas, self._worker = config, replicas, worker
        self._log = RequestLog()
        context = serve.get_replica_context()
        self._ingresses = serve.get_deployment_handle(context.deployment, context.app_name, _check_exists=False)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        from memplane.engine.protocols.app import REQUEST_TYPES, protocol_app
        from memplane.engine.protocols.prompter import Prompter  # Not at the top: these import vLLM.

        apps: dict[str, FastAPI] = {}
        models, by_alias, shards = [], dict[str, ReplicaSet](), ShardWatch()
        for model, handle in zip(self._config.models, self._replicas, strict=True):
            models.append(ReplicaSet(model.alias[0], handle, self._config, shards))
            by_alias |= dict.fromkeys(model.served_names, models[-1])
            with explained(model.alias[0]):
                apps |= dict.fromkeys(model.served_names, await protocol_app(model, models[-1].generate))
        fields = {path: kind.model_fields for path, kind in REQUEST_TYPES.items()}
        with explained("memory"):
            database = await asyncio.to_thread(open_database, self._config.database_target)
        self._memory = Memory(self._config, database, by_alias, shards, self.chat)
        prompters = {app: Prompter(app) for app in apps.values()}
        sessions = Sessions(
            self._memory, by_alias, {name: prompters[app] for name, app in apps.items()}, shards, self._log
        )
        generating = model_routes(apps, fields, self._log, shards, sessions)
        self._own_calls = _application()
        self._own_calls.include_router(generating)

        app = _application()
        app.add_middleware(Gateway, keyring=Keyring(self._config.tenants))
        app.add_middleware(AccessLog)
        for routes in (
            generating,
            workflow_routes(self._worker),
            memory_routes(self._memory),
            session_routes(sessions),
            request_routes(self._all_requests),
            status_routes(models, self._config.pool, self._worker),
            cache_routes(models, PoolSwitch(database, models), bool(self._config.pool.disks)),
            metrics_routes(models, [self._ingresses, self._worker], database),
            console_routes(),
        ):
            app.include_router(routes)
        _document_model_routes(app, next(iter(apps.values())), REQUEST_TYPES)
        await asyncio.sleep(4 * TICK_S)  # To hear from the replicas and shards before the first request is routed.
        return app

    async def chat(self, tenant: str, body: dict[str, Any]) -> dict[str, Any]:
        """A chat completion for a workflow, with where its KV is under `kv`. Only Serve handles reach this method."""
        own = {name: body.pop(name, None) for name in ("quoted", "is_upkeep")}
        state: dict[str, Any] = {"caller": Caller(tenant, None, frozenset({"use"})), "json": body, "own": own}

        async def as_tenant(scope: Scope, receive: Receive, send: Send) -> None:
            await self._own_calls({**scope, "state": state}, receive, send)

        async with httpx.AsyncClient(transport=httpx.ASGITransport(as_tenant), trust_env=False) as client:
            reply = (await client.post("http://ingress/v1/chat/completions", json={})).json()
        for served in state["call"].served if "choices" in reply else ():
            reply["kv"] = {"node": served.node, "keys": [key.hex() for key in served.chunk_keys()]}
        return reply

    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str] | ApiError:
        """For a workflow."""
        try:
            return await self._memory.recall(tenant, subject, query, limit)
        except ApiError as refusal:
            return refusal

    async def metrics(self) -> list[Metric]:
        return own_metrics()

    async def requests(self, tenant: str) -> list[RequestRecord]:
        return self._log.of(tenant)

    async def _all_requests(self, tenant: str) -> list[RequestRecord]:
        if self._config.http.replicas == 1:
            return self._log.of(tenant)
        try:
            logs = await self._ingresses.broadcast("requests", tenant).results_async(
                timeout_s=5, return_exceptions=True
            )
        except TimeoutError:
            raise ApiError(503, "An ingress replica is not answering. Retry.") from None
        return [record for log in logs if isinstance(log, list) for record in log]


def _application() -> FastAPI:
    handlers: dict[Any, Any] = dict.fromkeys(
        (ApiError, *OUTAGES, HTTPException, RequestValidationError, Exception), _answer_error
    )
    # The interactive pages would load scripts from outside.
    return FastAPI(title="memplane", docs_url=None, redoc_url=None, exception_handlers=handlers)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}. See /openapi.json.")
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"][1:] or problem["loc"]))
        error = ApiError(
            400, f"{where}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}. See /openapi.json.", param=where
        )
    elif isinstance(error, ApiError):
        error = ApiError(error.status, error.message)
    elif isinstance(error, OUTAGES):
        error = ApiError(503, "The database does not answer. Try again, with the same Idempotency-Key.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed. Retry; its log has the cause, under this reply's x-request-id.")
    return error_response(error, request.url.path)


def _document_model_routes(app: FastAPI, vllm_app: FastAPI, paths: Collection[str]) -> None:
    """Add vLLM's own description of its routes, on first use, since that takes seconds."""
    describe_own = app.openapi

    def describe() -> dict[str, Any]:
        if not app.openapi_schema:
            ours, theirs = describe_own(), vllm_app.openapi()
            ours["paths"] |= {path: theirs["paths"][path] for path in paths}
            schemas = ours["components"]["schemas"] = theirs["components"]["schemas"] | ours["components"]["schemas"]
            for kind, suffix in ((Options, "Request"), (ReplyField, "Response")):
                field = kind.model_json_schema(
                    ref_template="#/components/schemas/{model}",
                    mode="validation" if kind is Options else "serialization",
                )
                schemas |= field.pop("$defs", {})
                for protocol in ("ChatCompletion", "Completion", "Responses", "AnthropicMessages"):
                    schemas.get(protocol + suffix, {}).get("properties", {})["memplane"] = field
        assert app.openapi_schema
        return app.openapi_schema

    app.openapi = describe  # type: ignore[method-assign]
