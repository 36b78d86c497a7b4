"""`bench models`: what the pool reuses, stores and loads for each kind of cache, and what n-gram drafts gain.

The models of `families.py` run on the CPU in float32. Every turn of the conversations, cut to fit 8,192 tokens, goes to
the two replicas in turn, one request at a time.

The figures:
- `reuse_over_ceiling`: the worst family's reuse, over that of `llama`, which has full attention.
- `bytes_over_every_block`: for the worst recurrent family, the bytes that the pool holds at the end, over the same
  attention KV with a state at each of vLLM's blocks. Attention KV counts on both sides, so with three states to one
  full layer it cannot go under 0.25. A trained hybrid's block may hold a thousand tokens, so it has fewer states to
  leave out.
- `window_load_share`: the bytes that `gemma` loads for a hit of eight windows, over all its layers whole.
- `ngram_equal`: the share of replies whose greedy tokens are the same with n-gram drafts as without.
- `ngram_decode_speedup`, `ngram_speedup`: the time without drafts over the time with them, after the first token and
  for whole requests.

The drafts are of 4 tokens, on SmolLM2-135M-Instruct. It answers the first five turns of each conversation, uncut, for
up to 96 tokens.
"""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from memplane.benchmarks.conversations import Conversation, as_text, read_conversations
from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file
from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.models.drafts import add_mtp
from memplane.benchmarks.models.families import FAMILIES, save_family
from memplane.benchmarks.models.replay import ClusterClient, replay_across_replicas, serving
from memplane.benchmarks.replay.from_text import sessions_of
from memplane.benchmarks.replay.workload import Session
from memplane.benchmarks.result import Result, bars
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.engine.config import ModelConfig

CEILING = "llama"
WINDOWED = "gemma"
WITH_MTP = "qwen3.5-mtp"
NAMES = (*(name for name, family in FAMILIES.items() if not family.takes_images), WITH_MTP)
CONTEXT_TOKENS = 8192
NUM_WINDOWS = 8
DRAFT_TURNS = 5
DRAFT_REPLY_TOKENS = 96
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
POOL_BYTES_PER_CONVERSATION = 256 << 20  # So that nothing is evicted.
SETTLE_S = 1.0  # For the last turn's stores, and for the shard to hear that it has ended.


def measure(folder: Path, num_conversations: int, progress: Callable[[str], None]) -> Result:
    conversations = read_conversations(published_file(MLPERF_FILE, MLPERF_SOURCE))[:num_conversations]
    sessions, scale = sessions_of(conversations, CONTEXT_TOKENS, token_counter(CPU_MODEL))
    reuse = {}
    stored = {}
    for name in NAMES:
        progress(f"{name}: replaying {sum(len(each.steps) for each in sessions)} turns")
        model = _family_model(name, folder / name, replicas=2)
        with serving([model], {"dram": POOL_BYTES_PER_CONVERSATION * len(sessions)}) as client:
            reuse[name] = replay_across_replicas(client, sessions, CPU_MODEL)
            if share := _bytes_over_every_block(client):
                stored[name] = share
    progress(f"{WINDOWED}: loading {NUM_WINDOWS} windows from disk")
    window_load_share = _window_load_share(folder)
    progress(f"{CPU_MODEL}: answering with and without n-gram drafts")
    drafts = _compare_drafts(conversations)

    shares = {name: reuse[name] / reuse[CEILING] for name in NAMES if name != CEILING}
    figures = {
        "reuse_over_ceiling": min(shares.values()),
        "bytes_over_every_block": max(stored.values()),
        "window_load_share": window_load_share,
        **drafts,
        **{f"{name}_reuse": share for name, share in reuse.items()},
        **{f"{name}_bytes_over_every_block": share for name, share in stored.items()},
    }
    method = (
        f"Tiny random models in float32, on the CPU. All turns of {len(sessions)} MLPerf conversations, cut to "
        f"{scale:.2f} of their length, go to two replicas in turn, one request at a time. The ceiling is what "
        f"{CEILING}, with full attention, reuses. Drafts: {CPU_MODEL} answers the first {DRAFT_TURNS} turns of each, "
        f"uncut, for up to {DRAFT_REPLY_TOKENS} greedy tokens."
    )
    return Result("models", method, figures, bars(shares, "Reuse, over that of a model with full attention"))


