"""What is kept of a tool's answer."""

import base64

import pytest
from mcp_types import CallToolResult

from memplane.agents.tools.content import MAX_RESULT_BYTES, outcome_of
from memplane.agents.workflow import result_and_text


def answer(*content, **fields):
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return outcome_of(CallToolResult.model_validate({"content": blocks} | fields))


def blob(kind, data):
    resource = {"uri": "x://a", "mimeType": kind, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "resource", "resource": {"uri": "x://a", "text": "Hi"}}, "[resource: x://a]\nHi"),
        (blob("text/csv; charset=utf-8", "\ufeffé".encode()), "[resource: x://a, text/csv; charset=utf-8]\né"),
        (blob("text/plain", b"\xff"), "[resource: x://a, text/plain, 1 bytes, not shown]"),
        (blob("application/pdf", b"%PDF-"), "[resource: x://a, application/pdf, 5 bytes, not shown]"),
        ({"type": "audio", "mimeType": "audio/wav", "data": "AAAA\nAA=="}, "[audio: audio/wav, 4 bytes, not shown]"),
        (
            {"type": "resource_link", "uri": "x://a", "name": "A", "size": 0, "description": "The first."},
            "[resource link: x://a, A, 0 bytes] The first.",
        ),
    ],
)
def test_each_kind_of_content_is_kept_in_a_result_beside_one_and_in_an_error(block, text):
    assert answer("See:", block).result == f"See:\n{text}"
    beside = answer("See:", block, structuredContent={"n": 1}).result
    assert result_and_text(beside) == {"result": {"n": 1}, "text": f"See:\n{text}"}
    assert answer(block, structuredContent={"n": 1}, isError=True).reason.endswith(f'{text}\n{{"n": 1}}')


@pytest.mark.parametrize(
    ("structured", "content"),
    [
        ({"a": 1, "b": None}, ['{\n  "b": null,\n  "a": 1\n}']),
        ({"content": "x\ny"}, ["x\ny"]),
        ({"result": 7}, ["7"]),
        ({"result": [{"a": 1}, "b"]}, ['{"a": 1}', "b"]),
    ],
)
def test_text_that_only_repeats_the_structured_result_is_not_kept_twice(structured, content):
    assert answer(*content, structuredContent=structured).result == structured


def test_a_result_that_looks_like_the_ledgers_own_form_comes_back_as_it_was():
    stored = answer("Hi", structuredContent={"n": 1}).result
    assert result_and_text(answer(structuredContent=stored).result) == {"result": stored, "text": None}


def test_a_long_answer_is_cut_after_a_whole_line_and_says_so():
    lines = "/data/é/file\n" * 30_000
    outcome = answer(lines, structuredContent={"n": 1})
    kept = result_and_text(outcome.result)["text"]
    assert kept == answer(lines).result and len(kept.encode()) <= MAX_RESULT_BYTES
    assert set(kept.split("\n")) == {"/data/é/file"} and "took 420000 bytes" in outcome.reason
