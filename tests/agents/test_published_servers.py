"""Workflows on MCP's reference servers. The model is scripted."""

import base64
import subprocess

import pytest
from published_servers import GIT, npm_server
from scripted_model import ScriptedModel
from shop import AGREES, NO_CLAIM, REPORT, statuses

from memplane.agents.preflight import examine
from memplane.memory.access import Viewer

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
WRITE = {"tool": "shop.write_file", "arguments": {"path": {"under": "data/out"}, "content": {"type": "string"}}}


async def test_no_spelling_of_a_path_writes_outside_the_scope(shop):
    data = shop.folder / "data"
    for name in ("out", "data/out"):
        (data / name).mkdir(parents=True)
    (data / "secret").write_text("kept")
    (data / "out/link").symlink_to("../secret")
    await shop.start(allow=[WRITE], command=[npm_server("filesystem"), str(data)], read_only=[], idempotency_keys={})
    outside = ["data/out/x.txt", "out/x.txt", *(f"{data}/out/{name}" for name in ("../x", "link", "link ", 'link"'))]

    workflow = await shop.run(
        *(("write_file", {"path": path, "content": "new"}) for path in [*outside, f"{data}/out/y"])
    )

    assert [action.status for action in workflow.actions] == ["denied"] * len(outside) + ["executed"]
    assert [path for path in data.rglob("*") if path.is_file() and path.read_text() == "new"] == [data / "out/y"]


async def test_agents_edit_a_file_that_a_search_named_on_a_line(shop):
    (data := shop.folder / "data").mkdir()
    for name in ("a.txt", "b c.txt", "secret"):
        (data / name).write_text("Helo\n")
    (data / "logo.png").write_bytes(picture := bytes(range(256)) * 20)
    found = {"from": {"tool": "shop.search_files", "path": "$.content", "lines": True}, "under": "data"}
    allow = [
        {"tool": "shop.search_files", "arguments": {"path": {"const": str(data)}, "pattern": {"const": "*.txt"}}},
        {"tool": "shop.read_media_file", "arguments": {"path": {"under": "data"}}},
        {"tool": "shop.edit_file", "arguments": {"path": found, "edits": {"maxItems": 1}}},
    ]
    server = {"command": [npm_server("filesystem"), "data"], "read_only": ["search_files", "read_media_file"]}
    edit = {"path": f"{data}/b c.txt", "edits": [{"oldText": "Helo", "newText": "Hello"}]}
    model = ScriptedModel(
        {"read": ["shop.search_files"], "act": ["shop.edit_file"], "complete": False},
        {"path": str(data), "pattern": "*.txt"},
        *(edit, NO_CLAIM, AGREES),
        *({"read": ["shop.read_media_file"]}, {"path": f"{data}/logo.png"}, REPORT),
    )
    assert await examine(shop.config(allow=allow, idempotency_keys={}, **server), ["acme"]) == []
    await shop.start(model, allow=allow, idempotency_keys={}, **server)

    workflow = await shop.run(task="Mend the greeting.")

    assert (workflow.status, (data / "b c.txt").read_text()) == ("succeeded", "Hello\n")
    asked = model.requests[2][1]
    fields = asked["response_format"]["json_schema"]["schema"]["properties"]
    assert sorted(fields["path"]["enum"]) == [f"{data}/a.txt", f"{data}/b c.txt"]
    assert (fields["edits"]["maxItems"], fields["edits"]["items"]["required"]) == (1, ["oldText", "newText"])
    assert '"edits[*].oldText": Text to search for' in asked["messages"][-1]["content"]
    told = model.requests[-1][1]["messages"][-1]["content"]
    assert "[image: image/png, 5120 bytes, not shown]" in told and len(told) < 500
    assert base64.b64decode(workflow.actions[2].result["content"][0]["data"]) == picture
    search = ("search_files", {"path": str(data), "pattern": "*.txt"})
    assert statuses(await shop.run(search, ("edit_file", edit | {"path": f"{data}/secret"}))) == ["executed", "denied"]


async def test_every_kind_of_content_of_the_everything_server_is_kept(shop):
    calls = {
        "get-resource-reference": {"resourceType": "Text", "resourceId": 1},
        "get-resource-links": {"count": 2},
        "get-tiny-image": {},
        "get-structured-content": {"location": "Chicago"},
        "get-sum": {"a": 1e21, "b": 1e21},
        "gzip-file-as-resource": {"name": "a.gz", "data": "data:text/plain;base64,SGk=", "outputType": "resource"},
    }
    allow = [{"tool": f"shop.{tool}", "arguments": {name: {} for name in given}} for tool, given in calls.items()]
    service = await shop.start(allow=allow, command=[npm_server("everything")], read_only=[], idempotency_keys={})

    workflow = await shop.run(*calls.items())

    assert statuses(workflow) == ["executed"] * len(calls)
    resource, links, image, weather, total, archive = (action.result for action in workflow.actions)
    assert "[resource: demo://resource/dynamic/text/1, text/plain]\nResource 1: This is a plaintext" in resource
    assert links.count("[resource link: demo://resource/dynamic/") == 2
    assert "[image: image/png, 4033 bytes, not shown]" in image
    assert (weather.keys(), workflow.actions[3].text) == ({"temperature", "conditions", "humidity"}, None)
    assert "is 2e+21" in total
    assert "a.gz, application/gzip, 22 bytes, not shown]" in archive
    assert resource in [entry.payload.get("result") for entry in service.reader.audit(Viewer("acme"), 100, 0).data]


async def test_a_file_is_staged_and_committed_through_the_git_server(shop):
    def git(*words):
        return subprocess.check_output(["git", "-C", repo, *words], text=True)

    (repo := shop.folder / "repo").mkdir()
    for words in ["init -q", "config user.name Test", "config user.email test@example.com"]:
        git(*words.split())
    (repo / "a.txt").write_text("Hello\n")
    where = {"repo_path": str(repo)}
    calls = {"git_add": {"files": ["a.txt"]}, "git_commit": {"message": "Greet"}, "git_log": {"end_timestamp": None}}
    forms = {tool: {name: {} for name in given} | {"repo_path": {"under": "repo"}} for tool, given in calls.items()}
    allow = [{"tool": f"shop.{tool}", "arguments": arguments} for tool, arguments in forms.items()]
    await shop.start(allow=allow, command=GIT, read_only=["git_log"], idempotency_keys={})

    workflow = await shop.run(
        ("git_add", where | {"files": "a.txt"}), *((tool, where | given) for tool, given in calls.items())
    )

    assert statuses(workflow) == ["denied", "executed", "executed", "executed"]
    assert "at $.files" in workflow.actions[0].reason
    assert git("log", "--format=%s") == "Greet\n" and git("rev-parse", "HEAD").strip() in workflow.actions[3].result
