"""`bench memory`: what capsules save, and whether anything outlives a correction.

The conditions are those of PLACEMEM (arXiv 2607.04089). "Text" computes the current memory afresh. "Blind" reuses the
KV of pasted memory, and hears of no correction. "Full" names capsules. Each workload's memory has the model's own
summary of one fact in its middle; full reads that summary, and text reads the fact itself.

In the race, two readers, a blind reader, a writer and a corrector run while the node's shard and engine are killed. On
namespace nodes a whole node is killed instead. A prompt or an answer is stale if it holds an identifier whose
correction had been acknowledged when it was sent.

The lesser figures:
- `text_over_full`, `full_over_blind_reuse`: times to the first token, but for the first request after a correction.
- `first_after_correction_ttft_s`, `first_after_warming_ttft_s`: that request, sent at once and after warming.
- `*_accuracy`: the share of answers with the corrected identifier.
- `disk_waits_over_no_prefetch`: of 120 requests that visit 12 topics of 4 notes, those that load from disk as capsules,
  over those that do as pasted text.
- `recall_s`: search, utility and rendering among 100,000 capsules on SQLite, without embedding the query. Their
  embeddings are noisy copies of 500 real ones. `index_load_s` is the first search among them.
- `correction_s`: a correction with 1,000 dependents among those, over HTTP and with its purge.
  `correction_over_small_store` is that over the same in a nearly empty store.
"""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from memplane.benchmarks.client import DEADLINE_S, Client, until
from memplane.benchmarks.memory import conditions, prefetch, scale
from memplane.benchmarks.memory.race import Race
from memplane.benchmarks.model_files import kv_shape, tokenizer_of
from memplane.benchmarks.namespaces import NamespaceCluster
from memplane.benchmarks.result import Result, dots
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import count_gpus, default_model

# Both are well under the prefetch workload's.
ENGINE_TOKENS = 4096
DRAM_TOKENS = 3072
_RACE_FIGURES = (
    "reads",
    "informed_answers",
    "blind_reads",
    "failed_reads",
    "corrections",
    "derived",
    "derivations_refused",
)


def cluster_config(model_name: str | None, folder: Path, num_replicas: int) -> Config:
    model = default_model(model_name or (None if count_gpus() else CPU_MODEL), replicas=num_replicas)
    token_bytes = kv_shape(model.name).token_bytes
    model.engine_args.update(max_model_len=2560, kv_cache_memory_bytes=ENGINE_TOKENS * token_bytes)
    disk = {"path": folder / "kv", "capacity": 16 * ENGINE_TOKENS * token_bytes}
    pool = {"dram": DRAM_TOKENS * token_bytes, "disks": [disk]}
    document = {"http": {"port": free_port()}, "state_dir": folder / "state", "models": [model], "pool": pool}
    return Config.model_validate(document)


def measure(config: Config, nodes: NamespaceCluster | None, rounds: int, progress: Callable[[str], None]) -> Result:
    """Needs the cluster of `config` running, on `nodes` or else on this machine alone."""
    model = config.models[0]
    with httpx.Client(timeout=DEADLINE_S, trust_env=False) as http:
        client = Client(http, config.http.url, tokenizer_of(model.name))
        findings = conditions.measure(client, rounds, progress)
        guesses = prefetch.measure(client, progress)
        progress("Racing corrections against readers, writers and a restart")
        race = Race(client)
        race.run(lambda: _restart_node(client, config, nodes))
        for subject in race.subjects:  # Or rebuilding their summaries would take the cores from what follows.
            client.call("/v1/erasures", {"subject": subject})
        sizes = scale.measure(client, config, progress)
    figures: dict[str, float] = {
        "stale_answers": race.counts["stale_answers"] + sum(findings.stale["full"]),
        "stale_prompts": race.counts["stale_prompts"],
        "blind_stale_answers": race.counts["blind_stale_answers"] + sum(findings.stale["blind"]),
        "blind_stale_prompts": race.counts["blind_stale_prompts"],
        **{f"race_{name}": race.counts[name] for name in _RACE_FIGURES},
    }
    restart = "a node is killed, and another starts on its disk" if nodes else "the node's shard and engine are killed"
    method = (
        f"{model.name}, dtype {model.engine_args.get('dtype', 'auto')}, {model.replicas.min} replica(s), over HTTP. "
        f"Times are medians over three model-written workloads with {min(findings.prompt_tokens)} to "
        f"{max(findings.prompt_tokens)} tokens of memory, {rounds} requests each (text only: 3). "
        f"In the race, {restart}. The {scale.NUM_CAPSULES:,} capsules have noisy copies of "
        f"{scale.NUM_EMBEDDED} real embeddings."
    )
    plot = dots(findings.ttfts_s, "seconds to the first token; a dot for each request")
    return Result("memory", method, figures | findings.figures() | guesses | sizes, plot)


def _restart_node(client: Client, config: Config, nodes: NamespaceCluster | None) -> None:
    state = client.call("/v1/cluster")
    victim = state["replicas"][0]
    if nodes:
        node = next(each for each in nodes.nodes[1:] if victim["pid"] in each.pids())
        node.kill()
        nodes.add_worker().mount_privately(config.pool.disks[0].path, node)
    else:
        for each in state["shards"] + state["replicas"]:
            os.kill(each["pid"], signal.SIGKILL)

    def is_back() -> bool:
        time.sleep(1)
        ids = [replica["id"] for replica in client.call("/v1/cluster")["replicas"]]
        return len(ids) == len(state["replicas"]) and victim["id"] not in ids

    until(is_back, "the node's restart")
