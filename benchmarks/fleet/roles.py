"""Long prompts among running streams, on two engines that both do everything, and on one for each role."""

import asyncio
import random
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.fleet.streams import Reading, new_client, read
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.namespaces import NamespaceCluster
from memplane.benchmarks.overhead.random_model import ON_CPU
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES, free_port
from memplane.engine.config import ModelConfig

NUM_STREAMS = 6
STREAM_TOKENS = 320
NUM_PROMPTS = 6
PROMPT_TOKENS = 1100
PROMPT_PERIOD_S = 5.0
REPLY_TOKENS = 8
STEP_TOKENS = 256
POOL_BYTES = 512 << 20
ARMS: dict[str, object] = {"mixed": 2, "split": {"prefill": 1, "decode": 1}}

METHOD = (
    f"{CPU_MODEL} in float32, on two namespace nodes with one engine each. {NUM_STREAMS} streams of {STREAM_TOKENS} "
    f"tokens run while a new prompt of {PROMPT_TOKENS} tokens arrives every {PROMPT_PERIOD_S:g} s, {NUM_PROMPTS} in "
    f"all. Both arms prefill in steps of {STEP_TOKENS} tokens, which shortens the mixed engines' stalls. The gaps are "
    "those of the streams, as their client sees them."
)


def measure(folder: Path, progress: Callable[[str], object]) -> dict[str, float]:
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 512 << 20}
    args |= {"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 64}
    figures: dict[str, float] = {}
    replies = []
    nodes = NamespaceCluster(2, POOL_BYTES + SPARE_STORE_BYTES)
    nodes.variables |= ON_CPU
    with nodes:
        for arm, replicas in ARMS.items():
            progress(f"Running streams and long prompts on {arm} engines")
            model = ModelConfig.model_validate({"name": CPU_MODEL, "replicas": replicas, "engine_args": args})
            port = free_port()
            with memplane_up(model, {"http": {"port": port}, "pool": {"dram": POOL_BYTES}}, nodes.address, ON_CPU):
                streams, prompts = asyncio.run(_run(f"http://127.0.0.1:{port}"))
            gaps_s = [gap_s for stream in streams for gap_s in stream.gaps_s]
            figures[f"{arm}_inter_token_p99_s"] = float(np.percentile(gaps_s, 99))
            figures[f"{arm}_inter_token_mean_s"] = statistics.mean(gaps_s)
            figures[f"{arm}_long_ttft_s"] = statistics.mean(each.times_s[0] - each.sent_s for each in prompts)
            figures[f"{arm}_handed_over"] = sum("prefill_replica" in (each.account or ()) for each in prompts)
            replies.append([each.tokens for each in (*streams, *prompts)])
    return {
        "inter_token_p99_over_mixed": figures["split_inter_token_p99_s"] / figures["mixed_inter_token_p99_s"],
        "equal_replies_share": statistics.mean(mixed == split for mixed, split in zip(*replies, strict=True)),
        **figures,
    }


async def _run(url: str) -> tuple[list[Reading], list[Reading]]:
    rng = random.Random(0)

    def words(count: int) -> list[int]:
        return rng.choices(range(100, 30000), k=count)

    async with new_client(url) as client:
        await asyncio.gather(*(read(client, words(STEP_TOKENS + 40), 2, Reading()) for _ in range(2)))  # To warm up.
        async with asyncio.TaskGroup() as tasks:
            streams = [Reading() for _ in range(NUM_STREAMS)]
            for stream in streams:
                tasks.create_task(read(client, words(16), STREAM_TOKENS, stream))
            prompts = []
            for number in range(NUM_PROMPTS):
                await asyncio.sleep(PROMPT_PERIOD_S if number else 1)
                prompts.append(Reading())
                tasks.create_task(read(client, words(PROMPT_TOKENS), REPLY_TOKENS, prompts[-1]))
    if not all(each.account for each in (*streams, *prompts)):
        raise BenchmarkError("A request failed, so the figures would mean nothing. Run it again on a quiet machine.")
    return streams, prompts
