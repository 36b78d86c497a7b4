"""HTTP to a cluster, for the client and for commands."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

DEFAULT_URL = "http://127.0.0.1:8000"


class MemplaneError(Exception):
    """The message gives the cause and the fix."""

    def __init__(self, message: str, status: int | None = None, request_id: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id
        """Both are None if no reply came."""


class Connection:
    def __init__(self, url: str | None, key: str | None, timeout_s: float) -> None:
        self._url = (url or os.environ.get("MEMPLANE_URL") or DEFAULT_URL).strip().rstrip("/")
        if not (key := (os.environ.get("MEMPLANE_API_KEY", "") if key is None else key).strip()).isprintable():
            raise MemplaneError("The key holds a line break or a control character. Set MEMPLANE_API_KEY again.")
        self._client = httpx.Client(
            headers={b"authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx.Timeout(timeout_s, connect=10),
            mounts=dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]")),  # No proxy could reach these.
        )

    def call(self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}) -> Any:
        with self.stream(method, path, body, headers) as reply:
            return self._read(reply)

    @contextmanager
    def stream(self, method: str, path: str, body: object, headers: Mapping[str, str]) -> Iterator[httpx.Response]:
        # Whatever is not plain JSON is left for the server to name.
        content = None if body is None else json.dumps(body)
        encoded = {name.encode(): value.encode() for name, value in headers.items()}
        try:
            with self._client.stream(
                method, self._url + path, content=content, headers={b"content-type": b"application/json", **encoded}
            ) as reply:
                if not reply.is_success:
                    self._read(reply)
                yield reply
        except httpx.ReadTimeout as error:
            cause = f"{self._url} was silent for {self._client.timeout.read:g} s"
            raise MemplaneError(f"{cause}. The call may have taken effect: check before you repeat it.") from error
        except httpx.LocalProtocolError as error:
            raise MemplaneError("An idempotency key holds a line break, or ends with a space. Remove it.") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            fix = "Run `memplane up`, or set MEMPLANE_URL."
            raise MemplaneError(f"Cannot reach {self._url} ({error}). {fix}") from error

    def close(self) -> None:
        self._client.close()

    def _read(self, reply: httpx.Response) -> Any:
        try:
            value = json.loads(reply.read())
            if reply.is_success:
                return value
            message = value["error"]["message"] + (" Set MEMPLANE_API_KEY." if reply.status_code == 401 else "")
        except (ValueError, KeyError, TypeError):
            message = f"{self._url} did not answer as memplane does. Check MEMPLANE_URL."
        raise MemplaneError(message, reply.status_code, reply.headers.get("x-request-id"))
