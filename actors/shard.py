"""The shard actor: one on each node that has a replica. It owns that node's slabs and disks."""

import gc
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.actors.mounted_secret import load_secret
from memplane.actors.names import NAMESPACE, SHARD_PREFIX
from memplane.actors.object_store import SlabError, create_slab
from memplane.actors.secret import cluster_secret
from memplane.actors.slabs import ObjectStoreSlabs
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.host import ShardHost
from memplane.kvpool.link import LocalShard
from memplane.kvpool.tiers.slab import Buffer
from memplane.wire.frames import Address

MAX_SLAB_BYTES = 4 << 30
ADDRESS_DEADLINE_S = 5.0
KEEP_PERIOD_S = 5.0
LINGER_S = 45.0


class ShardActor:
    def __init__(self, config: PoolConfig, is_alone: bool) -> None:
        load_secret()
        self._config = config
        self._is_alone = is_alone
        self._unkept_s = 0.0
        self._refs: list[ray.ObjectRef] = []
        self._buffers: list[Buffer] = []
        self._host: ShardHost | None = None
        self._address: Address | None = None
        if not is_alone:
            own_handle = ray.get_runtime_context().current_actor
            threading.Thread(target=self._retire_when_unused, args=(own_handle,), daemon=True).start()

    def open(self) -> Address:
        """Opens the tiers. After a restart this fails until the engines have let go of the old slabs."""
        if self._host is None:
            num_slabs = -(-self._config.dram // MAX_SLAB_BYTES)
            while len(self._buffers) < num_slabs:
                ref, buffer = create_slab(self._config.dram // num_slabs)
                self._refs.append(ref)
                self._buffers.append(buffer)
            node = ray.get_runtime_context().get_node_id()
            self._host = ShardHost(
                self._config, self._buffers, RayShardDirectory(), node, is_alone=self._is_alone, awaits_purges=True
            )
            gc.freeze()  # Or each full collection would search every chunk that was recovered.
        if self._address is None:
            self._address = self._host.listen(_socket_path(), ray.util.get_node_ip_address())
        return self._address

    def slab_refs(self) -> tuple[str, list[ray.ObjectRef]]:
        """After its epoch. Only this node may get these: another would receive a copy."""
        self.open()
        assert self._host
        return self._host.server.shard.epoch, self._refs

    @ray.method(concurrency_group="keeping")
    def keep(self) -> None:
        self._unkept_s = 0.0

    @ray.method(concurrency_group="keeping")
    def config(self) -> PoolConfig:
        return self._config

    def _retire_when_unused(self, own_handle: ActorHandle) -> None:
        """Ray's autoscaler removes no node that has an actor on it."""
        while self._unkept_s < LINGER_S:
            while self._unkept_s < LINGER_S:
                time.sleep(KEEP_PERIOD_S)
                self._unkept_s += KEEP_PERIOD_S
            if self._host and self._config.can_flush:
                self._host.server.flush()
        ray.kill(own_handle)


class RayShardDirectory:
    """A ShardDirectory of Ray's named actors."""

    def __init__(self) -> None:
        self.secret = cluster_secret()

    def nodes(self) -> list[str]:
        try:
            return _shard_nodes()
        except ray.exceptions.RayError as error:
            raise ConnectionError(f"Ray did not list the shards ({type(error).__name__})") from None

    def address(self, node: str) -> Address:
        """A shard that has been restarted opens its tiers."""
        try:
            return ray.get(ray.get_actor(SHARD_PREFIX + node, NAMESPACE).open.remote(), timeout=ADDRESS_DEADLINE_S)
        except (ValueError, ray.exceptions.RayError) as error:
            raise ConnectionError(f"that node's shard is away ({type(error).__name__})") from None


def ensure_shard(config: PoolConfig, *, is_alone: bool) -> ActorHandle:
    """This node's shard, started if need be. It outlives the caller, and Ray restarts it if it dies.

    `is_alone`: the cluster can have no other node.
    """
    node_id = ray.get_runtime_context().get_node_id()
    return (
        ray.remote(concurrency_groups={"keeping": 1})(ShardActor)
        .options(
            name=SHARD_PREFIX + node_id,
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


def open_shard(shard: ActorHandle) -> None:
    """Wait until it serves. Raises SlabError or DiskError."""
    try:
        ray.get(shard.open.remote())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def keep_shard(config: PoolConfig) -> None:
    """Have a shard on this node for as long as this process lives. Run it on a thread."""
    while True:
        with suppress(ray.exceptions.RayError):
            shard = ensure_shard(config, is_alone=False)
            while True:
                ray.get(shard.keep.remote())
                time.sleep(KEEP_PERIOD_S)
        time.sleep(1)


def all_shards() -> list[ActorHandle]:
    shards = []
    for node in _shard_nodes():
        with suppress(ValueError):  # It has just left.
            shards.append(ray.get_actor(SHARD_PREFIX + node, NAMESPACE))
    return shards


def local_shard() -> LocalShard:
    """How an engine that this process starts can reach this node's shard. Raises SlabError."""
    context = ray.get_runtime_context()
    source = f"{ObjectStoreSlabs.__module__}:{ObjectStoreSlabs.__name__}"
    node = {"address": context.gcs_address, "node_ip": ray.util.get_node_ip_address(), "node_id": context.get_node_id()}
    return LocalShard(str(_socket_path()), source, node)


def _shard_nodes() -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]
    return [name.removeprefix(SHARD_PREFIX) for name in names if name.startswith(SHARD_PREFIX)]


def _socket_path() -> Path:
    """Beside the object store's socket and no longer than that, which Ray has seen to fit the limit of 107 bytes."""
    node_id = ray.get_runtime_context().get_node_id()
    (store_socket,) = (node["ObjectStoreSocketName"] for node in ray.nodes() if node["NodeID"] == node_id)
    folder = Path(store_socket).with_name(f"kv{node_id[:8]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise SlabError(f"Other users can open {folder}, where the KV pool's socket goes. Remove it.")
    return folder / "s"
