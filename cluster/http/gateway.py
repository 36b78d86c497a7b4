"""What every HTTP request passes first: its id, who is calling, whether the body is sound JSON, and its log line."""

import asyncio
import logging
import time
import uuid
from collections.abc import Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memplane.actors.json_logs import REQUEST_ID
from memplane.cluster.http.auth import Keyring
from memplane.cluster.http.errors import as_api_error, error_response
from memplane.cluster.http.json_body import Bodies
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import TENANT

logger = logging.getLogger(__name__)
MAX_LOGGED_CHARS = 200
CLIENT_LEFT = 499
POLL_S = 0.05
READINESS_PATHS = ("/readyz", "/health", "/-/healthz")
OPEN_PATHS = (*READINESS_PATHS, "/healthz", "/openapi.json", "/console")
_SUBJECT_IN_QUERY = (
    "/v1/sessions/",
    "/v1/conversations/",
    "/v1/workflows/",
    "/mcp",
)  # Any other POST would ignore it, and store as shared.


class Gateway:
    """Leaves `caller`, `json` and `request_id` in the request's state."""

    def __init__(self, app: ASGIApp, posts: Mapping[str, ASGIApp], keyring: Keyring) -> None:
        """A POST to a path of `posts` goes straight there, and not through `app`."""
        self.is_ready = True
        self._is_draining = False
        self._num_open = 0
        self._app = app
        self._posts = posts
        self._keyring = keyring
        self._bodies = Bodies()

    async def drain(self) -> None:
        """From here on, a new request gets a 503. Returns once those that are open have been answered."""
        self.is_ready = False
        self._is_draining = True
        while self._num_open:
            await asyncio.sleep(POLL_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_s = time.monotonic()
        request = Request({**scope, "state": {}}, receive)
        request_id = request.headers.get("x-request-id", "")[:MAX_LOGGED_CHARS]
        if not request_id:
            request_id = str(uuid.uuid4())
            request.scope["headers"] = [*scope["headers"], (b"x-request-id", request_id.encode())]
        request.state.request_id = request_id
        REQUEST_ID.set(request_id)
        status: int | None = None
        is_whole = False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_whole
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode("latin-1"))]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        failure = None
        try:
            await self._serve(request, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error, request)
            if failure.status == 500:
                logger.exception("A request failed.")
            if status is None:
                await error_response(failure, scope["path"])(scope, receive, send_with_id)
        finally:
            call = request.scope["state"].get("call")
            failure = failure or (call and call.refusal)  # A stream that has begun ends with it, under a 200.
            ending = failure.status if failure else status if is_whole and status != CLIENT_LEFT else None
            if scope["method"] != "GET" or ending is None or ending >= 400:  # With no body, query or key.
                fields = {"status": ending or "cancelled", "ms": round(1000 * (time.monotonic() - began_s), 1)}
                logger.info("%s %s", scope["method"], scope["path"][:MAX_LOGGED_CHARS], extra={"fields": fields})

    async def _serve(self, request: Request, send: Send) -> None:
        path = request.scope["path"]
        is_open = path in OPEN_PATHS or path.startswith("/console/")
        if not self.is_ready and (path in READINESS_PATHS or (self._is_draining and not is_open)):
            raise ApiError(503, "This ingress is stopping. Retry.", None, 1)
        if is_open:
            return await self._app(request.scope, request.receive, send)
        self._num_open += 1
        try:
            await self._serve_caller(request, path, send)
        finally:
            self._num_open -= 1

    async def _serve_caller(self, request: Request, path: str, send: Send) -> None:
        request.state.caller = caller = self._keyring.identify(request.headers)
        TENANT.set(caller.tenant)
        is_named_in_query = request.scope.get("query_string") and "subject" in request.query_params
        if is_named_in_query and request.method == "POST" and not path.startswith(_SUBJECT_IN_QUERY):
            raise ApiError(400, "This route takes `subject` in its body. Move it there.", "subject")
        async with self._bodies.read(request, caller.tenant) as (body, request.state.json):
            if request.method == "POST" and path in self._posts:
                return await self._posts[path](request.scope, request.receive, send)
            await self._app(request.scope, _replay(body, request.receive), send)


def _replay(body: bytes, receive: Receive) -> Receive:
    """Gives `body`, and then whatever the client does next, which is to disconnect."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again
