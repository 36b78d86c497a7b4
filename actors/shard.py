"""The shard actor: one on each node that has a replica. It owns that node's slabs and disks."""

import asyncio
import gc
import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.actors.object_store import SlabError, create_slab
from memplane.actors.peers import NAMESPACE, RayPeers, find_shard, shard_name
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.events.journal import ShardEvents
from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import Greeting
from memplane.kvpool.messages import Found, Grant, Offer, Pin, Remote, Speeds, Ticket
from memplane.kvpool.policy.base import Turn
from memplane.kvpool.purge import Purge, Purged
from memplane.kvpool.tiers.slab import Buffer

if TYPE_CHECKING:
    from memplane.kvpool.server import ShardServer

MAX_SLAB_BYTES = 4 << 30
FLUSH_CALL_DEADLINE_S = 30.0
KEEP_PERIOD_S, LINGER_S = 5.0, 45.0
_THREADS = {
    "finding": 32,
    "lending": 32,
    "events": 128,
    "pinning": 16,
}  # These calls wait, and none may wait behind another kind.


class ShardActor:
    """Ray runs its calls one at a time, and each caller's in order, but for those of a concurrency group."""

    def __init__(self, config: PoolConfig, is_alone: bool) -> None:
        self._config, self._is_alone = config, is_alone
        self._unkept_s = 0.0
        if not is_alone:
            threading.Thread(
                target=self._retire_when_unused, args=(ray.get_runtime_context().current_actor,), daemon=True
            ).start()
        self._refs: list[ray.ObjectRef] = []
        self._buffers: list[Buffer] = []
        self._opened: ShardServer | None = None

    def greet(self) -> Greeting:
        """Opens the tiers. After a restart this fails until the engines have let go of the old slabs."""
        from memplane.kvpool.server import ShardServer  # Its callers import this file too, and need no Arrow.

        if self._opened is None:
            num_slabs = -(-self._config.dram // MAX_SLAB_BYTES)
            while len(self._buffers) < num_slabs:
                ref, buffer = create_slab(self._config.dram // num_slabs)
                self._refs.append(ref)
                self._buffers.append(buffer)
            peers = None if self._is_alone else RayPeers()
            self._opened = ShardServer(self._config, self._buffers, peers, awaits_purges=True)
            gc.freeze()  # Or each full collection would search every chunk that was recovered.
        return self._opened.greet()

    @property
    def _shard(self) -> "ShardServer":
        if self._opened is None:
            raise SlabError("The shard is waiting for room in the object store.")
        return self._opened

    def slab_refs(self) -> tuple[str, list[ray.ObjectRef]]:
        """Only this node may get these. Another would receive a copy."""
        return self._shard.greet().epoch, self._refs

    def lookup(self, keys: Sequence[Key]) -> Found:
        return self._shard.lookup(keys)

    @ray.method(concurrency_group="finding")
    def find_remote(self, keys: Sequence[Key], nodes: Sequence[str]) -> Remote | None:
        return self._shard.find_remote(keys, nodes)

    @ray.method(concurrency_group="lending")
    def lender(self, method: str, *arguments: object) -> object:
        return getattr(self._shard.lender, method)(*arguments)

    @ray.method(concurrency_group="finding")
    def inspector(self, method: str, *arguments: object) -> object:
        return getattr(self._shard.inspector, method)(*arguments)

    @ray.method(concurrency_group="events")
    def events(self, epoch: str | None, serial: int) -> tuple[ShardEvents, Speeds]:
        return self._shard.events(epoch, serial)

    @ray.method(concurrency_group="events")
    def keep(self) -> None:
        self._unkept_s = 0.0

    def lease(self, ticket: Ticket, keys: Sequence[Key], remote: Remote | None) -> Grant:
        return self._shard.lease(ticket, keys, remote)

    def reserve(self, ticket: Ticket, offer: Offer) -> Grant:
        return self._shard.reserve(ticket, offer)

    def release(self, ticket: Ticket) -> None:
        if self._opened:
            self._opened.release(ticket)

    def finish_write(self, ticket: Ticket, publish: bool) -> None:
        if self._opened:
            self._opened.finish_write(ticket, publish)

    def end_turn(self, request: str, turn: Turn) -> None:
        if self._opened:
            self._opened.end_turn(request, turn)

    def note_tool_call(self, request: str) -> None:
        if self._opened:
            self._opened.note_tool_call(request)

    def hold(self, name: str, keys: Sequence[Key], ttl_s: float) -> None:
        if self._opened:
            self._opened.hold(name, keys, ttl_s)

    @ray.method(concurrency_group="finding")
    def prefetch(self, guesses: Sequence[tuple[Sequence[Key], Sequence[str]]], budget_bytes: int) -> None:
        if self._opened:
            self._opened.prefetch(guesses, budget_bytes)

    @ray.method(concurrency_group="finding")
    def count(self, chains: Sequence[Sequence[Key]]) -> list[int]:
        return self._shard.count(chains)

    @ray.method(concurrency_group="pinning")
    def pin(self, pin: Pin) -> int | str:
        return self._shard.pin(pin)

    def purge(self, page: Sequence[Purge], latest: int) -> tuple[str, list[str], Purged]:
        """After its epoch and the identities of its disks. It opens them, if no engine has done so since a restart."""
        return self.greet().epoch, self._shard.disk_ids, self._shard.purge(page, latest)

    def flush(self, name: str) -> int | None:
        return self._shard.flush(name)

    def describe(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "pid": os.getpid(), **self._shard.describe()}

    def _retire_when_unused(self, own_handle: ActorHandle) -> None:
        """Ray's autoscaler removes no node that has an actor on it."""
        while self._unkept_s < LINGER_S:
            while self._unkept_s < LINGER_S:
                time.sleep(1)
                self._unkept_s += 1
            while self._opened and self._config.disks and self._opened.flush("last") is None:
                time.sleep(0.05)
        ray.kill(own_handle)


def ensure_shard(config: PoolConfig, *, is_alone: bool) -> ActorHandle:
    """This node's shard, started if need be. It outlives the caller, and Ray restarts it if it dies.

    `is_alone`: the cluster can have no other node.
    """
    node_id = ray.get_runtime_context().get_node_id()
    return (
        ray.remote(concurrency_groups=_THREADS)(ShardActor)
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
        .remote(config, is_alone)
    )


def keep_shard(config: PoolConfig) -> None:
    """Have a shard on this node for as long as this process lives. Run it on a thread."""
    while True:
        with suppress(ray.exceptions.RayError):
            shard = ensure_shard(config, is_alone=False)
            while True:
                ray.get(shard.keep.remote())
                time.sleep(KEEP_PERIOD_S)
        time.sleep(1)


def shard_nodes() -> list[str]:
    actors, prefix = ray.util.list_named_actors(all_namespaces=True), shard_name("")
    names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def all_shards() -> list[ActorHandle]:
    return list(map(find_shard, shard_nodes()))


async def flush_shard(shard: ActorHandle) -> int:
    """Write its DRAM to its disks. Returns how many chunks found no place. Raises RayError, TimeoutError."""
    name = uuid.uuid4().hex
    while (unwritten := await asyncio.wait_for(shard.flush.remote(name), FLUSH_CALL_DEADLINE_S)) is None:
        await asyncio.sleep(0.05)
    return unwritten


async def flush_shards() -> int:
    return sum(await asyncio.gather(*map(flush_shard, await asyncio.to_thread(all_shards))))
