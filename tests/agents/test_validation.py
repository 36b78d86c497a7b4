"""Values against the schemas that tools publish."""

import json
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.agents.authority.scope import Denial, Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.patterns import Matcher
from memplane.agents.validation import tool_violation, violation, why_unusable

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}], "additionalItems": False}
NAMED = {"definitions": {"id": {"type": "integer"}}, "properties": {"a": {"$ref": "#/definitions/id"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}{1,255}$"}, "Zoë名", "Zoë1"),
        ({"pattern": r"^(?<year>\d{4})-\d\d$"}, "2024-01", "24-01"),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, "a.b", "a..b"),
        ({"pattern": r"^(?<mark>[*_])x\k<mark>$"}, "*x*", "*x_"),
        ({"pattern": r"^T-\d[$]\$?$"}, "T-1$", "T-1$\n"),
        ({"pattern": r"^\d\w$"}, "1a", "\u0661a"),
        ({"pattern": r"^(?!0)\d+$"}, "1", "\u0661"),
        ({"pattern": r"^[\w-.]+$"}, "a-.", "é"),
        (DRAFT_7 | PAIR, ["a", 1], ["a", 1, 2]),
        (PAIR, ["a", 1], [1, "a"]),
        (DRAFT_7 | NAMED, {"a": 1}, {"a": "1"}),
        (NAMED, {"a": 1}, {"a": "1"}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "integer", "maximum": 10**21}, 1e21, 10**21 + 1),
        ({"const": 12345678901234567890123}, 12345678901234567890123, 12345678901234567890124),
    ],
)
def test_patterns_drafts_and_numbers_mean_what_the_standard_says(schema, good, bad):
    assert why_unusable(schema) is tool_violation(schema, good) is None
    assert "cannot be checked" not in tool_violation(schema, bad)


def test_a_format_binds_in_a_template_and_in_a_tool_as_its_draft_says():
    schema, local_time = {"format": "date-time"}, "2024-01-01T10:00:00"
    assert tool_violation(schema, local_time) is None
    assert violation(schema, local_time) and tool_violation(DRAFT_7 | schema, local_time)


def test_a_message_says_where_the_value_is_wrong_and_how():
    edits = {"anyOf": [{"type": "array", "items": {"required": ["old"]}}, {"type": "null"}]}
    problem = tool_violation({"properties": {"edits": edits}}, {"edits": [{"old": 1}, {}]})
    assert problem == '"old" is a required property at $.edits[1]'


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_no_document_is_fetched_or_read(tmp_path, keyword):
    (file := tmp_path / "anything.json").write_text(json.dumps(DRAFT_7))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"):
            assert "cannot be checked" in tool_violation({keyword: target}, "a")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_pattern_that_would_backtrack_for_ever_gets_its_answer():
    assert "does not match" in violation({"pattern": "^(a+)+$"}, "a" * 200_000 + "!")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [(r"^(a|a(?=a))+\1$", "a" * 60 + "!"), ("(?=(?:(?=.*x).)*y)", "a" * 9000 + "x"), ("(", "a")],
    ids=range(3),
)
def test_a_pattern_with_no_answer_passes_neither_as_it_is_nor_negated(pattern, text, monkeypatch):
    monkeypatch.setattr("memplane.agents.patterns.MAX_MATCHING_S", 0.01)
    problem = tool_violation({"properties": {"a": {"pattern": pattern}}}, {"a": text})
    assert "cannot be checked" in problem and problem.endswith("at $.a")
    assert "cannot be checked" in tool_violation({"not": {"pattern": pattern}}, text)


def test_the_patterns_of_one_value_share_one_budget(monkeypatch):
    monkeypatch.setattr("memplane.agents.patterns.MAX_MATCHING_S", 1e-5)
    assert "takes more than" in violation({"items": {"not": {"pattern": "b"}}}, ["a"] * 10_000)


@settings(max_examples=100)
@given(
    st.lists(
        st.sampled_from([*"a^$.", r"\b", r"\B", r"\w", r"\D", r"[\W]", r"[^\d]", r"[\D\w-]", r"\p{L}"]), max_size=3
    ),
    st.text("a_1é\u0661 `[\n", min_size=1, max_size=3),
)
def test_both_engines_read_a_pattern_alike(parts, text):
    pattern = "".join(parts)
    assert Matcher().matches(pattern, text) == Matcher().matches(f"(?!#){pattern}", text)


def test_a_check_that_breaks_is_not_taken_for_a_mismatch():
    with pytest.raises(ZeroDivisionError):
        violation({"not": {"ratio": 0}}, 1, {"ratio": lambda setting, value: str(value / setting)})


@pytest.mark.slow
def test_the_oracle_grants_nothing_after_its_time_even_if_the_signal_is_swallowed(tmp_path, monkeypatch):
    from memplane.actors import oracle

    def judge(*question):
        try:
            while time.process_time() < end_s:
                pass
        except Denial:
            return Grant()
        raise AssertionError("no signal came")

    monkeypatch.setattr(oracle, "MAX_CPU_S", 0.01)
    actor = oracle.OracleActor(WorkflowsConfig(state_dir=tmp_path))
    monkeypatch.setattr(actor._oracle, "judge", judge)
    end_s = time.process_time() + 30
    assert "takes more than" in str(actor._judge(None, "", None, True))


@pytest.mark.parametrize("pattern", [r"^[\w\s]+$", r"^a\sb$"])
def test_a_space_in_a_template_is_one_that_a_person_can_see(pattern):
    assert violation({"pattern": pattern}, "a b") is None
    assert all(violation({"pattern": pattern}, f"a{space}b") for space in "\u2028\xa0\ufeff")


def test_a_counted_repetition_on_a_long_text_is_decided_or_given_up():
    assert tool_violation({"pattern": r"^\p{L}{1,10000}$"}, "é" * 5000) is None
    assert "takes more than" in tool_violation({"pattern": "a[ab]{9000}[cd]"}, "ab" * 500_000)
