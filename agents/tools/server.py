"""The connection to one MCP server. It sends a call once: only the ledger decides on another send."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.client.streamable_http import streamable_http_client
from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND

from memplane.agents.config import ToolServerConfig
from memplane.agents.tools.content import outcome_of
from memplane.agents.tools.pins import Tool
from memplane.agents.workflow import Outcome

CONNECT_TIMEOUT_S = 60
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
        self._name = name
        self._config = config
        self._folder = folder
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
            except OAuthError as error:  # The connection is sound, and may carry another's call.
                raise self._unavailable(error) from None
            except Exception:  # noqa: BLE001 - Whatever the transport raised, the cure is a new connection.
                pass
        try:
            async with self._connecting:
                client = self._client if self._client and self._client is not stale else await self._connect()
            return await self._list(client)
        except Exception as error:
            raise self._unavailable(error) from error

    async def call(self, tool: str, arguments: dict[str, Any]) -> Outcome:
        """`in_doubt` stands for any lost answer."""
        if self._client is None:
            return Outcome("failed", f"The tool server '{self._name}' went away before the call was sent.")
        try:
            async with asyncio.timeout(self._config.timeout_s):
                # The client's own `call_tool` sends again when the server asks it to.
                return outcome_of(await self._client.session.call_tool(tool, arguments))
        except TimeoutError:
            cause = f"gave no answer in {self._config.timeout_s:g} s"
        except OAuthError as error:
            return Outcome("failed", f"The tool server did not let memplane in: {error}.")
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

    @cached_property
    def _auth(self) -> ClientCredentialsAuth | None:
        """It keeps its token across connections, and only in memory."""
        if not (oauth := self._config.oauth) or not self._config.url:
            return None
        return ClientCredentialsAuth(
            self._config.url,
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret.get_secret_value(),
            scopes=oauth.scopes,
            resource=oauth.resource,
        )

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
                    httpx2.AsyncClient(headers=self._config.headers, auth=self._auth, timeout=timeout)
                )
                # One broken request must not take the others' connection with it.
                target = streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
            else:
                # The server inherits only HOME, LOGNAME, PATH, SHELL, TERM and USER, and so none of our secrets.
                args = ["-I", "-S", str(Path(__file__).with_name("die_with_parent.py")), *self._config.argv]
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
                    tools[tool.name] = Tool(
                        description=tool.description or "",
                        schema=tool.input_schema,
                        output=tool.output_schema or {},
                        claims_read_only=bool(tool.annotations and tool.annotations.read_only_hint),
                        needs_task=bool(tool.execution and tool.execution.task_support == "required"),
                    )
                if not (cursor := page.next_cursor):
                    break
        self._silent_since_s = None
        return tools

    def _unavailable(self, error: BaseException) -> ToolUnavailable:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = " ".join(str(error).split()) or type(error).__name__
        key = f"tools.{self._name}"
        if isinstance(error, OAuthError):  # The SDK's message quotes no secret, and no words of a server's.
            message = f"The tool server '{self._name}' does not let memplane in."
            return ToolUnavailable(message, f"Cause: {cause}. Check {key}.oauth.")
        if self._config.url:
            detail = f"Cause: {cause}. Start it, or correct {key}.url, or its `headers` or `oauth`."
        else:
            last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:] if self._log.exists() else []
            detail = f"Cause: {'; '.join([cause, *last_words])[:300]}. Check {key}.command and {self._log}."
        return ToolUnavailable(f"The tool server '{self._name}' does not answer.", detail)
