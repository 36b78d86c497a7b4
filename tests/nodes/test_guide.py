"""docs/guides/nodes.md. Its head is this network namespace, and its worker is another."""

import ast
import os
from pathlib import Path

import pytest
from guide import Reader, Substitution

from memplane.benchmarks import namespaces

pytestmark = pytest.mark.nodes
ON_THE_WORKER = Substitution(
    old="ray start --address", new="ip netns exec worker ray start --address", why="the worker is a network namespace"
)


@pytest.fixture
def reader(tmp_path):
    if not namespaces.is_inside():
        pytest.fail("Run these with `make test-cluster`.")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Or the head asks cloud metadata services where it is.
    variables = {
        "HOME": str(tmp_path),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
        "UCX_TCP_BRIDGE_ENABLE": "y",  # The head's address is on the bridge.
    }
    namespaces.add_namespace("worker", "10.77.0.2")
    try:
        with Reader(tmp_path, variables) as reader:
            yield reader
    finally:
        namespaces.remove_namespace("worker")


def test_a_prompt_that_one_node_computed_is_reused_on_the_other(reader):
    transcript = reader.follow("nodes.md", ON_THE_WORKER)

    # Each prints a line such as: node 1f2e3d4c, 700 tokens, reused {'remote': 672}
    first, second = transcript.outputs("python ask.py")
    assert first.split()[1] != second.split()[1]
    assert not any(ast.literal_eval(first.partition("reused ")[2]).values())
    num_tokens = int(second.split()[2])
    assert ast.literal_eval(second.partition("reused ")[2])["remote"] == (num_tokens - 1) // 32 * 32
