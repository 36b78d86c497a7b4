"""The HTTP calls of client commands."""

from typing import Any, Self

from memplane.cli.output import CommandError, printable
from memplane.cluster.connection import Connection, MemplaneError

TIMEOUT_S = 1800


class Api:
    def __init__(self, url: str | None, key: str | None = "") -> None:
        try:
            self._connection = Connection(url, key, TIMEOUT_S)
        except MemplaneError as error:
            raise CommandError(str(error)) from None

    @classmethod
    def from_environment(cls) -> Self:
        return cls(None, None)

    def call(self, path: str, body: object = None) -> Any:
        """POST `body`, or GET without one."""
        try:
            return self._connection.call("GET" if body is None else "POST", path, body)
        except MemplaneError as error:
            raise CommandError(printable(error)) from None
