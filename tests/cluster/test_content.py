"""Every block reaches vLLM in a form that it renders, or is refused by name."""

import base64
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.cluster.serving.content import anthropic, openai, responses_settings
from memplane.cluster.serving.context_management import take_management
from memplane.cluster.serving.request_log import reason_of
from memplane.wire.errors import ApiError

ENCODED = base64.b64encode("\ufeffthe words".encode()).decode()
TEXT = {"type": "text", "text": "the words"}


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "the words"}},
        {"type": "document", "source": {"type": "base64", "media_type": "Text/CSV", "data": ENCODED}},
        {"type": "document", "source": {"type": "content", "content": [TEXT]}},
        {"type": "search_result", "title": "T", "source": "S", "content": [TEXT]},
    ],
)
def test_a_document_becomes_text_in_a_turn_and_in_a_tool_result(block):
    body = user(block, {"type": "tool_result", "tool_use_id": "1", "content": [block]})
    anthropic.admit_blocks(body)
    *own, result = body["messages"][0]["content"]
    assert own[-1] == result["content"][-1] == TEXT


@pytest.mark.parametrize(
    ("block", "name"),
    [
        ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}, "application/pdf"),
        ({"type": "document", "source": {"type": "url", "url": "http://localhost/a"}}, "`document`"),
        ({"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": "/w=="}}, "UTF-8"),
        ({"type": "image", "source": {"type": "file", "file_id": "1"}}, "an image"),
        ({"type": "redacted_thinking", "data": "x"}, "'redacted_thinking'"),
        ({"type": "hologram"}, "'hologram'"),
        ({"type": "text", "content": "misplaced"}, "no `text`"),
        ("bare", "not an object"),
    ],
)
def test_any_other_block_of_a_tool_result_is_refused_by_name_and_place(block, name):
    with pytest.raises(ApiError, match=name) as caught:
        anthropic.admit_blocks(user({"type": "tool_result", "tool_use_id": "1", "content": [TEXT, block]}))
    assert caught.value.param == "messages.0.content.0.content.1"


@pytest.mark.parametrize(
    ("admit", "block"),
    [
        (openai.admit_messages, {"type": "secret"}),
        (openai.admit_messages, {"type": "users' " + "secret " * 40}),
        (anthropic.admit_blocks, {"type": "secret"}),
        (anthropic.admit_blocks, {"type": "document", "source": {"type": "base64", "media_type": "secret"}}),
    ],
)
def test_a_refused_type_is_told_to_the_caller_and_kept_out_of_the_record(admit, block):
    with pytest.raises(ApiError, match="secret") as caught:
        admit(user(block))
    assert "secret" not in reason_of(caught.value.message)


def test_a_reminder_stays_where_it_was_said():
    body = {"messages": [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}]}
    anthropic.keep_reminders_in_place(body)
    assert [[block["text"] for block in each["content"]] for each in body["messages"]] == [["Hi", "Be brief."], []]


def test_a_deferred_tool_is_shown_where_it_is_first_found():
    reference = {"type": "tool_reference", "tool_name": "f"}
    body = user({"type": "tool_result", "content": [dict(reference), dict(reference)]})
    body["tools"] = [{"name": "f", "input_schema": {}, "defer_loading": True}]
    anthropic.load_tools_in_place(body)
    shown = [json.loads(block["text"]) for block in body["messages"][0]["content"][0]["content"]]
    assert shown == [{"name": "f", "input_schema": {}}, {"name": "f"}]


def test_every_part_of_an_earlier_reply_and_every_text_file_is_kept():
    file = {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{ENCODED}"}
    parts = [{"type": "output_text", "text": "one"}, {"type": "refusal", "refusal": "two"}]
    body = {"input": [{"role": "assistant", "content": parts}, {"type": "function_call_output", "output": [file]}]}
    openai.admit_items(body)
    assert body["input"][0]["content"] == [{"type": "output_text", "text": "one\ntwo"}]
    assert body["input"][1]["output"] == [{"type": "input_text", "text": "Title: a.txt\nthe words"}]
    with pytest.raises(ApiError, match="not a data URL"):
        openai.admit_messages(user({"type": "file", "file": {"file_id": "1"}}))


def test_a_hosted_tool_is_named_and_a_custom_one_is_shown_with_its_grammar():
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
    body = {"tools": [{"type": "web_search"}, {"type": "namespace", "name": "files", "tools": [patch]}]}
    assert responses_settings.admit_tools(body) == (["tools.web_search", "tools.format"], {"patch": "files"})
    assert body["tools"][1:] == [patch]
    assert patch["description"].endswith("lark grammar:\na: b") and patch["format"] == {"type": "text"}


def test_the_last_update_of_a_setting_holds_and_a_later_developer_stays_in_place():
    updates = [{"type": "configuration_update", "reasoning": {"effort": effort}} for effort in ("low", "high")]
    said = [{"role": role, "content": "Hi"} for role in ("developer", "user", "developer")]
    body = {"reasoning": {"effort": "none", "summary": "auto"}, "input": said + updates}
    responses_settings.apply_updates(body)
    openai.keep_developer_in_place(body)
    assert body["reasoning"] == {"effort": "high", "summary": "auto"}
    assert [item["role"] for item in body["input"]] == ["developer", "user", "user"]


WORDS = ["type", "role", "content", "source", "text", "data", "output", "document", "tool_result", "search_result"]
WORDS += ["user", "system", "assistant", "reasoning", "image", "file", "input_file", "base64", "edits", "format"]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 1, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS[:7]), inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(WORDS[10:13]), st.sampled_from(WORDS), st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3)
)
def test_whatever_a_block_holds_it_stays_json_or_gets_a_400(role, kind, fields):
    message = {"role": role, "content": [fields | {"type": kind}]}
    whole = json.dumps({"messages": [message], "input": [message], "tools": [fields], "context_management": fields})
    for admit in (
        anthropic.admit_blocks,
        openai.admit_messages,
        openai.admit_items,
        responses_settings.admit_tools,
        take_management,
    ):
        body = json.loads(whole)
        with suppress(ApiError):
            admit(body)
        assert json.loads(json.dumps(body)) == body
