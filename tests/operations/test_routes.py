"""Schemathesis, on every route of /openapi.json."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.nodes


@pytest.mark.parametrize("num_examples", [5, pytest.param(100, marks=pytest.mark.soak)])
def test_no_generated_request_gets_a_5xx(cluster, tmp_path, num_examples):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json", "--seed=1"]
    command += ["--checks=not_a_server_error", f"--max-examples={num_examples}", "--request-timeout=120", "--no-color"]
    command += [f"--header=x-api-key:{cluster.key}", "--suppress-health-check=all", "--generation-database=none"]
    if num_examples < 100:  # vLLM's own schemas take minutes to draw from, and these two take seconds for each call.
        slow = "completions|responses|messages|/tokenize|cluster/(pool|verify)"
        command += ["--phases=fuzzing", f"--exclude-path-regex={slow}"]
    try:
        run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, capture_output=True, text=True)
    finally:
        cluster.http.post("/v1/cluster/pool", json={"enabled": True})
    assert run.returncode == 0 and "Tested: " in run.stdout, run.stdout[-20000:] + run.stderr
