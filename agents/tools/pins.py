"""Each tool as it was first seen. A server cannot change it afterwards; only the operator can."""

from dataclasses import dataclass, field
from functools import cached_property

import sqlalchemy as sql

from memplane.agents.flat_schema import flattened
from memplane.agents.schemas import Schema
from memplane.agents.validation import why_unusable
from memplane.storage.database import upsert
from memplane.storage.workflow_tables import tool_pins


@dataclass(frozen=True)
class Tool:
    description: str
    schema: Schema
    output: Schema = field(default_factory=dict, compare=False)
    """The schema of its structured result, which is not pinned."""
    claims_read_only: bool = field(default=False, compare=False)
    """The server's own word, which the gate never takes."""
    needs_task: bool = field(default=False, compare=False)

    @property
    def why_unusable(self) -> str | None:
        if self.needs_task:
            return "it runs only as an MCP task, and memplane makes plain calls"
        problem = why_unusable(self.schema)
        return problem and f"its schema is not usable: {problem}"

    @cached_property
    def flat_schema(self) -> Schema:
        return flattened(self.schema)

    @property
    def arguments(self) -> dict[str, Schema]:
        """A flat schema for each."""
        return self.flat_schema.get("properties", {})

    @property
    def required(self) -> list[str]:
        return [name for name in self.arguments if name in self.flat_schema.get("required", ())]


class ToolPins:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def get(self, name: str) -> Tool | None:
        with self._engine.connect() as db:
            row = db.execute(tool_pins.select().filter_by(tool=name)).first()
        return Tool(row.description, row.schema) if row else None

    def pin(self, name: str, tool: Tool, *, replace: bool = False) -> Tool:
        """Returns the pin, which without `replace` may be an earlier one."""
        with self._engine.begin() as db:
            upsert(
                db, tool_pins, {"tool": name, "description": tool.description, "schema": tool.schema}, replace=replace
            )
        return self.get(name) or tool
