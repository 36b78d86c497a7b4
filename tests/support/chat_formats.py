"""Small chat templates, written for tests, that write calls and open replies as each family's published one does."""

import json
from typing import NamedTuple

JSON_CALL = '<tool_call>\n{"name": "NAME", "arguments": {"key": "value"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=NAME>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>NAME\n<arg_key>key</arg_key>\n<arg_value>value</arg_value>\n</tool_call>"
LLAMA_CALL = '{"name": "NAME", "parameters": {"key": "value"}}'
MISTRAL_CALL = '[TOOL_CALLS][{"name": "NAME", "arguments": {"key": "value"}}]'
GEMMA_CALL = '<|tool_call>call:NAME{key:<|"|>value<|"|>}<tool_call|>'
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>"
    '{"key": "value"}<|tool_call_end|><|tool_calls_section_end|>'
)
MINIMAX_CALL = (
    '<minimax:tool_call>\n<invoke name="NAME">\n<parameter name="key">value</parameter>\n</invoke>\n'
    "</minimax:tool_call>"
)
DEEPSEEK_CALL = (
    '<|tool_calls_begin|><|tool_call_begin|>NAME<|tool_sep|>{"key": "value"}<|tool_call_end|><|tool_calls_end|>'
).translate(str.maketrans("|_", "\uff5c\u2581"))
GRANITE_CALL = '<|tool_call|>[{"name": "NAME", "arguments": {"key": "value"}}]'

CLOSED = "{{ '<think>\\n\\n</think>\\n\\n' }}"
OPEN = "{{ '<think>\\n' }}"
ON_UNLESS_OFF = "{% if enable_thinking is false %}" + CLOSED + "{% endif %}"
OFF_UNLESS_ON = "{% if enable_thinking %}" + OPEN + "{% else %}" + CLOSED + "{% endif %}"
OPEN_UNLESS_OFF = "{% if enable_thinking is false %}" + CLOSED + "{% else %}" + OPEN + "{% endif %}"
BY_MESSAGE = "{% if '/no_think' in messages[0].content %}" + CLOSED + "{% else %}" + OPEN_UNLESS_OFF + "{% endif %}"
BY_OTHER_SWITCH = "{% if thinking is false %}" + CLOSED + "{% else %}" + OPEN + "{% endif %}"
THINK_TOKENS = ("<think>", "</think>")


class Format(NamedTuple):
    model_type: str
    call: str = ""
    opening: str = ""
    tokens: tuple[str, ...] = THINK_TOKENS
    tool_list: str = "{{ tools | tojson }}"
    header_end: str = "\n"

    @property
    def template(self):
        name = "{% endraw %}{{ call.function.name }}{% raw %}"
        return (
            "{% if tools %}" + self.tool_list + "{% endif %}"
            "{% for message in messages %}<|im_start|>{{ message.role }}" + self.header_end + "{{ message.content }}"
            "{% for call in message.tool_calls %}{% raw %}" + self.call.replace("NAME", name) + "{% endraw %}"
            "{% endfor %}<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant" + self.header_end + self.opening + "{% endif %}"
        )

    def save(self, folder):
        """Only what tells a model's family."""
        added = {str(index): {"content": text} for index, text in enumerate(self.tokens)}
        (folder / "config.json").write_text(json.dumps({"model_type": self.model_type}))
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
        (folder / "chat_template.jinja").write_text(self.template)
        return folder


def teach_to_think(folder, form):
    """Gives a tiny model this template, and makes two spare tokens of its tokenizer the marks of thoughts."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        content = json.loads(text)
        content.pop("additional_special_tokens", None)
        for token in (*content.get("added_tokens", ()), *content.get("added_tokens_decoder", {}).values()):
            token["special"] = token["special"] and token["content"] not in THINK_TOKENS
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(form.template)
    return folder
