"""What every HTTP request passes first: its id, who is calling, whether the body is sound JSON, and its log line."""

import json
import logging
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memplane.actors.observing import REQUEST_ID
from memplane.agents.workflow import without_duplicates
from memplane.cluster.http.auth import Keyring
from memplane.cluster.http.errors import as_api_error, error_response
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
MAX_BODY_BYTES = 32 << 20
MAX_BODY_DEPTH = 64
MAX_LOGGED_CHARS = 200
OPEN_PATHS = ("/healthz", "/-/healthz", "/readyz", "/openapi.json", "/console", "/console.js", "/console.css")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Gateway:
    """Leaves `caller`, `json` and `request_id` in the request's state."""

    def __init__(self, app: ASGIApp, posts: Mapping[str, ASGIApp], keyring: Keyring) -> None:
        """A POST to a path of `posts` goes straight there, and not through `app`."""
        self._app = app
        self._posts = posts
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_s = time.monotonic()
        request = Request({**scope, "state": {}}, receive)
        request_id = request.headers.get("x-request-id", "")[:MAX_LOGGED_CHARS]
        if not request_id:
            request_id = str(uuid.uuid4())
            request.scope["headers"] = [*scope["headers"], (b"x-request-id", request_id.encode())]
        request.state.request_id = request_id
        REQUEST_ID.set(request_id)
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode("latin-1"))]
            await send(message)

        try:
            await self._serve(request, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_api_error(error, request)
            if refusal.status == 500:
                logger.exception("A request failed.")
            if status is None:
                await error_response(refusal, scope["path"])(scope, receive, send_with_id)
        finally:
            if scope["method"] != "GET" or status is None or status >= 400:  # With no body, query or key.
                fields = {"status": status, "ms": round(1000 * (time.monotonic() - began_s), 1)}
                logger.info("%s %s", scope["method"], scope["path"][:MAX_LOGGED_CHARS], extra={"fields": fields})

    async def _serve(self, request: Request, send: Send) -> None:
        path = request.scope["path"]
        if path in OPEN_PATHS:
            return await self._app(request.scope, request.receive, send)
        request.state.caller = self._keyring.identify(request.headers)
        body = await _read_body(request)
        request.state.json = _parse(request, body) if body else None
        if request.method == "POST" and path in self._posts:
            return await self._posts[path](request.scope, request.receive, send)
        await self._app(request.scope, _replay(body, request.receive), send)


def _replay(body: bytes, receive: Receive) -> Receive:
    """Gives `body`, and then whatever the client does next, which is to disconnect."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less.")
    return bytes(body)


def _parse(request: Request, body: bytes) -> Any:
    # A web page can post any other type to a loopback port without the browser asking us first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Send the header 'Content-Type: application/json'.")
    try:
        text = body.decode(json.detect_encoding(body))
        value = json.loads(text, object_pairs_hook=without_duplicates, parse_constant=_refuse_constant)
        _check_depth(value)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # Refuses half a pair, which nothing can store.
    except RecursionError:
        raise ApiError(400, f"The body nests deeper than {MAX_BODY_DEPTH} levels. Flatten it.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}. Correct it and send it again.") from None
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_BODY_DEPTH):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return
    raise RecursionError
