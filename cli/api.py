"""The HTTP calls of client commands."""

import json
import os
from typing import Any, Self

import httpx

from memplane.cli.output import CommandError, printable

DEFAULT_URL = "http://127.0.0.1:8000"


class Api:
    def __init__(self, url: str, key: str | None = None) -> None:
        if key and not key.isprintable():
            raise CommandError("MEMPLANE_API_KEY holds a line break or a control character. Set it again.")
        self._url = url.rstrip("/")
        self._client = httpx.Client(
            headers={b"authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx.Timeout(1800, connect=10),
            mounts=dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]")),  # No proxy could reach these.
        )

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ.get("MEMPLANE_URL") or DEFAULT_URL, os.environ.get("MEMPLANE_API_KEY", "").strip())

    def call(self, path: str, body: object = None) -> Any:
        """POST `body`, or GET without one."""
        method = "GET" if body is None else "POST"
        # Whatever is not plain JSON is left for the server to name.
        content, headers = None if body is None else json.dumps(body), {"content-type": "application/json"}
        try:
            reply = self._client.request(method, self._url + path, content=content, headers=headers)
            value = reply.json()
            if reply.is_error:
                hint = " Set MEMPLANE_API_KEY." if reply.status_code == 401 else ""
                raise CommandError(printable(value["error"]["message"]) + hint)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise CommandError(f"Cannot reach {self._url} ({error}). Run `memplane up`, or set MEMPLANE_URL.") from None
        except (ValueError, KeyError, TypeError):
            raise CommandError(f"{self._url} did not answer as memplane does. Check MEMPLANE_URL.") from None
        return value
