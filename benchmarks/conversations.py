"""Reads conversations with their text: JSON Lines of MLPerf's rows, or of OpenAI's chat requests."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from memplane.benchmarks.data import MAX_TEXT_BYTES, BenchmarkError
from memplane.benchmarks.records import Record, lines_of, numbered, open_text, parse, reading

Message = dict[str, Any]
_FIX = 'Give each line as {"messages": [...]}, or as a row of MLPerf\'s with conversation_id and role.'


@dataclass
class Conversation:
    name: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    delays_s: dict[int, float] = field(default_factory=dict)
    """By a message's index: how long after the last reply it came."""


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text can be replayed")
    return "\n".join(part["text"] for part in content)


_Text = Annotated[str | None, BeforeValidator(_joined)]
_Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(lambda role: str(role).strip().lower())
]


class _Function(Record):
    name: str
    arguments: str


class _Call(Record):
    id: str = "call"
    type: str = "function"
    function: _Function


class _Message(Record):
    role: _Role = "tool"
    content: _Text = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    delay_seconds: Annotated[float, Field(ge=0, le=1e9)] | None = None


class _Turn(_Message):
    role: _Role


class _Row(_Message):
    conversation_id: str | int | None = None
    turn: int = 0
    system: str | None = None
    tools: list[JsonValue] | None = None
    tool_results: list[_Message] | None = None
    messages: list[_Turn] | None = None

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        if self.messages is None and (self.conversation_id is None or "role" not in self.model_fields_set):
            raise ValueError("it is in neither form")
        return self


def holds_conversations(path: Path) -> bool:
    """As against a trace of hashes. A pipe, which can be read only once, is taken for a trace."""
    if not path.is_file():
        return False
    with reading(path), open_text(path) as file:
        start = file.read(1 << 20).replace("\0", "")
    first = re.search(r'(?<!\\)"(role|messages|hash_ids|requests)"\s*:\s*[\["]', start, re.IGNORECASE)
    return first is not None and first[1].lower() in ("role", "messages")


def read_conversations(path: Path) -> list[Conversation]:
    """In the order in which they first appear."""
    rows: dict[object, list[_Row]] = {}
    num_chars = 0
    try:
        with reading(path), open_text(path, errors="strict") as file:
            for where, text in numbered(path, lines_of(file)):
                if (num_chars := num_chars + len(text)) > MAX_TEXT_BYTES:
                    raise BenchmarkError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
                row = parse(_Row, text, where, _FIX)
                rows.setdefault(str(row.conversation_id) if row.messages is None else len(rows), []).append(row)
    except UnicodeDecodeError:
        raise BenchmarkError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not (conversations := [each for name in rows if (each := _assemble(str(name), rows[name])).messages]):
        raise BenchmarkError(f"{path} holds no message. {_FIX}")
    return conversations


def as_text(message: Message) -> Message:
    """A reply's reasoning and its calls become its text, since a small model's template shows neither."""
    calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    text = "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))
    return {key: value for key, value in message.items() if key in ("role", "tool_call_id")} | {"content": text}


def _assemble(name: str, rows: list[_Row]) -> Conversation:
    conversation = Conversation(name)
    messages = conversation.messages
    for row in sorted(rows, key=lambda row: row.turn):
        conversation.tools = row.tools or conversation.tools
        if row.system and not messages:
            messages.append({"role": "system", "content": row.system})
        conversation.delays_s[len(messages)] = row.delay_seconds or 0.0
        for each in row.tool_results or [row] if row.messages is None else row.messages:
            if each.delay_seconds:
                conversation.delays_s[len(messages)] = each.delay_seconds
            given = each.model_dump(include=_Message.model_fields.keys() - {"delay_seconds"})
            messages.append({key: value for key, value in given.items() if value} | {"content": each.content or ""})
    return conversation
