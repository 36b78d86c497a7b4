"""The routes on the helpdesk example and its real MCP server. The model is scripted, and Ray is left out."""

import copy
import json
import pickle
import shutil
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.testclient import TestClient
from scripted_model import ScriptedModel, note_script

from memplane.actors.worker import WorkflowWorker
from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger.action_list import ActionList
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.standalone import standalone
from memplane.agents.validation import violation
from memplane.cluster.http.action_routes import action_routes
from memplane.cluster.http.auth import Caller
from memplane.cluster.http.errors import error_response
from memplane.cluster.http.workflow_routes import workflow_routes
from memplane.storage.database import connect
from memplane.wire.errors import ApiError

URL = "/v1/workflows"
NOTE = {"template": "file-note", "task": "File a note.", "parameters": {"ticket": "T-1001"}}


class LocalHandle:
    """Calls the worker as an actor handle would, pickling included."""

    worker = None

    def __getattr__(self, name):
        async def remote(*args):
            return pickle.loads(pickle.dumps(await getattr(self.worker, name)(*pickle.loads(pickle.dumps(args)))))

        return SimpleNamespace(remote=remote)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    example = Path(__file__).parents[2] / "examples" / "helpdesk"
    return shutil.copytree(example, tmp_path_factory.mktemp("routes") / "helpdesk")


@pytest.fixture(scope="module")
def client(folder):
    document = yaml.safe_load((folder / "memplane.yaml").read_text())
    reviewed = copy.deepcopy(document["templates"]["file-note"])
    reviewed["allow"][1] |= {"approval": True, "max_calls": 2}
    document["templates"]["reviewed"] = reviewed
    (folder / "policy.cedar").write_text((folder / "policy.cedar").read_text().replace(' == Template::"file-note"', ""))
    config = WorkflowsConfig.model_validate(document, context={"folder": folder})
    handle = LocalHandle()

    @asynccontextmanager
    async def lifespan(app):
        async with standalone(config, ScriptedModel(*note_script())) as service:
            handle.worker = WorkflowWorker(service)
            yield

    app = FastAPI(lifespan=lifespan)
    database = connect(config.database_target)
    app.include_router(workflow_routes(handle, LedgerReader(database)))
    app.include_router(action_routes(ActionList(database)))
    app.add_exception_handler(ApiError, lambda request, error: error_response(error, URL))
    app.add_exception_handler(
        RequestValidationError, lambda _, error: error_response(ApiError(400, str(error.errors())), URL)
    )

    @app.middleware("http")
    async def identify(request, call_next):
        headers = request.headers
        roles = frozenset({headers.get("role", "use")})
        request.state.caller = Caller(headers.get("tenant", "acme"), headers.get("key", "app"), roles)
        return await call_next(request)

    with TestClient(app) as client:
        yield client


def follow(client, workflow_id, **headers):
    blocks = client.get(f"{URL}/{workflow_id}/events", headers=headers).text.split("\n\n")
    events = [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks if block.startswith("id")]
    return [(event["event"], json.loads(event["data"])) for event in events]


def write(ticket, text):
    return {"tool": "notes.write_note", "arguments": {"ticket": ticket, "text": text}}


def test_the_example_files_a_note_and_its_events_tell_the_story(client, folder):
    reply = client.post(URL, json=NOTE | {"subject": "ann"})
    approver = {"role": "approve"}
    assert (reply.status_code, reply.json()["status"]) == (202, "queued")
    events = follow(client, reply.json()["id"], **approver)
    assert [data["status"] for kind, data in events if kind == "status"] == ["queued", "running", "succeeded"]
    workflow = client.get(f"{URL}/{reply.json()['id']}?subject=ann").json()
    assert (workflow["result"], workflow["subject"]) == ("Filed.", "ann")
    assert [data for kind, data in events if kind == "step"] == workflow["steps"]
    assert [data for kind, data in events if kind == "action" and data["status"] != "pending"] == workflow["actions"]
    assert (folder / "notes/T-1001.txt").read_text() == "The printer jams.\n"
    assert follow(client, workflow["id"], **{"Last-Event-ID": "3"}, **approver) == events[3:]


