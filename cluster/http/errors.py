"""Errors as the HTTP API reports them."""

from starlette.responses import JSONResponse

from memplane.wire.errors import ApiError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_response(error: ApiError, path: str) -> JSONResponse:
    """In Anthropic's shape under /v1/messages, and in OpenAI's elsewhere."""
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s else {}
    if path.startswith("/v1/messages"):
        return JSONResponse({"type": "error", "error": {"type": kind, "message": error.message}}, error.status, headers)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.status}
    return JSONResponse({"error": fields}, error.status, headers)
