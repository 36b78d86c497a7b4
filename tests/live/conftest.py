"""One cluster on Ray for all the tests of this folder. Its three replicas start together."""

import shutil
import subprocess

import pytest
import yaml
from live_cluster import TENANTS, LiveCluster
from tiny_models import SMALL

from memplane.benchmarks.models.families import save_family
from memplane.cli.demo import EXAMPLE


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
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    hybrid = save_family("qwen3.5", folder / "hybrid")
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 192 << 20}
    config = both_examples(folder) | {
        "models": [
            {"name": SMALL, "alias": "small", "replicas": 2, "engine_args": args | {"tool_call_parser": "hermes"}},
            {"name": str(hybrid), "alias": "unpooled", "engine_args": args | {"enable_prefix_caching": False}},
        ],
        "pool": {
            "dram": "128MiB",
            "disks": [{"path": "kv", "capacity": "2GiB"}],
            "quotas": {"acme": {"pinned": "64MiB"}},  # A workflow's last prompt can pass the default, a quarter.
        },
        "tenants": TENANTS,
    }
    with LiveCluster(folder, config, key="acme-admin", environment={"REPOS": str(folder / "repos")}) as cluster:
        yield cluster
