"""The operator's tools, by their full names."""

import asyncio
from typing import Any

from memplane.agents import policy_check, sql_threads
from memplane.agents.config import WorkflowsConfig
from memplane.agents.tools.pins import Tool, ToolPins
from memplane.agents.tools.server import ToolServer, ToolUnavailable
from memplane.agents.workflow import Action, Outcome

ACCEPT_IT = "If the change is wanted, run `memplane doctor CONFIG --repin`."


def tool_servers(config: WorkflowsConfig) -> dict[str, ToolServer]:
    logs = config.state_dir / "tool-logs"
    return {name: ToolServer(name, server, config.folder, logs) for name, server in config.tools.items()}


class Toolbox:
    def __init__(self, config: WorkflowsConfig, pins: ToolPins) -> None:
        """Servers start on first use."""
        self._config = config
        self._pins = pins
        self._pinned: dict[str, Tool] = {}
        self._checked: set[str] = set()  # The servers that offer every tool of theirs that the policy names.
        self.servers = tool_servers(config)

    async def describe(self, tool: str) -> Tool:
        """As pinned, so that a server cannot slip new words to the agents."""
        if tool not in self._pinned:
            pinned = await sql_threads.read(self._pins.get, tool)
            self._pinned[tool] = pinned or await sql_threads.write(self._pins.pin, tool, await self._offered(tool))
        return self._pinned[tool]

    async def confirm(self, tool: str) -> Tool:
        """The pinned tool, if its server answers and still offers that schema. Raises ToolUnavailable."""
        offered = await self._offered(tool)
        if offered != self._pinned.get(tool):
            pinned = await sql_threads.read(self._pins.get, tool)
            self._pinned[tool] = pinned or await sql_threads.write(self._pins.pin, tool, offered)
        if offered.schema != self._pinned[tool].schema:
            raise ToolUnavailable(f"The schema of {tool} is not the one that was pinned.", ACCEPT_IT)
        return self._pinned[tool]

    def with_idempotency_key(self, action: Action) -> dict[str, Any]:
        name = self._config.idempotency_argument(action.tool)
        return action.arguments | {name: action.id} if name else action.arguments

    async def call(self, tool: str, arguments: dict[str, Any]) -> Outcome:
        server, _, name = tool.partition(".")
        return await self.servers[server].call(name, arguments)

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers.values()))

    async def _offered(self, tool: str) -> Tool:
        server, _, name = tool.partition(".")
        tools = await self.servers[server].tools()
        if server not in self._checked:  # It may have been away at the start, when a misspelt `forbid` is looked for.
            if unknown := policy_check.named_tools(self._config, server) - tools.keys():
                message = f"The policy names a tool that the server '{server}' does not offer."
                raise ToolUnavailable(message, f"Correct {server}.{min(unknown)} there.")
            self._checked.add(server)
        if found := tools.get(name):
            return found
        raise ToolUnavailable(f"The tool server '{server}' does not offer the tool '{name}'.")
