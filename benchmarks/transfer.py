"""`bench transfer`: one shard's read of another's chunks, against a bare socket and against `ray.get`.

A read is of new chunks, and is timed from the lease to the last checksum. `remote_over_tcp` compares its speed with a
bare socket that has no checksum. Over TCP, UCX copies each byte once more than a socket does, and both ends compute
checksums. `remote_over_ray_get` compares it with the faster of `ray.get` of one object and of an object for each chunk.
`idle_shard_cores` is an idle shard's share of a core, with a router following it.
"""

import os
import socket
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.actors.shard import RayShardDirectory, all_shards, ensure_shard, keep_shard, local_shard, open_shard
from memplane.actors.slabs import ObjectStoreSlabs
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.disk_speed import CHUNK_BYTES
from memplane.benchmarks.result import Result, dots
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.messages import LeaseId, StoreRequest
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import PENDING, Slab
from memplane.wire.client import BlockingClient

NUM_CHUNKS = 128
NUM_BYTES = NUM_CHUNKS * CHUNK_BYTES
POOL = PoolConfig.model_validate({"dram": "512MiB"})
STORE_BYTES = POOL.dram + 4 * NUM_BYTES
IDLE_S = 10.0
CALL_DEADLINE_S = 30.0


class _Probe:
    """Stands where an engine would, on one node."""

    def __init__(self) -> None:
        open_shard(ensure_shard(POOL, is_alone=False))
        threading.Thread(target=keep_shard, args=(POOL,), daemon=True).start()
        directory = RayShardDirectory()
        address = directory.address(ray.get_runtime_context().get_node_id())
        self._shard = BlockingClient(address, directory.secret, CALL_DEADLINE_S)
        self._slabs = list(map(Slab, ObjectStoreSlabs(**local_shard().slab_arguments).map().buffers))
        self._lease_id = LeaseId(Process.current(), 0)
        self._content = np.random.default_rng(0).integers(0, 256, (NUM_CHUNKS, CHUNK_BYTES), np.uint8)
        self._landing = np.ones_like(self._content)
        self._server = socket.create_server((ray.util.get_node_ip_address(), 0))

    def store(self, keys: list[Key]) -> None:
        (grant,) = self._shard.call(ShardServer.reserve, self._lease_id, [StoreRequest("", None, keys, CHUNK_BYTES)])
        for slot, chunk in zip(grant.slots, self._content, strict=True):
            self._slabs[slot.slab].data[slot.offset :][:CHUNK_BYTES] = chunk
        self._shard.call(ShardServer.finish_write, self._lease_id, True)

    def time_pool(self, keys: list[Key], node: str) -> float:
        remote = self._shard.call(ShardServer.find_remote, keys, [node])
        started_s = time.perf_counter()
        slots = self._shard.call(ShardServer.lease, self._lease_id, keys, remote).slots
        while slots and self._slabs[slots[-1].slab].generation(slots[-1].offset) & PENDING:
            time.sleep(0.001)
        time_s = time.perf_counter() - started_s
        landed = (self._slabs[slot.slab].data[slot.offset :][:CHUNK_BYTES] for slot in slots)
        found = self._shard.call(ShardServer.lookup, keys)
        is_whole = len(found.slots) == NUM_CHUNKS and all(map(np.array_equal, landed, self._content))
        self._shard.call(ShardServer.release, self._lease_id)
        return time_s if is_whole else 0.0

    def transport(self) -> str:
        return self._shard.call(ShardServer.describe)["transport"]

    def address(self) -> Any:
        return self._server.getsockname()[:2]

    def send(self) -> None:
        with self._server.accept()[0] as connection:
            while connection.recv(1):
                connection.sendall(self._content.data)

    def time_socket(self, address: Any, flags: int) -> float:
        """Of the second of two passes, when TCP's window has grown."""
        with socket.create_connection(address) as connection:
            for _ in range(2):
                started_s = time.perf_counter()
                rest = self._landing.reshape(-1).data
                connection.send(b"?")
                while rest:
                    rest = rest[connection.recv_into(rest, 0, flags) :]
            return time.perf_counter() - started_s

    def put(self, num_objects: int) -> list[Any]:
        return [ray.put(part) for part in np.split(self._content, num_objects)]

    def time_get(self, references: list[Any]) -> float:
        started_s = time.perf_counter()
        ray.get(references)
        return time.perf_counter() - started_s

    def idle_share(self) -> float:
        """Of a core, while a router follows its journal."""
        process = psutil.Process(self._shard.call(ShardServer.identify).process.pid)
        events, _ = self._shard.call(ShardServer.events, None, 0)
        used_s = sum(process.cpu_times()[:2])
        started_s = time.monotonic()
        while time.monotonic() - started_s < IDLE_S:
            events, _ = self._shard.call(ShardServer.events, events.epoch, events.serial)
        return (sum(process.cpu_times()[:2]) - used_s) / (time.monotonic() - started_s)


