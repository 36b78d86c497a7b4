"""The parsers that we wrote, on seeded texts made to trip them: a few pieces, repeated at length.

Each must answer, or refuse in its own way. A parser that backtracks would take hours here, so a limit of CPU time that
lies a hundred times above any sound one tells the two apart on any machine.
"""

import json
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from memplane.agents.authority import forms, guards
from memplane.agents.roles import reading
from memplane.cluster.config.file import ConfigError, validate
from memplane.cluster.http import json_body
from memplane.memory import passages
from memplane.memory.capsule import find_entities
from memplane.memory.sessions.conversation import Conversation, CurrentCapsules, Message
from memplane.memory.sessions.schema import EDITS, Directives
from memplane.memory.sessions.scopes import Scopes
from memplane.wire.errors import ApiError
from memplane.wire.frames import FrameReader, FrameTooLarge

CHARS = 100_000
CPU_LIMIT_S = 5


def scopes(text):
    reader = Scopes(everywhere=True)
    return [reader.feed(text[start : start + 7]) for start in range(0, len(text), 7)], reader.end()


def frames(text):
    reader, stream = FrameReader(), text.encode()
    return [list(reader.feed(stream[start : start + 7])) for start in range(0, len(stream), 7)]


PARSERS = {
    "passages": (passages.split, (), ["# x = 1  ", "# old", "#", "\n", "\n\n", " ", ". ", "\u3002", "a", "\u0301"]),
    "entities": (find_entities, (), ["Aa", "A", " ", "-", "1", "a"]),
    "paths": (lambda text: guards.path_problem(Path("/"), "/a", f"/{text}"[:4096]), (), ["/", " ", ".", "%2", "a"]),
    "hosts": (lambda text: guards.host_problem(["a"], f"http://{text}"), (), ["a", ".", ":", "/", "?", "@", " "]),
    "links": (guards.link_problem, (), ["a", ".", "1", " ", "href", "&#", "txt", "\\"]),
    "results' paths": (forms.steps_of, ValueError, ["$", ".a", "[*]", ".", "["]),
    "results": (lambda text: reading.parts_that_fit(text, 600), (), [" ", "a", "1", "\n"]),
    "scopes": (scopes, (), ["<think>", "</think>", "<scratch>", "<", "<thi", " ", "a"]),
    "frames": (frames, FrameTooLarge, ["\0", "\1", "\0\0\0", "a"]),
    "bodies": (lambda text: json_body.parse(text.encode()), ApiError, ["[", "]", "{", '"', "\\", "1", ",", "\\ud800"]),
    "variables": (lambda text: validate({"tools": text}, Path()), ConfigError, ["${", "A", ":-", "$", "}", " "]),
}


@contextmanager
def cpu_limit():
    def give_up(*_):
        raise AssertionError(f"It took more than {CPU_LIMIT_S} s of CPU.")

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=25)
@given(st.data())
def test_a_parser_answers_or_refuses_without_backtracking(name, data):
    parse, refusal, pieces = PARSERS[name]
    words = st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join)
    head, middle, tail = data.draw(st.tuples(words, words, words))
    with cpu_limit(), suppress(refusal):
        parse(head + middle * (CHARS // len(middle)) + tail)


def test_lines_that_look_like_headings_are_one_passage_with_what_follows():
    with cpu_limit():
        assert passages.split(text := "# x = 1  # old\n" * 60 + "x = 2")[0].text in text


OPS = st.sampled_from(["pin", "release", "scratch", "drop", "replace", "x"])
DIRECTIVES = st.fixed_dictionaries(
    {"op": OPS},
    optional={"messages": st.lists(st.integers(-1, 7) | st.just(1 << 30), max_size=3), "content": st.just("a")},
)


@given(st.lists(st.lists(DIRECTIVES, max_size=3), max_size=4))
def test_any_directives_are_refused_or_leave_each_message_in_one_slot(requests):
    conversation, memory = (
        Conversation("t", "m", messages=[Message({"role": "user", "content": "a"})] * 6),
        CurrentCapsules({}),
    )
    for request in requests:
        with cpu_limit(), suppress(ValidationError, ApiError):
            directives = TypeAdapter(Directives).validate_json(json.dumps(request))
            conversation.check(directives, 6, conversation.slots(memory))
            for each in (each for each in directives if each.op in EDITS):
                conversation.note(each.op, each.messages, content=each.content)
    assert [index for slot in conversation.slots(memory) for index in range(slot.first, slot.end)] == list(range(6))
