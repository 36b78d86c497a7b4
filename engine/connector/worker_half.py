"""Runs loads and stores on background threads, and collects their ends."""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from memplane.engine.connector.identity import blocks_per_chunk
from memplane.engine.connector.jobs import Jobs, Load, SplicedLoad, Store
from memplane.kernels.block_copy import BlockCopier
from memplane.kernels.token_copy import Placing, TokenCopier
from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.link import ShardClient
from memplane.kvpool.messages import Found
from memplane.kvpool.mover import Mover

logger = logging.getLogger(__name__)
SLOW_LOAD_THREADS = 4


class WorkerHalf:
    """Loads from DRAM wait neither for stores nor for slower loads: each kind has its own threads."""

    def __init__(
        self, shard: ShardClient, copier: BlockCopier, tokens: TokenCopier | None, part: int, *, is_writer: bool
    ) -> None:
        """Of the workers that hold one part, all load it and one stores it."""
        self._tokens, self._part, self._is_writer = tokens, part, is_writer
        self._copier, self._blocks_per_chunk = copier, blocks_per_chunk(copier.block_bytes)
        self._mover = Mover(shard, copier, self._blocks_per_chunk)
        self._loader, self._storer = ThreadPoolExecutor(1, "memplane-load"), ThreadPoolExecutor(1, "memplane-store")
        self._slow_loaders = ThreadPoolExecutor(SLOW_LOAD_THREADS, "memplane-slow-load")
        self._loads: dict[Future[int], Load | SplicedLoad] = {}
        self._stores: deque[tuple[int, Future[None]]] = deque()
        self._failed_blocks: set[int] = set()

    def start(self, jobs: Jobs) -> None:
        """Call once the step's forward pass is queued: the copies wait for it."""
        after = self._copier.fence() if jobs.loads or jobs.stores else None
        for load in jobs.loads:
            if isinstance(load, SplicedLoad):
                self._loads[self._slow_loaders.submit(self._assemble, load, after)] = load
                continue
            keys, found = part_keys(load.keys, self._part), load.found[self._part]
            threads = self._loader if len(found.slots) >= len(keys) else self._slow_loaders
            self._loads[threads.submit(self._load, keys, found, load.block_ids, after)] = load
        for store in jobs.stores:
            self._stores.append((store.serial, self._storer.submit(self._store, store, after)))
        for request, turn in jobs.turns if self._is_writer else ():
            self._storer.submit(self._mover.end_turn, request, turn._replace(keys=part_keys(turn.keys, self._part)))

    def take_finished_loads(self) -> set[str]:
        request_ids = set()
        for future in [future for future in self._loads if future.done()]:
            load = self._loads.pop(future)
            unsound = load.block_ids[0 if _raised(future) else future.result() :]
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
        for threads in (self._loader, self._slow_loaders, self._storer):
            threads.shutdown(cancel_futures=True)
        self._mover.link.close()

    def _load(self, keys: Sequence[Key], found: Found, block_ids: Sequence[int | None], after: object) -> int:
        """Returns how many blocks, from the first, are sound."""
        return self._mover.load(keys, found, block_ids, after) * self._blocks_per_chunk

    def _assemble(self, load: SplicedLoad, after: object) -> int:
        """Likewise."""
        assert self._tokens
        size, own_ids = self._tokens.block_tokens, [block_id or 0 for block_id in load.block_ids]
        for source, position, hit in load.pieces:
            first, end = max(position, load.span.start), min(position + source.num_tokens, load.span.stop)
            if first >= end:
                continue
            placing = Placing(
                source.stored_at + first - position, end - first, first, own_ids, position - source.computed_at
            )
            end_block = -(-(placing.stored_at + placing.num_tokens) // size)
            numbers = [number if number >= placing.stored_at // size else None for number in range(end_block)]
            keys = part_keys(source.keys[: -(-end_block // self._blocks_per_chunk)], self._part)
            num_sound = self._mover.load(
                keys, hit.parts[self._part], numbers, after, partial(self._tokens.load, placing)
            )
            if num_sound < len(keys):
                return (first + max(num_sound * self._blocks_per_chunk * size - placing.stored_at, 0)) // size
        return len(load.block_ids)

    def _store(self, store: Store, after: object) -> None:
        if not self._is_writer:
            return
        parent = part_keys([store.parent], self._part)[0] if store.parent else None
        keys = part_keys(store.keys, self._part)
        if store.span and self._tokens:
            copy = partial(self._tokens.store, Placing(0, len(store.span), store.span.start, store.block_ids))
            self._mover.store(store.tenant, parent, keys, range(len(keys) * self._blocks_per_chunk), after, copy)
        elif store.span is None:
            self._mover.store(store.tenant, parent, keys, store.block_ids, after)


def _raised(future: Future[int] | Future[None]) -> bool:
    """Even a bug in a copy must cost a miss, and not the engine."""
    if error := future.exception():
        logger.error("A copy to or from the KV pool failed.", exc_info=error)
    return error is not None
