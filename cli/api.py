"""The HTTP calls of client commands."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import quote, urlencode

from memplane.cli.output import CommandError, printable
from memplane.cluster.connection import Connection, MemplaneError

TIMEOUT_S = 1800
PAGE_SIZE = 100


class CallError(CommandError):
    """The server refused a call, or could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message).replace("?subject=", "--subject"))
        self.status = status
        """None unless the reply began with a refusal."""


class Api:
    def __init__(self, url: str | None, key: str | None = "") -> None:
        with _as_call_error():
            self._connection = Connection(url, key, TIMEOUT_S)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(None, None)

    def call(self, path: str, body: object = None) -> Any:
        """POST `body`, or GET without one."""
        with _as_call_error():
            return self._connection.call("GET" if body is None else "POST", path, body)

    def listed(self, collection: str, **query: Any) -> Iterator[dict[str, Any]]:
        """Every item of a list. A page is fetched only when it is reached."""
        while True:
            page = self.call(route(collection, limit=PAGE_SIZE, **query))
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["data"][-1]["id"]

    def chunks(self, path: str, body: object) -> Generator[dict[str, Any], None, None]:
        """The chunks of a streamed completion. Closing the iterator abandons the request."""
        with _as_call_error(), self._connection.stream("POST", path, body, {}) as reply:
            for line in _lines(reply.iter_bytes()):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CallError(chunk["error"]["message"])
                    yield chunk
        raise CallError("The reply broke off before its end. Check that the server is still running.")


def route(*steps: str, **query: Any) -> str:
    """The path /v1/STEP/STEP..., whatever a step holds. A parameter that is None is left out."""
    if "" in steps:
        raise CommandError("An id is empty. Give one that memplane printed.")
    path = "/v1/" + "/".join(quote(os.fsencode(step), safe="").replace(".", "%2E") for step in steps)
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='surrogateescape')}" if given else path


def _lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """httpx's own `iter_lines` also breaks at U+2028 and U+0085, which a model may write."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line.removesuffix(b"\r") for line in lines)


@contextmanager
def _as_call_error() -> Iterator[None]:
    try:
        yield
    except MemplaneError as error:
        raise CallError(str(error), error.status) from None
