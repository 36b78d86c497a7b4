"""The connector for stock `vllm serve`, over a pool that `memplane pool` runs.

No ingress stands in front of such an engine, so all that a request carries is its caller's word. This class reads no
options from it, and works out for itself what an ingress and a replica would have said.
"""

import logging
import time
import uuid
from pathlib import Path

from pydantic import BaseModel, ValidationError
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from memplane.engine.connector.identity import why_weights_unknown
from memplane.engine.connector.jobs import Jobs, WorkerCache
from memplane.engine.connector.options import ConnectorOptions, assign_options, options_of
from memplane.engine.connector.pool_connector import PoolConnector
from memplane.engine.connector.prefill_timer import PrefillTimer
from memplane.engine.connector.stock_inputs import AdapterDigests, media_digest
from memplane.kvpool.config import Codec
from memplane.kvpool.link import LocalShard
from memplane.kvpool.unnamed_slab import pool_at

logger = logging.getLogger(__name__)
_SCOPE = "stock"  # A caller chooses its whole salt here, and must not find a cluster's chunks on a disk by it.


class _Settings(BaseModel, extra="forbid"):
    socket: Path
    codec: Codec


class StockConnector(PoolConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        logging.getLogger("memplane").parent = logging.getLogger("vllm")
        transfer = self._kv_transfer_config
        try:
            settings = _Settings.model_validate(transfer.kv_connector_extra_config)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(
                f"kv_connector_extra_config.{problem['loc'][0]}: {problem['msg']}. "
                "Give --kv-transfer-config as `memplane pool` prints it."
            ) from None
        self._shard = pool_at(settings.socket)
        # The scheduler reads these two next. Given on the command line, a role that loads would also have the API
        # server accept raw embeddings in place of images from every caller.
        transfer.kv_role = "kv_both"
        transfer.kv_load_failure_policy = "recompute"
        self._cache = WorkerCache(why_not_pooled=self._cache.why_not_pooled or _why_not_pooled(vllm_config))
        self._adapters = AdapterDigests(vllm_config.lora_config) if vllm_config.lora_config else None
        self._scope = _SCOPE
        self._timer = PrefillTimer()
        self._unscheduled: dict[str, Request] = {}
        self._unfinished: set[Request] = set()

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        """With no tenants, grammars stay on vLLM's own threads."""
        self._bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], WorkerCache]) -> None:
        super().set_xfer_handshake_metadata_pp_aware(metadata)
        if self._cache.why_not_pooled:
            logger.warning("This model does not use the KV pool, because %s.", self._cache.why_not_pooled)
            return
        logger.info("The KV pool keeps this model's KV in chunks of %d tokens.", self._shape.chunk_tokens)
        if self._cache.why_not_coded:
            logger.warning("The KV pool stores it exactly, because %s.", self._cache.why_not_coded)

    def on_new_request(self, request: Request) -> None:
        _drop_transfer_params(request)
        assign_options(request, self._options_for(request))
        self._unscheduled[request.request_id] = request
        self._unfinished.add(request)
        super().on_new_request(request)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Jobs:
        now_s = time.monotonic()
        self._timer.collect(now_s)
        for new in scheduler_output.scheduled_new_reqs:
            if request := self._unscheduled.pop(new.req_id, None):
                self._timer.begin(request, now_s)
        return super().build_connector_meta(scheduler_output)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> tuple[bool, None]:
        self._timer.collect(time.monotonic())
        self._unscheduled.pop(request.request_id, None)
        self._unfinished.discard(request)
        return super().request_finished_all_groups(request, block_ids)

    def reset_cache(self) -> bool:
        """vLLM asks for this where the weights may be about to change. Other engines keep what is in the pool."""
        logger.warning("The caches were reset. Until it restarts, this engine shares no KV with others or its past.")
        self._scope = uuid.uuid4().hex
        self._unpool_unfinished()
        return True

    def note_adapter(self, adapter: LoRARequest) -> None:
        if self._adapters:
            self._adapters.note_load(adapter)
        if adapter.load_inplace:
            self._unpool_unfinished()

    def _local_shard(self) -> LocalShard:
        return self._shard

    def _options_for(self, request: Request) -> ConnectorOptions:
        unpooled = ConnectorOptions(use_pool=False)
        if not self._scheduler or request.resumable:  # A stream of input takes back tokens, and adds media later.
            return unpooled
        adapter: str | None = ""
        if request.lora_request:
            adapter = self._adapters.digest(request.lora_request) if self._adapters else None
        media = list(filter(None, map(media_digest, request.mm_features)))
        if adapter is None or len(media) < len(request.mm_features):
            return unpooled
        return ConnectorOptions(adapter=f"{self._scope}:{adapter}", media=media, tokens_per_s=self._timer.tokens_per_s)

    def _unpool_unfinished(self) -> None:
        """Their keys name weights that they may no longer run on."""
        for request in self._unfinished:
            options_of(request).pooled_tokens = 0
            request.prefix_cache_hit_limit = 0


def _why_not_pooled(config: VllmConfig) -> str | None:
    if config.scheduler_config.scheduler_cls:  # As for a prefix LM, whose caller says how far attention looks ahead.
        return "it has a scheduler of its own, under which more than the tokens may shape the KV"
    return why_weights_unknown(config)


def _drop_transfer_params(request: Request) -> None:
    """Beside a connector, vLLM believes them too: a caller's `mrope_position_delta` would move the positions."""
    request.kv_transfer_params = None
    if request.sampling_params and request.sampling_params.extra_args:
        request.sampling_params.extra_args.pop("kv_transfer_params", None)


_add_lora = EngineCore.add_lora


def _note_and_add_lora(core: EngineCore, lora_request: LoRARequest) -> bool:
    """vLLM tells a connector nothing of adapters until a request names one."""
    if isinstance(core.scheduler.connector, StockConnector):
        core.scheduler.connector.note_adapter(lora_request)
    is_added: bool = _add_lora(core, lora_request)
    return is_added


EngineCore.add_lora = _note_and_add_lora
