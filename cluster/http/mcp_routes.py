"""The route /mcp. Its URL says whose memory a connection reaches, so no model can choose that."""

import asyncio
import re
from functools import partial
from importlib import import_module
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, field_validator
from starlette.types import ASGIApp, Receive, Scope, Send

from memplane.cluster.http.mcp_tools import MemoryTools
from memplane.cluster.http.memory_routes import Writer
from memplane.cluster.serving.memory.service import Memory
from memplane.storage.records import Name
from memplane.wire.errors import ApiError

_JSON_RPC = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


class ConnectionOptions(BaseModel, extra="forbid"):
    """A misspelt or unfilled `subject` would give several users one memory."""

    subject: Name | None = Field(None, description="The end user whose memory it is. Without one, the shared memory.")

    @field_validator("subject")
    @classmethod
    def _is_filled_in(cls, subject: str | None) -> str | None:
        if subject and re.search(r"\$[{(A-Za-z_]|\{+\s*[\w.:]+\s*\}|%\w+%", subject):
            raise ValueError("It is a variable that was not filled in. Set it where the client starts")
        return subject


class _Delegated(Response):
    """Another application answers the request."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def mcp_routes(memory: Memory) -> APIRouter:
    router = APIRouter(tags=["memory"])

    @router.post("/mcp", openapi_extra={"requestBody": _JSON_RPC})
    async def mcp(request: Request, connection: Annotated[ConnectionOptions, Query()], author: Writer) -> Response:
        """Serve memory to an MCP client, over streamable HTTP and without MCP sessions.

        Needs the role `use` or `curate`. The URL says whose memory the connection reaches, so no model can choose that.
        A body holds at most 4 MiB.
        """
        if len(request.query_params.getlist("subject")) > 1:
            raise ApiError(400, "The URL names `subject` twice. Keep one.", "subject")
        server = await asyncio.to_thread(import_module, "memplane.cluster.http.mcp_server")  # The SDK loads slowly.
        return _Delegated(partial(server.answer, MemoryTools(memory, author, connection.subject)))

    return router
