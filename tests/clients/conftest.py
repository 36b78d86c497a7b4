"""The clients that `make test-clients` installs, and two real replicas of a tiny random model that follows a script."""

import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from guide import code_blocks
from local_cluster import LocalCluster
from scripted_engines import ScriptedEngines
from tiny_models import SMALL

from memplane.benchmarks import namespaces
from memplane.engine.download import model_folder

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1] / "build/clients"
KEY = "acme-app"
SDK = ["sh", HERE / "programs/sdk_environment.sh"]
INTERPRETERS = {".sh": ["sh", "-e"], ".py": [*SDK, "python"], ".mjs": [*SDK, "node"]}
# The pool shares whole chunks of a mebibyte. That is 256 tokens of this model, so a prompt must be long to reuse 0.95.
INSTRUCTIONS = "".join(f"Orders for aisle {aisle} ship from dock {aisle % 7}.\n" for aisle in range(400))


def save_model(folder, context_tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig

    tokenizer = AutoTokenizer.from_pretrained(model_folder(SMALL))
    tokenizer.chat_template = (HERE / "chat_template.jinja").read_text()
    tokenizer.model_max_length = context_tokens
    tokenizer.save_pretrained(folder)
    config = MistralConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=128,
        sliding_window=None,
        max_position_embeddings=context_tokens,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="package")
def served(tmp_path_factory, cpu_context):
    """The guide's configuration, with another model."""
    if not namespaces.is_inside():
        pytest.fail("Run these with `make test-clients`.")
    folder = tmp_path_factory.mktemp("clients")
    config = yaml.safe_load(code_blocks("agent.md", "yaml")[0])
    (model,) = config["models"]
    model["name"] = str(folder / "model")
    model["replicas"] = 2
    args = model["engine_args"]
    args |= {"dtype": "float32", "kv_cache_memory_bytes": 4200 * args["max_model_len"], "max_num_seqs": 4}
    args["enable_trace_replay"] = True
    config["pool"] = {"dram": "512MiB"}
    with cpu_context() as patch:
        patch.setenv("MEMPLANE_API_KEY", KEY)
        tokenizer = save_model(folder / "model", args["max_model_len"])
        with LocalCluster(folder, config, key=KEY) as cluster:
            yield cluster, ScriptedEngines(cluster, tokenizer)


@pytest.fixture
def cluster(served):
    return served[0]


@pytest.fixture
def engines(served):
    return served[1]


@pytest.fixture
def refused(cluster, monkeypatch):
    """Each POST that got an error. A client may hide one by asking again in another way."""
    found = []
    listener = cluster.ingress.listener
    gateway = listener._app

    async def watch(scope, receive, send):
        async def watch_status(message):
            if scope["method"] == "POST" and message.get("status", 0) >= 400:
                found.append((scope["path"], message["status"]))
            await send(message)

        await gateway(scope, receive, watch_status)

    monkeypatch.setattr(listener, "_app", watch)
    return found


@pytest.fixture
def work(tmp_path):
    """The folder that a client starts in."""
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "instructions.txt").write_text(f"You work in {folder}.\n{INSTRUCTIONS}")  # No test warms another.
    return folder


@pytest.fixture
def run(cluster, refused, work, tmp_path):
    """Puts questions to a file of programs/, with an empty home and none of this process's environment."""
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "node_modules").symlink_to(INSTALLED / "node_modules")
    folders = [INSTALLED / "node_modules/.bin", INSTALLED / "python/bin", Path(shutil.which("node")).parent, os.defpath]
    environment = {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders))}
    environment |= {"MEMPLANE_URL": cluster.url, "MEMPLANE_API_KEY": KEY}

    def run(name, *questions):
        program = Path(shutil.copy(HERE / "programs" / name, tmp_path))
        result = subprocess.run(
            ["timeout", "300", *INTERPRETERS[program.suffix], program, *questions],
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert refused == []
        return result.stdout

    return run


@pytest.fixture
def check_reuse(cluster, engines):
    """That each turn after the first ran on the other replica, and reused at least 0.95 of the prompt before it."""

    def check_reuse():
        records = cluster.http.get("/v1/requests", params={"limit": len(engines.turns)}).json()["data"][::-1]
        assert [record["replica"] for record in records] == [turn.replica for turn in engines.turns]
        assert all(previous["replica"] != record["replica"] for previous, record in pairwise(records))
        shares = [sum(record["reused"].values()) / previous["prompt_tokens"] for previous, record in pairwise(records)]
        print(f"{records[0]['prompt_tokens']} tokens at first, then reused", *(f"{share:.3f}" for share in shares))
        assert min(shares) >= 0.95, [record["miss"] for record in records]
        assert records[1]["reused"]["dram"] > 0

    return check_reuse
