"""The FastAPI application of an ingress: every route but the model routes, which the gateway serves itself."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import sqlalchemy as sql
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from memplane.agents.ledger.action_list import ActionList
from memplane.agents.ledger.reader import LedgerReader
from memplane.cluster.config.schema import Config
from memplane.cluster.console.routes import console_routes
from memplane.cluster.http.action_routes import action_routes
from memplane.cluster.http.cache_routes import cache_routes
from memplane.cluster.http.conversation_routes import conversation_routes
from memplane.cluster.http.embedding_routes import embedding_routes
from memplane.cluster.http.errors import as_api_error, error_response
from memplane.cluster.http.mcp_routes import mcp_routes
from memplane.cluster.http.memory_routes import memory_routes
from memplane.cluster.http.metrics_routes import metrics_routes
from memplane.cluster.http.model_routes import ModelRoutes, model_list_routes
from memplane.cluster.http.openapi import TAGS, add_vllm_routes
from memplane.cluster.http.request_routes import request_routes
from memplane.cluster.http.response_routes import response_routes
from memplane.cluster.http.session_routes import session_routes
from memplane.cluster.http.status_routes import identity_routes, status_routes
from memplane.cluster.http.vllm_routes import vllm_routes
from memplane.cluster.http.workflow_routes import workflow_routes
from memplane.cluster.peers import Peers
from memplane.cluster.serving.embeddings import Embeddings
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.pool_switch import PoolSwitch
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.serving.responses.service import Responses
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.token_rates import TokenRates
from memplane.engine.protocols.app import REQUEST_TYPES, Protocols
from memplane.storage.database import OUTAGES
from memplane.wire.errors import ApiError


class Services(NamedTuple):
    """What the routes call."""

    config: Config
    database: sql.Engine
    peers: Peers
    worker: Any
    """A handle to the workflow workers."""
    models: Sequence[ReplicaSet]
    protocols: Mapping[str, Protocols]
    """By alias."""
    model_routes: ModelRoutes
    sessions: Sessions
    responses: Responses
    switch: PoolSwitch
    sync: IngressSync
    rates: TokenRates


def build_app(services: Services) -> FastAPI:
    errors = (ApiError, *OUTAGES, HTTPException, RequestValidationError, Exception)
    handlers: dict[Any, Any] = dict.fromkeys(errors, _answer_error)
    app = FastAPI(
        title="memplane",
        version=version("memplane"),
        openapi_tags=[{"name": name, "description": text} for name, text in TAGS.items()],
        docs_url=None,  # The interactive pages would load scripts from outside.
        redoc_url=None,
        exception_handlers=handlers,
    )
    for path in REQUEST_TYPES:  # The gateway takes their POSTs. These answer 405 to the rest.
        app.add_route(path, services.model_routes, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]
    memory = services.sessions.memory
    shards = services.peers.shards
    pool = services.config.pool

    async def check_rate(request: Request) -> None:
        """A workflow's own calls are never refused, so its submission is."""
        if request.method == "POST" and request.scope["path"] == "/v1/workflows":
            services.rates.check(request.state.caller.tenant)

    for routes in (
        model_list_routes(services.protocols),
        vllm_routes(services.protocols, services.models),
        memory_routes(memory, services.sync.forget),
        mcp_routes(memory),
        embedding_routes(Embeddings(memory.store.embedder)),
        session_routes(services.sessions),
        response_routes(services.responses),
        conversation_routes(services.sessions, services.responses),
        request_routes(services.sync),
        action_routes(ActionList(services.database)),
        identity_routes(services.sync),
        status_routes(services.models, shards, pool, services.worker),
        cache_routes(services.models, shards, services.switch, bool(pool.disks)),
        metrics_routes(services.models, services.peers, services.worker, services.database),
        console_routes(),
    ):
        app.include_router(routes)
    app.include_router(
        workflow_routes(services.worker, LedgerReader(services.database)), dependencies=[Depends(check_rate)]
    )
    return app


def describe_api() -> dict[str, Any]:
    """The OpenAPI schema, with no cluster. It lacks the bodies of vLLM's routes, which vLLM describes for a model."""
    from unittest.mock import MagicMock  # No route is called, so any object can stand for a service.

    schema = build_app(MagicMock()).openapi()
    add_vllm_routes(schema, None)
    return schema


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(as_api_error(error, request), request.url.path)
