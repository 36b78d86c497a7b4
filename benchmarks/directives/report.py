"""`bench directives`: what a splice saves and changes, and whether a pin holds.

The conversations are MLPerf's, with each reply's reasoning and calls as its text. For an early edit, the first tool
result in a session of about 3,000 tokens is replaced, with warming off. Each edit is followed by three questions, and
two answers agree if 16 greedy tokens are equal.

The figures:
- `recompute_over_splice`: time to the first token after the edit.
- `recompute_equals_fresh`: the share of recomputed answers that equal an uncached request's.
- `splice_agrees_with_original`, `splice_agrees_with_edited`: the spliced answers that equal those to each prompt. Read
  them beside `original_agrees_with_edited`, the same share between the two prompts.
- `first_layer_key_error`: the largest difference between spliced and fresh KV in the first layer, over its largest
  number. Both are read back from disk.
- `prefilled_over_client`: the tokens prefilled over the shortest conversation, the cluster's own requests included,
  when `cut_tool_output` splices, over a client that makes the same cuts. Every token must be prefilled once, which sets
  a floor. With `after_turns` at 2, the client computes only one turn again after each cut; a later cut would cost it
  more.
- `pinned_hit_share`, `unpinned_hit_share`: what a session reuses after a flood of three times DRAM and disk, over what
  it did before.
"""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from memplane.benchmarks.client import DEADLINE_S, Client
from memplane.benchmarks.directives import replay
from memplane.benchmarks.directives.conversations import Chat, opening
from memplane.benchmarks.directives.edits import ANSWER_TOKENS, QUESTIONS, Edits
from memplane.benchmarks.directives.stored_kv import BLOCK_TOKENS
from memplane.benchmarks.model_files import kv_shape, tokenizer_of
from memplane.benchmarks.result import Result, dots
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import default_model
from memplane.engine.download import model_folder

CONTEXT_TOKENS = 3000
MAX_TOKENS = 9216
ENGINE_TOKENS = 10_000
DRAM_TOKENS = 20_000
DISK_TOKENS = 4000
FLOOD_POOLS = 3
FLOOD_PROMPT_TOKENS = 512


def cluster_config(model_name: str | None, folder: Path) -> Config:
    model = default_model(model_name or CPU_MODEL, replicas=1)
    token_bytes = kv_shape(model.name, "float32").token_bytes
    model.engine_args.update(dtype="float32", max_model_len=MAX_TOKENS, block_size=BLOCK_TOKENS)
    model.engine_args.update(kv_cache_memory_bytes=ENGINE_TOKENS * token_bytes)
    # Even cut, no conversation fits SmolLM2's 8,192 positions. Past them, the replay only counts tokens.
    trained = json.loads((model_folder(model.name) / "config.json").read_text()).get("max_position_embeddings", 0)
    if trained < MAX_TOKENS:
        model.engine_args.update(hf_overrides={"max_position_embeddings": MAX_TOKENS})
    pool = {
        "dram": DRAM_TOKENS * token_bytes,
        "disks": [{"path": folder / "kv", "capacity": DISK_TOKENS * token_bytes}],
    }
    document = {"http": {"port": free_port()}, "state_dir": folder / "state", "models": [model], "pool": pool}
    return Config.model_validate(document)


def measure(config: Config, chats: Sequence[Chat], rounds: int, progress: Callable[[str], None]) -> Result:
    """Needs the cluster of `config` running."""
    name = config.models[0].name
    with httpx.Client(timeout=DEADLINE_S, trust_env=False) as http:
        client = Client(http, config.http.url, tokenizer_of(name))
        edits = Edits(client)
        short = opening(chats[0], DISK_TOKENS // 4, client.count)
        key_error = edits.key_error(short, config.pool.disks[0].path, kv_shape(name, "float32"))
        for number in range(rounds):
            progress(f"An early edit, {number + 1} of {rounds}")
            edits.run(opening(chats[number % len(chats)], CONTEXT_TOKENS, client.count))
        progress("A whole conversation")
        totals = replay.replay(client, min(chats, key=len))
        progress("Flooding the pool")
        hits = _flood(client, [opening(chat, CONTEXT_TOKENS, client.count) for chat in chats[-2:]])
    figures = edits.figures() | {"first_layer_key_error": key_error}
    figures["prefilled_over_client"] = totals["session_prefilled"] / totals["client_prefilled"]
    method = (
        f"{name}, float32, one replica, over HTTP, on the MLPerf conversations. {rounds} edits with warming off, "
        f"in prompts of {min(edits.lengths)} to {max(edits.lengths)} tokens; "
        f"agreement is of {ANSWER_TOKENS} greedy tokens, for "
        f"{len(QUESTIONS)} questions each. The conversation with the fewest turns is replayed whole."
    )
    plot = dots(edits.ttfts_s, "seconds to the first token after an edit; a dot for each")
    return Result(
        "directives", method, figures | {f"replay_{key}": count for key, count in totals.items()} | hits, plot
    )


def _flood(client: Client, chats: Sequence[Chat]) -> dict[str, float]:
    """Of the tokens that a session could reuse before the flood, the share that it can after."""

    def reused(session: str, chat: Chat) -> int:
        reply = client.call("/v1/chat/completions", {"messages": [], "max_tokens": 1, "memplane": {"session": session}})
        client.call(f"/v1/sessions/{session}/rollback", {"messages": len(chat)})
        return sum(reply["memplane"]["reused"].values())

    sessions = {
        name: (client.call("/v1/sessions", {"messages": chat})["id"], chat)
        for name, chat in zip(("pinned", "unpinned"), chats, strict=True)
    }
    before = {name: max(reused(*each), reused(*each)) for name, each in sessions.items()}
    client.call(f"/v1/sessions/{sessions['pinned'][0]}/directives", {"directives": [{"op": "pin", "ttl_s": 7200}]})
    rng = random.Random(0)
    for _ in range(-(-FLOOD_POOLS * (DRAM_TOKENS + DISK_TOKENS) // FLOOD_PROMPT_TOKENS)):
        client.call(
            "/v1/completions", {"prompt": rng.choices(range(100, 30_000), k=FLOOD_PROMPT_TOKENS), "max_tokens": 1}
        )
    return {f"{name}_hit_share": reused(*each) / before[name] for name, each in sessions.items()}