def measure(rounds: int, progress: Callable[[str], None]) -> Result:
    """Needs this process joined to a Ray cluster."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")][-2:]
    if len(nodes) < 2 or all_shards():
        raise BenchmarkError(
            "It needs two Ray nodes with CPUs, and no memplane on the cluster. Give another --address."
        )
    holder, reader = (
        ray.remote(_Probe).options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in nodes
    )
    try:
        times_s = []
        for index in range(rounds + 1):
            progress(f"Round {index} of {rounds}" if index else "Warming up")
            times_s.append(_run_round(holder, reader, nodes[0]))
        progress("Watching an idle shard")
        idle_share = max(ray.get([probe.idle_share.remote() for probe in (holder, reader)]))
        transport = ray.get(reader.transport.remote())
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or type(error).__name__
        raise BenchmarkError(
            f"A node failed ({cause}). Each needs an object store of {STORE_BYTES >> 20} MiB."
        ) from None
    finally:
        for actor in (holder, reader, *all_shards()):
            ray.kill(actor)

    speeds = {way: [NUM_BYTES / 1e9 / each[way] for each in times_s[1:]] for way in times_s[0]}
    pool, *others = map(statistics.median, speeds.values())
    tcp = max(others[:2])
    ray_get = max(others[2:])
    figures = {"remote_over_tcp": pool / tcp, "remote_over_ray_get": pool / ray_get, "idle_shard_cores": idle_share}
    figures |= {"remote_gb_s": pool, "tcp_gb_s": tcp, "ray_get_gb_s": ray_get}
    method = (
        f"Medians of {rounds} reads of {NUM_CHUNKS} new chunks of {CHUNK_BYTES} bytes between two nodes, over "
        f"{transport}, from the lease until the last has passed its checksum. Against the faster of two ways to read "
        "one socket, with no checksum, and the faster of ray.get of one object and of an object a chunk."
    )
    return Result("transfer", method, figures, dots(speeds, "GB/s; a dot for each round", "linear"))


def _run_round(holder: Any, reader: Any, holder_node: str) -> dict[str, float]:
    keys = [os.urandom(KEY_BYTES) for _ in range(NUM_CHUNKS)]
    ray.get(holder.store.remote(keys))
    times_s = {"pool": ray.get(reader.time_pool.remote(keys, holder_node))}
    if not times_s["pool"]:
        raise BenchmarkError("The chunks did not arrive. Check that the nodes can reach each other on every port.")
    address = ray.get(holder.address.remote())
    for name, flags in (("socket", 0), ("socket, one call", socket.MSG_WAITALL)):
        times_s[name], _ = ray.get([reader.time_socket.remote(address, flags), holder.send.remote()])
    for name, count in (("ray.get, one object", 1), ("ray.get, by chunk", NUM_CHUNKS)):
        times_s[name] = ray.get(reader.time_get.remote(ray.get(holder.put.remote(count))))
    return times_s
