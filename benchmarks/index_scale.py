"""What a large disk index costs. The manifest is real, and the chunks' files are holes that are never read."""

import gc
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.disk_files import FILE_BYTES, DiskFiles, aligned_buffer
from memplane.kvpool.tiers.manifest import Manifest, Row
from memplane.kvpool.tiers.slab import PAGE_BYTES

CHUNK_BYTES = 1 << 20
PREFIX_CHUNKS = 32
NUM_LOOKUPS = 20_000
_CHUNKS_PER_FILE = FILE_BYTES // (CHUNK_BYTES + PAGE_BYTES)
_PREFIXES_PER_APPEND = 2  # As the writer's batches are.


class IndexCost(NamedTuple):
    recovery_s: float
    bytes_per_chunk: float
    lookup_s: float


def measure_index(folder: Path, num_chunks: int) -> IndexCost:
    capacity = int(1.01 * (num_chunks // _CHUNKS_PER_FILE + 2) * FILE_BYTES)
    dram = 2 * PREFIX_CHUNKS * CHUNK_BYTES  # A lookup finds only what could pass through it.
    config = PoolConfig.model_validate({"dram": dram, "disks": [{"path": folder, "capacity": capacity}]})
    num_prefixes = num_chunks // PREFIX_CHUNKS
    _write_index(config, num_prefixes)
    # A new process, whose growth in resident memory is all the index's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_recover, config, num_prefixes).result()


def _prefix(number: int) -> list[Key]:
    noise = random.Random(number).randbytes(PREFIX_CHUNKS * KEY_BYTES)
    return [noise[start : start + KEY_BYTES] for start in range(0, len(noise), KEY_BYTES)]


def _write_index(config: PoolConfig, num_prefixes: int) -> None:
    (disk,) = config.disks
    files = DiskFiles(disk.path, disk.capacity)
    manifest = Manifest(disk.path)
    rows = []
    for file, num_bytes in enumerate(files.file_bytes):
        with files.path(file).open("wb") as hole:
            hole.truncate(num_bytes)
    for number in range(num_prefixes):
        keys = _prefix(number)
        used_s = time.time()
        for index, (parent, key) in enumerate(zip([None, *keys], keys, strict=False), number * PREFIX_CHUNKS):
            file, place = divmod(index, _CHUNKS_PER_FILE)
            rows.append(Row(key, parent, "default", file, place * (CHUNK_BYTES + PAGE_BYTES), CHUNK_BYTES, used_s))
        if (num_prefixes - 1 - number) % _PREFIXES_PER_APPEND == 0:
            manifest.append(rows)
            rows.clear()
    files.close()


def _recover(config: PoolConfig, num_prefixes: int) -> IndexCost:
    process = psutil.Process()
    rng = random.Random(0)
    before_bytes = process.memory_info().rss
    started_s = time.perf_counter()
    shard = ShardServer(config, [aligned_buffer(config.dram)])
    recovery_s = time.perf_counter() - started_s
    gc.freeze()
    shard.shard.placement.disks[0].leaves.coldest(time.time())  # A full disk has ranked its leaves.
    grown_bytes = process.memory_info().rss - before_bytes
    times_s = []
    for _ in range(NUM_LOOKUPS):
        keys = _prefix(rng.randrange(num_prefixes))
        started_s = time.perf_counter()
        found = shard.lookup(keys)
        times_s.append(time.perf_counter() - started_s)
        assert found.num_chunks == PREFIX_CHUNKS
    shard.close()
    return IndexCost(recovery_s, grown_bytes / (num_prefixes * PREFIX_CHUNKS), statistics.median(times_s))
