"""The routes that programs written for `vllm serve` expect beside /v1: /health, /tokenize and /detokenize."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from memplane.cluster.http.parameters import User
from memplane.cluster.serving import metrics
from memplane.cluster.serving.content import openai
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.serving.replies import IGNORED_HEADER
from memplane.cluster.serving.request_fields import check_fields, find_model
from memplane.engine.protocols import tokenization
from memplane.engine.protocols.app import Protocols
from memplane.wire.errors import ApiError


def vllm_routes(models: Mapping[str, Protocols], replica_sets: Sequence[ReplicaSet]) -> APIRouter:
    """`models` is by alias."""
    router = APIRouter()

    @router.get("/health", tags=["cluster"], response_class=Response)
    async def model_health() -> Response:
        """Say whether every model has a replica, as `vllm serve` does.

        Needs no key. The answer is an empty 200, or a 503.
        """
        is_ready = all(await asyncio.gather(*(each.is_ready() for each in replica_sets)))
        return Response(status_code=200 if is_ready else 503)

    async def convert(request: Request, user: User) -> Response:
        path = request.scope["path"]
        body: dict[str, Any] = request.state.json
        if not isinstance(body, dict):
            raise ApiError(400, 'The body must be a JSON object, such as {"model": ..., "prompt": ...}.')
        if body.get("memplane"):
            message = "The tokens would lack what `memplane` adds. Leave it out, or ask /v1/messages/count_tokens."
            raise ApiError(400, message, "memplane")
        ignored = check_fields(body, tokenization.request_type(path, body).model_fields)
        openai.admit_messages(body)
        model = find_model(models, body.get("model") or next(iter(models)))
        response = await tokenization.answer(model.app, path, body)
        if ignored:
            response.headers[IGNORED_HEADER] = ", ".join(metrics.note_ignored(ignored))
        return response

    for path in tokenization.TOKEN_PATHS:  # vLLM's own descriptions of them are shown.
        router.add_api_route(path, convert, methods=["POST"], include_in_schema=False)
    return router
