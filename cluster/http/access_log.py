"""A log line for each request that may change something or that fails. It holds no body, query or key."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)
MAX_PATH_CHARS = 200


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began_s, status = time.monotonic(), None

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            if scope["method"] != "GET" or status is None or status >= 400:
                fields = {"status": status, "ms": round(1000 * (time.monotonic() - began_s), 1)}
                logger.info("%s %s", scope["method"], scope["path"][:MAX_PATH_CHARS], extra={"fields": fields})
