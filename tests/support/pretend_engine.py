"""vLLM's engine core and AsyncScheduler, our whole connector and a real shard, around a stand-in for the GPU."""

import itertools
import math
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pretend_gpu import PretendCopier, PretendGpu
from pretend_runner import STOP_TOKEN, TOKEN_BYTES, PretendWorker
from vllm import EngineArgs, SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request
from waiting import until

from memplane.benchmarks.models.drafts import save_eagle
from memplane.engine.connector import groups, paged_cache, pool_connector
from memplane.engine.connector import scheduler as connector_scheduler
from memplane.engine.connector import worker as connector_worker
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard

CHUNK_TOKENS = 32
MAX_STEPS = 3000  # Only keeps a broken test from hanging.
names = map(str, itertools.count())


class Model(NamedTuple):
    layers: tuple[str, ...]
    block_tokens: int
    num_blocks: int
    """Too few for three long requests."""


MODELS = {
    "dense": Model(("full",), 16, 18),
    "drafts": Model(("full", "draft"), 16, 18),
    "windows": Model(("full", "window"), 16, 30),
    "hybrid": Model(("full", "state"), 32, 12),
    "hybrid with large blocks": Model(("full", "state"), 48, 10),  # A chunk may end inside a block.
}


class PretendEngine:
    def __init__(self, model, core, gpu, shard):
        self.model = model
        self.core = core
        self.scheduler = core.scheduler
        self.gpu = gpu
        self.worker = core.model_executor.driver_worker
        self.connector_worker = self.worker.pool_connector._worker
        self.counts = Counter()
        self._shard = shard
        self._load = self.connector_worker._mover.load
        self.connector_worker._mover.load = self._load_or_fail
        gpu.after_job = lambda: until(lambda: not shard.server.describe()["pending_writes"], period_s=0.0001)
        self.begin()

    def begin(self):
        """Nothing from before can be reused."""
        self._salt = next(names)
        self.worker.faults.clear()
        self.be_steady()

    def be_steady(self):
        self.gpu.be_steady()
        self.share_of_failed_loads = 0

    def add(self, prompt, max_tokens, *, may_stop=False):
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP_TOKEN] * may_stop)
        hasher = self.core.request_block_hasher
        request = Request(next(names), list(prompt), params, None, cache_salt=self._salt, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def step(self):
        self.core.step_fn()
        self.gpu.drift()

    def settle(self):
        for _ in range(MAX_STEPS):
            if not (self.scheduler.has_requests() or self.core.batch_queue):
                self.gpu.wait_for(self.gpu.record())
                return
            self.step()
        pytest.fail("the engine never came to rest")

    def forget(self):
        self.settle()
        assert self.scheduler.kv_cache_manager.block_pool.reset_prefix_cache(), "a block is still held"
        until(lambda: not self._shard.server.describe()["leases"], period_s=0.001)

    def _load_or_fail(self, keys, found, slices, *rest):
        """One that fails has written all of its blocks, with what the pool could not vouch for."""
        self.counts["loads"] += 1
        if self.gpu.rng.random() >= self.share_of_failed_loads:
            return self._load(keys, found, slices, *rest)
        self.counts["failed loads"] += 1
        num_sound = self.gpu.rng.randrange(len(keys))
        size = self.connector_worker._slices_per_chunk
        self._load(keys, found, slices, *rest)
        spoilt = [None] * (num_sound * size) + list(slices[num_sound * size :])
        self._load(keys, found._replace(slots=found.slots[:1] * len(keys)), spoilt, *rest)
        return num_sound


@contextmanager
def pretend_engine(model, model_folder, folder):
    """Of `model_folder`, only the configuration matters."""
    gpu = PretendGpu()
    with pytest.MonkeyPatch.context() as patch, StandaloneShard(PoolConfig(dram="256MiB"), folder) as shard:
        config = _configure(model, model_folder, folder, shard)
        _pretend(patch, gpu)
        patch.setattr(groups, "MIN_CHUNK_BYTES", CHUNK_TOKENS * TOKEN_BYTES * (1 + ("draft" in model.layers)))

        def make_connector(cache):
            connector = pool_connector.PoolConnector(config, KVConnectorRole.WORKER, cache)
            patch.setattr("vllm.v1.worker.gpu.kv_connector.get_kv_transfer_group", lambda: connector)
            return connector

        class Executor(UniProcExecutor):
            def _init_executor(self):
                self.driver_worker = PretendWorker(config, gpu, model.layers, model.num_blocks, make_connector)

            def compile_or_warm_up_model(self):
                return []

        core = EngineCore(config, Executor, collect_stats=False)
        try:
            yield PretendEngine(model, core, gpu, shard)
        finally:
            core.model_executor.shutdown()
            core.scheduler.shutdown()


def _configure(model, model_folder, folder, shard):
    drafts = None
    if "draft" in model.layers:
        drafts = {
            "method": "eagle",
            "model": str(save_eagle(model_folder, folder / "head")),
            "num_speculative_tokens": 2,
        }
    config = EngineArgs(
        model=str(model_folder),
        skip_tokenizer_init=True,
        dtype="float32",
        max_model_len=224,
        max_num_seqs=4,
        max_num_batched_tokens=96,
        block_size=model.block_tokens,
        speculative_config=drafts,
        kv_transfer_config=pool_connector.transfer_config(shard.local),
    ).create_engine_config()
    config.scheduler_config.async_scheduling = True  # As on a GPU. The CPU's platform turns it off.
    return config


def _pretend(patch, gpu):
    class Cache(paged_cache.PagedCache):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.copier = PretendCopier(gpu, self.copier)
            self.description.on_cpu = False

        def copy_state(self, *arguments):
            gpu.queue(super().copy_state, *arguments)

        def clear(self, *arguments):
            gpu.queue(super().clear, *arguments)

    def lookup_threads(*arguments):
        """Most lookups are answered within the step that asks."""
        threads = gpu.new_threads(*arguments)

        def submit(*job):
            future = threads.submit(*job)
            if gpu.is_steady or gpu.rng.random() < 0.7:
                threads.run(-1)
            return future

        return SimpleNamespace(submit=submit, shutdown=threads.shutdown)

    alone = SimpleNamespace(world_size=1, rank_in_group=0)
    patch.setattr("vllm.distributed.parallel_state._PP", alone)
    patch.setattr("vllm.distributed.parallel_state._TP", alone)
    for name in ("freeze_gc_heap", "enable_envs_cache"):  # They would outlast this engine.
        patch.setattr(f"vllm.v1.engine.core.{name}", lambda: None)
    patch.setattr(paged_cache, "find_packings", lambda config, cache: {})
    patch.setattr(paged_cache, "get_current_attn_backends", lambda config: [])
    patch.setattr(pool_connector, "PagedCache", Cache)
    patch.setattr(connector_worker, "ThreadPoolExecutor", gpu.new_threads)
    patch.setattr(connector_scheduler, "ThreadPoolExecutor", lookup_threads)
    patch.setattr(connector_scheduler, "WAIT_FOR_LOOKUPS_S", 0)
    patch.setattr(connector_scheduler, "STALE_LOOKUP_S", math.inf)
