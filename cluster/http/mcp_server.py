"""The memory's tools, as the MCP SDK serves them."""

import logging
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any, NamedTuple

from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ListToolsResult,
    PaginatedRequestParams,
    TextContent,
    Tool,
    ToolAnnotations,
)
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from memplane.cluster.http.errors import as_api_error
from memplane.cluster.http.mcp_tools import (
    AddArguments,
    CorrectArguments,
    ForgetArguments,
    MemoryTools,
    SearchArguments,
)

logger = logging.getLogger(__name__)
Context = ServerRequestContext[Any, Request]


class _Offer(NamedTuple):
    run: Callable[[MemoryTools, Any], Awaitable[str]]
    arguments: type[BaseModel]
    description: str
    is_read_only: bool = False
    is_destructive: bool = False
    is_idempotent: bool = True


_OFFERS = {
    "search_memory": _Offer(
        MemoryTools.search,
        SearchArguments,
        "Find notes and passages of documents in long-term memory. Each entry comes with its id and version.",
        is_read_only=True,
    ),
    "add_memory": _Offer(
        MemoryTools.add,
        AddArguments,
        "Store a new fact in long-term memory. If an entry on the same matter is wrong or outdated, correct that one.",
        is_idempotent=False,
    ),
    "correct_memory": _Offer(
        MemoryTools.correct,
        CorrectArguments,
        "Replace the text of an entry in long-term memory. What was derived from the old text goes out of use.",
        is_destructive=True,
    ),
    "forget_memory": _Offer(
        MemoryTools.forget,
        ForgetArguments,
        "Erase an entry from long-term memory for good. If more would go with it, this only says what, and asks.",
        is_destructive=True,
    ),
}
_TOOLS = [
    Tool(
        name=name,
        description=offer.description,
        input_schema=offer.arguments.model_json_schema(),
        annotations=ToolAnnotations(
            read_only_hint=offer.is_read_only,
            destructive_hint=offer.is_destructive,
            idempotent_hint=offer.is_idempotent,
            open_world_hint=False,
        ),
    )
    for name, offer in _OFFERS.items()
]


async def _list_tools(context: Context, params: PaginatedRequestParams | None) -> ListToolsResult:
    return ListToolsResult(tools=_TOOLS)


async def _call_tool(context: Context, call: CallToolRequestParams) -> CallToolResult:
    assert context.request
    if call.name not in _OFFERS:
        raise MCPError(INVALID_PARAMS, f"There is no tool {call.name[:80]!r}. Use one of {list(_OFFERS)}.")
    offer = _OFFERS[call.name]
    try:
        arguments = offer.arguments.model_validate(call.arguments or {})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        return _result(f"{problem['loc'][0]!s:.80}: {cause}. It takes {list(offer.arguments.model_fields)}.", True)
    try:
        return _result(await offer.run(context.request.state.tools, arguments), False)
    except Exception as error:
        refusal = as_api_error(error, context.request)
        if refusal.status == 500:
            logger.exception("A tool of the memory failed.")
        return _result(refusal.message, True)


def _result(text: str, is_error: bool) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=text)], is_error=is_error)


_SERVER = Server(
    "memplane",
    version=metadata.version("memplane"),
    instructions="Memory that outlasts this conversation. Search it when the past may bear on a task.",
    on_list_tools=_list_tools,
    on_call_tool=_call_tool,
)


async def answer(tools: MemoryTools, scope: Scope, receive: Receive, send: Send) -> None:
    """With a manager of its own, so that the work runs in this request's context, and on its tenant's threads."""
    scope["state"]["tools"] = tools
    # The SDK is given no hosts to check: the gateway has asked for a key, or else checked Host and Origin.
    manager = StreamableHTTPSessionManager(_SERVER, json_response=True, stateless=True)
    async with manager.run():
        await manager.handle_request(scope, receive, send)
