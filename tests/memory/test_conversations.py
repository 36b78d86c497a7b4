"""Scopes, alignment, edits and policies, with no model and no database."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.memory.capsule import Ref
from memplane.memory.prompt import Entry
from memplane.memory.sessions import policies
from memplane.memory.sessions.alignment import Aligner
from memplane.memory.sessions.cached_prompt import CachedPrompt, Run
from memplane.memory.sessions.conversation import WITHDRAWN, Conversation, CurrentCapsules, Message, Read
from memplane.memory.sessions.schema import CutToolOutput, Directive, Summarize
from memplane.memory.sessions.scopes import Scopes, find_openers
from memplane.wire.errors import ApiError

NO_MEMORY = CurrentCapsules({})


def shown(text, cuts=(), prompt_end="", everywhere=True):
    scopes, edges = Scopes(prompt_end, everywhere=everywhere), [0, *sorted(cuts), len(text)]
    return "".join(scopes.feed(text[start:end]) for start, end in pairwise(edges)) + scopes.end()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a</think>\n\nYes.", "Yes."),
        ("One <scratch>b</scratch>two <final>three</final>", "One two three"),
        ("Well<think>never closed", "Well"),
        ("<final>never closed", "never closed"),
        ("<think>a<think>b</think>c</scratch><final>d</final></think>e", "e"),
        ("a < b <thing> </think> c <", "a < b <thing>  c <"),
        ("Cut short <scra", "Cut short "),
    ],
)
def test_scopes_are_hidden_wherever_the_stream_is_cut(text, expected):
    assert {shown(text, cuts) for cuts in [(), range(len(text)), *([at] for at in range(len(text)))]} == {expected}


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<scratch>", "</scratch>", "<final>", "<", "th", ">", " ", "x"])),
    st.booleans(),
    st.data(),
)
def test_how_a_reply_is_cut_never_changes_what_is_shown(pieces, everywhere, data):
    text = "".join(pieces)
    whole = shown(text, everywhere=everywhere)
    assert shown(text, data.draw(st.lists(st.integers(0, len(text)))), everywhere=everywhere) == whole
    assert everywhere or text.lstrip().startswith("<think>") or whole == text


def test_by_default_only_the_thoughts_that_open_a_reply_are_hidden():
    answer = "Write <think>, <scratch>a</scratch> or <final> and </think> <scra"
    assert shown(f"<think>They ask about <think>.</think>\n{answer}", everywhere=False) == answer
    assert shown(f"hm</think>{answer}", prompt_end="<think>", everywhere=False) == answer


def test_a_template_may_open_the_scope():
    assert shown("hm</think>Yes", prompt_end="assistant\n<think>\n") == "Yes"
    assert shown("Yes", prompt_end="<think>\n\n</think>\n\n") == "Yes"


def test_every_way_to_spell_an_opening_tag_has_an_opener():
    vocabulary = ["<think>", " <", "think", "<scr", "<tool_call>", " b", "s", "x<scratch>y", "think>\n"]
    assert find_openers(vocabulary) == ([0, 3, 7], [1], [2, 6, 8])


def tokens_of(*messages):
    return [token for message in messages for token in (0, *message)]


ALIGNER = Aligner({0}, lambda tokens: "".join("ab" if token == 1000 else chr(token) for token in tokens))


def test_the_same_words_keep_their_old_tokens():
    old, spelt = tokens_of(b"hello", [*b"a cr", 1000, *b"!"]), tokens_of(b"hello", b"a crab!", b"more words")
    assert ALIGNER.align(old, spelt) == (old + tokens_of(b"more words"), len(old), [])


@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(0, 20), st.sampled_from(["drop", "replace", "add"]), st.integers(5, 40)), max_size=3
        ),
        max_size=8,
    )
)
def test_through_any_splices_each_token_is_read_from_where_it_was_first_computed(history):
    messages = [[number] * 30 for number in range(1, 7)]
    cached, stashes = CachedPrompt(tokens=tokens_of(*messages)), {}
    original = cached.tokens
    for step, edits in enumerate(history):
        for place, op, length in edits:
            at = place % len(messages)
            messages[at : at + (op != "add")] = (
                [] if op == "drop" and len(messages) > 1 else [[100 + step + place] * length]
            )
        alignment = ALIGNER.align(cached.tokens, tokens_of(*messages), finds_moves=True)
        assert alignment.tokens == tokens_of(*messages)
        runs = cached.carry_over(alignment)
        for first, end in zip(
            [0, *(run.end for run in runs)], [*(run.position for run in runs), len(alignment.tokens)], strict=True
        ):
            assert first <= end
            stashes[name := f"{step}/{first}"] = [(alignment.tokens[at], at) for at in range(first, end)]
            runs += [Run(first, end - first, name, 0, first)] * (first < end)
        for run in runs:
            source = stashes[run.stash] if run.stash else [(token, at) for at, token in enumerate(original)]
            wanted = zip(alignment.tokens[run.position : run.end], range(run.computed_at, 10**6), strict=False)
            assert source[run.stored_at : run.stored_at + run.length] == list(wanted)
        cached = CachedPrompt(tokens=alignment.tokens, lineage="spliced", runs=sorted(runs))


def chat(*roles):
    origin = {"assistant": "model"}
    messages = [
        Message({"role": role, "content": f"{index}" * 300}, (), origin.get(role, "caller"))
        for index, role in enumerate(roles)
    ]
    return Conversation("acme", "small", messages=messages)


def statuses(conversation, memory=NO_MEMORY):
    return [message.status for message in conversation.shown(memory)]


def test_edits_keep_every_index_and_a_rollback_undoes_the_later_ones():
    conversation = chat("user", "assistant", "user")
    conversation.note("drop", (0, 1))
    conversation.messages += chat("assistant", "user").messages
    conversation.note("replace", (1, 4), content="short")
    assert statuses(conversation) == ["dropped", "replaced", "replaced", "replaced", "active"]
    assert [slot.body["content"][:5] for slot in conversation.slots(NO_MEMORY) if slot.body] == ["short", "11111"]
    conversation.roll_back(3)
    assert statuses(conversation) == ["dropped", "active", "active"]


@pytest.mark.parametrize(
    ("directives", "cause"),
    [
        ([("drop", 2, 4), ("pin", 3, 5)], "overlap"),
        ([("drop", 4, 6)], "passes the end"),
        ([("drop", 1, 3)], "replaced together"),
        ([("scratch", 2, 4)], "kept already"),
        ([("scratch", 3, 4), ("pin", 4, 5)], "is scratch"),
    ],
)
def test_bad_ranges_are_refused(directives, cause):
    (conversation := chat(*["user"] * 5)).note("replace", (0, 2), content="x")
    with pytest.raises(ApiError, match=cause):
        conversation.check(
            [Directive(op=op, messages=span) for op, *span in directives], 3, conversation.slots(NO_MEMORY)
        )


def test_a_correction_withdraws_the_replies_that_read_it_and_a_stale_summary_gives_way_to_its_messages():
    conversation, fact = chat("user", "assistant", "user", "assistant", "user", "assistant"), Ref(id="fact", version=1)
    conversation.reads[fact] = Read(3, 4)
    conversation.note("summarize", (2, 5), capsules=["sum"])
    valid = CurrentCapsules({"sum": [Entry(Ref(id="sum", version=1), "tag", "summary", "untrusted", "In short.")]})
    assert conversation.shown(valid)[2].content == "In short."
    stale = CurrentCapsules({}, None, {fact})
    assert statuses(conversation, stale) == ["active"] * 3 + ["stale", "active", "active"]
    assert conversation.shown(stale)[3].content == WITHDRAWN
    conversation.note("drop", (2, 3))
    assert statuses(conversation, valid) == ["active", "active", "dropped", "active", "active", "active"]


def test_capsules_outlast_their_message_and_a_fork_has_nothing_of_what_came_later():
    conversation = chat("user", "assistant", "user")
    entry = Entry(Ref(id="b", version=1), "tag", "note", "trusted", "B")
    conversation.capsules, memory = {"a": 1}, CurrentCapsules({"b": [entry]})
    conversation.messages[2] = conversation.messages[2]._replace(capsules=["b"])
    conversation.note_reads([entry])
    conversation.note("replace", (2, 3), content="secret")
    assert conversation.slots(memory)[2].entries == [entry]
    conversation.note("drop", (2, 3))
    assert conversation.slots(memory)[1].entries == [entry]
    child = conversation.fork(2)
    assert "secret" not in repr(child)
    assert (child.capsule_ids(), child.reads, conversation.fork(0).capsule_ids()) == ({"a"}, {}, set())
    assert statuses(conversation) == ["active", "active", "dropped"]


def test_repeated_messages_are_moved_too():
    old = [b"first message", *[b"same call", b"long result"] * 3000]
    new = [b"first message", *[b"same call", b"cut result"] * 3000, b"new turn"]
    assert len(ALIGNER.align(tokens_of(*old), tokens_of(*new), finds_moves=True).moved) == 2999


def test_policies_spare_pinned_recent_and_instructing_messages_and_never_part_a_call_from_its_result():
    conversation = chat("system", "user", *["assistant", "tool"] * 5)
    conversation.note("pin", (5, 6), expires_at=1e12)
    conversation.note("pin", (3, 4), expires_at=1)
    slots, pins = conversation.slots(NO_MEMORY), conversation.pins()
    assert policies.tool_output_to_cut(CutToolOutput(), slots, pins) == [3, 7]
    assert policies.ranges_to_summarize(Summarize(keep_turns=1), slots, pins, 11) == [(1, 4), (6, 10)]
    assert policies.ranges_to_summarize(Summarize(keep_turns=0), slots, pins, 11) == [(1, 4), (6, 10)]
    conversation.note("release", (0, 12))
    assert policies.tool_output_to_cut(CutToolOutput(), slots, conversation.pins()) == [3, 5, 7]
