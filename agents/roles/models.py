"""Puts a role's question to its model: one of the cluster's, or one behind a URL."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import httpx

from memplane.agents.config import EndpointConfig
from memplane.agents.roles.moves import Ask, WorkflowFailure
from memplane.agents.schemas import parts_of
from memplane.agents.validation import violation
from memplane.agents.workflow import Step, check_values, without_duplicates
from memplane.memory.capsule import Ref

Chat = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""Takes a tenant and a chat-completions body, and returns the reply. Raises ModelCallError.

The body's `quoted` names the versions of capsules that its messages hold.
"""

MODEL_TIMEOUT_S = 600
RETRY_PAUSES_S = (1, 4, 15)
MAX_REPLY_BYTES = 4 << 20
MAX_OUTPUT_CHARS = 300_000


class ModelCallError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.may_pass = status >= 500 or status in (408, 429)


class RoleAnswer(NamedTuple):
    step: Step
    value: dict[str, Any] | None
    kv: dict[str, Any]
    """By model: where the pool holds the prompt."""


class Models:
    def __init__(self, chat: Chat, endpoints: Mapping[str, EndpointConfig]) -> None:
        self._chat = chat
        self._endpoints = endpoints
        self._http = httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10)) if endpoints else None

    async def answer(
        self, tenant: str, model: str, ask: Ask, max_tokens: int, quoted: Sequence[Ref] = ()
    ) -> RoleAnswer:
        """An output that is of no use is a RoleAnswer too, with its `problem`. Raises WorkflowFailure."""
        # OpenAI refuses a strict schema in which anything is optional or open, or that has `allOf`.
        objects = [part for part in parts_of(ask.schema) if part.get("type") == "object"]
        is_strict = all("properties" in part and list(part["properties"]) == part.get("required") for part in objects)
        is_strict &= not any("allOf" in part for part in parts_of(ask.schema))
        schema = {"name": ask.role, "schema": ask.schema, "strict": is_strict}
        body = {"model": model, "messages": ask.messages, "temperature": 0, "max_tokens": max_tokens}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if quoted and model not in self._endpoints:
            body["quoted"] = list(map(dict, quoted))
        reply = await self._complete(tenant, ask.role, body)
        try:
            step, was_cut = _step(ask, reply)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise WorkflowFailure(
                f"The {ask.role}'s model did not answer as OpenAI's API does. Check its url."
            ) from None
        step.context_tokens = (
            endpoint.context_tokens if (endpoint := self._endpoints.get(model)) else reply.get("context")
        )
        value, step.problem = _parse(step.output, ask)
        if step.problem and was_cut:
            step.problem = f"was cut at {max_tokens} tokens (limits.answer_tokens)"
        step.flag = None if value is None else ask.flag(value)
        kv = None if model in self._endpoints else reply.get("kv")
        return RoleAnswer(step, value, {model: kv} if kv else {})

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()

    async def _complete(self, tenant: str, role: str, body: dict[str, Any]) -> Any:
        endpoint = self._endpoints.get(body["model"])
        pauses_s = iter(RETRY_PAUSES_S)
        while True:
            try:
                async with asyncio.timeout(MODEL_TIMEOUT_S):
                    return await (self._post(endpoint, body) if endpoint else self._chat(tenant, body))
            except TimeoutError:
                raise WorkflowFailure(f"The {role}'s model gave no answer in time. Try again with less load.") from None
            except ModelCallError as error:
                if not error.may_pass or (pause_s := next(pauses_s, None)) is None:
                    raise WorkflowFailure(f"The {role}'s model call failed: {error}") from error
                await asyncio.sleep(pause_s)

    async def _post(self, endpoint: EndpointConfig, body: dict[str, Any]) -> Any:
        assert self._http
        name = body["model"]
        key = endpoint.api_key.get_secret_value() if endpoint.api_key else ""
        merged = body | {"model": endpoint.model} | endpoint.options
        fields = {field: value for field, value in merged.items() if value is not None}
        url = f"{endpoint.url.rstrip('/')}/chat/completions"
        content = bytearray()
        try:
            headers = {"authorization": f"Bearer {key}"} if key else {}
            async with self._http.stream("POST", url, json=fields, headers=headers) as reply:
                async for piece in reply.aiter_bytes():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        raise ModelCallError(400, f"The endpoint '{name}' sent more than {MAX_REPLY_BYTES >> 20} MiB.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ModelCallError(503, f"The endpoint '{name}' cannot be reached ({type(error).__name__}).") from error
        if not reply.is_success:
            # It may quote the key, whole or in part, and tenants read this.
            words = "" if reply.status_code in (401, 403) else content.decode(errors="replace")
            words = (words.replace(key, "[the key]") if key else words)[:300]
            raise ModelCallError(
                reply.status_code, f"The endpoint '{name}' answered {reply.status_code}. {words}".strip()
            )
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return None


def _step(ask: Ask, reply: Any) -> tuple[Step, bool]:
    choice = reply["choices"][0]
    usage = reply.get("usage") or {}
    account = reply.get("memplane") or {}
    output = (choice["message"].get("content") or "")[:MAX_OUTPUT_CHARS].encode(errors="replace").decode()
    step = Step(
        role=ask.role,
        replica=account.get("replica"),
        output=output,
        prompt_tokens=usage.get("prompt_tokens", 0),
        completion_tokens=usage.get("completion_tokens", 0),
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        reused=account.get("reused", {}),
    )
    return step, choice.get("finish_reason") == "length"


def _parse(output: str, ask: Ask) -> tuple[dict[str, Any] | None, str | None]:
    """The answer, or why there is none."""
    try:
        text = output.strip().removeprefix("```json").strip("`")
        value = json.loads(text, strict=False, object_pairs_hook=without_duplicates)
        if problem := violation(ask.accepts, value):
            return None, f"does not fit its schema: {problem}"
        return check_values(value), None
    except (ValueError, RecursionError):
        return None, "is not plain JSON"
