"""Reads a request of any protocol as a chat, with vLLM's own conversions, so that a session can keep its messages."""

import asyncio
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import _construct_message_from_response_item, construct_tool_dicts
from vllm.exceptions import VLLMError
from vllm.renderers.chat_utils.chat_message import MM_PARSER_MAP

from memplane.engine.protocols.app import MAX_PROBLEMS, REQUEST_TYPES, Protocols
from memplane.engine.protocols.paths import CHAT_PATH, RESPONSES_PATH
from memplane.wire.errors import ApiError

Body = dict[str, Any]
PART_KINDS = frozenset(MM_PARSER_MAP)
Request = TypeVar("Request", bound=BaseModel)
_SHAPING = {"model", "tools", "tool_choice", "reasoning_effort", "response_format"}
_SHAPING |= {"cache_salt", "chat_template_kwargs"}
_MESSAGE_KEYS = ("role", "content", "reasoning", "tool_calls", "tool_call_id")


class Chat(NamedTuple):
    fields: Body
    """Those of a chat request, but for its messages."""
    messages: Any
    instructions: str | None = None
    """System text that came beside the messages."""
    starts: Sequence[int] | None = None
    """If they are not the request's own messages: how many there are before each of those, and in all."""


class Translator:
    def __init__(self, protocols: Protocols) -> None:
        self._anthropic = protocols.app.state.anthropic_serving_messages
        self._renderer = protocols.app.state.online_renderer
        template = self._renderer.chat_template or getattr(protocols.tokenizer, "chat_template", None)
        self.knows_developer = not template or "developer" in str(template)
        self.knows_tool_references = "tool_reference" in str(template)

    @property
    def needs_system_first(self) -> bool:
        return self._anthropic._merge_inline_system

    async def read(self, path: str, body: Body) -> Chat:
        """It leaves `body` as it is. Raises ApiError."""
        if path == CHAT_PATH:
            return Chat({name: value for name, value in body.items() if name != "messages"}, body.get("messages"))
        try:
            if path == RESPONSES_PATH:
                return await asyncio.to_thread(self._read_responses, body)
            request = await asyncio.to_thread(_validated, REQUEST_TYPES[path], body)
            effort = await self._anthropic.disabled_thinking_effort_resolver.resolve_for(request)
            return await asyncio.to_thread(self._read_messages, request, effort)
        except (ValueError, VLLMError) as error:
            raise ApiError(400, str(error)[:1000]) from None

    def _read_messages(self, request: Any, effort: str) -> Chat:
        chat = self._anthropic.to_chat_completion_request(request, disabled_thinking_effort=effort)
        system: list[Body] = []
        self._anthropic._convert_system_message(request, system)
        messages: list[Body] = []
        starts = [0]
        for message in request.messages:
            self._anthropic._convert_messages([message], messages)
            starts.append(len(messages))
        fields = chat.model_dump(mode="json", include=_SHAPING, by_alias=True, exclude_none=True)
        return Chat(fields, list(map(_plain, messages)), system[0]["content"] if system else None, starts)

    def _read_responses(self, body: Body) -> Chat:
        request: Any = _validated(REQUEST_TYPES[RESPONSES_PATH], body)
        fields = request.model_dump(include={"model", "cache_salt", "chat_template_kwargs"}, exclude_none=True)
        if tools := construct_tool_dicts(request.template_tools(), request.tool_choice):
            choice = request.tool_choice if isinstance(request.tool_choice, str) else "required"
            fields |= {"tools": tools, "tool_choice": choice if self._renderer.enable_auto_tools else "none"}
        if request.reasoning and request.reasoning.effort:
            fields["reasoning_effort"] = request.reasoning.effort
        wanted = request.extract_structured_outputs()
        if wanted and (wanted.json or wanted.json_object):
            fields["structured_outputs"] = {"json_object": True}
        messages, starts = _messages_of(request.input)
        return Chat(fields, messages, request.instructions, starts)


def messages_of(items: list[Body]) -> list[Body]:
    """Of items of the Responses API. Raises ApiError."""
    try:
        return _messages_of(_validated(ResponsesRequest, {"input": items}).input)[0]
    except (ValueError, VLLMError) as error:
        raise ApiError(400, str(error)[:1000]) from None


def with_tools(path: str, tools: list[Body]) -> list[Body]:
    """A chat's tools, as that protocol writes them."""
    if path == CHAT_PATH:
        return tools
    functions = [tool.get("function", {}) for tool in tools]
    if path == RESPONSES_PATH:
        return [{"type": "function", "parameters": None, "strict": None} | function for function in functions]
    return [function | {"input_schema": function.get("parameters") or {}} for function in functions]


def _messages_of(items: Any) -> tuple[list[Body], list[int]]:
    messages: list[Body] = []
    starts = [0]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if message := _construct_message_from_response_item(item, messages[-1] if messages else None):
            messages.append(message)
        starts.append(len(messages))
    return list(map(_plain, messages)), starts


def _plain(message: Body) -> Body:
    """In one spelling, whichever way it came. vLLM leaves lazy iterators in some."""
    kept = to_jsonable_python({name: message[name] for name in _MESSAGE_KEYS if message.get(name) is not None})
    content = kept.get("content", "")
    if isinstance(content, list):
        content = [{"type": "text", "text": part["text"]} if _is_text(part) else part for part in content]
    return kept | {"content": content}


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")


def _validated(kind: type[Request], body: Body) -> Request:
    try:
        return kind.model_validate(deepcopy(body))
    except ValidationError as error:
        raise _described(error) from None
    except VLLMError as error:
        raise ApiError(400, str(error)[:1000]) from None


def _described(error: ValidationError) -> ApiError:
    """An item fails against each of some thirty kinds. The kind that it comes nearest to says why."""
    if error.error_count() > MAX_PROBLEMS:
        return ApiError(400, "Very many of the body's values are of the wrong kind. See /openapi.json.")
    problems = error.errors(include_input=False)
    field = problems[0]["loc"][:1]
    by_kind: dict[tuple[Any, ...], list[Any]] = {}
    for problem in problems:
        loc = problem["loc"]
        if field == ("input",) == loc[:1] and loc[3:] and isinstance(loc[2], int):
            by_kind.setdefault(loc[2:4], []).append(problem)
    if not by_kind:
        where = ".".join(map(str, problems[0]["loc"][:4]))
        return ApiError(400, f"{where}: {problems[0]['msg']}. See /openapi.json.", param=where)
    index = min(by_kind)[0]
    kinds = [each for key, each in by_kind.items() if key[0] == index]
    nearest = min(kinds, key=lambda each: (any(one["loc"][4:] in ((), ("type",)) for one in each), len(each)))[0]
    where = ".".join(map(str, ("input", index, *nearest["loc"][4:5])))
    return ApiError(400, f"{where}: {nearest['msg']}. See /openapi.json.", param=where)