def _model(name: str, alias: str, replicas: int = 1, **engine_args: Any) -> ModelConfig:
    args = {"dtype": "float32", "max_model_len": CONTEXT_TOKENS, "kv_cache_memory_bytes": 512 << 20} | engine_args
    return ModelConfig.model_validate({"name": name, "alias": alias, "replicas": replicas, "engine_args": args})


def _family_model(name: str, folder: Path, replicas: int) -> ModelConfig:
    if name == WITH_MTP:
        return _model(str(add_mtp(save_family("qwen3.5", folder))), name, replicas, speculative_config=MTP)
    return _model(str(save_family(name, folder)), name, replicas)


def _bytes_over_every_block(client: ClusterClient) -> float | None:
    """What the pool holds, over the same attention KV with a state at each block. None for a model with no state."""
    time.sleep(SETTLE_S)
    dram = client.dram()
    cache = client.cluster()["replicas"][0]["cache"]
    if dram["evictions"]:
        raise BenchmarkError("The pool evicted chunks, so the figures would mean nothing. Replay fewer conversations.")
    attention_bytes = dram["bytes"] - dram["checkpoint_bytes"]
    num_blocks = attention_bytes / cache["chunk_bytes"] * cache["chunk_tokens"] / cache["block_tokens"]
    return dram["bytes"] / (attention_bytes + num_blocks * cache["state_bytes"]) if cache["state_bytes"] else None


def _window_load_share(folder: Path) -> float:
    """After a restart DRAM is empty, so all that it then holds is what the hit has loaded."""
    settings = FAMILIES[WINDOWED].settings
    num_tokens = NUM_WINDOWS * settings["sliding_window"]
    model = _model(str(folder / WINDOWED), WINDOWED)
    prompt = random.Random(0).choices(range(100, 40_000), k=num_tokens + 1)
    pool: dict[str, object] = {"dram": "128MiB", "disks": [{"path": str(folder / "kv"), "capacity": "1GiB"}]}
    with serving([model], pool) as client:
        client.complete(prompt)
    with serving([model], pool) as client:
        if (reused := client.complete(prompt))["disk"] != num_tokens:
            raise BenchmarkError(f"{num_tokens} tokens were to come from the disk, but the reply says {reused}.")
        time.sleep(SETTLE_S)
        cache = client.cluster()["replicas"][0]["cache"]
        layer_bytes = num_tokens * cache["chunk_bytes"] / cache["chunk_tokens"]  # A chunk holds its one full layer.
        return client.dram()["bytes"] / (settings["num_hidden_layers"] * layer_bytes)


def _compare_drafts(conversations: Sequence[Conversation]) -> dict[str, float]:
    """Both run in one cluster and take turns, so that the machine's drift falls on both alike."""
    models = [_model(CPU_MODEL, "plain"), _model(CPU_MODEL, "ngram", speculative_config=NGRAM)]
    steps = [step for session in _uncut(conversations) for step in session.steps[:DRAFT_TURNS]]
    with serving(models, {"dram": "2GiB"}) as client:
        pairs = [
            [
                client.chat(step, model=name, cache_salt=name, max_tokens=DRAFT_REPLY_TOKENS)
                for name in ("plain", "ngram")
            ]
            for step in steps
        ]
    plain_s, ngram_s = (sum(each.total_s - each.first_token_s for each in run) for run in zip(*pairs, strict=True))
    whole_plain_s, whole_ngram_s = (sum(each.total_s for each in run) for run in zip(*pairs, strict=True))
    return {
        "ngram_equal": sum(plain.token_ids == ngram.token_ids for plain, ngram in pairs) / len(pairs),
        "ngram_decode_speedup": plain_s / ngram_s,
        "ngram_speedup": whole_plain_s / whole_ngram_s,
    }


def _uncut(conversations: Sequence[Conversation]) -> list[Session]:
    """As text, since SmolLM2's template shows no tool calls."""
    texts = [Conversation(each.name, list(map(as_text, each.messages))) for each in conversations]
    return sessions_of(texts, None, token_counter(CPU_MODEL)).sessions
