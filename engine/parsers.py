"""Chooses which of vLLM's parsers read a model's tool calls and its reasoning.

Models of one `model_type` differ in both. So the chat template renders a sample chat, and what it writes decides.
"""

import re
from typing import Any, NamedTuple

from memplane.engine.chat_format import ChatFormat

_DESCRIPTION = "What the probe does"
_TOOL = {
    "name": "probe",
    "description": _DESCRIPTION,
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}},
}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_QUESTION = {"role": "user", "content": "Hello"}
_SILENCING = {"role": "system", "content": "/no_think"}

# How a template writes a call to `probe`. The first that matches is chosen.
TOOL_CALL_FORMS = {
    "qwen3_coder": r"<tool_call>\s*<function=probe>",
    "glm47": r"<tool_call>probe\s*<arg_key>",
    "hermes": r'<tool_call>\s*\{"name": "probe", "arguments"',
    "llama3_json": r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
    "mistral": r'\[TOOL_CALLS\]\s*(\[\{"name": ")?probe',
    "gemma4": r"<\|tool_call>call:probe\{",
    "kimi_k2": r"<\|tool_calls_section_begin\|>",
    "minimax_m2": r'<minimax:tool_call>\s*<invoke name="probe">',
    "deepseek_v31": "<\uff5ctool\u2581call\u2581begin\uff5c>probe<\uff5ctool\u2581sep\uff5c>",
    "granite": r"<\|tool_call\|> followed by a JSON list",  # Its template only asks for that form.
}
# By the start of `model_type`. Each takes `enable_thinking` to mean that the reply opens with thoughts.
SWITCHED_REASONING = {
    "qwen3": "qwen3",
    "glm4": "glm47",
    "glm_moe": "glm47",
    "nemotron_h": "nemotron_v3",
    "gemma4": "gemma4",
}
CONSTANT_REASONING = "deepseek_r1"


class Reasoning(NamedTuple):
    parser: str
    is_on: bool | None = None
    """What the template takes `enable_thinking` to be when nobody says. The parser must be told the same."""


class FamilyParsers(NamedTuple):
    tool_parser: str
    reasoning: Reasoning | None


# vLLM renders their chats with code of its own, and for gpt-oss it chooses the reasoning parser too.
WITHOUT_TEMPLATE = {
    "gpt_oss": FamilyParsers("openai", None),
    "deepseek_v32": FamilyParsers("deepseek_v32", Reasoning("deepseek_v3")),
    "deepseek_v4": FamilyParsers("deepseek_v4", Reasoning("deepseek_v4")),
}


def choose_tool_parser(chat: ChatFormat) -> str | None:
    if chat.model_type in WITHOUT_TEMPLATE:
        return WITHOUT_TEMPLATE[chat.model_type].tool_parser
    messages: list[dict[str, Any]] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
    text = chat.render(messages, tools=[{"type": "function", "function": _TOOL}])
    if not text and chat.has_mistral_tokenizer:
        return "mistral"
    if _DESCRIPTION not in text:  # A parser would have requests accepted whose tools the model never sees.
        return None
    parser = next((name for name, form in TOOL_CALL_FORMS.items() if re.search(form, text)), None)
    return None if parser == "mistral" and not chat.has_tokens("[TOOL_CALLS]") else parser


def choose_reasoning(chat: ChatFormat) -> Reasoning | None:
    """Most parsers take a reply with no `</think>` for thoughts alone. So in doubt there is none."""
    if chat.model_type in WITHOUT_TEMPLATE:
        return WITHOUT_TEMPLATE[chat.model_type].reasoning

    def prompt(*before: dict[str, str], **variables: bool) -> str:
        return chat.render([*before, _QUESTION], add_generation_prompt=True, **variables)

    on = prompt(enable_thinking=True)
    off = prompt(enable_thinking=False)
    silenced = prompt(_SILENCING, enable_thinking=True)
    if _ends_with(silenced, "</think>"):  # No parser sees a switch that lies in the messages.
        return None
    if _ends_with(on, "<think>") and _ends_with(off, "<think>"):
        is_constant = _ends_with(prompt(thinking=False), "<think>")
        return Reasoning(CONSTANT_REASONING) if is_constant and chat.has_tokens("<think>", "</think>") else None
    parser = next((name for start, name in SWITCHED_REASONING.items() if chat.model_type.startswith(start)), None)
    return Reasoning(parser, is_on=prompt() == on) if parser and on != off else None


def without_thinking(reasoning_parser: str) -> dict[str, Any]:
    """The fields of a chat request that have a model with this chosen parser answer at once."""
    if reasoning_parser == CONSTANT_REASONING:
        return {"thinking_token_budget": 0}
    return {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}} if reasoning_parser else {}


def _ends_with(prompt: str, tag: str) -> bool:
    return prompt.rstrip().endswith(tag)
