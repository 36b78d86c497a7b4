"""Runs loads and stores on background threads, and collects their ends."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from memplane.engine.connector.identity import blocks_per_chunk
from memplane.engine.connector.jobs import Jobs, Load
from memplane.kernels.block_copy import BlockCopier
from memplane.kvpool.link import ShardClient
from memplane.kvpool.mover import Mover

logger = logging.getLogger(__name__)
DISK_LOAD_THREADS = 4


class WorkerHalf:
    """Loads from DRAM wait neither for stores nor for loads from disk: each kind has its own threads."""

    def __init__(self, shard: ShardClient, copier: BlockCopier) -> None:
        self._copier, self._blocks_per_chunk = copier, blocks_per_chunk(copier.block_bytes)
        self._mover = Mover(shard, copier, self._blocks_per_chunk)
        self._loader, self._storer = ThreadPoolExecutor(1, "memplane-load"), ThreadPoolExecutor(1, "memplane-store")
        self._disk_loaders = ThreadPoolExecutor(DISK_LOAD_THREADS, "memplane-disk-load")
        self._loads: dict[Future[int], Load] = {}
        self._stores: deque[tuple[int, Future[None]]] = deque()
        self._failed_blocks: set[int] = set()

    def start(self, jobs: Jobs) -> None:
        """Call once the step's forward pass is queued: the copies wait for it."""
        after = self._copier.fence() if jobs.loads or jobs.stores else None
        for load in jobs.loads:
            threads = self._loader if len(load.found.slots) == len(load.keys) else self._disk_loaders
            self._loads[threads.submit(self._mover.load, load.keys, load.found, load.block_ids, after)] = load
        for serial, tenant, parent, keys, block_ids in jobs.stores:
            storing = self._storer.submit(self._mover.store, tenant, parent, keys, block_ids, after)
            self._stores.append((serial, storing))
        for request, turn in jobs.turns:
            self._storer.submit(self._mover.end_turn, request, turn)

    def take_finished_loads(self) -> set[str]:
        request_ids = set()
        for future in [future for future in self._loads if future.done()]:
            load = self._loads.pop(future)
            num_chunks = 0 if _raised(future) else future.result()
            unsound = load.block_ids[num_chunks * self._blocks_per_chunk :]
            self._failed_blocks.update(block_id for block_id in unsound if block_id is not None)
            request_ids.add(load.request_id)
        return request_ids

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def take_finished_stores(self) -> list[int]:
        serials = []
        while self._stores and self._stores[0][1].done():
            serial, future = self._stores.popleft()
            _raised(future)
            serials.append(serial)
        return serials

    def close(self) -> None:
        for threads in (self._loader, self._disk_loaders, self._storer):
            threads.shutdown(cancel_futures=True)
        self._mover.link.close()


def _raised(future: Future[int] | Future[None]) -> bool:
    """Even a bug in a copy must cost a miss, and not the engine."""
    if error := future.exception():
        logger.error("A copy to or from the KV pool failed.", exc_info=error)
    return error is not None
