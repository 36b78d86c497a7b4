"""The shard actor: one on each node that has a replica. It owns that node's slabs."""

import os
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.actors.object_store import SlabError, create_slab
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.keys import Key
from memplane.kvpool.link import Greeting
from memplane.kvpool.messages import Found, Grant, Ticket
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.slab import Slab

NAMESPACE = "memplane"
MAX_SLAB_BYTES = 4 << 30


class ShardActor:
    """Ray runs its calls one at a time, and each caller's in order."""

    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._refs: list[ray.ObjectRef] = []
        self._slabs: list[Slab] = []
        self._opened: Shard | None = None

    def greet(self) -> Greeting:
        """Allocates the slabs. After a restart this fails until the engines have let go of the old ones."""
        if self._opened is None:
            num_slabs = -(-self._config.dram // MAX_SLAB_BYTES)
            while len(self._slabs) < num_slabs:
                ref, buffer = create_slab(self._config.dram // num_slabs)
                self._refs.append(ref)
                self._slabs.append(Slab(buffer))
            self._opened = Shard(self._slabs)
        return Greeting(self._opened.epoch, Process.current())

    @property
    def _shard(self) -> Shard:
        if self._opened is None:
            raise SlabError("The shard is waiting for room in the object store.")
        return self._opened

    def slab_refs(self) -> tuple[str, list[ray.ObjectRef]]:
        """Only this node may get these. Another would receive a copy."""
        return self._shard.epoch, self._refs

    def lookup(self, keys: Sequence[Key]) -> Found:
        return self._shard.lookup(keys, now_s=time.monotonic())

    def lease(self, ticket: Ticket, keys: Sequence[Key]) -> Grant:
        return self._shard.lease(ticket, keys, now_s=time.monotonic())

    def release(self, ticket: Ticket) -> None:
        if self._opened:
            self._opened.release(ticket)

    def reserve(self, ticket: Ticket, parent: Key | None, keys: Sequence[Key], chunk_bytes: int) -> Grant:
        self._shard.reap(Process.is_alive, now_s=time.monotonic())
        return self._shard.reserve(ticket, parent, keys, chunk_bytes, now_s=time.monotonic())

    def finish_write(self, ticket: Ticket, publish: bool) -> None:
        if self._opened:
            self._opened.finish_write(ticket, publish=publish)

    def describe(self) -> dict[str, Any]:
        self._shard.reap(Process.is_alive, now_s=time.monotonic())
        usage = self._shard.usage()
        dram = {"name": "dram", "bytes": usage.used_bytes, "chunks": usage.num_chunks, "capacity": usage.capacity_bytes}
        return {
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "transport": "local",
            "pending_writes": usage.num_pending_writes,
            "leases": usage.num_leases,
            "tiers": [dram],
        }


def shard_name(node_id: str) -> str:
    return f"shard-{node_id}"


def ensure_shard(config: PoolConfig) -> ActorHandle:
    """This node's shard, started if need be. It outlives the caller, and Ray restarts it if it dies."""
    node_id = ray.get_runtime_context().get_node_id()
    return (
        ray.remote(ShardActor)
        .options(
            name=shard_name(node_id),
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            max_restarts=-1,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        .remote(config)
    )


def all_shards() -> list[ActorHandle]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
    return [ray.get_actor(name, NAMESPACE) for name in names if name.startswith(shard_name(""))]
