"""What the console and the command line read, through the Python client."""

import pytest
from live_cluster import new_tokens

from memplane.cluster.client import Client, MemplaneError
from memplane.cluster.http.app import describe_api

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture
def app(cluster):
    with Client(cluster.url, "acme-app") as client:
        yield client


@pytest.fixture
def admin(cluster):
    with Client(cluster.url, "acme-admin") as client:
        yield client


def new_text(num_words):
    return " ".join(map(str, new_tokens(num_words)))


def complete(cluster, prompt, subject, **fields):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 1, "subject": subject} | fields
    return cluster.http.post("/v1/completions", json=body).headers["x-request-id"]


def test_any_key_learns_whose_it_is_and_only_the_consoles_files_need_none(cluster):
    with Client(cluster.url, "acme-reviewer") as client:
        who = client.whoami()
    assert (who.tenant, who.key_name, who.roles, who.keyless) == ("acme", "reviewer", ["approve"], False)
    assert who.started_at == cluster.ingress.sync.started_s
    paths = ("/v1/whoami", "/console/", "/console/%2e%2e/v1/whoami", "/consoles")
    assert [cluster.http.get(path, headers={"x-api-key": ""}).status_code for path in paths] == [401, 200, 404, 401]


def test_requests_are_filtered_ordered_and_paged(cluster, app, monkeypatch):
    monkeypatch.setattr("memplane.cluster.client._PAGE_SIZE", 2)
    served = [complete(cluster, new_text(8), "lister") for _ in range(3)]
    uncached = complete(cluster, new_text(8), "lister", model="windowed", memplane={"cache": "off"})
    refused = complete(cluster, new_text(1000), "lister")

    def ids(**filters):
        return [each.id for each in app.requests.list(subject="lister", **filters)]

    assert ids() == [refused, uncached, *served[::-1]]
    assert ids(status="failed") == [refused]
    assert ids(model="windowed") == ids(miss="cache_off") == [uncached]
    assert ids(status="succeeded", model="tiny", after=served[2], limit=1) == [served[1]]
    times = [each.total_ms for each in app.requests.list(subject="lister", order="slowest")]
    assert len(times) == 5 and times == pytest.approx(sorted(times, reverse=True), abs=0.5)
    assert refused not in [each.id for each in app.requests.list(status="failed")]
    with pytest.raises(MemplaneError, match="miss"):
        ids(miss="unlucky")


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"messages": [{"role": "user", "content": "zanzibar " * 3000}]}, 400, "maximum context length is 2048"),
        ({"messages": [{"role": "user", "content": {"zanzibar": 1}}]}, 400, "validation error"),
        ({"messages": "zanzibar"}, 400, "body.messages: Input should be a valid list"),
        ({"temperature": -1}, 400, "temperature"),
        ({"guided_json": {"type": "object"}}, 400, "`guided_json` is refused"),
        ({"memplane": {"capsules": ["zanzibar"]}}, 404, "There is no capsule"),
        ({"memplane": {"session": "ses_0"}}, 404, "There is no session"),
    ],
    ids=range(7),
)
def test_a_refused_request_has_a_record_with_its_reason_and_none_of_its_text(cluster, app, change, status, words):
    reply = cluster.http.post("/v1/chat/completions", json=CHAT | change)
    record = app.requests.get(reply.headers["x-request-id"])
    assert (record.status, record.http_status, reply.status_code, record.replica) == ("failed", status, status, None)
    assert record.error and words in record.error and "zanzibar" not in record.model_dump_json()


def test_a_curators_refused_turn_tells_other_keys_nothing_of_the_subjects_session(cluster, app, admin):
    session = app.sessions.create(model="tiny", subject="shy").id
    turn = CHAT | {"memplane": {"session": session}}
    replies = [
        cluster.http.post("/v1/chat/completions", json=turn | {"background": True}),  # Before the session is opened.
        cluster.http.post("/v1/chat/completions", json=turn | {"messages": "Hello"}),
        cluster.http.post("/v1/responses", json={"model": "tiny", "conversation": session, "input": 7}),
    ]
    assert [reply.status_code for reply in replies] == [400] * 3
    records = [admin.requests.get(reply.headers["x-request-id"]) for reply in replies]
    assert [(each.subject, each.session) for each in records] == [(None, None), ("shy", session), ("shy", None)]
    assert list(app.requests.list(session=session)) == []


def test_a_record_says_where_its_prompt_left_an_earlier_one_and_names_no_other_subjects(cluster, admin):
    head = new_text(10)
    body = new_text(60)
    first, second, third = (
        complete(cluster, f"{head} {date} {body}", subject) for date, subject in ((7, "ann"), (8, "ann"), (9, "bob"))
    )
    record = admin.requests.get(second)
    assert (record.miss.cause, record.diverged_from) == ("diverged", first)
    assert 0 < record.miss.at_token <= record.miss.diverged_at_token < record.prompt_tokens / 4
    assert f"at token {record.miss.diverged_at_token}," in record.miss_reason
    assert (admin.requests.get(third).miss.cause, admin.requests.get(third).diverged_from) == ("diverged", None)


def test_a_session_is_found_by_its_model_by_its_requests_and_in_a_capsules_graph(app, admin):
    own = {"subject": "reader"}
    policy = admin.capsules.add("Refunds take nine days.")
    note = app.capsules.add("So tell her nine.", depends_on=[policy.id], **own)
    session = app.sessions.create(model="tiny", **own)
    app.sessions.create(model="small", **own)
    app.sessions.send(session.id, "When?", max_tokens=2, memplane={"capsules": [note.id]}, **own)
    assert [each.id for each in app.sessions.list(model="tiny", **own)] == [session.id]
    assert {each.session for each in app.requests.list(session=session.id, **own)} == {session.id}

    graph = admin.capsules.graph(policy.id)
    assert [node.id for node in (*graph.capsules, *graph.sessions) if node.affected] == [note.id, session.id]
    assert admin.capsules.correct(policy.id, "Refunds take five days.").stale == [note.id, session.id]
    assert next(admin.capsules.list(all_subjects=True, status="stale", kind=["note", "summary"])).id == note.id
    admin.capsules.erase([policy.id])


def test_the_schema_needs_no_cluster_and_describes_each_route_and_field(cluster):
    schema = describe_api()
    served = cluster.http.get("/openapi.json").json()
    assert schema["paths"].keys() == served["paths"].keys()
    tags = {tag["name"] for tag in schema["tags"]}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            assert operation["description"] == served["paths"][path][method]["description"]
            assert len(operation["tags"]) == 1 and operation["tags"][0] in tags, path
            assert all(each.get("description") for each in operation.get("parameters", [])), path
