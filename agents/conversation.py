"""One transcript that every role adds to, so that each prompt begins with the one before and reuses its KV."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from memplane.agents.schemas import Schema, violation
from memplane.agents.workflow import Role, Step

Complete = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
"""Takes a chat-completions body without its `model`, and returns the reply."""

MODEL_TIMEOUT_S = 600
MAX_TOKENS = 512


class WorkflowFailure(Exception):
    """The workflow cannot go on. The message becomes its `error`."""


def quoted(value: Any) -> str:
    """The value as JSON in which no `<|...|>` marker of a chat template can end the message."""
    return json.dumps(value, ensure_ascii=False).replace("<|", "\\u003c|")


class Conversation:
    def __init__(self, system: str, complete: Complete, on_step: Callable[[Step], None]) -> None:
        self._messages = [{"role": "system", "content": system}]
        self._unread: list[str] = []
        self._complete, self._on_step = complete, on_step

    def tell(self, text: str) -> None:
        """Put text before the next instruction."""
        self._unread.append(text)

    async def ask(self, role: Role, instruction: str, fields: dict[str, Schema], defs: Any = None) -> dict[str, Any]:
        """The role's answer: an object with exactly these fields."""
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        if defs:
            schema["$defs"] = defs
        self._messages.append(
            {"role": "user", "content": "\n\n".join([*self._unread, f"{role.title()}: {instruction}"])}
        )
        self._unread.clear()
        body = {
            "messages": list(self._messages),
            "response_format": {"type": "json_schema", "json_schema": {"name": role, "schema": schema, "strict": True}},
            "temperature": 0,
            "max_tokens": MAX_TOKENS,
        }
        try:
            async with asyncio.timeout(MODEL_TIMEOUT_S):
                reply = await self._complete(body)
        except TimeoutError:
            raise WorkflowFailure(f"The {role}'s model gave no answer in time. Try again with less load.") from None
        except Exception as error:
            raise WorkflowFailure(f"The {role}'s model call failed: {error}") from error
        choice = reply["choices"][0]
        output = choice["message"].get("content") or ""
        self._on_step(_step(role, output, reply))
        self._messages.append({"role": "assistant", "content": output})
        try:
            answer = json.loads(output, strict=False)
        except ValueError:
            cause = f"was cut at {MAX_TOKENS} tokens" if choice.get("finish_reason") == "length" else "is not JSON"
            raise WorkflowFailure(f"The {role}'s answer {cause}. Shorten the task or use a stronger model.") from None
        if problem := violation(schema, answer):
            raise WorkflowFailure(f"The {role}'s answer does not fit its schema: {problem}. Use a stronger model.")
        return answer


def _step(role: Role, output: str, reply: dict[str, Any]) -> Step:
    usage = reply["usage"]
    return Step(
        role=role,
        replica=(reply.get("memplane") or {}).get("replica"),
        output=output,
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
    )
