"""The choice of parsers, on stand-ins for each family's chat template; and what vLLM's parsers then make of replies."""

import json

import chat_formats as forms
import pytest
from chat_formats import Format
from tiny_models import SMALL

from memplane.engine import parsers
from memplane.engine.chat_format import ChatFormat
from memplane.engine.config import ModelConfig, default_model
from memplane.engine.download import ModelError, model_folder
from memplane.engine.parsers import Reasoning

ALWAYS = Reasoning("deepseek_r1")
GRANITE = Format("granite", tool_list="Answer with <|tool_call|> followed by a JSON list. {{ tools | tojson }}")
FAMILIES = {
    "Qwen3": (Format("qwen3", forms.JSON_CALL, forms.ON_UNLESS_OFF), "hermes", Reasoning("qwen3", True)),
    "Qwen3-Instruct": (Format("qwen3", forms.JSON_CALL), "hermes", None),
    "Qwen3-Thinking": (Format("qwen3", forms.JSON_CALL, forms.OPEN), "hermes", ALWAYS),
    "Qwen3-Coder": (Format("qwen3_moe", forms.XML_CALL), "qwen3_coder", None),
    "Qwen3.5": (Format("qwen3_5", forms.XML_CALL, forms.OPEN_UNLESS_OFF), "qwen3_coder", Reasoning("qwen3", True)),
    "small Qwen3.5": (Format("qwen3_5", forms.XML_CALL, forms.OFF_UNLESS_ON), "qwen3_coder", Reasoning("qwen3", False)),
    "GLM": (Format("glm4_moe", forms.GLM_CALL, forms.ON_UNLESS_OFF), "glm47", Reasoning("glm47", True)),
    "Nemotron 3": (
        Format("nemotron_h", forms.XML_CALL, forms.OPEN_UNLESS_OFF),
        "qwen3_coder",
        Reasoning("nemotron_v3", True),
    ),
    "Gemma 4": (
        Format("gemma4", forms.GEMMA_CALL, "{% if enable_thinking %}<|think|>{% endif %}"),
        "gemma4",
        Reasoning("gemma4", False),
    ),
    "Llama 3": (Format("llama", forms.LLAMA_CALL, header_end="<|end_header_id|>\n\n"), "llama3_json", None),
    "Mistral": (Format("mistral", forms.MISTRAL_CALL, tokens=("[TOOL_CALLS]",)), "mistral", None),
    "Kimi K2": (Format("kimi_k2", forms.KIMI_CALL), "kimi_k2", None),
    "MiniMax M2": (Format("minimax_m2", forms.MINIMAX_CALL, forms.OPEN), "minimax_m2", ALWAYS),
    "DeepSeek V3.1": (Format("deepseek_v3", forms.DEEPSEEK_CALL), "deepseek_v31", None),
    "Granite 3": (GRANITE, "granite", None),
    "a distilled R1": (Format("llama", forms.DEEPSEEK_CALL, forms.OPEN, tool_list=""), None, ALWAYS),
    "a switch in the messages": (Format("nemotron_h", opening=forms.BY_MESSAGE), None, None),
    "a switch of another name": (Format("kimi_k25", opening=forms.BY_OTHER_SWITCH), None, None),
    "a switch in an unknown family": (Format("llama", forms.JSON_CALL, forms.ON_UNLESS_OFF), "hermes", None),
    "marks that are not tokens": (Format("llama", forms.MISTRAL_CALL, forms.OPEN, tokens=()), None, None),
    "a template that fails": (
        Format("qwen3", tool_list="{{ 1 + '' }}", opening="{{ raise_exception('') }}"),
        None,
        None,
    ),
}
PARSED = [name for name, (_, *chosen) in FAMILIES.items() if any(chosen)]
TOOL = {"name": "look_up", "parameters": {"type": "object", "properties": {"key": {"type": "string"}}}}


def choose(folder):
    chat = ChatFormat(folder, folder, None, {})
    return parsers.choose_tool_parser(chat), parsers.choose_reasoning(chat)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_chat_template_tells_apart_models_of_one_type(tmp_path, family):
    form, *chosen = FAMILIES[family]
    assert list(choose(form.save(tmp_path))) == chosen


@pytest.mark.slow
def test_a_real_model_whose_template_shows_no_tools_gets_no_parser(cpu_environment):
    assert choose(model_folder(SMALL)) == (None, None)
    assert default_model().engine_args["tool_call_parser"] == "hermes"
    assert "tool_call_parser" not in default_model("meta-llama/Llama-3.1-8B-Instruct").engine_args


def test_a_template_is_found_wherever_transformers_keeps_it(tmp_path):
    form = FAMILIES["Qwen3"][0]
    (form.save(tmp_path) / "chat_template.jinja").unlink()
    assert choose(tmp_path) == (None, None)
    named = [{"name": "default", "template": "Hello"}, {"name": "tool_use", "template": form.template}]
    for name, template in (("chat_template.json", form.template), ("tokenizer_config.json", named)):
        (tmp_path / name).write_text("\ufeff" + json.dumps({"chat_template": template}))
        assert choose(tmp_path)[0] == "hermes"
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer_config\.json is not valid JSON"):
        choose(tmp_path)