def test_the_templates_are_listed_with_what_each_takes_and_can_do(client):
    plain, reviewed = client.get("/v1/templates").json()["data"]
    assert (plain["name"], plain["description"]) == ("file-note", "Read one ticket and file one note on it.")
    assert violation(plain["parameters"], NOTE["parameters"]) is None and violation(plain["parameters"], {})
    assert reviewed["tools"] == [
        {"name": "notes.read_ticket", "read_only": True, "max_calls": 1, "approval": "never"},
        {"name": "notes.write_note", "read_only": False, "max_calls": 2, "approval": "always"},
    ]
    assert client.get("/v1/templates", headers={"role": "approve"}).status_code == 403


def test_the_example_denies_another_ticket_a_deletion_and_a_link(client, folder):
    delete = {"tool": "notes.delete_ticket", "arguments": {"ticket": "T-1001"}}
    actions = [write("T-1002", "Hello"), delete, write("T-1001", "See https://example.com")]
    workflow_id = client.post(URL, json=NOTE | {"actions": actions}).json()["id"]
    follow(client, workflow_id)
    settled = client.get(f"{URL}/{workflow_id}").json()["actions"]
    for action, reason in zip(settled, ["outside the scope", "does not allow", "no-links-in-notes"], strict=True):
        assert action["status"] == "denied" and reason in action["reason"]
    assert (folder / "tickets/T-1001.txt").exists()


def test_an_open_workflow_takes_each_action_once_until_it_is_closed(client, folder):
    url = f"{URL}/" + client.post(URL, json=NOTE | {"parameters": {"ticket": "T-1002"}, "open": True}).json()["id"]
    call, key = write("T-1002", "Once"), {"Idempotency-Key": "a"}
    first = client.post(f"{url}/actions", json=call, headers=key).json()
    assert first["status"] == "executed"
    assert client.post(f"{url}/actions", json=call, headers=key).json() == first
    assert client.post(f"{url}/actions", json=write("T-1002", "Twice"), headers=key).status_code == 409
    assert "max_calls" in client.post(f"{url}/actions", json=call).json()["reason"]
    assert client.get(url).json()["status"] == "waiting"
    assert client.post(f"{url}/close").json()["status"] == "succeeded"
    assert client.post(f"{url}/actions", json=call).status_code == 409
    assert client.post(f"{url}/cancel").json()["status"] == "succeeded"
    assert (folder / "notes/T-1002.txt").read_text() == "Once\n"


def test_an_idempotency_key_makes_one_workflow_for_each_tenant(client):
    body, key = NOTE | {"actions": []}, {"Idempotency-Key": "k"}
    first = client.post(URL, json=body, headers=key).json()["id"]
    assert client.post(URL, json=body, headers=key).json()["id"] == first
    assert client.post(URL, json=body | {"task": "Other"}, headers=key).status_code == 409
    assert client.post(URL, json=body, headers=key | {"tenant": "initech"}).json()["id"] != first


def test_another_tenant_sees_nothing_and_the_role_is_needed(client):
    url = f"{URL}/" + client.post(URL, json=NOTE | {"open": True}).json()["id"]
    for route in ["GET ", "GET /events", "POST /cancel", "POST /close", "POST /actions"]:
        method, path = route.split(" ")
        for headers, status in [
            ({"tenant": "globex"}, 404),
            ({"role": "curate" if method == "GET" else "approve"}, 403),
        ]:
            assert client.request(method, url + path, json=write("T-1001", "x"), headers=headers).status_code == status
    assert client.get(URL, headers={"tenant": "globex"}).json() == {"data": [], "has_more": False}
    assert client.post(f"{url}/cancel").json()["status"] == "cancelled"


