"""One real cluster for all the tests of this folder. Its four replicas start together."""

import shutil
import subprocess

import anthropic
import openai
import pytest
import yaml
from live_cluster import LiveCluster
from tiny_models import SMALL, save_tiny_model

from memplane.cli.demo import EXAMPLE

KEYS = {
    "acme": {"admin": ["use", "admin", "curate"], "app": ["use"], "reviewer": ["approve"]},
    "globex": {"admin": ["use", "admin", "curate"]},
}


def both_examples(folder):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    examples = [EXAMPLE, EXAMPLE.with_name("git")]
    (folder / "policy.cedar").write_text("".join((each / "policy.cedar").read_text() for each in examples))
    helpdesk, git = (yaml.safe_load((each / "memplane.yaml").read_text()) for each in examples)
    subprocess.run(["git", "init", "-q", repo := folder / "repos/a"], check=True)
    for words in ["config user.name Test", "config user.email test@example.com", "commit -q --allow-empty -m First"]:
        subprocess.run(["git", "-C", repo, *words.split()], check=True)
    slow = {"tool": "notes.write_note", "arguments": {"ticket": {}, "text": {"pattern": "^(a+)+$"}}}
    helpdesk["templates"]["backtracking"] = {"allow": [slow]}
    helpdesk["templates"]["remembering"] = {"recall": {"limit": 1}, "limits": {"answer_tokens": 200}}
    return helpdesk | {key: helpdesk[key] | git[key] for key in ("tools", "templates")}


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, tiny_model, tiny_head):
    folder = tmp_path_factory.mktemp("live")
    windowed = save_tiny_model(folder / "windowed", "mistral", sliding_window=48)
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 192 << 20}
    on_demand = {"on_demand_attention": {"head": str(tiny_head), "cost_fallback": False}}
    config = both_examples(folder) | {
        "models": [
            {"name": SMALL, "alias": "small", "replicas": 2, "engine_args": args | {"tool_call_parser": "hermes"}},
            {"name": str(tiny_model), "alias": ["tiny", "org/tiny"], "engine_args": args} | on_demand,
            {"name": str(windowed), "alias": "windowed", "engine_args": args},
        ],
        "pool": {"dram": "128MiB", "disks": [{"path": "kv", "capacity": "2GiB"}]},
        "tenants": {
            tenant: {
                "keys": [{"name": key, "secret": f"{tenant}-{key}", "roles": roles} for key, roles in keys.items()]
            }
            for tenant, keys in KEYS.items()
        },
    }
    with LiveCluster(folder, config, key="acme-admin", environment={"REPOS": str(folder / "repos")}) as cluster:
        yield cluster


@pytest.fixture
def gpt(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="acme-app", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="acme-app", max_retries=0) as client:
        yield client
