"""`bench reuse`: what a hit in the pool saves, and what the pool costs when nothing is reused.

Prompts of 1,900 to 2,100 tokens are streamed over HTTP, one at a time. Each goes cold to one replica, then to the other
(a hit in the pool), then to the first again (a hit in vLLM's own cache). It also goes to plain `vllm serve`.

The lesser figures:
- `no_reuse_overhead`: the share of time added to a whole request that reuses nothing, against plain `vllm serve`.
- `equal_tokens_share`: the hits whose greedy tokens equal those recomputed.
- `dram_over_memcpy`: the speed of a 93 MB load into scattered blocks, over that of one plain copy. `lookup_s` is the
  lookup before it.
- `load_over_pinned_copy`, only on a GPU: a load of 32K tokens at Qwen3-8B's shape, over one pinned copy.
"""

import os
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from tokenizers import Tokenizer

from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file, read_text, spread_cuts
from memplane.benchmarks.plain_vllm import plain_vllm
from memplane.benchmarks.result import Result, dots
from memplane.benchmarks.timing import Timed, time_chat
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import count_gpus, default_model
from memplane.engine.download import model_folder

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its cheap prefill is the hardest case for the ratios.
PROMPT_TOKENS = range(1900, 2061)  # A chat template adds up to 40.
NUM_OUTPUT_TOKENS = 8


def cluster_config(model_name: str | None, state_dir: Path, num_replicas: int = 2) -> Config:
    on_gpu = count_gpus() > 0
    model = default_model(model_name or (None if on_gpu else CPU_MODEL), replicas=num_replicas)
    if on_gpu:  # Two replicas and the baseline share one card.
        model.engine_args.update(gpu_memory_utilization=0.28, max_model_len=4096)
    pool = {"dram": "6GiB" if on_gpu else "1GiB"}
    return Config.model_validate(
        {"http": {"port": free_port()}, "state_dir": state_dir, "models": [model], "pool": pool}
    )


def cut_prompts(config: Config, path: Path | None, rounds: int) -> list[str]:
    """One more than `rounds`, to warm up with."""
    path = path or published_file(MLPERF_FILE, MLPERF_SOURCE)
    text = read_text(path)
    tokenizer_file = model_folder(config.models[0].name) / "tokenizer.json"
    if not tokenizer_file.exists():
        raise BenchmarkError(f"{tokenizer_file} is missing. Choose a model that has one.")
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    rng = random.Random(0)
    cuts = spread_cuts(
        path, text, lambda part: tokenizer.encode(part, add_special_tokens=False).ids, rounds + 1, PROMPT_TOKENS.stop
    )
    return [tokenizer.decode(ids[: rng.choice(PROMPT_TOKENS)]) for ids in cuts]


def request_body(prompt: str, index: int) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": NUM_OUTPUT_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        "cache_salt": f"round-{index}",  # No round reuses another's start.
    }


def measure(config: Config, prompts: list[str], progress: Callable[[str], None], *, is_local: bool) -> Result:
    """Needs the cluster of `config` running in this process. `is_local`: it has only this node."""
    model = config.models[0]
    num_threads = max(1, len(os.sched_getaffinity(0)) // model.min_replicas)
    progress("Starting plain vllm serve")
    with plain_vllm(model, num_threads) as (plain_url,), httpx.Client(timeout=600, trust_env=False) as client:
        nodes = {each["id"]: each["node"] for each in client.get(f"{config.http.url}/v1/cluster").json()["replicas"]}
        tier = "dram" if len(set(nodes.values())) == 1 else "remote"
        rounds = []
        for index, prompt in enumerate(prompts):
            progress(f"Prompt {index} of {len(prompts) - 1}" if index else "Warming up")
            rounds.append(_run_round(client, config.http.url, plain_url, list(nodes), tier, prompt, index))
    del rounds[0]

    ttfts_s = {kind: [each[kind].first_token_s for each in rounds] for kind in ("recompute", "plain", "pool", "engine")}
    ttft_s = {kind: statistics.median(times) for kind, times in ttfts_s.items()}
    total_s = {kind: statistics.median(each[kind].total_s for each in rounds) for kind in ("recompute", "plain")}
    source = "pool" if tier == "dram" else "remote"
    figures = {
        f"recompute_over_{source}": ttft_s["recompute"] / ttft_s["pool"],
        f"{source}_over_engine": ttft_s["pool"] / ttft_s["engine"],
        "no_reuse_overhead": total_s["recompute"] / total_s["plain"] - 1,
        **(_copy_figures() if is_local else {}),
        "equal_tokens_share": statistics.mean(each["pool"].token_ids == each["recompute"].token_ids for each in rounds),
        **{f"{kind}_ttft_s": time_s for kind, time_s in ttft_s.items()},
        **{f"{kind}_total_s": time_s for kind, time_s in total_s.items()},
    }
    lengths = [each["pool"].last_chunk["usage"]["prompt_tokens"] for each in rounds]
    method = (
        f"{model.name}, dtype {model.engine_args.get('dtype', 'auto')}; two replicas on "
        f"{len(set(nodes.values()))} node(s) and plain vllm serve, with "
        f"{num_threads} CPU thread(s) each. Medians over {len(rounds)} prompts of {min(lengths)} to {max(lengths)} "
        f"tokens, streamed one at a time over HTTP, with {NUM_OUTPUT_TOKENS} greedy tokens out. no_reuse_overhead "
        "compares whole requests. dram_over_memcpy is a 93 MB load into scattered blocks, after the lookup that "
        "lookup_s times."
    )
    return Result("reuse", method, figures, dots(ttfts_s, "seconds to the first token; a dot for each prompt"))


def _run_round(
    client: httpx.Client, url: str, plain_url: str, replicas: list[str], tier: str, prompt: str, index: int
) -> dict[str, Timed]:
    body = request_body(prompt, index)
    first, second = replicas if index % 2 else replicas[::-1]
    order = [("recompute", first, None), ("pool", second, tier), ("engine", first, "engine")]
    order.insert(0 if index % 2 else len(order), ("plain", "", None))  # Drift in the machine's speed favours neither.
    timed = {}
    for kind, replica, expected_tier in order:
        if kind == "plain":
            timed[kind] = time_chat(client, plain_url, body)
            continue
        timed[kind] = time_chat(client, url, body | {"memplane": {"replica": replica}})
        account = timed[kind].last_chunk["memplane"]
        if [name for name, count in account["reused"].items() if count] != ([expected_tier] if expected_tier else []):
            raise BenchmarkError(f"The '{kind}' request reported {account}. Choose a model that the pool can carry.")
    return timed


def _copy_figures() -> dict[str, float]:
    from memplane.actors.shard import local_shard
    from memplane.benchmarks.copy_speed import QWEN3_8B_AT_32K, SMOLLM2_135M_AT_2K, measure_copies

    shard = local_shard()
    host = measure_copies(shard, SMOLLM2_135M_AT_2K, "cpu")
    figures = {
        "dram_over_memcpy": host.load / host.plain,
        "dram_load_gb_s": host.load,
        "dram_store_gb_s": host.store,
        "memcpy_gb_s": host.plain,
        "lookup_s": host.lookup_s,
    }
    if count_gpus():
        gpu = measure_copies(shard, QWEN3_8B_AT_32K, "cuda")
        figures |= {
            "load_over_pinned_copy": gpu.load / gpu.plain,
            "gpu_load_gb_s": gpu.load,
            "pinned_copy_gb_s": gpu.plain,
        }
    return figures
