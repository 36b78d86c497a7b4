"""The one error that a caller may be shown."""


class ApiError(Exception):
    """A request that is turned down, with the HTTP status that fits. The message gives the cause and the fix."""

    def __init__(self, status: int, message: str, param: str | None = None, retry_after_s: int | None = None) -> None:
        super().__init__(status, message, param, retry_after_s)
        self.status = status
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
