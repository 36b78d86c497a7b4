"""Times the pool's loads and stores against one plain copy of as many bytes."""

import os
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from memplane.benchmarks.data import BenchmarkError
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import block_copier
from memplane.kvpool.config import Codec
from memplane.kvpool.hit import Hit, find_chunks
from memplane.kvpool.index.keys import KEY_BYTES
from memplane.kvpool.link import LocalShard
from memplane.kvpool.mover import Chunks, Mover

NUM_ROUNDS = 15


class Shape(NamedTuple):
    num_blocks: int
    block: tuple[int, int, int, int]
    """Layers, KV heads, tokens, and twice the size of a head."""
    dtype: torch.dtype


SMOLLM2_135M_AT_2K = Shape(63, (30, 3, 32, 128), torch.float32)
QWEN3_8B_AT_32K = Shape(512, (36, 8, 64, 256), torch.bfloat16)


class Speeds(NamedTuple):
    """Medians. The first three are in GB/s of the engine's blocks."""

    load: float
    store: float
    plain: float
    lookup_s: float


def measure_copies(shard: LocalShard, shape: Shape, device: str, codec: Codec = "exact") -> Speeds:
    """As in an engine, a lookup comes before each load, and a check after it. The blocks lie scattered in the cache."""
    cache = torch.ones(2 * shape.num_blocks, *shape.block, dtype=shape.dtype, device=device)
    copier = block_copier(cache.unbind(1)) if codec == "exact" else CodedBlockCopier(cache.unbind(1), codec)
    num_bytes = cache[0].nbytes * shape.num_blocks
    plain_copy = _plain_copy(num_bytes, device)
    mover = Mover(shard, copier, 1)
    rng = random.Random(0)
    times_s: list[list[float]] = []
    try:
        for _ in range(NUM_ROUNDS):
            keys = [os.urandom(KEY_BYTES) for _ in range(shape.num_blocks)]
            sources, targets = (rng.sample(range(len(cache)), shape.num_blocks) for _ in range(2))
            store_s, _ = _timed(mover.store, [Chunks("", None, keys, sources)])
            lookup_s, hit = _timed(find_chunks, mover.link, keys)
            if not isinstance(hit, Hit):
                raise BenchmarkError("The shard does not answer. See its log.")
            plain_s, _ = _timed(plain_copy)  # In between, so that it also drives the slots out of the CPU's caches.
            load_s, num_loaded = _timed(mover.load, keys, hit.parts[0], targets)
            if num_loaded != len(keys):
                raise BenchmarkError(f"The pool gave back {num_loaded} of {len(keys)} chunks. See the shard's log.")
            times_s.append([load_s, store_s, plain_s, lookup_s])
    finally:
        mover.link.close()
    load_s, store_s, plain_s, lookup_s = map(statistics.median, zip(*times_s, strict=True))
    return Speeds(num_bytes / load_s / 1e9, num_bytes / store_s / 1e9, num_bytes / plain_s / 1e9, lookup_s)


def _plain_copy(num_bytes: int, device: str) -> Callable[[], object]:
    source = torch.ones(num_bytes, dtype=torch.uint8, pin_memory=device != "cpu")
    target = torch.ones(num_bytes, dtype=torch.uint8, device=device)
    if device == "cpu":
        return lambda: np.copyto(target.numpy(), source.numpy())

    def copy_to_gpu() -> None:
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return copy_to_gpu


def _timed(function: Callable[..., object], *args: object) -> tuple[float, object]:
    started_s = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - started_s, result