def test_models_that_vllm_renders_itself_are_known_by_their_files(tmp_path):
    assert choose(Format("gpt_oss").save(tmp_path)) == ("openai", None)
    (Format("mistral").save(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "tekken.json").touch()
    assert choose(tmp_path) == ("mistral", None)


@pytest.mark.slow
def test_vllm_has_every_parser_that_can_be_chosen(cpu_environment):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    families = parsers.WITHOUT_TEMPLATE.values()
    tools = {*parsers.TOOL_CALL_FORMS, *(each.tool_parser for each in families)}
    reasoning = {*parsers.SWITCHED_REASONING.values(), parsers.CONSTANT_REASONING}
    reasoning |= {each.reasoning.parser for each in families if each.reasoning}
    assert tools <= set(ToolParserManager.list_registered())
    assert reasoning <= set(ReasoningParserManager.list_registered())
    assert parsers.TOOL_CALL_FORMS.keys() <= {tool_parser for _, tool_parser, _ in FAMILIES.values()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("qwen3_coder", True, "qwen3", {"enable_thinking": False})),
        ({"tool_call_parser": "hermes", "reasoning_parser": "none"}, ("hermes", True, "", None)),
        ({"tool_call_parser": "None", "reasoning_parser": "olmo3"}, (None, False, "olmo3", None)),
        ({"tool_call_parser": None, "reasoning_parser": False}, (None, False, "", None)),
        ({"structured_outputs_config": {"reasoning_parser": "olmo3"}}, ("qwen3_coder", True, "", None)),
        ({"tool_call_parser": "hf"}, ("hf", True, "", None)),
        ({"chat_template": FAMILIES["Qwen3-Instruct"][0].template}, ("hermes", True, "", None)),
        (
            {"enable_auto_tool_choice": False, "default_chat_template_kwargs": {"enable_thinking": True}},
            ("qwen3_coder", False, "qwen3", {"enable_thinking": True}),
        ),
    ],
)
def test_the_operator_has_the_last_word(cpu_environment, tmp_path, given, expected):
    from memplane.engine.arguments import parse_arguments

    args = parse_arguments(ModelConfig(name=str(FAMILIES["small Qwen3.5"][0].save(tmp_path)), engine_args=given))
    chosen = args.tool_call_parser, args.enable_auto_tool_choice, args.reasoning_parser
    assert (*chosen, args.default_chat_template_kwargs) == expected


@pytest.fixture(scope="module")
def tokenizer(cpu_environment):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder(SMALL))
    deepseek = [f"<{mark}>" for mark in forms.DEEPSEEK_CALL.replace(">", "<").split("<") if "\uff5c" in mark]
    tokenizer.add_tokens([*forms.THINK_TOKENS, "[TOOL_CALLS]", *deepseek])
    vocabulary = tokenizer.get_vocab()
    tokenizer.get_vocab = lambda: vocabulary
    return tokenizer


def read(tokenizer, family, reply, tools):
    """The reply's content and calls, which must be the same whole and as a stream."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    from memplane.engine.protocols.parsing import only_with_tools

    _, tool_parser, reasoning = FAMILIES[family]
    kind = only_with_tools(ParserManager.get_parser(tool_parser, reasoning and reasoning.parser, True))
    request = ChatCompletionRequest(messages=[], **({"tools": [{"function": TOOL}]} if tools else {}))
    variables = {"enable_thinking": reasoning.is_on} if reasoning else {}
    if reasoning and reasoning.is_on is not False:
        reply = f"Let me see.</think>{reply}"
    tokens = tokenizer.encode(reply)
    _, content, calls = kind(tokenizer, request.tools, chat_template_kwargs=variables).parse(
        reply, request, True, tokens
    )

    prompt = tokenizer.encode("<think></think>" if reasoning and reasoning.is_on is False else "Hello")
    parser = kind(tokenizer, request.tools, chat_template_kwargs=variables)
    deltas = [
        parser.parse_delta(tokenizer.decode([token]), [token], request, prompt, finished=index == len(tokens) - 1)
        for index, token in enumerate(tokens)
    ]
    assert "".join(delta.content or "" for delta in deltas if delta) == (content or "")
    return content, [(call.name, json.loads(call.arguments)) for call in calls or ()]


@pytest.mark.slow
@pytest.mark.parametrize("family", PARSED)
def test_the_chosen_parsers_find_a_call_and_swallow_no_answer(tokenizer, family):
    form, tool_parser, _ = FAMILIES[family]
    call = (form.call or forms.GRANITE_CALL).replace("NAME", "look_up")
    if tool_parser:
        assert read(tokenizer, family, call, tools=True)[1] == [("look_up", {"key": "value"})]
        assert read(tokenizer, family, "It is Paris.", tools=True) == ("It is Paris.", [])
    for answer in ("It is Paris.", '{"city": "Paris"}', forms.LLAMA_CALL):
        assert read(tokenizer, family, answer, tools=False) == (answer, [])
