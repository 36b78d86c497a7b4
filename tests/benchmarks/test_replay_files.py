"""From a user's file to the requests of a replay."""

import gzip
import json
import operator
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.benchmarks.conversations import Conversation, read_conversations
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.replay import from_text
from memplane.benchmarks.replay.endpoint import Endpoint
from memplane.benchmarks.replay.score import score
from memplane.benchmarks.replay.source import Source
from memplane.benchmarks.replay.workload import at_rate


def shell(command):
    return [
        {"id": "a", "type": "function", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
    ]


ROWS = [
    {"conversation_id": "c", "turn": 1, "role": "user", "content": "Fix é.", "system": "Be brief.", "tools": [{}]},
    {"conversation_id": "c", "turn": 2, "role": "assistant", "tool_calls": shell("ls")},
    {"conversation_id": "c", "turn": 3, "role": "tool", "tool_results": [{"content": "a.py"}], "delay_seconds": 1.5},
    {"conversation_id": "c", "turn": 4, "role": "assistant", "content": "Done."},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def words(text):
    return len(text.split())


def shared(first, second):
    return [*map(operator.eq, first, second), False].index(False)


def fitted(path, context=None, sessions=20, turns=None):
    return Source(str(path), sessions, turns).fit(Endpoint((), context=context), words)


def test_each_request_holds_the_recorded_past_and_waits_as_long_as_the_tool_did(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(CLEAN)
    (session,), scale = fitted(path)
    first, second = session.steps
    assert [each["role"] for each in second.prompt.messages()] == ["system", "user", "assistant", "tool"]
    assert (scale, session.tools, first.recorded_calls, first.delay_s, second.delay_s) == (1, [{}], shell("ls"), 0, 1.5)
    assert first.tool_share == 0 < second.tool_share < 1


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace('"role"', '"Role"').replace('"user"', '"User"').rstrip(),
        "\n".join(reversed(CLEAN.split("\n"))),
    ],
)
def test_a_file_as_it_is_really_saved_reads_as_the_clean_one(tmp_path, saved):
    (clean := tmp_path / "a.jsonl").write_text(CLEAN)
    (other := tmp_path / "b.JSONL.GZ").write_bytes(gzip.compress(saved.encode()))
    assert fitted(other) == fitted(clean)


def test_chat_requests_are_conversations_too_and_a_last_question_is_asked(tmp_path):
    chat = [{"role": role, "content": [{"type": "text", "text": role}]} for role in ("user", "assistant", "user")]
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 2)
    sessions = fitted(path).sessions
    assert [[len(step.prompt.messages()) for step in each.steps] for each in sessions] == [[1, 3], [1, 3]]
    assert sessions[0].name != sessions[1].name


def test_neither_a_tools_parameter_nor_a_late_system_message_hides_a_turn(tmp_path):
    messages = [{"role": role, "content": "a"} for role in ("user", "system", "assistant", "user")]
    tools = [{"function": {"parameters": {"properties": {"requests": {"type": "array"}}}}}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"tools": tools, "messages": messages}))
    assert [len(step.prompt.messages()) for step in fitted(path).sessions[0].steps] == [2, 4]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode() + b'{"role": "user"}', "line 5: it is in neither form"),
        (CLEAN.encode()[:-9], "line 4: not JSON"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "No conversation has a message"),
        (b'{"messages": []}', "holds no message"),
        (b'{"messages": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(BenchmarkError, match=cause):
        fitted(path)


@given(
    st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=12), min_size=1, max_size=4), st.integers(400, 4000)
)
def test_every_prompt_and_its_reply_fit_the_context_and_extend_the_prompt_before(sizes, context):
    chats = [
        [{"role": ("user", "assistant")[n % 2], "content": "ab " * size} for n, size in enumerate(each)]
        for each in sizes
    ]
    sessions, _ = from_text.sessions_of([Conversation(str(n), chat) for n, chat in enumerate(chats)], context, words)
    for session, chat in zip(sessions, chats, strict=True):
        last = []
        assert len(session.steps) == (len(chat) + 1) // 2
        for step in session.steps:
            messages = step.prompt.messages()
            assert sum(words(each["content"]) + 6 for each in messages) + (step.output_tokens or 1024) <= context
            assert messages[: len(last)] == last
            last = messages


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=2, max_size=6))
def test_built_prompts_share_the_blocks_that_the_trace_does_and_no_more(tmp_path_factory, chains):
    lines = [
        {"timestamp": n, "input_length": 64 * len(ids), "output_length": 1, "hash_ids": ids}
        for n, ids in enumerate(chains)
    ]
    (path := tmp_path_factory.mktemp("trace") / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    steps = sorted((step for each in fitted(path).sessions for step in each.steps), key=lambda step: step.at_s)
    prompts = [step.prompt.messages()[0]["content"].split() for step in steps]
    assert list(map(len, prompts)) == [64 * len(ids) for ids in chains]
    for ids, prompt in zip(chains[1:], prompts[1:], strict=True):
        assert shared(prompts[0], prompt) // 64 == shared(chains[0], ids)


@pytest.mark.skipif("MEMPLANE_BENCH_DATA" not in os.environ, reason="set MEMPLANE_BENCH_DATA to the public traces")
@pytest.mark.parametrize("name", ["mlperf", "claude", "mooncake"])
def test_a_published_trace_is_scaled_cut_and_timed_as_asked(name):
    sessions, scale = fitted(name, 1024, sessions=10, turns=3)
    steps = [step for each in at_rate(sessions, 2) for step in each.steps]
    assert len(sessions) == 10 and scale < 1 and max(len(each.steps) for each in sessions) == 3
    assert max(sum(words(each["content"]) for each in step.prompt.messages()) for step in steps) < 1024
    assert max(step.at_s for step in steps) == pytest.approx((len(steps) - 1) / 2, abs=0.6)
    assert all(each.lead_in.number + 1 == each.steps[0].number for each in sessions if each.lead_in)


@pytest.mark.parametrize(
    ("recorded", "made", "expected"),
    [
        ("cd /a && grep -n 'x | y' f 2>&1 | head", "/bin/grep z; head -3", 1),
        ("grep a | grep b | wc", "grep a", 1 / 3),
        ("python3.11 - <<'E'\nrm = 1; ls\nE\n# then\nA=1 git diff", "python x.py", 1 / 2),
        ("ls", "ls 'unclosed", 1),
        ("cd /a", "ls", None),
    ],
)
def test_the_score_counts_the_programs_that_commands_run(recorded, made, expected):
    assert score(shell(recorded), shell(made)) == expected


def test_an_array_of_json_is_not_taken_for_json_lines(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(ROWS))
    with pytest.raises(BenchmarkError, match="line 1: not an object"):
        read_conversations(path)
