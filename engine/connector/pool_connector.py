"""vLLM's KV connector interface, over the pool. vLLM makes one instance for the scheduler and one for each worker."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from memplane.engine.connector.backfill import Backfill
from memplane.engine.connector.capsule_blocks import CapsuleBlocks
from memplane.engine.connector.checkpoints import Checkpoints
from memplane.engine.connector.grammar_threads import share_grammar_threads
from memplane.engine.connector.groups import GroupKind
from memplane.engine.connector.identity import chunk_format, count_stage_parts, why_not_pooled
from memplane.engine.connector.jobs import NO_JOBS, FinishedStores, Jobs, WorkerCache
from memplane.engine.connector.load_step import LoadStep
from memplane.engine.connector.migration import take_over
from memplane.engine.connector.options import options_of
from memplane.engine.connector.paged_cache import PagedCache, wanted_layout
from memplane.engine.connector.reporter import NOTHING_LOADED, Loaded, Reporter
from memplane.engine.connector.scheduler import ConnectorScheduler
from memplane.engine.connector.scratch import Scratch
from memplane.engine.connector.worker import ConnectorWorker
from memplane.engine.reuse import CacheShape, MissCause
from memplane.kvpool.config import Codec
from memplane.kvpool.link import LocalShard, ShardLink

UNPOOLED_CHUNK_TOKENS = 64  # Routers still follow such prompts, for the sake of the engine's own cache.


def transfer_config(shard: LocalShard, codec: Codec = "exact") -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector=PoolConnector.__name__,
        kv_connector_module_path=__name__,
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"shard": list(shard), "codec": codec},
    )


class PoolConnector(KVConnectorBase_V1, SupportsHMA):
    """For a cache that the pool cannot carry, neither side exists and only the reports are made.

    It believes the options that a request carries, so only a replica may use it. `vllm serve` takes StockConnector.
    """

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._cache = WorkerCache(why_not_pooled=why_not_pooled(vllm_config, kv_cache_config))
        self._reporter = Reporter()
        self._scratch = Scratch()
        self._scheduler: ConnectorScheduler | None = None
        self._backfill: Backfill | None = None
        self._load_step: LoadStep | None = None
        self._worker: ConnectorWorker | None = None

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        return wanted_layout(vllm_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        if side := self._scheduler or self._worker:
            side.close()

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def _local_shard(self) -> LocalShard:
        return LocalShard(*self._kv_transfer_config.kv_connector_extra_config["shard"])

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self._bind(kv_cache_manager)
        share_grammar_threads()

    def _bind(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._blocks = manager.block_pool
        self.quotes = CapsuleBlocks(self._blocks, len(self._kv_cache_config.kv_cache_groups))

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], WorkerCache]) -> None:
        self._cache = cache = next((each for each in metadata.values() if each.why_not_pooled), metadata[0, 0])
        config = self._vllm_config
        capacity_tokens, _ = get_kv_cache_capacity(config, self._kv_cache_config)
        if not cache.geometry:
            self._shape = CacheShape(
                chunk_tokens=UNPOOLED_CHUNK_TOKENS,
                capacity_tokens=capacity_tokens,
                why_not_pooled=cache.why_not_pooled,
                why_not_spliced=cache.why_not_pooled,
            )
        elif not self._scheduler:
            stages = [metadata[stage, 0] for stage in range(config.parallel_config.pipeline_parallel_size)]
            chunks = chunk_format(config, cache.geometry, cache.slice_bytes, [each.layout for each in stages])
            checkpoints = None
            if cache.geometry.has_checkpoints:
                checkpoints = Checkpoints(chunks, self._manager, is_speculating=config.speculative_config is not None)
            self._scheduler = ConnectorScheduler(
                ShardLink(self._local_shard()), chunks, self._blocks, self._scratch, checkpoints
            )
            if config.scheduler_config.policy == "fcfs" and cache.geometry.is_plain:
                self._backfill = Backfill(self._blocks)
            if cache.on_cpu and len(stages) == 1:
                self._load_step = LoadStep()
            groups = cache.geometry.groups
            slice_bytes = sum(each.slice_bytes for each in stages) * chunks.num_parts // len(stages)
            self._shape = CacheShape(
                root=chunks.root.hex(),
                weights=chunks.weights.hex(),
                chunk_tokens=chunks.chunk_tokens,
                chunk_bytes=slice_bytes * cache.geometry.slices_per_chunk,
                num_parts=chunks.num_parts,
                lookahead=chunks.lookahead,
                has_checkpoints=cache.geometry.has_checkpoints,
                block_tokens=max(group.block_tokens for group in groups),
                state_bytes=slice_bytes * sum(group.num_slices for group in groups if group.kind == GroupKind.STATE),
                block=cache.block,
                capacity_tokens=capacity_tokens,
                why_not_spliced=cache.why_not_spliced,
                why_not_coded=cache.why_not_coded,
            )

    def tokens_to_checkpoint(self, request: Request, num_computed_tokens: int) -> int | None:
        return self._scheduler.tokens_to_checkpoint(request, num_computed_tokens) if self._scheduler else None

    def on_new_request(self, request: Request) -> None:
        take_over(request)
        self.quotes.admit(request)
        self._scratch.admit(request)
        options = options_of(request)
        if self._scheduler and options.use_cache and options.use_pool:
            self._scheduler.admit(request)
        if self._scheduler and self._load_step:
            self._load_step.admit(request, self._scheduler.may_load(request))

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        self._reporter.note_engine_hit(request, num_computed_tokens)
        num_tokens = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        if num_tokens is not None and self._backfill and self._backfill.steps_aside(request, num_computed_tokens):
            return None, False
        if num_tokens is not None and self._load_step and self._load_step.defers(num_tokens):
            return None, False
        return num_tokens, bool(num_tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if self._scheduler and num_external_tokens:
            self._scheduler.load(request, blocks.get_block_ids())

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        if self._backfill:
            self._backfill.end_step()
        if self._load_step:
            self._load_step.end_step()
        if self._reporter.has_work:
            self._reporter.withdraw_sent()
            running = scheduler_output.num_scheduled_tokens
            self._reporter.report(running, self._shape, self._cache.is_lossy, self._miss_cause, self._loaded)
        return self._scheduler.take_jobs(scheduler_output) if self._scheduler else NO_JOBS

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if self._reporter.has_work:  # With steps scheduled ahead, two outputs may come between two schedules.
            self._reporter.withdraw_sent()
        if self._scheduler:
            for request_id in connector_output.finished_recving or ():
                self._scheduler.end_load(request_id, has_failed=request_id in connector_output.failed_recving)
            finished = connector_output.kv_connector_worker_meta
            for serial in finished.serials if finished else ():
                self._scheduler.end_stores(serial)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> tuple[bool, None]:
        self._reporter.forget(request)
        self.quotes.finish(request)
        if self._backfill:
            self._backfill.forget(request)
        if self._load_step:
            self._load_step.forget(request)
        first = self._scratch.first_token(request) if options_of(request).use_cache else 0
        if first is not None:
            groups = zip(block_ids, self._kv_cache_config.kv_cache_groups, strict=False)
            first = max(first - self._blocks.num_hash_lookahead_tokens, 0)
            self._blocks.evict_blocks({each for ids, group in groups for each in ids[first // group.block_size :]})
            self.quotes.evict_from(request, first)
        if self._scheduler:
            self._scheduler.finish(request, block_ids)
        self._scratch.forget(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.is_storing

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.would_free_blocks()

    def _miss_cause(self, request: Request) -> MissCause:
        if not options_of(request).use_cache:
            return MissCause.CACHE_OFF
        if not options_of(request).use_pool:
            return MissCause.POOL_OFF
        return self._scheduler.miss_cause(request) if self._scheduler else MissCause.NOT_POOLED

    def _loaded(self, request: Request) -> Loaded:
        return self._scheduler.loaded(request) if self._scheduler else NOTHING_LOADED

    # In the worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._cache.why_not_pooled:
            return
        config = self._vllm_config
        codec = self._kv_transfer_config.kv_connector_extra_config["codec"]
        try:
            cache = PagedCache(config, self._kv_cache_config, kv_caches, codec)
        except ValueError as error:
            self._cache = WorkerCache(why_not_pooled=str(error))
            return
        self._cache = cache.description
        num_parts = count_stage_parts(config, cache.geometry)
        part, place = divmod(get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size // num_parts)
        part += num_parts * get_pp_group().rank_in_group
        # vLLM frees a block once the sampled tokens of the last step that used it are back. That is not the step's end:
        # drafting and copies of states come later, and a step that only zeroes blocks is not waited for at all.
        fences_loads = config.speculative_config is not None or self._kv_cache_config.needs_kv_cache_zeroing
        self._worker = ConnectorWorker(
            self._local_shard(), cache, part, is_writer=place == 0, fences_loads=fences_loads
        )

    def get_handshake_metadata(self) -> WorkerCache:
        return self._cache

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.prepare(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """No load belongs to this step's forward pass, so loads start with the stores.

        A pass that ran on a failed load would leave wrong KV in blocks that other requests can already find.
        """

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """All layers are stored together."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_finished_loads() if self._worker else KVConnectorTransferResults()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks() if self._worker else set()

    def build_connector_worker_meta(self) -> FinishedStores | None:
        serials = self._worker.take_finished_stores() if self._worker else None
        return FinishedStores(serials) if serials else None


