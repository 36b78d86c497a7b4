"""`memplane init`, and what `doctor` and the gate make of the files that it writes."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import cedarpy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oauth_shop import SECRET, oauth_shop
from published_servers import GIT, npm_server
from typer.testing import CliRunner

from memplane.agents import starter
from memplane.agents.preflight import examine
from memplane.agents.standalone import run_to_rest, standalone
from memplane.agents.tools.pins import Tool
from memplane.agents.workflow import Submission
from memplane.cli.main import app
from memplane.cli.output import CommandError
from memplane.cluster.config.file import load_config

WORDS = st.lists(
    st.sampled_from([*"\"'\\#:-*&!%@`|>{}[],? \t\n\r\0\x85\u2028\ufeff\U0001f600é", "${HOME}", "$", "no", "1", "<<"]),
    min_size=1,
    max_size=4,
).map("".join)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def init(*words):
    run = CliRunner().invoke(app, ["init", *words], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return load_config(Path("memplane.yaml"))


def findings(config):
    return asyncio.run(examine(config, config.tenant_names))


@settings(max_examples=25)
@given(name=WORDS, argument=WORDS, description=WORDS)
@example(name='x"], resource); //', argument="type", description="\ntenants: {}")
def test_a_servers_words_stay_text_in_yaml_and_in_cedar(tmp_path_factory, name, argument, description):
    field = {"type": "string", "description": description}
    schema = {"properties": {argument: field, f"{argument}2": field}, "required": [argument]}
    tools = {name: Tool(description, schema, claims_read_only=True)}
    folder = tmp_path_factory.mktemp("words")
    (folder / "policy.cedar").write_text(starter.policy_text("on", tools))
    (folder / "memplane.yaml").write_text(starter.configuration_text("on", {"command": ["x"]}, tools))

    config = load_config(folder / "memplane.yaml")

    (rule,) = config.templates["on"].allow
    assert (rule.tool, rule.arguments) == (f"on.{name}", {argument: {"type": "string"}})
    assert (config.tools["on"].read_only, list(rule.approval.unless)) == ([name], [argument])
    assert config.model_fields_set == {"tools", "policy", "templates"}
    (policy,) = json.loads(cedarpy.policies_to_json_str(config.policy_text))["staticPolicies"].values()
    assert policy["action"]["entity"] == {"type": "Action", "id": rule.tool}


@pytest.mark.parametrize("name", ["memplane.yaml", "policy.cedar"])
def test_nothing_is_overwritten_and_no_server_is_started_for_it(folder, name):
    (folder / name).symlink_to("elsewhere")
    with pytest.raises(CommandError, match=f"{name} exists"):
        init("touch", "started")
    assert list(folder.iterdir()) == [folder / name]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no-such-program"], "no-such-program: No such file"),
        (["--name", "a.b", "x"], "--name takes"),
        (["--env", "KEY=hunter2", "x"], "name of a variable"),
        (["--env", "NOT_SET_ANYWHERE", "x"], "a variable that is set"),
        (["--client-id", "me", "http://127.0.0.1/mcp"], "needs both"),
    ],
)
def test_a_mistake_is_named_and_no_file_is_written(folder, words, message):
    with pytest.raises(CommandError, match=message) as refusal:
        init(*words)
    assert "hunter2" not in str(refusal.value) and set(folder.iterdir()) <= {folder / "state"}


@pytest.mark.slow
def test_the_doctor_passes_what_it_writes_and_only_a_read_of_the_callers_words_needs_no_person(folder):
    (data := folder / "data").mkdir()
    (data / "a.txt").write_text("Hello")
    config = init("--name", "files", npm_server("filesystem"), "data")
    doctor = subprocess.run(
        [Path(sys.executable).with_name("memplane"), "doctor", "memplane.yaml"], capture_output=True
    )
    assert b"1 tool server, 1 template and the policy agree" in doctor.stdout, doctor.stdout + doctor.stderr

    async def outcomes(*calls):
        async with standalone(config) as service:
            for tool, arguments in calls:
                actions = [{"tool": f"files.{tool}", "arguments": arguments}]
                submission = Submission(template="files", task=f"Read {data}/a.txt.", actions=actions)
                yield (await run_to_rest(service, "default", submission)).actions[0].status

    async def run():
        named, other = {"path": f"{data}/a.txt"}, {"path": f"{data}/b.txt"}
        calls = [("read_text_file", named), ("read_text_file", other), ("write_file", named | {"content": "Read"})]
        return [status async for status in outcomes(*calls)]

    assert asyncio.run(run()) == ["executed", "awaiting_approval", "awaiting_approval"]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["git", "everything"])
def test_every_usable_tool_of_a_reference_server_gets_a_sound_rule(server):
    config = init(*(GIT if server == "git" else [npm_server(server)]))
    rules = config.templates["tools"].allow
    assert len(rules) == 12 and findings(config) == []
    assert all(rule.max_calls and (rule.approval or config.is_read_only(rule.tool)) for rule in rules)


@pytest.mark.slow
def test_a_remote_servers_secret_is_named_and_not_written(folder, monkeypatch):
    monkeypatch.setenv("OAUTH_CLIENT_SECRET", SECRET)
    with oauth_shop() as remote:
        options = ["--issuer", remote.issuer, "--client-id", "memplane", "--scope", "notes"]
        with pytest.raises(CommandError, match="Did you mean note"):
            init(*options, "--tool", "notes", remote.url)
        assert findings(init(*options, "--tool", "note", remote.url)) == []
    assert SECRET not in (folder / "memplane.yaml").read_text()
