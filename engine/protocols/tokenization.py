"""vLLM's own /tokenize and /detokenize, for one model."""

import inspect
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from pydantic import BaseModel, ValidationError
from starlette.responses import Response
from vllm.entrypoints.serve.tokenize import api_router
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeChatRequest, TokenizeCompletionRequest

from memplane.engine.channel.codec import api_error
from memplane.engine.protocols.app import MAX_PROBLEMS
from memplane.wire.errors import ApiError

_HANDLERS = {"/tokenize": inspect.unwrap(api_router.tokenize), "/detokenize": inspect.unwrap(api_router.detokenize)}
TOKEN_PATHS = tuple(_HANDLERS)


def request_type(path: str, body: dict[str, Any]) -> type[BaseModel]:
    if path == "/detokenize":
        return DetokenizeRequest
    return TokenizeChatRequest if "messages" in body else TokenizeCompletionRequest


async def answer(vllm_app: FastAPI, path: str, body: dict[str, Any]) -> Response:
    """Raises ApiError."""
    http = Request({"type": "http", "path": path, "headers": [], "app": vllm_app, "state": {}})
    try:
        return await _HANDLERS[path](request_type(path, body).model_validate(body), http)
    except ValidationError as error:
        raise _refusal(error) from None
    except Exception as error:
        refusal = api_error(error)
        if refusal.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        raise refusal from None


def _refusal(error: ValidationError) -> ApiError:
    if error.error_count() > MAX_PROBLEMS:
        return ApiError(400, "Very many of the body's values are of the wrong kind. See /openapi.json.")
    problem = error.errors(include_url=False)[0]
    where = ".".join(map(str, problem["loc"][:2]))
    return ApiError(400, f"{where}: {problem['msg']}. See /openapi.json.", where)