_split_at_blocks = Scheduler._mamba_block_aligned_split
_unblock = Scheduler._handle_blocked_waiting_request


def _split_at_checkpoints(scheduler: Scheduler, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:
    """A recurrent state can be copied only between two steps, and vLLM gives a connector no say in where one ends."""
    num_tokens: int = _split_at_blocks(scheduler, request, num_new_tokens, *num_hit_tokens)
    if not isinstance(scheduler.connector, PoolConnector):
        return num_tokens
    limit = scheduler.connector.tokens_to_checkpoint(request, request.num_computed_tokens + sum(num_hit_tokens))
    return min(num_tokens, limit or num_tokens)


def _unblock_or_requeue(scheduler: Scheduler, request: Request) -> bool:
    """Send a request whose load gave nothing back among those that wait, with no blocks set aside for it.

    vLLM would count those blocks against its next load, and keep it ahead of requests that hold the room it lacks.
    Either can stop the engine for good.
    """
    was_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    is_ready: bool = _unblock(scheduler, request)
    if was_loading and is_ready and not request.num_computed_tokens and isinstance(scheduler.connector, PoolConnector):
        scheduler._unreserve_parked(request)
        return False
    return is_ready


Scheduler._mamba_block_aligned_split = _split_at_checkpoints
Scheduler._handle_blocked_waiting_request = _unblock_or_requeue
