"""Decides what to load and store. It runs on the scheduler's thread, and never waits there."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from memplane.engine.connector.identity import ChunkFormat
from memplane.engine.connector.jobs import Jobs, Load, SplicedLoad, Store
from memplane.engine.connector.reporter import NOTHING_LOADED, Loaded, options
from memplane.engine.connector.scratch import Scratch
from memplane.engine.connector.splices import Assembly, find_prefix
from memplane.engine.reuse import MissCause
from memplane.engine.splice import Source, Stash
from memplane.kvpool.hit import Hit
from memplane.kvpool.index.keys import KeyChain, Media
from memplane.kvpool.link import Link
from memplane.kvpool.policy.base import Turn

STALE_LOOKUP_S = 1.0
LOOKUP_THREADS = 16  # One that waits for another engine's store, or for another node, should not hold up the rest.


@dataclass
class _Pooled:
    request: Request
    chain: KeyChain
    arrival_s: float
    sources: list[Source]
    stash: Stash | None
    """Until it has been offered."""
    was_considered: bool = False
    lookup: Future[Hit | Assembly | None] | None = None
    load_span: range = range(0)
    """The tokens last offered to the scheduler."""
    loaded: Loaded = NOTHING_LOADED
    load_began_s: float = 0.0
    skipped_some: bool = False
    loaded_at_preemption: int | None = None
    num_offered_chunks: int = 0


class SchedulerHalf:
    def __init__(self, link: Link, chunks: ChunkFormat, blocks: BlockPool, scratch: Scratch) -> None:
        self._link, self._format, self._blocks, self._scratch = link, chunks, blocks, scratch
        self._lookups = ThreadPoolExecutor(LOOKUP_THREADS, "memplane-lookup")
        self._requests: dict[str, _Pooled] = {}
        self._jobs = Jobs()
        self._held_blocks: dict[int, list[int]] = {}  # By store.
        self._num_finished: Counter[int] = Counter()
        self._serials = itertools.count()

    @property
    def is_storing(self) -> bool:
        return bool(self._held_blocks or self._jobs.turns)

    def admit(self, request: Request) -> None:
        adapter = options(request).get("adapter")
        if (request.lora_request and not adapter) or request.prompt_embeds is not None:
            return  # The keys would not cover what shapes this KV.
        media = [Media(item.mm_hash, item.mm_position.offset, item.mm_position.length) for item in request.mm_features]
        size = self._format
        chain = KeyChain(size.root, size.chunk_tokens, salt=request.cache_salt or "", adapter=adapter, media=media)
        sources, stash = [Source(*each) for each in options(request).get("sources", ())], options(request).get("stash")
        pooled = _Pooled(request, chain, time.monotonic(), sources, Stash(*stash) if stash else None)
        self._requests[request.request_id] = pooled
        self._look_up(pooled)

    def match(self, request: Request, num_engine_tokens: int) -> int | None:
        """How many tokens the pool adds to the engine's own hit. None while the answer is on its way."""
        pooled = self._requests.get(request.request_id)
        if pooled is None or request.skip_reading_external_kv:
            return 0
        if pooled.loaded_at_preemption == request.num_preemptions:
            return 0  # That load failed, and is not tried again.
        if num_engine_tokens >= self._reusable_tokens(pooled):
            return 0
        # While a request waits in the queue, its chunks can come and go.
        is_stale = not pooled.was_considered and time.monotonic() - pooled.arrival_s > STALE_LOOKUP_S
        if pooled.lookup is None or is_stale:
            self._look_up(pooled)
        pooled.was_considered = True
        assert pooled.lookup
        if not pooled.lookup.done():
            return None
        size, end = self._format.chunk_tokens, 0
        if isinstance(hit := pooled.lookup.result(), Assembly):
            end = min(hit.end, request.num_tokens - 1)
        elif hit:
            end = size * hit.best_end(num_engine_tokens // size, size / options(request).get("tokens_per_s", 1))
            pooled.skipped_some = hit.end > max(end, num_engine_tokens) // size
        pooled.load_span = range(num_engine_tokens, end)
        return len(pooled.load_span)

    def load(self, request: Request, block_ids: list[int]) -> None:
        """The scheduler has made room for the tokens that `match` offered."""
        pooled, size = self._requests[request.request_id], self._format
        pooled.loaded_at_preemption = request.num_preemptions
        span, hit = pooled.load_span, pooled.lookup.result() if pooled.lookup else None
        assert hit
        first_block, end_block = span.start // size.block_tokens, -(-span.stop // size.block_tokens)
        wanted: list[int | None] = [*[None] * first_block, *block_ids[first_block:end_block]]
        pooled.load_began_s = time.monotonic()
        if isinstance(hit, Assembly):
            pooled.loaded = hit.loaded(size.chunk_tokens)
            self._jobs.loads.append(SplicedLoad(request.request_id, hit.pieces, span, wanted))
        else:
            pooled.loaded = Loaded(hit.dram_end * size.chunk_tokens, hit.local_end * size.chunk_tokens)
            keys = pooled.chain.keys[: span.stop // size.chunk_tokens]
            self._jobs.loads.append(Load(request.request_id, keys, hit.parts, wanted))

    def end_load(self, request_id: str) -> None:
        if pooled := self._requests.get(request_id):
            pooled.loaded = pooled.loaded._replace(load_s=time.monotonic() - pooled.load_began_s)

    def loaded(self, request: Request) -> Loaded:
        pooled = self._requests.get(request.request_id)
        return pooled.loaded if pooled else NOTHING_LOADED

    def miss_cause(self, request: Request) -> MissCause:
        """Why a request that is about to run for the first time reuses no more than it does."""
        pooled = self._requests.get(request.request_id)
        if pooled is None or request.skip_reading_external_kv:
            return MissCause.NOT_POOLED
        if request.num_computed_tokens >= self._reusable_chunks(request) * self._format.chunk_tokens:
            return MissCause.END_OF_PROMPT
        if pooled.loaded_at_preemption is not None and request.num_computed_tokens < pooled.load_span.stop:
            return MissCause.LOAD_FAILED
        if pooled.lookup and pooled.lookup.done() and pooled.lookup.result() is None:
            return MissCause.POOL_UNAVAILABLE
        return MissCause.SLOWER_TO_LOAD if pooled.skipped_some else MissCause.NOT_CACHED

    def take_jobs(self, step: SchedulerOutput) -> Jobs:
        for request_id, num_scheduled in step.num_scheduled_tokens.items():
            if pooled := self._requests.get(request_id):
                pooled.lookup = None  # After a preemption, ask again.
                num_tokens = min(pooled.request.num_computed_tokens + num_scheduled, pooled.request.num_tokens)
                if self._storable_chunks(pooled, num_tokens) > pooled.num_offered_chunks:
                    self._store(pooled, num_tokens, step.kv_connector_block_state.get_block_ids(request_id)[0])
                if pooled.stash and num_tokens >= pooled.request.num_prompt_tokens:
                    self._stash(pooled, pooled.stash, step.kv_connector_block_state.get_block_ids(request_id)[0])
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def finish(self, request: Request, block_ids: list[int]) -> None:
        pooled = self._requests.pop(request.request_id, None)
        # Steps scheduled ahead fill blocks with tokens that were not known then. An aborted request is left out, since
        # it may count as computed a load that is still under way.
        if pooled and request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED):
            num_tokens = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            if self._storable_chunks(pooled, num_tokens) > pooled.num_offered_chunks:
                self._store(pooled, num_tokens, block_ids)
        if pooled and pooled.num_offered_chunks:
            keys, size = pooled.chain.keys[: pooled.num_offered_chunks], self._format.chunk_tokens
            num_prompt_chunks = min(request.num_prompt_tokens // size, len(keys))
            turn = Turn(keys, num_prompt_chunks, size, request.num_output_tokens, time.monotonic() - pooled.arrival_s)
            self._jobs.turns.append((options(request).get("ticket", ""), turn))

    def end_store(self, serial: int) -> None:
        self._num_finished[serial] += 1
        if self._num_finished[serial] == self._format.num_workers:
            del self._num_finished[serial]
            self._blocks.free_blocks(
                self._blocks.blocks[block_id] for block_id in reversed(self._held_blocks.pop(serial))
            )

    def close(self) -> None:
        self._lookups.shutdown(cancel_futures=True)
        self._link.close()

    def _reusable_chunks(self, request: Request) -> int:
        return (request.num_tokens - 1) // self._format.chunk_tokens  # The last token must run, to give logits.

    def _reusable_tokens(self, pooled: _Pooled) -> int:
        num_own = self._reusable_chunks(pooled.request) * self._format.chunk_tokens
        return max(num_own, sum(source.num_tokens for source in pooled.sources))

    def _storable_chunks(self, pooled: _Pooled, num_tokens: int) -> int:
        limits = num_tokens, options(pooled.request).get("pooled_tokens"), self._scratch.first_token(pooled.request)
        return min(limit for limit in limits if limit is not None) // self._format.chunk_tokens

    def _look_up(self, pooled: _Pooled) -> None:
        pooled.chain.extend(pooled.request.all_token_ids)
        keys = pooled.chain.keys[: self._reusable_chunks(pooled.request)]
        wanted = self._link, self._format, keys, options(pooled.request).get("holders", ()), pooled.sources
        pooled.lookup = self._lookups.submit(find_prefix, *wanted) if keys or pooled.sources else None

    def _store(self, pooled: _Pooled, num_tokens: int, block_ids: list[int]) -> None:
        """Offer every chunk from the prompt's start, hit or not: the shard takes those that it lacks."""
        pooled.chain.extend(pooled.request.all_token_ids)
        first, end = pooled.num_offered_chunks, self._storable_chunks(pooled, num_tokens)
        keys, per_chunk = pooled.chain.keys, self._format.blocks_per_chunk
        store = Store(
            next(self._serials),
            options(pooled.request).get("tenant", ""),
            keys[first - 1] if first else None,
            keys[first:end],
            block_ids[first * per_chunk : end * per_chunk],
        )
        self._begin(store)
        pooled.num_offered_chunks = end

    def _stash(self, pooled: _Pooled, stash: Stash, block_ids: list[int]) -> None:
        size, pooled.stash = self._format.block_tokens, None
        first, end = stash.first_token // size, -(-stash.end_token // size)
        span = range(stash.first_token - first * size, stash.end_token - first * size)
        tenant = options(pooled.request).get("tenant", "")
        self._begin(Store(next(self._serials), tenant, None, list(stash.keys), block_ids[first:end], span))

    def _begin(self, store: Store) -> None:
        # Our own reference keeps the blocks as they are until the copy ends, through any preemption or abort.
        self._blocks.touch([self._blocks.blocks[block_id] for block_id in store.block_ids])
        self._held_blocks[store.serial] = store.block_ids
        self._jobs.stores.append(store)
