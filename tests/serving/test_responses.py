"""The state of the Responses API, with the official client and a random model."""

import uuid

import openai
import pytest
import sqlalchemy as sql
from waiting import until

from memplane.storage.database import open_database
from memplane.storage.session_tables import messages, sessions

TINY = {"model": "tiny", "temperature": 0, "max_output_tokens": 4}


def question():
    return {"role": "user", "content": f"{uuid.uuid4()} " + "red green " * 60}


def said(response):
    return {"role": "assistant", "content": response.output_text}


def texts(page):
    return [item.content[0].text for item in page]


@pytest.fixture
def database(cluster):
    engine = open_database(cluster.config.database_target)
    yield engine
    engine.dispose()


def copies(database, text):
    with database.connect() as db:
        return sum(text in str(body) for body in db.scalars(sql.select(messages.c.body)))


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_to_continue_gives_the_prompt_of_the_whole_history_and_stores_it_once(gpt, database, stream):
    def ask(**fields):
        reply = gpt.responses.create(instructions="Be brief.", stream=stream, **TINY, **fields)
        return list(reply)[-1].response if stream else reply

    second = {"role": "user", "content": "And then?"}
    for continuing in (
        lambda first, reply: {"previous_response_id": reply.id, "input": [second]},
        lambda first, reply: {"input": [first, {"type": "item_reference", "id": reply.output[0].id}, second]},
        lambda first, reply: {"input": [first, said(reply), second]},
    ):
        first = question()
        reply = ask(input=[first])
        continued = ask(**continuing(first, reply))
        whole = ask(input=[first, said(reply), second], store=False)
        assert (continued.usage.input_tokens, continued.output_text) == (whole.usage.input_tokens, whole.output_text)
        assert continued.usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens - 32
        assert (continued.store, whole.store) == (True, False)
        assert copies(database, first["content"]) == 1


def test_a_response_is_read_branched_and_deleted_by_its_tenant_alone(cluster, gpt, database):
    first = question()
    root = gpt.responses.create(input=[first], instructions="Not carried over.", **TINY)
    left, right = (gpt.responses.create(input=word, previous_response_id=root.id, **TINY) for word in ("Left", "Right"))
    unkept = gpt.responses.create(input="Right", previous_response_id=root.id, store=False, **TINY)
    assert unkept.usage.input_tokens == right.usage.input_tokens
    assert gpt.responses.retrieve(left.id).output == left.output and left.previous_response_id == root.id
    inputs = gpt.responses.input_items.list(right.id, order="asc", limit=2)
    assert texts(inputs) == [first["content"], root.output_text, "Right"]

    other = {"x-api-key": "globex-admin"}
    assert cluster.http.get(f"/v1/responses/{root.id}", headers=other).status_code == 404
    assert cluster.http.delete(f"/v1/responses/{root.id}", headers=other).status_code == 404
    for fields in ({"input": "Hi", "previous_response_id": root.id}, {"input": [{"id": root.output[0].id}]}):
        assert cluster.http.post("/v1/responses", json=TINY | fields, headers=other).status_code == 404

    with pytest.raises(openai.BadRequestError):
        gpt.responses.create(input="word " * 3000, previous_response_id=root.id, **TINY)
    for response in (left, right, root):
        gpt.responses.delete(response.id)
    for response in (left, right, root, unkept):
        with pytest.raises(openai.NotFoundError):
            gpt.responses.retrieve(response.id)
    until(lambda: copies(database, first["content"]) == 0)


def test_a_chain_expires_and_is_not_listed_as_a_session(cluster, gpt, database):
    first, listed = question(), cluster.http.get("/v1/sessions").json()
    response = gpt.responses.create(input=[first], **TINY)
    assert cluster.http.get("/v1/sessions").json() == listed
    with database.begin() as db:
        db.execute(sessions.update().where(sessions.c.expires_at.is_not(None)).values(expires_at=1))
    assert cluster.http.get(f"/v1/responses/{response.id}").status_code == 404
    until(lambda: copies(database, first["content"]) == 0)


def test_corrections_and_erasures_reach_a_response_and_its_copies(cluster, gpt):
    subject = str(uuid.uuid4())
    own = {"extra_query": {"subject": subject}}
    note = cluster.http.post("/v1/capsules", json={"text": "The code is 7.", "subject": subject}).json()["id"]
    source = gpt.responses.create(input="Hi", extra_body={"memplane": {"capsules": [note], "subject": subject}}, **TINY)
    reference = [{"role": "user", "content": "Other"}, {"id": source.output[0].id}, {"role": "user", "content": "So?"}]
    with pytest.raises(openai.NotFoundError):
        gpt.responses.create(input=reference, **TINY)
    copy = gpt.responses.create(input=reference, extra_body={"subject": subject}, **TINY)

    def both():
        listed = gpt.responses.input_items.list(copy.id, order="asc", **own)
        return [gpt.responses.retrieve(source.id, **own).output_text, texts(listed)[1]]

    assert both() == [source.output_text] * 2
    cluster.http.post(f"/v1/capsules/{note}/correct", json={"text": "It is 8.", "subject": subject}).raise_for_status()
    assert all("corrected" in text for text in both())
    cluster.http.post("/v1/erasures", json={"ids": [note]}).raise_for_status()
    assert all("erased" in text for text in both())
    cluster.http.post("/v1/erasures", json={"subject": subject}).raise_for_status()
    assert cluster.http.get(f"/v1/responses/{copy.id}", params={"subject": subject}).status_code == 404


def test_a_conversation_gathers_items_and_loses_those_that_are_deleted(cluster, gpt, database):
    first = question()
    conversation = gpt.conversations.create(items=[first], metadata={"topic": "a"})
    response = gpt.responses.create(conversation=conversation.id, input="Go on.", **TINY)
    call = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c1", "output": "done"}
    added = gpt.conversations.items.create(conversation.id, items=[call, result]).data
    items = list(gpt.conversations.items.list(conversation.id, order="asc", limit=2))
    assert [item.id for item in items[2:]] == [response.output[0].id, *(item.id for item in added)]
    assert (response.conversation.id, added[1].output) == (conversation.id, "done")
    assert gpt.conversations.update(conversation.id, metadata={"topic": "b"}).metadata == {"topic": "b"}

    gpt.responses.delete(response.id)
    assert gpt.conversations.items.retrieve(items[2].id, conversation_id=conversation.id) == items[2]
    gpt.conversations.items.delete(items[0].id, conversation_id=conversation.id)
    assert copies(database, first["content"]) == 0
    later = gpt.responses.create(conversation=conversation.id, input="Again.", **TINY)
    assert later.usage.input_tokens < response.usage.input_tokens
    assert gpt.conversations.delete(conversation.id).deleted
    assert cluster.http.get(f"/v1/responses/{later.id}").status_code == 404


def test_what_cannot_be_kept_is_served_unless_it_asks_to_be_stored(gpt):
    for fields in ({"truncation": "auto"}, {"enable_response_messages": True}):
        assert gpt.responses.create(input="Hi", extra_body=fields, **TINY).store is False
    with pytest.raises(openai.BadRequestError, match="truncation"):
        gpt.responses.create(input="Hi", truncation="auto", store=True, **TINY)


@pytest.mark.parametrize(
    ("item", "where"),
    [
        ({"type": "function_call", "name": "f", "arguments": "{}"}, "input.1.call_id"),
        ({"role": "user", "content": [{"type": "hologram"}]}, "input.1.content.0"),
    ],
)
def test_a_bad_item_is_named(gpt, item, where):
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.responses.create(input=[question(), item], **TINY)
    assert caught.value.param == where
