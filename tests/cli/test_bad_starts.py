"""What is wrong before anything starts is told in one line."""

import os
import shutil
import socket
import subprocess

import pytest
from fork_server import forking_python
from live_cluster import ENVIRONMENT, MEMPLANE
from tiny_models import SMALL

from memplane.cli.demo import EXAMPLE
from memplane.cli.output import CommandError, printable
from memplane.cli.run import parse_parameters
from memplane.cluster.launch.preflight import free_port

IMPORT_AS_UP_DOES = """
from memplane.cluster.launch.environment import prepare_process
prepare_process(own_cluster=True)
import memplane.cli.main, memplane.cli.up, memplane.cluster.launch.launcher, memplane.agents.preflight
"""


@pytest.fixture(scope="module")
def memplane():
    with forking_python(IMPORT_AS_UP_DOES, os.environ | ENVIRONMENT) as python:
        yield [*python, MEMPLANE]


def failure(*words, **environment):
    run = subprocess.run(words, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    return run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pool: {dramm: 1GiB}", "`pool.dramm` is not a known key. The nearest is `dram`."),
        ("models: [{name: nobody/nothing}]", "The model 'nobody/nothing' is not a folder"),
        ("models: [{name: ./absent}]", "absent holds no config.json"),
        ("pool: {dram: 200TiB}", "Lower pool.dram"),
        (f"pool: {{dram: 16MiB}}\nmodels: [{{name: {SMALL}, replicas: 4000}}]", "This cluster needs at least"),
        ("pool: {disks: [{path: /dev/null/kv, capacity: 1GiB}]}", "Give pool.disks a writable folder"),
        ("state_dir: /dev/null/state", "Set state_dir to a writable folder"),
    ],
)
def test_a_cluster_that_cannot_start_says_why(memplane, tmp_path, text, message):
    (path := tmp_path / "memplane.yaml").write_text(f"http: {{port: {free_port()}}}\n{text}")
    assert message in failure(*memplane, "up", path)


@pytest.mark.parametrize("command", ["up", "doctor"])
def test_a_typo_in_a_template_is_named_before_anything_starts(memplane, tmp_path, command):
    path = shutil.copytree(EXAMPLE, tmp_path / "helpdesk") / "memplane.yaml"
    path.write_text(path.read_text().replace("notes.write_note", "notes.write_not") + f"http: {{port: {free_port()}}}")
    assert "Did you mean notes.write_note?" in failure(*memplane, command, path)


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (path := tmp_path / "memplane.yaml").write_text(f"http: {{port: {port}}}")
        assert f"Cannot listen on 127.0.0.1:{port} (Address already in use)" in failure(MEMPLANE, "up", path)


def test_a_client_command_with_no_server_says_how_to_get_one():
    assert "Run `memplane up`, or set MEMPLANE_URL" in failure(
        MEMPLANE, "status", MEMPLANE_URL=f"http://127.0.0.1:{free_port()}"
    )


def test_parameters_are_text_unless_marked_as_json():
    assert parse_parameters(["a=1", "b:=1", "c=x=y", "d="]) == {"a": "1", "b": 1, "c": "x=y", "d": ""}
    for words in (["a"], ["=1"], ["a=1", "a=2"], ["a:=one"]):
        with pytest.raises(CommandError):
            parse_parameters(words)


def test_a_models_text_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\nb") == "é\ufffd[2J b"
