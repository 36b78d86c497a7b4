"""Each tool as it was first seen. A server cannot change it afterwards; only the operator can."""

from dataclasses import dataclass, field

import sqlalchemy as sql

from memplane.agents.schemas import Schema
from memplane.storage.database import upsert
from memplane.storage.workflow_tables import tool_pins


@dataclass(frozen=True)
class Tool:
    description: str
    schema: Schema
    output: Schema = field(default_factory=dict, compare=False)
    """The schema of its structured result, which is not pinned."""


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
