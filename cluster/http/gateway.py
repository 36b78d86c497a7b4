"""What every HTTP request passes first: who is calling, and is the body sound JSON."""

import json
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memplane.agents.workflow import without_duplicates
from memplane.cluster.http.auth import Keyring
from memplane.cluster.http.errors import error_response
from memplane.wire.errors import ApiError

MAX_BODY_BYTES = 32 << 20
MAX_BODY_DEPTH = 64
OPEN_PATHS = ("/healthz", "/readyz", "/openapi.json", "/console", "/console.js", "/console.css")


class Gateway:
    """Leaves `caller` and `json` in the request's state."""

    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app, self._keyring = app, keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        request = Request({**scope, "state": {}}, receive)
        try:
            request.state.caller = self._keyring.identify(request.headers)
            body = await _read_body(request)
            request.state.json = _parse(request, body) if body else None
        except ApiError as error:
            return await error_response(error, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            return None
        await self._app(request.scope, replay(body, receive), send)


def replay(body: bytes, receive: Receive) -> Receive:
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
        value = json.loads(body, object_pairs_hook=without_duplicates, parse_constant=_refuse_constant)
        _check_depth(value)
        json.dumps(value, ensure_ascii=False).encode()  # Refuses half a surrogate pair, which nothing can store.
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
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise RecursionError
