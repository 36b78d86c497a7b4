"""Times a disk tier's reads against bare direct reads of the same files."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memplane.benchmarks.data import BenchmarkError
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import KEY_BYTES
from memplane.kvpool.messages import LeaseId, StoreRequest
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.tiers.slab import PAGE_BYTES, Buffer

CHUNK_BYTES = 30 * 3 * 32 * 128 * 4  # SmolLM2-135M in float32.
NUM_CHUNKS = 512
NUM_ROUNDS = 7
_THREAD_COUNTS = (1, 4, 16)


class DiskSpeeds(NamedTuple):
    """GB/s in each round."""

    pool: list[float]
    device: list[float]
    """With the number of threads that has the best median."""


def measure_reads(folder: Path) -> DiskSpeeds:
    """The pool's time runs from a lease to the last chunk's landing, checksums included."""
    config = PoolConfig.model_validate({"disks": [{"path": folder, "capacity": "1GiB"}]})
    memory = aligned_buffer(config.dram)
    memory[:] = np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8), len(memory))
    keys = [os.urandom(KEY_BYTES) for _ in range(NUM_CHUNKS)]
    lease_id = LeaseId(Process.current(), 0)
    shard = ShardServer(config, [memory])
    try:
        shard.reserve(lease_id, [StoreRequest("", None, keys, CHUNK_BYTES)])
        shard.finish_write(lease_id, publish=True)
        num_unwritten = shard.flush()
    finally:
        shard.close()
    if num_unwritten or not shard.shard.placement.disks[0].describe()["direct_io"]:
        raise BenchmarkError(f"{folder.parent} is full, or takes no direct I/O. Give --folder one on an SSD.")

    pool_s: list[float] = []
    device_s: dict[int, list[float]] = {count: [] for count in _THREAD_COUNTS}
    for _ in range(NUM_ROUNDS):
        for count, times_s in device_s.items():
            times_s.append(_read_directly(folder / "chunks-0000.kv", memory, count))
        shard = ShardServer(config, [memory])  # Its DRAM is empty.
        try:
            started_s = time.perf_counter()
            shard.lease(lease_id, keys)
            while shard.shard.dram.unready:
                time.sleep(0.001)
            pool_s.append(time.perf_counter() - started_s)
            if len(shard.lookup(keys).slots) != NUM_CHUNKS:
                raise BenchmarkError(f"Chunks written to {folder.parent} did not read back. Check that disk.")
        finally:
            shard.close()
    best_s = min(device_s.values(), key=statistics.median)
    return DiskSpeeds(*([NUM_CHUNKS * CHUNK_BYTES / 1e9 / time_s for time_s in each] for each in (pool_s, best_s)))


def _read_directly(path: Path, memory: Buffer, num_threads: int) -> float:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_share(first: int) -> None:
        for index in range(first, NUM_CHUNKS, num_threads):
            os.preadv(
                descriptor, [memory[index * CHUNK_BYTES :][:CHUNK_BYTES].data], index * (CHUNK_BYTES + PAGE_BYTES)
            )

    try:
        with ThreadPoolExecutor(num_threads) as threads:
            started_s = time.perf_counter()
            list(threads.map(read_share, range(num_threads)))
            return time.perf_counter() - started_s
    finally:
        os.close(descriptor)
