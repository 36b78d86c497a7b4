"""Stored responses in each database, with no model."""

import time

import pytest

from memplane.memory import erasure
from memplane.memory.access import Viewer
from memplane.memory.sessions.conversation import Conversation, Message
from memplane.memory.sessions.responses import NewResponse, ResponseStore
from memplane.memory.sessions.store import SessionStore
from memplane.wire.errors import ApiError

ACME = Viewer("acme")
ITEM = {"id": "msg_1", "type": "message", "content": [{"type": "output_text", "text": "Hi\0", "logprobs": None}]}


def test_a_response_is_found_by_its_tenant_until_its_chain_expires(notes):
    sessions, responses = SessionStore(notes.store.engine), ResponseStore(notes.store.engine)
    kept, empty = (sessions.create(Conversation("acme", "m", expires_at=time.time() + 60), None, "") for _ in range(2))
    stored = sessions.take(ACME, kept)
    stored.conversation.messages.append(Message({"role": "assistant", "content": "Hi"}, (), "model"))
    stored.response = NewResponse({"id": "resp_1", "output": [ITEM]}, 0, "digest")
    sessions.save(stored)

    assert responses.find(ACME, "resp_1").session_id == responses.find_by_history("acme", "digest").session_id == kept
    assert responses.referenced("acme", "", ["msg_1"])["msg_1"].item == ITEM
    assert not responses.referenced("globex", "", ["msg_1"]) and not responses.find_by_history("globex", "digest")

    for session_id in (kept, empty):
        responses.give_up_chain(session_id)
    assert erasure.expire_sessions(notes.store) and not erasure.expire_sessions(notes.store)
    assert responses.outputs(kept) == {0: [ITEM]}
    with pytest.raises(ApiError, match="no session"):
        sessions.read(ACME, empty)
