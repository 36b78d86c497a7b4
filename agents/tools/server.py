"""The connection to one MCP server. It sends a call once: only the ledger decides on another send."""

import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND, CallToolResult, TextContent

from memplane.agents.config import ToolServerConfig
from memplane.agents.tools.pins import Tool
from memplane.agents.workflow import Outcome, shortened

CONNECT_TIMEOUT_S = 60
MAX_ERROR_CHARS = 1000
MAX_RESULT_BYTES = 256 * 1024
MAX_TOOL_PAGES = 100
RESTART_SILENT_SERVER_S = 600


class ToolUnavailable(Exception):
    """Nothing was sent. The message is fit for a tenant; `detail` is for the operator."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class ToolServer:
    """One server, which is started or reached on first use, and again once it stops answering."""

    def __init__(self, name: str, config: ToolServerConfig, folder: Path, log_dir: Path) -> None:
        self._name, self._config, self._folder = name, config, folder
        self._log = log_dir / f"{quote(name, safe='')}.log"
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._release = asyncio.Event()
        self._connecting = asyncio.Lock()
        self._silent_since_s: float | None = None

    async def tools(self) -> dict[str, Tool]:
        """Asks the server each time, which shows a dead connection before a call is spent on it."""
        if stale := self._client:
            try:
                return await self._list(stale)
            except TimeoutError:
                # It may be busy with another's call, which a restart would cut in half.
                self._silent_since_s = self._silent_since_s or time.monotonic()
                if time.monotonic() - self._silent_since_s < RESTART_SILENT_SERVER_S:
                    raise ToolUnavailable(f"The tool server '{self._name}' is busy, and does not answer.") from None
            except Exception:  # noqa: BLE001 - Whatever the transport raised, the cure is a new connection.
                pass
        try:
            async with self._connecting:
                client = self._client if self._client and self._client is not stale else await self._connect()
            return await self._list(client)
        except Exception as error:
            raise ToolUnavailable(f"The tool server '{self._name}' does not answer.", self._explain(error)) from error

    async def call(self, tool: str, arguments: dict[str, Any]) -> Outcome:
        """`in_doubt` stands for any lost answer."""
        if self._client is None:
            return Outcome("failed", f"The tool server '{self._name}' went away before the call was sent.")
        try:
            async with asyncio.timeout(self._config.timeout_s):
                # The client's own `call_tool` sends again when the server asks it to.
                return _outcome(await self._client.session.call_tool(tool, arguments))
        except TimeoutError:
            cause = f"gave no answer in {self._config.timeout_s:g} s"
        except Exception as error:  # noqa: BLE001 - The call may have been sent, so every failure needs an outcome.
            if isinstance(error, MCPError) and error.code in (INVALID_PARAMS, METHOD_NOT_FOUND):
                return Outcome("failed", f"The tool server refused the call: {error.message[:500]}")
            cause = f"broke off ({type(error).__name__})"
        return Outcome("in_doubt", f"The tool server {cause}.")

    async def close(self) -> None:
        self._release.set()
        if self._holder:
            if self._client is None and not self._holder.cancelling():  # It has not finished connecting.
                self._holder.cancel()
            self._client = None
            await asyncio.gather(self._holder, return_exceptions=True)
            self._holder = None

    async def _connect(self) -> Client:
        await self.close()
        self._release = asyncio.Event()
        connected: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        holder = self._holder = asyncio.create_task(self._hold(connected))
        either: list[asyncio.Future[Any]] = [connected, holder]
        await asyncio.wait(either, timeout=CONNECT_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if not connected.done():
            await self.close()
            cause = None if holder.cancelled() else holder.exception()
            raise cause or TimeoutError(f"no answer in {CONNECT_TIMEOUT_S} s")
        self._client = connected.result()
        return self._client

    async def _hold(self, connected: asyncio.Future[Client]) -> None:
        # An MCP client must be entered and left by one task.
        async with AsyncExitStack() as stack:
            target: Any
            if url := self._config.url:
                timeout = httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S)  # Each call has a deadline of ours.
                http = await stack.enter_async_context(
                    httpx2.AsyncClient(headers=self._config.headers, timeout=timeout)
                )
                # One broken request must not take the others' connection with it.
                target = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
            else:
                # The server inherits only HOME, LOGNAME, PATH, SHELL, TERM and USER, and so none of our secrets.
                args = ["-I", "-S", str(Path(__file__).with_name("tether.py")), *self._config.argv]
                process = StdioServerParameters(
                    command=sys.executable, args=args, env=self._config.env, cwd=self._folder
                )
                self._log.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._log.parent.mkdir(exist_ok=True)
                target = stdio_client(process, stack.enter_context(self._log.open("a")))
            async with Client(target, cache=None, validate_tool_results=False) as client:
                connected.set_result(client)
                await self._release.wait()

    async def _list(self, client: Client) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        cursor = None
        async with asyncio.timeout(self._config.timeout_s):
            for _ in range(MAX_TOOL_PAGES):
                page = await client.list_tools(cursor=cursor)
                for tool in page.tools:
                    tools[tool.name] = Tool(tool.description or "", tool.input_schema, tool.output_schema or {})
                if not (cursor := page.next_cursor):
                    break
        self._silent_since_s = None
        return tools

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = " ".join(str(error).split()) or type(error).__name__
        if self._config.url:
            return f"Cause: {cause}. Start it, or correct tools.{self._name}.url."
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:] if self._log.exists() else []
        return f"Cause: {'; '.join([cause, *last_words])[:300]}. Check tools.{self._name}.command and {self._log}."


def _outcome(reply: CallToolResult) -> Outcome:
    text = "\n".join(part.text if isinstance(part, TextContent) else f"[{part.type}]" for part in reply.content)
    if reply.is_error:
        return Outcome("failed", f"The tool reported an error: {shortened(text, MAX_ERROR_CHARS)}")
    result: Any = text
    if reply.structured_content is not None:
        result = json.loads(json.dumps(reply.structured_content), parse_constant=str)  # JSON has no NaN.
    encoded = (result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)).encode()
    if len(encoded) > MAX_RESULT_BYTES:
        reason = f"The result took {len(encoded)} bytes, and was cut to {MAX_RESULT_BYTES}."
        return Outcome("executed", reason, encoded[:MAX_RESULT_BYTES].decode(errors="ignore"))
    return Outcome("executed", result=result)
