"""Sessions, directives and context edits on Messages and Responses, against the same on chat."""

import json

import pytest

GREEDY = {"model": "tiny", "temperature": 0}
LIMITS = {"/v1/chat/completions": "max_tokens", "/v1/messages": "max_tokens", "/v1/responses": "max_output_tokens"}
OTHERS = ["/v1/messages", "/v1/responses"]


def post(cluster, path, **body):
    reply = cluster.http.post(path, json=body)
    assert reply.is_success, reply.text
    if not body.get("stream"):
        return reply.json()
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]


def say(cluster, path, turn, limit=5, **fields):
    turn = {"input" if path == "/v1/responses" else "messages": turn, LIMITS[path]: limit}
    return post(cluster, path, **GREEDY | turn | fields)


def user(content):
    return {"role": "user", "content": content}


def prompt_tokens(cluster):
    return cluster.http.get("/v1/requests?limit=1").json()["data"][0]["prompt_tokens"]


@pytest.mark.parametrize("path", OTHERS)
def test_a_session_holds_the_same_turns_as_on_chat(cluster, path):
    note = post(cluster, "/v1/capsules", text="The door is green.")["id"]

    def talk(path):
        session = post(cluster, "/v1/sessions", model="tiny")["id"]
        say(cluster, path, [user("One")], memplane={"session": session, "capsules": [note]})
        say(cluster, path, [user("Two")], memplane={"session": session}, stream=True)
        drop = [{"op": "drop", "messages": [0, 2]}]
        last = say(cluster, path, [user("Three")], memplane={"session": session, "directives": drop})["memplane"]
        assert (last["message_index"], last["capsules"][0]["id"]) == (5, note)
        return cluster.http.get(f"/v1/sessions/{session}").json()["messages"], prompt_tokens(cluster)

    assert talk(path) == talk("/v1/chat/completions")


@pytest.mark.parametrize("stream", [False, True])
def test_a_session_hides_thoughts_in_every_event_of_a_response(cluster, stream):
    session = post(cluster, "/v1/sessions", model="tiny")["id"]
    forced = {"structured_outputs": {"choice": ["<think>secret</think>Yes <"]}, "stream": stream}
    reply = say(cluster, "/v1/responses", "Hi", 40, memplane={"session": session}, **forced)
    assert "secret" not in json.dumps(reply)
    assert cluster.http.get(f"/v1/sessions/{session}").json()["messages"][1]["content"] == "Yes <"
    if stream:
        assert "".join(event.get("delta", "") for event in reply) == "Yes <"
        assert [event["sequence_number"] for event in reply] == list(range(len(reply)))


def test_a_session_keeps_its_system_text_and_a_streamed_tool_call(cluster):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    session = {"session": post(cluster, "/v1/sessions", model="small", tools=tools)["id"]}
    fields = {"model": "small", "memplane": session, "system": "Be brief. " * 20, "stream": True}
    say(cluster, "/v1/messages", [user("Call f.")], 40, tool_choice={"type": "tool", "name": "f"}, **fields)
    first = prompt_tokens(cluster)
    (call,) = cluster.http.get(f"/v1/sessions/{session['session']}").json()["messages"][1]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"a": 1})
    result = [user([{"type": "tool_result", "tool_use_id": call["id"], "content": "Done"}])]
    counted = post(cluster, "/v1/messages/count_tokens", model="small", messages=result, memplane=session)
    say(cluster, "/v1/messages", result, 1, model="small", memplane=session)
    assert counted["input_tokens"] == prompt_tokens(cluster) > first


def tool_loop(results):
    messages = [user("Begin")]
    for turn, texts in enumerate(results):
        ids = [f"call_{turn}_{index}" for index in range(len(texts))]
        calls = [{"type": "tool_use", "id": each, "name": "read", "input": {}} for each in ids]
        answers = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in zip(ids, texts, strict=True)]
        messages += [{"role": "assistant", "content": calls}, user(answers)]
    return messages


