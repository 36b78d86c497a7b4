"""What a model's files say of how it chats: its type, its chat template and its marker tokens. It needs no vLLM."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from memplane.engine.download import ModelError


class ChatFormat:
    def __init__(self, folder: Path, tokenizer_folder: Path, template: str | None, defaults: Mapping[str, Any]) -> None:
        """`template` and `defaults`, which are its variables, are the operator's."""
        self._tokenizer_folder = tokenizer_folder
        self._tokenizer_config = _read(tokenizer_folder / "tokenizer_config.json")
        self._template = template or self._own_template()
        self._defaults = defaults
        self.model_type: str = _read(folder / "config.json").get("model_type", "")
        self.has_mistral_tokenizer = (tokenizer_folder / "tekken.json").is_file()

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Empty if there is no template, or it refuses this chat."""
        template = self._template
        if isinstance(template, dict):
            template = (variables.get("tools") and template.get("tool_use")) or template.get("default")
        if not template:
            return ""
        variables = {"bos_token": "", "eos_token": "", **self._defaults, **variables, "chat_template": template}
        try:
            return render_jinja_template([messages], **variables)[0][0]
        except (jinja2.TemplateError, TypeError, ValueError, LookupError):
            return ""

    def has_tokens(self, *texts: str) -> bool:
        added = [
            *self._tokenizer_config.get("added_tokens_decoder", {}).values(),
            *_read(self._tokenizer_folder / "tokenizer.json").get("added_tokens", []),
        ]
        return {token["content"] for token in added}.issuperset(texts)

    def _own_template(self) -> str | dict[str, str] | None:
        """Several are by name."""
        file = self._tokenizer_folder / "chat_template.jinja"
        if file.is_file():
            return file.read_text(encoding="utf-8")
        of_processor = _read(self._tokenizer_folder / "chat_template.json")
        found = self._tokenizer_config.get("chat_template") or of_processor.get("chat_template")
        return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise ModelError(f"{file} is not valid JSON: {error}. Download the model again.") from None
