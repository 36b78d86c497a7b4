"""Decides what to load and store. It runs on the scheduler's thread, and waits there only for a moment."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from memplane.engine.connector.checkpoint_lookup import CheckpointHits, find_checkpoint_hits
from memplane.engine.connector.checkpoints import Checkpoint, Checkpoints
from memplane.engine.connector.groups import EMPTY, GroupKind, Tables
from memplane.engine.connector.identity import ChunkFormat
from memplane.engine.connector.jobs import NO_JOBS, Jobs, Load, SplicedLoad, StoreJob
from memplane.engine.connector.options import options_of
from memplane.engine.connector.pooled_request import PooledRequest
from memplane.engine.connector.reporter import NOTHING_LOADED, Loaded
from memplane.engine.connector.scratch import Scratch
from memplane.engine.connector.splices import SplicePlan, find_prefix
from memplane.engine.reuse import MissCause
from memplane.engine.splice import Stash
from memplane.kvpool.hit import Hit
from memplane.kvpool.index.keys import checkpoint_keys
from memplane.kvpool.link import ShardLink
from memplane.kvpool.policy.base import FinishedRequest

STALE_LOOKUP_S = 1.0
WAIT_FOR_LOOKUPS_S = 0.005  # For all those of a step. A request whose answer comes later is passed over until then.
LOOKUP_THREADS = 16  # One that waits for another engine's store, or for another node, should not hold up the rest.
MAX_STORING_STEPS = 64  # While the stores of this many steps are unfinished, no more begin.
MAX_LOADS = 3  # For one request, where each fails as a whole.


class ConnectorScheduler:
    def __init__(
        self, link: ShardLink, chunks: ChunkFormat, blocks: BlockPool, scratch: Scratch, checkpoints: Checkpoints | None
    ) -> None:
        self._link = link
        self._format = chunks
        self._blocks = blocks
        self._scratch = scratch
        self._checkpoints = checkpoints
        self._lookups = ThreadPoolExecutor(LOOKUP_THREADS, "memplane-lookup")
        self._waited_s = 0.0
        self._requests: dict[str, PooledRequest] = {}
        self._serials = itertools.count()
        self._jobs = Jobs(serial=next(self._serials))
        self._held_blocks: dict[int, list[KVCacheBlock]] = {}  # By the serial of their stores.
        self._num_finished: Counter[int] = Counter()

    @property
    def is_storing(self) -> bool:
        return bool(self._held_blocks)

    def would_free_blocks(self) -> bool:
        """Whether the end of a store would. Most hold only blocks that a running request holds too."""
        return any(block.ref_cnt == 1 for blocks in self._held_blocks.values() for block in blocks)

    def admit(self, request: Request) -> None:
        if (request.lora_request and not options_of(request).adapter) or request.prompt_embeds is not None:
            return  # The keys would not cover what shapes this KV.
        self._requests[request.request_id] = PooledRequest(request, self._format)
        if self._checkpoints and options_of(request).is_pinned:
            self._checkpoints.insist_on_last(request)

    def may_load(self, request: Request) -> bool:
        pooled = self._requests.get(request.request_id)
        return bool(pooled and pooled.reusable_tokens)

    def match(self, request: Request, num_engine_tokens: int) -> int | None:
        """How many tokens the pool adds to the engine's own hit. None while the answer is on its way."""
        pooled = self._requests.get(request.request_id)
        if pooled is None or request.skip_reading_external_kv:
            return 0
        if pooled.loaded_at_preemption == request.num_preemptions:
            return 0  # That load failed, and is not tried again.
        if num_engine_tokens >= pooled.reusable_tokens:
            return 0
        # While a request waits for blocks, its chunks can come and go.
        is_stale = pooled.answered_s is not None and time.monotonic() - pooled.answered_s > STALE_LOOKUP_S
        if pooled.lookup is None or pooled.looked_up_at_preemption != request.num_preemptions or is_stale:
            self._look_up(pooled)
        assert pooled.lookup
        if not pooled.lookup.done():
            return None
        pooled.answered_s = pooled.answered_s or time.monotonic()
        hit = pooled.lookup.result()
        size = self._format.chunk_tokens
        end = 0
        if isinstance(hit, SplicePlan):
            end = min(hit.end, request.num_tokens - 1)
        elif isinstance(hit, CheckpointHits):
            assert self._checkpoints
            pooled.checkpoint_hit = hit.best(num_engine_tokens / size, size / pooled.options.tokens_per_s)
            end = size * pooled.checkpoint_hit.end if pooled.checkpoint_hit else 0
            pooled.skipped_some = any(each.end * size > max(end, num_engine_tokens) for each in hit.choices)
            self._checkpoints.note_lookup(request, hit.fork, max(end, num_engine_tokens))
        elif hit:
            end = size * hit.best_end(num_engine_tokens // size, size / pooled.options.tokens_per_s)
            pooled.skipped_some = hit.end > max(end, num_engine_tokens) // size
        pooled.load_span = range(num_engine_tokens, end)
        return len(pooled.load_span)

    def load(self, request: Request, tables: Tables) -> None:
        """The scheduler has made room for the tokens that `match` offered."""
        pooled = self._requests[request.request_id]
        pooled.loaded_at_preemption = request.num_preemptions
        pooled.load_began_s = time.monotonic()
        hit = pooled.lookup.result() if pooled.lookup else None
        span = pooled.load_span
        geometry = self._format.geometry
        size = self._format.chunk_tokens
        if isinstance(hit, SplicePlan):
            block_tokens = geometry.groups[0].block_tokens
            first = span.start // block_tokens
            end = -(-span.stop // block_tokens)
            wanted: list[int | None] = [*[None] * first, *tables[0][first:end]]
            pooled.loaded = hit.loaded(size)
            self._jobs.loads.append(SplicedLoad(request.request_id, hit.pieces, span, wanted))
            return
        end = span.stop // size
        keys = pooled.keys(end)
        slices = geometry.chunk_slices(tables, range(end), span.start)
        if self._checkpoints and pooled.checkpoint_hit:
            _, keys, hit = pooled.checkpoint_hit
            slices += self._checkpoints.slices(tables, end, span.start)
        assert isinstance(hit, Hit)

        def count_tokens(num_near: int) -> int:
            """A checkpoint that comes from further away than the prompt's chunks counts as the last of them."""
            return size * (num_near if num_near >= len(keys) else min(num_near, end - 1))

        pooled.loaded = Loaded(count_tokens(hit.dram_end), count_tokens(hit.local_end), hit.is_shared)
        wanted = [None if number == EMPTY else number for number in slices]
        self._jobs.loads.append(Load(request.request_id, keys, hit.parts, wanted))
        for index, group in enumerate(geometry.groups):
            if group.kind != GroupKind.STATE and span.stop % group.block_tokens:
                self._jobs.cleared.append((index, tables[index][span.stop // group.block_tokens]))

    def end_load(self, request_id: str, *, has_failed: bool) -> None:
        """One that fails as a whole is followed by a shorter one."""
        if not (pooled := self._requests.get(request_id)):
            return
        pooled.loaded = pooled.loaded._replace(load_s=time.monotonic() - pooled.load_began_s)
        end = pooled.load_span.stop // self._format.chunk_tokens
        if has_failed:
            pooled.failed_ends.append(end)
            if len(pooled.failed_ends) < MAX_LOADS:
                pooled.lookup = pooled.loaded_at_preemption = None
        elif self._checkpoints:
            self._checkpoints.note_load(pooled.request, end)

    def tokens_to_checkpoint(self, request: Request, num_computed_tokens: int) -> int | None:
        pooled = self._requests.get(request.request_id)
        if not (pooled and self._checkpoints and num_computed_tokens < request.num_prompt_tokens):
            return None
        return self._checkpoints.tokens_to_next(request, num_computed_tokens, self._limit(pooled))

    def loaded(self, request: Request) -> Loaded:
        pooled = self._requests.get(request.request_id)
        return pooled.loaded if pooled else NOTHING_LOADED

    def miss_cause(self, request: Request) -> MissCause:
        """Why a request that is about to run for the first time reuses no more than it does."""
        pooled = self._requests.get(request.request_id)
        if pooled is None or request.skip_reading_external_kv:
            return MissCause.NOT_POOLED
        if request.num_computed_tokens >= pooled.reusable_chunks * self._format.chunk_tokens:
            return MissCause.END_OF_PROMPT
        is_short = pooled.loaded_at_preemption is not None and request.num_computed_tokens < pooled.load_span.stop
        if is_short or pooled.failed_ends:
            return MissCause.LOAD_FAILED
        if pooled.skipped_some:
            return MissCause.SLOWER_TO_LOAD
        if pooled.lookup and pooled.lookup.done():
            if (hit := pooled.lookup.result()) is None:
                return MissCause.POOL_UNAVAILABLE
            if isinstance(hit, CheckpointHits) and hit.fork * self._format.chunk_tokens > request.num_computed_tokens:
                return MissCause.NO_CHECKPOINT
        return MissCause.NOT_CACHED

    def take_jobs(self, step: SchedulerOutput) -> Jobs:
        self._waited_s = 0.0
        for request_id in step.preempted_req_ids or ():
            if self._checkpoints:
                self._checkpoints.drop(request_id)
        for request_id, num_scheduled in step.num_scheduled_tokens.items():
            pooled = self._requests.get(request_id)
            if pooled and pooled.request.num_computed_tokens + num_scheduled >= pooled.store_at:
                request = pooled.request
                tables = step.kv_connector_block_state.get_block_ids(request_id)
                tokens = range(request.num_computed_tokens, request.num_computed_tokens + num_scheduled)
                if self._checkpoints:
                    self._checkpoints.take(request, tables, tokens, self._limit(pooled), self._jobs.snapshots)
                num_tokens = self._count_certain(request, tokens.stop)
                self._store(pooled, num_tokens, tables)
                if pooled.stash and num_tokens >= request.num_prompt_tokens:
                    self._stash(pooled, pooled.stash, tables[0])
                pooled.plan_store(num_tokens)
        jobs = self._jobs
        if jobs.is_empty:
            return NO_JOBS
        self._jobs = Jobs(serial=next(self._serials))
        return jobs

    def finish(self, request: Request, tables: Tables) -> None:
        """vLLM takes one more step after any request ends, and that step carries these jobs."""
        pooled = self._requests.pop(request.request_id, None)
        if pooled is None:
            return
        # Steps scheduled ahead fill blocks with tokens that were not known then. An aborted request is left out, since
        # it may count as computed a load that is still under way.
        if request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED):
            num_computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            self._store(pooled, self._count_certain(request, num_computed), tables, has_ended=True)
        keys = pooled.keys(pooled.num_offered_chunks)
        size = self._format.chunk_tokens
        num_prompt_chunks = min(request.num_prompt_tokens // size, len(keys))
        turn = FinishedRequest(
            keys, num_prompt_chunks, size, request.num_output_tokens, time.monotonic() - pooled.arrival_s
        )
        if self._checkpoints:
            turn = self._checkpoints.forget(request, turn)
        if keys:
            self._jobs.turns.append((pooled.options.prompt_id, turn))

    def end_stores(self, serial: int) -> None:
        self._num_finished[serial] += 1
        if self._num_finished[serial] == self._format.num_workers:
            del self._num_finished[serial]
            self._blocks.free_blocks(reversed(self._held_blocks.pop(serial)))

    def close(self) -> None:
        self._lookups.shutdown(cancel_futures=True)
        self._link.close()

    def _look_up(self, pooled: PooledRequest) -> None:
        keys = pooled.keys(min(pooled.failed_ends, default=pooled.reusable_chunks + 1) - 1)
        holders = pooled.options.holders
        sources = pooled.options.sources
        link = self._link
        if self._checkpoints:
            count = self._checkpoints.count_chunks
            pooled.lookup = self._lookups.submit(
                find_checkpoint_hits, link, keys, self._format.num_parts, holders, count
            )
        else:
            pooled.lookup = self._lookups.submit(find_prefix, link, self._format, keys, holders, sources)
        pooled.looked_up_at_preemption = pooled.request.num_preemptions
        pooled.answered_s = None
        if self._waited_s < WAIT_FOR_LOOKUPS_S:
            began_s = time.monotonic()
            wait([pooled.lookup], WAIT_FOR_LOOKUPS_S - self._waited_s)
            self._waited_s += time.monotonic() - began_s

    def _count_certain(self, request: Request, num_computed_tokens: int) -> int:
        """How many of them have KV that is final. A draft's is written again until its lookahead has been computed."""
        lookahead = self._format.lookahead
        return max(min(num_computed_tokens - max(lookahead - 1, 0), request.num_tokens - lookahead), 0)

    def _limit(self, pooled: PooledRequest) -> int:
        """How many of its chunks may be pooled."""
        limits = pooled.options.pooled_tokens, self._scratch.first_token(pooled.request), sys.maxsize
        return self._format.count_chunks(min(limit for limit in limits if limit is not None))

    def _store(self, pooled: PooledRequest, num_tokens: int, tables: Tables, *, has_ended: bool = False) -> None:
        end = min(num_tokens // self._format.chunk_tokens, self._limit(pooled))
        due = self._checkpoints.take_due(pooled.request, end, has_ended=has_ended) if self._checkpoints else ()
        for checkpoint in due:
            self._offer(pooled, checkpoint.end, tables, checkpoint)
            self._blocks.free_blocks(checkpoint.blocks)
        self._offer(pooled, end, tables)

    def _offer(self, pooled: PooledRequest, end: int, tables: Tables, checkpoint: Checkpoint | None = None) -> None:
        """Offer every chunk from the prompt's start, hit or not: the shard takes those that it lacks.

        Chunks that a backlog keeps out are offered again with the request's next, if it has one.
        """
        first = min(pooled.num_offered_chunks, end)
        geometry = self._format.geometry
        if first == end and not checkpoint:
            return
        keys = pooled.keys(end)
        slices = geometry.chunk_slices(tables, range(first, end))
        if checkpoint:
            keys += checkpoint_keys(keys[-1], len(checkpoint.slices) // geometry.slices_per_chunk)
            slices += checkpoint.slices
        if self._begin(StoreJob(pooled.options.tenant, keys[first - 1] if first else None, keys[first:], slices)):
            pooled.num_offered_chunks = max(pooled.num_offered_chunks, end)

    def _stash(self, pooled: PooledRequest, stash: Stash, block_ids: Sequence[int]) -> None:
        pooled.stash = None
        size = self._format.geometry.groups[0].block_tokens
        first = stash.first_token // size
        end = -(-stash.end_token // size)
        span = range(stash.first_token - first * size, stash.end_token - first * size)
        self._begin(StoreJob(pooled.options.tenant, None, list(stash.keys), list(block_ids[first:end]), span))

    def _begin(self, store: StoreJob) -> bool:
        """False if it is dropped, because the shard has fallen behind."""
        if not self._jobs.stores and len(self._held_blocks) >= MAX_STORING_STEPS:
            return False
        # Our own reference keeps the blocks as they are until the copy ends, through any preemption or abort.
        block_ids = dict.fromkeys(self._format.geometry.block_of(number) for number in store.slices if number != EMPTY)
        blocks = [self._blocks.blocks[block_id] for block_id in block_ids]
        self._blocks.touch(blocks)
        self._held_blocks.setdefault(self._jobs.serial, []).extend(blocks)
        self._jobs.stores.append(store)
        return True
