"""The default `pool.dram` behind GPUs, and the room of a cluster in tokens.

A pool that is smaller than an engine's own cache holds only what that engine still has.
"""

import shutil

from pydantic import ByteSize

from memplane.cluster.config.schema import Config
from memplane.cluster.launch import preflight
from memplane.engine.channel.messages import ReplicaInfo
from memplane.kvpool.config import PoolConfig

_GIB = 1 << 30
_MOST_BYTES_PER_GPU = 128 * _GIB  # Every engine maps and pins the whole pool as it starts.
_ENGINES_SHARED_BYTES = _GIB  # vLLM's and NCCL's own queues, in /dev/shm.


def is_automatic(config: Config, num_gpus: int) -> bool:
    return num_gpus > 0 and "dram" not in config.pool.model_fields_set


def for_this_machine(config: Config, num_gpus: int) -> Config:
    memory = (preflight.available_bytes() - preflight.runtime_bytes(config)) // 2
    shared = shutil.disk_usage("/dev/shm").free - preflight.SPARE_STORE_BYTES - _ENGINES_SHARED_BYTES
    return _within(config, num_gpus, min(memory, shared))


def for_nodes(config: Config, num_gpus: int, store_bytes: int) -> Config:
    """Both are the least that a node with GPUs has. Others may use Ray's object store too."""
    return _within(config, num_gpus, store_bytes * 3 // 4)


def _within(config: Config, num_gpus: int, room_bytes: int) -> Config:
    if not is_automatic(config, num_gpus):
        return config
    num_used = min(num_gpus, sum(model.max_replicas * model.num_workers for model in config.models))
    dram = max(config.pool.dram, min(room_bytes // _GIB * _GIB, num_used * _MOST_BYTES_PER_GPU))
    return config.model_copy(update={"pool": config.pool.model_copy(update={"dram": ByteSize(dram)})})


def describe_room(name: str, info: ReplicaInfo, pool: PoolConfig) -> str:
    """The pool's figures are for this model alone, and leave out checkpoints."""
    cache = info.cache
    engine = f"'{name}' has a context of {info.max_tokens:,} tokens, room for {cache.capacity_tokens:,} in each engine"
    if cache.why_not_pooled:
        return f"{engine}."

    def tokens(num_bytes: int) -> str:
        return f"{num_bytes // cache.chunk_bytes * cache.chunk_tokens:,}"

    disks = f" and {tokens(sum(disk.capacity for disk in pool.disks))} on its disks" if pool.disks else ""
    return f"{engine}, and up to {tokens(pool.dram)} in a node's {preflight.readable(pool.dram)} of pool.dram{disks}."
