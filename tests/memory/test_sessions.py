"""Sessions in SQL."""

import time
from dataclasses import replace

import pytest
from notes import CURATOR, files_with

from memplane.memory import erasure
from memplane.memory.access import Viewer
from memplane.memory.capsule import ErasureRequest
from memplane.memory.purge_log import PurgeLog
from memplane.memory.sessions import store as session_store
from memplane.memory.sessions import transcripts
from memplane.memory.sessions.conversation import Conversation, Message, opening
from memplane.memory.sessions.redaction import ERASED
from memplane.memory.sessions.store import SessionStore
from memplane.wire.errors import ApiError

TENANT = CURATOR.tenant
ALL = Viewer(TENANT)


@pytest.fixture
def sessions(notes):
    return SessionStore(notes.store.engine)


def start(sessions, key=None, **fields):
    return sessions.create(
        Conversation(TENANT, "small", messages=[Message({"role": "user", "content": "Hi\0"})], **fields), key, "digest"
    )


def fork(sessions, session_id):
    parent = sessions.read(ALL, session_id)
    return sessions.create(replace(parent.conversation, tag="other"), None, "", parent.row)


def reply(sessions, session_id):
    conversation = (stored := sessions.take(ALL, session_id)).conversation
    conversation.note_reads(opening(conversation, sessions.recollect(conversation)), len(conversation.messages))
    conversation.messages.append(Message({"role": "assistant", "content": "Hello"}, (), "model"))
    sessions.save(stored)


def alive(sessions):
    return {head.id for head in sessions.page(ALL, None, 100).data}


def test_one_turn_at_a_time_and_a_turn_whose_hold_has_lapsed_changes_nothing(sessions, monkeypatch):
    session_id = start(sessions, "key")
    assert start(sessions, "key") == session_id
    held = sessions.take(ALL, session_id)
    with pytest.raises(ApiError, match="another turn"):
        reply(sessions, session_id)
    monkeypatch.setattr(session_store, "HOLD_S", -1)
    sessions.keep_holding(held)
    reply(sessions, session_id)
    held.conversation.messages.append(Message({"role": "user", "content": "late"}))
    with pytest.raises(ApiError, match="not kept"):
        sessions.save(held)
    assert [each.body["content"] for each in sessions.read(ALL, session_id).conversation.messages] == [
        "Hi\0",
        "Hello",
    ]
    for tenant, subject in (("globex", None), (TENANT, "bob")):
        with pytest.raises(ApiError, match="no session"):
            sessions.take(Viewer(tenant, subject), session_id)


def test_a_correction_reaches_the_replies_of_a_session_and_its_fork_and_so_does_an_erasure(notes, sessions):
    fact, other = notes.add("The code is 1."), start(sessions)
    reply(sessions, session_id := start(sessions, capsules={fact: 1}))
    child = fork(sessions, session_id)
    assert set(notes.correct(fact, "The code is 2.").stale) == {session_id, child}
    reply(sessions, child)
    conversation = sessions.read(ALL, child).conversation
    assert [each.status for each in conversation.shown(sessions.recollect(conversation))] == [
        "active",
        "stale",
        "active",
    ]
    held = sessions.take(ALL, session_id)
    plan = erasure.erase(notes.store, CURATOR, ErasureRequest(ids=[fact], dry_run=True))
    assert notes.statuses(fact) == ["valid"] and sessions.read(ALL, child).conversation == conversation

    done = erasure.erase(notes.store, CURATOR, ErasureRequest(ids=[fact]))

    assert (done.erased, done.redacted) == (plan.erased, plan.redacted) == ([fact], sorted([session_id, child]))
    assert alive(sessions) == {other, session_id, child}
    notes.add("Bob's, under the same id.", id=fact, subject="bob")
    conversation = sessions.read(ALL, child).conversation
    shown = conversation.shown(memory := sessions.recollect(conversation))
    assert [(each.status, each.content) for each in shown] == [("active", "Hi\0"), *[("erased", ERASED)] * 2]
    assert not memory.entries
    with pytest.raises(ApiError, match="not kept"):
        sessions.save(held)


def test_a_transcript_goes_with_the_last_session_that_has_it_and_their_kv_is_logged(notes, sessions):
    stored = sessions.read(ALL, session_id := start(sessions))
    transcript, _, _ = transcripts.write(notes.store, stored.conversation, "user: Hi", [])
    assert sessions.note_branches(stored, [branch := [b"a" * 16, b"b" * 16]])
    grandchild = fork(sessions, child := fork(sessions, session_id))

    assert erasure.erase_session(notes.store, TENANT, session_id).erased == [session_id]
    assert not sessions.note_branches(stored, [[b"c" * 16]])
    sessions.purge_if_erased(stored)
    assert [(purge.branches, tags) for purge, tags in PurgeLog(notes.store.engine).page(0)] == [
        ([branch], [stored.row.tag])
    ] * 2
    assert set(erasure.erase(notes.store, CURATOR, ErasureRequest(ids=[child])).erased) == {
        transcript.id,
        child,
        grandchild,
    }


def test_a_transcript_with_no_session_is_erased_once_it_is_out_of_use(notes, sessions, monkeypatch, tmp_path):
    def write(conversation):
        return transcripts.write(notes.store, conversation, "user: zanzibar", [])[0].id

    now_s, request = time.time(), Conversation(TENANT, "small", "ann")
    first = write(request)
    monkeypatch.setattr(time, "time", lambda: now_s + 3599)
    assert not erasure.erase_due(notes.store) and write(request) == first
    monkeypatch.setattr(time, "time", lambda: now_s + 7198)
    assert not erasure.erase_due(notes.store)
    monkeypatch.setattr(time, "time", lambda: now_s + 3 * 3600)
    assert erasure.erase_due(notes.store)
    erasure.compact(notes.store.engine)
    assert files_with(tmp_path, "zanzibar") == []
    owned = write(sessions.read(ALL, start(sessions, subject="ann")).conversation)
    monkeypatch.setattr(time, "time", lambda: now_s + 1e6)
    assert not erasure.erase_due(notes.store) and notes.statuses(owned) == ["valid"]


def test_a_session_that_is_created_for_a_turn_is_held_until_that_is_saved(sessions):
    stored = sessions.create_and_take(Conversation(TENANT, "small"))
    with pytest.raises(ApiError, match="another turn"):
        sessions.take(ALL, stored.row.id)
    stored.conversation.messages.append(Message({"role": "user", "content": "Hi"}))
    sessions.save(stored)
    assert sessions.take(ALL, stored.row.id).conversation.messages[0].body["content"] == "Hi"
