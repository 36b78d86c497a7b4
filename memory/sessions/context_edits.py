"""Anthropic's `context_management` edits, as callers write them. Their defaults are Anthropic's."""

from typing import Literal

from pydantic import BaseModel

from memplane.memory.sessions.schema import Count


class Tokens(BaseModel):
    type: Literal["input_tokens"] = "input_tokens"
    value: Count


class ToolUses(BaseModel):
    type: Literal["tool_uses"]
    value: Count


class ThinkingTurns(BaseModel):
    type: Literal["thinking_turns"]
    value: Count


class All(BaseModel):
    type: Literal["all"]


class ClearToolUses(BaseModel):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Tokens | ToolUses = Tokens(value=100_000)
    keep: ToolUses = ToolUses(type="tool_uses", value=3)
    clear_at_least: Tokens | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None

    def clears_input_of(self, tool: str) -> bool:
        names = self.clear_tool_inputs
        return tool in names if isinstance(names, list) else bool(names)


class ClearThinking(BaseModel):
    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | All | Literal["all"] = ThinkingTurns(type="thinking_turns", value=1)


class Compact(BaseModel):
    type: Literal["compact_20260112"]
    trigger: Tokens | None = None
    instructions: None = None
    pause_after_compaction: Literal[False] | None = None

    @property
    def trigger_tokens(self) -> int:
        return self.trigger.value if self.trigger else 150_000


ContextEdit = ClearToolUses | ClearThinking | Compact
