"""Runs loads and stores on background threads, and collects their ends.

On a GPU, copies run beside the steps, which vLLM schedules ahead. A store waits for the pass that fills its blocks. A
load starts at once, so a hit in DRAM that takes less than a pass to copy runs in its second step. With drafts or
recurrent layers an earlier step may still use the load's blocks, so the load waits for it, and the hit runs in its
third. That order has run only on a stand-in for a GPU.
"""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from memplane.engine.connector.jobs import Jobs, Load, SplicedLoad, StoreJob
from memplane.engine.connector.paged_cache import PagedCache
from memplane.kernels.token_copy import TokenRun
from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.link import LocalShard
from memplane.kvpool.messages import LookupResult
from memplane.kvpool.mover import Chunks, Mover
from memplane.kvpool.transfer.direct import direct_reader

logger = logging.getLogger(__name__)
SLOW_LOAD_THREADS = 4
WAIT_FOR_SHARD_S = 0.01
SLOWEST_COPY_BYTES_PER_S = 1e9


class ConnectorWorker:
    """Loads from DRAM wait neither for stores nor for slower loads: each kind has its own threads."""

    def __init__(self, shard: LocalShard, cache: PagedCache, part: int, *, is_writer: bool, fences_loads: bool) -> None:
        """Of the workers that hold one part, all load it and one stores it.

        Give `fences_loads` if a step may still use a block that the scheduler has since given to a load.
        """
        self._cache = cache
        self._copier = cache.copier
        self._tokens = cache.tokens
        self._part = part
        self._is_writer = is_writer
        self._fences_loads = fences_loads
        self._before_pass: object = None
        self._on_cpu = cache.description.on_cpu
        self._slices_per_chunk = cache.geometry.slices_per_chunk
        direct = direct_reader(cache.device, cache.copier.block_bytes * self._slices_per_chunk)
        self._mover = Mover(shard, cache.copier, self._slices_per_chunk, direct)
        self._loader = ThreadPoolExecutor(1, "memplane-load")
        self._storer = ThreadPoolExecutor(1, "memplane-store")
        self._slow_loaders = ThreadPoolExecutor(SLOW_LOAD_THREADS, "memplane-slow-load")
        self._loads: dict[Future[int], Load | SplicedLoad] = {}
        self._stores: deque[tuple[int, Future[None]]] = deque()
        self._failed_blocks: set[int] = set()

    def prepare(self, jobs: Jobs) -> None:
        """Call before the step's forward pass is queued. No load waits for that pass, which uses none of its blocks."""
        for group, block_id in jobs.cleared:
            self._cache.clear(group, block_id)
        self._before_pass = self._copier.fence() if jobs.cleared or (jobs.loads and self._fences_loads) else None

    def start(self, jobs: Jobs) -> None:
        """Call once the pass is queued: the stores wait for it."""
        if jobs.is_empty:
            return
        for snapshot in jobs.snapshots:
            self._cache.copy_state(*snapshot)
        for load in jobs.loads:
            self._start_load(load, self._before_pass)
        if jobs.stores:
            is_behind = bool(self._stores) and not self._stores[-1][1].done()
            storing = self._storer.submit(self._store, jobs.stores, self._copier.fence())
            self._stores.append((jobs.serial, storing))
            if not is_behind:
                self._wait_on_cpu(storing, sum(len(store.slices) for store in jobs.stores))
        if jobs.turns and self._is_writer:
            turns = [(request, turn._replace(keys=part_keys(turn.keys, self._part))) for request, turn in jobs.turns]
            self._storer.submit(self._mover.end_turns, turns)

    def take_finished_loads(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for future in [future for future in self._loads if future.done()]:
            load = self._loads.pop(future)
            unsound = load.slices[0 if _raised(future) else future.result() :]
            if self._cache.geometry.is_plain:
                self._failed_blocks.update(block_id for block_id in unsound if block_id is not None)
            elif unsound:  # A window or a state is of no use in part.
                results.failed_recving.add(load.request_id)
            results.finished_recving.add(load.request_id)
        return results

    def take_failed_blocks(self) -> set[int]:
        failed = self._failed_blocks
        self._failed_blocks = set()
        return failed

    def take_finished_stores(self) -> list[int]:
        serials = []
        while self._stores and self._stores[0][1].done():
            serial, future = self._stores.popleft()
            _raised(future)
            serials.append(serial)
        return serials

    def close(self) -> None:
        for threads in (self._loader, self._slow_loaders, self._storer):
            threads.shutdown(cancel_futures=True)
        self._mover.link.close()

    def _start_load(self, load: Load | SplicedLoad, after: object) -> None:
        if isinstance(load, SplicedLoad):
            is_in_dram = all(len(piece.source.keys) <= piece.hit.dram_end for piece in load.pieces)
            loading = self._slow_loaders.submit(self._assemble, load, after)
        else:
            keys = part_keys(load.keys, self._part)
            found = load.found[self._part]
            is_in_dram = len(found.slots) >= len(keys)
            threads = self._loader if is_in_dram else self._slow_loaders
            loading = threads.submit(self._load, keys, found, load.slices, after)
        self._loads[loading] = load
        if is_in_dram:
            self._wait_on_cpu(loading, len(load.slices))

    def _wait_on_cpu(self, copying: Future[Any], num_slices: int) -> None:
        """On a CPU, a copy beside the next step would only fight it for the core and the GIL.

        So the step waits, and the copy is reported with it. One that is late goes on in the background.
        """
        if self._on_cpu:
            wait([copying], WAIT_FOR_SHARD_S + num_slices * self._copier.block_bytes / SLOWEST_COPY_BYTES_PER_S)

    def _load(self, keys: Sequence[Key], found: LookupResult, slices: Sequence[int | None], after: object) -> int:
        """Returns how many slices, from the first, are sound."""
        return self._mover.load(keys, found, slices, after) * self._slices_per_chunk

    def _assemble(self, load: SplicedLoad, after: object) -> int:
        """Likewise."""
        assert self._tokens
        size = self._tokens.block_tokens
        own_ids = [block_id or 0 for block_id in load.slices]
        for source, position, hit in load.pieces:
            first = max(position, load.span.start)
            end = min(position + source.num_tokens, load.span.stop)
            if first >= end:
                continue
            run = TokenRun(
                source.stored_at + first - position, end - first, first, own_ids, position - source.computed_at
            )
            end_block = -(-(run.stored_at + run.num_tokens) // size)
            numbers = [number if number >= run.stored_at // size else None for number in range(end_block)]
            keys = part_keys(source.keys[: -(-end_block // self._slices_per_chunk)], self._part)
            num_sound = self._mover.load(keys, hit.parts[self._part], numbers, after, partial(self._tokens.load, run))
            if num_sound < len(keys):
                return (first + max(num_sound * self._slices_per_chunk * size - run.stored_at, 0)) // size
        return len(load.slices)

    def _store(self, stores: Sequence[StoreJob], after: object) -> None:
        if self._is_writer:
            self._mover.store([self._chunks(store) for store in stores if store.span is None or self._tokens], after)

    def _chunks(self, store: StoreJob) -> Chunks:
        parent = part_keys([store.parent], self._part)[0] if store.parent else None
        keys = part_keys(store.keys, self._part)
        if store.span is None:
            return Chunks(store.tenant, parent, keys, store.slices, self._cache.store)
        assert self._tokens
        copy = partial(self._tokens.store, TokenRun(0, len(store.span), store.span.start, store.slices))
        return Chunks(store.tenant, parent, keys, range(len(keys) * self._slices_per_chunk), copy)


def _raised(future: Future[int] | Future[None]) -> bool:
    """Even a bug in a copy must cost a miss, and not the engine."""
    if error := future.exception():
        logger.error("A copy to or from the KV pool failed.", exc_info=error)
    return error is not None
