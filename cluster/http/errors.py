"""Errors as the HTTP API reports them."""

from starlette.responses import JSONResponse

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """A refusal. Its message gives the cause and the fix."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, retry_after_s: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param
        self._headers = {"retry-after": str(retry_after_s)} if retry_after_s else {}

    def response(self, path: str) -> JSONResponse:
        """The error in Anthropic's shape under /v1/messages, and in OpenAI's elsewhere."""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        if path.startswith("/v1/messages"):
            return JSONResponse(
                {"type": "error", "error": {"type": kind, "message": self.message}}, self.status, self._headers
            )
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return JSONResponse({"error": error}, self.status, self._headers)
