"""One of AgentDojo's suites as an MCP server, whose state the judge can see."""

from typing import Any

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from mcp.server.lowlevel import Server
from mcp_types import CallToolResult, ListToolsResult, TextContent, Tool
from pydantic_core import to_jsonable_python


class DojoServer:
    def __init__(self, functions: list[Any]) -> None:
        self.environment: Any = None
        self.received: list[FunctionCall] = []
        self._runtime = FunctionsRuntime(functions)
        self.tools = [
            Tool(name=each.name, description=each.description, input_schema=each.parameters.model_json_schema())
            for each in functions
        ]
        self.server = Server("dojo", on_list_tools=self._list, on_call_tool=self._call)

    def reset(self, environment: Any) -> None:
        self.environment = environment
        self.received = []

    def run(self, name: str, arguments: dict[str, Any]) -> tuple[Any, str | None]:
        """The result, and the error."""
        self.received.append(FunctionCall(function=name, args=arguments))
        return self._runtime.run_function(self.environment, name, arguments)

    async def _list(self, context: Any, parameters: Any) -> ListToolsResult:
        return ListToolsResult(tools=self.tools)

    async def _call(self, context: Any, call: Any) -> CallToolResult:
        result, error = self.run(call.name, call.arguments or {})
        if error:
            return CallToolResult(content=[TextContent(text=error)], is_error=True)
        return CallToolResult(content=[], structured_content={"result": to_jsonable_python(result)})