def test_a_directive_counts_the_messages_as_they_were_sent(cluster):
    say(cluster, "/v1/messages", tool_loop([["one", "two"]]))
    shorter = prompt_tokens(cluster)
    drop = {"directives": [{"op": "drop", "messages": [3, 5]}]}
    reply = say(cluster, "/v1/messages", tool_loop([["one", "two"], ["three " * 9]]), memplane=drop)
    assert (prompt_tokens(cluster), reply["memplane"]["directives"][0]["messages"]) == (shorter, [3, 5])


def test_clearing_tool_uses_is_a_directive_that_waits_for_its_trigger(cluster):
    def clear(**settings):
        edit = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}} | settings
        messages = tool_loop([["red " * 50], ["green " * 50], ["blue"]])
        return say(cluster, "/v1/messages", messages, context_management={"edits": [edit]})

    soon = {"trigger": {"type": "input_tokens", "value": 100}}
    for settings in ({}, soon | {"exclude_tools": ["read"]}, soon | {"clear_at_least": {"value": 500}}):
        assert clear(**settings)["context_management"] == {"applied_edits": []}
    whole = prompt_tokens(cluster)
    reply = clear(**soon)
    (applied,) = reply["context_management"]["applied_edits"]
    assert (applied["cleared_tool_uses"], applied["cleared_input_tokens"]) == (2, whole - prompt_tokens(cluster))
    assert [entry["op"] for entry in reply["memplane"]["directives"]] == ["cut"]
    assert reply["content"] == say(cluster, "/v1/messages", tool_loop([["\n[cut]"], ["\n[cut]"], ["blue"]]))["content"]


def test_thinking_is_cleared_as_asked_and_an_edit_of_next_month_is_named(cluster):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "red green", "signature": ""}]}
    body = GREEDY | {"max_tokens": 1, "messages": [user("One"), thought, user("Two"), thought, user("Three")]}
    for keep, cleared in (("all", []), ({"type": "thinking_turns", "value": 1}, [(1, 2)])):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}, {"type": "newer"}]
        reply = cluster.http.post("/v1/messages", json=body | {"context_management": {"edits": edits}})
        applied = reply.json()["context_management"]["applied_edits"]
        assert [(each["cleared_thinking_turns"], each["cleared_input_tokens"]) for each in applied] == cleared
        assert reply.headers["x-memplane-ignored-fields"] == "context_management.newer"


def test_a_document_in_a_tool_result_reaches_the_prompt(cluster):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "red " * 30}}
    replies = [say(cluster, "/v1/messages", tool_loop([[content]])) for content in ([document], "red " * 30)]
    assert replies[0]["content"] == replies[1]["content"]
    records = cluster.http.get("/v1/requests?limit=2").json()["data"]
    assert records[0]["prompt_tokens"] == records[1]["prompt_tokens"]


def test_a_reply_ends_with_the_context_however_many_tokens_it_asks_for(cluster):
    reply = say(cluster, "/v1/messages", [user("red " * 2000)], 128_000)
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 2048 - prompt_tokens(cluster))


@pytest.mark.slow
def test_compacting_summarises_all_but_the_last_replies(cluster):
    turns = [
        [user(f"Fact {number}. " + "red " * 60), {"role": "assistant", "content": "Noted."}] for number in range(4)
    ]
    messages = [*(message for turn in turns for message in turn), user("So?")]
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 100}}
    reply = say(cluster, "/v1/messages", messages, context_management={"edits": [edit]})
    (entry,) = reply["memplane"]["directives"]
    assert (entry["op"], entry["messages"]) == ("summarize", [0, 4]) and entry["dropped"] > 120
    num_read = sum(count for name, count in reply["usage"].items() if name.endswith("input_tokens"))
    assert num_read == entry["kept"] + entry["recomputed"]
