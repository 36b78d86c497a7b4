"""Rewrites what a model's chat template cannot take, so that each prompt still begins as the last one did."""

from typing import Any

from memplane.cluster.serving.content import anthropic, openai
from memplane.engine.protocols.paths import COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH
from memplane.engine.protocols.translator import Translator


def fit_to_template(path: str, body: dict[str, Any], translator: Translator) -> None:
    if path == RESPONSES_PATH and not translator.knows_developer:
        openai.keep_developer_in_place(body)
    elif path in (MESSAGES_PATH, COUNT_PATH):
        if translator.needs_system_first:
            anthropic.keep_reminders_in_place(body)
        if not translator.knows_tool_references:
            anthropic.load_tools_in_place(body)
