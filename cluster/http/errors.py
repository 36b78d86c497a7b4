"""Errors as the HTTP API reports them."""

import re

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from memplane.engine.protocols.paths import MESSAGES_PATH, RESPONSES_PATH
from memplane.storage.database import OUTAGES, outage_error
from memplane.wire.errors import ApiError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# Agents shorten their history only when a full context is reported in their own maker's words.
_CONTEXT = re.compile(r"(?:maximum context length is|exceeds the max_model_len|the model's context is) (\d+)")
_PROMPT = re.compile(r"(?:contains(?: at least)?|chat has) (\d+) (?:input )?tokens")


def error_response(error: ApiError, path: str) -> JSONResponse:
    """In Anthropic's shape under /v1/messages, and in OpenAI's elsewhere."""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s else {}
    message = error.message
    context = _CONTEXT.search(message) if error.status == 400 else None
    if path.startswith(MESSAGES_PATH):
        if context:
            prompt = _PROMPT.search(message)
            count = prompt[1] if prompt else int(context[1]) + 1
            message = f"prompt is too long: {count} tokens > {context[1]} maximum. {message}"
        return JSONResponse({"type": "error", "error": {"type": kind, "message": message}}, error.status, headers)
    code = "context_length_exceeded" if context and path == RESPONSES_PATH else error.status
    fields = {"message": message, "type": kind, "param": error.param, "code": code}
    return JSONResponse({"error": fields}, error.status, headers)


def as_api_error(error: Exception, request: Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}. See /openapi.json.")
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"][1:] or problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return ApiError(400, f"{where}: {cause}. See /openapi.json.", where)
    if isinstance(error, OUTAGES):
        return outage_error(error)
    return ApiError(500, "The server failed. Retry; its log has the cause, under this reply's x-request-id.")
