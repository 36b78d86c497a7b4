"""`bench tiers`: what a disk hit saves after a restart, how fast the disk is read, and what a large index costs.

`recompute_over_disk` sends the prompts of `bench reuse` cold, and again after the cluster has stopped and started.
`disk_over_device` compares reads into the pool, checksums included, with bare direct reads of the same file by the best
of 1, 4 and 16 threads.

`recovery_s` is the time to open a real manifest of a million chunks, and `bytes_per_chunk` is the growth in resident
memory from that. `lookup_1m_over_100k` compares a lookup of 32 chunks among a million with one among 100,000.
"""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import httpx

from memplane.benchmarks import reuse
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.disk_speed import CHUNK_BYTES, NUM_CHUNKS, NUM_ROUNDS, measure_reads
from memplane.benchmarks.index_scale import PREFIX_CHUNKS, measure_index
from memplane.benchmarks.result import Result, dots
from memplane.benchmarks.timing import Timed, time_chat
from memplane.cluster.config.schema import Config
from memplane.kvpool.config import DiskConfig

Cluster = Callable[[Config], AbstractContextManager[None]]


def measure(
    folder: Path, model: str | None, text: Path | None, rounds: int, cluster: Cluster, progress: Callable[[str], None]
) -> Result:
    """`folder` is empty, and on the disk to be measured."""
    config = reuse.cluster_config(model, folder / "state", num_replicas=1)
    disk = DiskConfig.model_validate({"path": folder / "kv", "capacity": "64GiB"})
    config = config.model_copy(update={"pool": config.pool.model_copy(update={"disks": [disk]})})
    prompts = reuse.cut_prompts(config, text, rounds)

    progress("Timing reads")
    speeds = measure_reads(folder / "reads")
    progress("Indexing a million chunks")
    small, large = (measure_index(folder / f"index-{count}", count) for count in (100_000, 1_000_000))
    runs = {}
    for kind in ("recompute", "disk"):
        with cluster(config):
            progress(f"Sending {rounds} prompts, and one to warm up")
            runs[kind] = _send(config, prompts, [] if kind == "recompute" else ["disk"])[1:]

    ttfts_s = {kind: [each.first_token_s for each in timed] for kind, timed in runs.items()}
    recompute_s, disk_s = map(statistics.median, ttfts_s.values())
    pool_gb_s, device_gb_s = map(statistics.median, speeds)
    figures = {
        "disk_over_device": pool_gb_s / device_gb_s,
        "disk_gb_s": pool_gb_s,
        "device_gb_s": device_gb_s,
        "recompute_over_disk": recompute_s / disk_s,
        "recompute_ttft_s": recompute_s,
        "disk_ttft_s": disk_s,
        "equal_tokens_share": statistics.mean(a.token_ids == b.token_ids for a, b in zip(*runs.values(), strict=True)),
        "recovery_s": large.recovery_s,
        "bytes_per_chunk": large.bytes_per_chunk,
        "lookup_1m_over_100k": large.lookup_s / small.lookup_s,
        "lookup_1m_s": large.lookup_s,
        "lookup_100k_s": small.lookup_s,
    }
    method = (
        f"Reads: medians of {NUM_ROUNDS} rounds of {NUM_CHUNKS} chunks of {CHUNK_BYTES} bytes into memory, checksums "
        "included, against direct reads of the same file with the best of 1, 4 and 16 threads. First token: "
        f"{config.models[0].name}, one replica, medians over {rounds} prompts of about 2,000 tokens, sent cold and "
        f"again after the cluster has stopped and started. Index: a million chunks in prefixes of {PREFIX_CHUNKS}, "
        "in a real manifest over empty files; memory is the growth of the resident set, and a lookup is of one prefix."
    )
    return Result("tiers", method, figures, dots(ttfts_s, "seconds to the first token; a dot for each prompt"))


def _send(config: Config, prompts: list[str], expected_tiers: list[str]) -> list[Timed]:
    runs = []
    with httpx.Client(timeout=600, trust_env=False) as client:
        for index, prompt in enumerate(prompts):
            runs.append(time_chat(client, config.http.url, reuse.request_body(prompt, index)))
            account = runs[-1].last_chunk["memplane"]
            if [tier for tier, count in account["reused"].items() if count] != expected_tiers:
                raise BenchmarkError(f"A request reported {account}. Choose a model that the pool can carry.")
    return runs