def test_an_approver_finds_reads_and_decides_what_waits_and_the_log_records_it(client, folder):
    user = {"tenant": "reviews"}
    boss = user | {"role": "approve", "key": "boss"}
    url = f"{URL}/" + client.post(URL, json=NOTE | {"template": "reviewed", "open": True}, headers=user).json()["id"]
    yes, no = (client.post(f"{url}/actions", json=write("T-1001", text), headers=user).json() for text in ("Yes", "No"))
    client.post(f"{url}/close", headers=user)
    assert client.get(url, headers=boss).json()["actions"] == [yes, no]
    assert client.get(f"{URL}?status=failed", headers=boss).json()["data"] == []
    for query, count in [("template=reviewed&action_status=awaiting_approval", 1), ("template=file-note", 0)]:
        assert len(client.get(f"{URL}?{query}", headers=boss).json()["data"]) == count
    waiting = client.get("/v1/actions?status=awaiting_approval&status=in_doubt", headers=boss).json()
    assert [(each["id"], each["may_decide"]) for each in waiting["data"]] == [(no["id"], True), (yes["id"], True)]
    assert client.get(f"/v1/actions/{no['id']}", headers=user).json() == waiting["data"][0] | {"may_decide": False}
    assert client.get("/v1/actions?status=in_doubt", headers=boss).json()["total"] == 0
    assert client.get("/v1/actions", headers={"role": "curate"}).status_code == 403

    def decide(action, verb, headers=boss, **body):
        return client.post(f"{url}/actions/{action['id']}/{verb}", json=body, headers=headers).status_code

    for headers, status in [(user, 403), (boss | {"key": "app"}, 403), (boss | {"tenant": "acme"}, 404)]:
        assert decide(yes, "approve", headers, digest=yes["digest"]) == status
    assert (decide(yes, "approve"), decide(yes, "approve", digest=no["digest"])) == (400, 409)
    assert (decide({"id": "act_0"}, "reject"), decide(yes, "resolve", outcome="failed")) == (404, 409)
    assert (decide(no, "reject", reason="Rude."), decide(yes, "approve", digest=yes["digest"])) == (200, 200)
    assert follow(client, url.rpartition("/")[2], **boss)[-1][1]["status"] == "succeeded"
    assert (folder / "notes/T-1001.txt").read_text().endswith("Yes\n")
    log = client.get("/v1/audit?after=5", headers=boss).json()
    story = [("rejected", "boss"), ("approved", "boss"), ("allowed", "oracle"), ("executed", None), ("succeeded", None)]
    assert [(entry["event"], entry["actor"]) for entry in log["data"]] == story


def test_the_list_is_paged_newest_first(client):
    tenant = {"tenant": "pages"}
    ids = [client.post(URL, json=NOTE | {"actions": []}, headers=tenant).json()["id"] for _ in range(3)]
    for query, expected in [("limit=2", ([ids[2], ids[1]], True)), (f"limit=2&after={ids[1]}", ([ids[0]], False))]:
        page = client.get(f"{URL}?{query}", headers=tenant).json()
        assert ([workflow["id"] for workflow in page["data"]], page["has_more"]) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"template": "file-notes"}, "'file-note'"),
        ({"parameters": {}}, "'ticket' is missing"),
        ({"parameters": {"ticket": "T-1001\n"}}, "does not fit"),
        ({"parameters": {"ticket": "T-1001", "admin": True}}, "no parameter 'admin'"),
        ({"task": " "}, "nothing to do"),
        ({"task": "\ud800"}, "unicode"),
        ({"tenant": "globex"}, "extra_forbidden"),
        ({"actions": [write("T-1001", "x") | {"trusted": True}]}, "extra_forbidden"),
        ({"actions": [write("T-1001", float("nan"))]}, "NaN"),
        ({"actions": [write("T-1001", "x" * 300_000)]}, "at most"),
        ({"actions": [write("T-1001", json.loads("[" * 40 + "]" * 40))]}, "nest"),
    ],
)
def test_a_bad_submission_is_refused_with_its_cause(client, change, message):
    reply = client.post(URL, content=json.dumps(NOTE | change), headers={"content-type": "application/json"})
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_openapi_describes_the_replies(client):
    assert {"Workflow", "Action", "Submission"} <= client.get("/openapi.json").json()["components"]["schemas"].keys()


def test_a_subjects_workflow_is_reached_only_with_that_subject_or_an_overseeing_role(client):
    made = client.post(URL, json=NOTE | {"subject": "ann", "task": "Ann's secret.", "open": True}).json()
    path = f"{URL}/{made['id']}"
    for query in ("", "?subject=bob"):
        replies = [client.get(f"{path}{query}"), client.get(f"{path}/events{query}")]
        replies += [client.post(f"{path}/{verb}{query}") for verb in ("cancel", "close")]
        replies += [client.post(f"{path}/actions{query}", json={"tool": "notes.read_ticket"})]
        assert [reply.status_code for reply in replies] == [404] * 5
        assert made["id"] not in client.get(f"{URL}{query}").text
    last = client.get("/v1/audit").json()["head"]["number"]
    audit = f"/v1/audit?after={max(last - 5, 0)}"
    assert client.get(audit).json()["num_withheld"] and "secret" not in client.get(audit).text
    for query, role in (("subject=ann", "use"), ("", "approve")):
        for url in (f"{path}?{query}", f"{URL}?{query}", f"{audit}&{query}"):
            assert "Ann's secret." in client.get(url, headers={"role": role}).text
    assert client.post(f"{path}/cancel?subject=ann").json()["status"] == "cancelled"
