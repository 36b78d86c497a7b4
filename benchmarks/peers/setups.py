"""The set-ups that `bench peers` compares. All have the same model, threads and engine cache.

On a CPU the model runs in float32, with one thread and blocks of 32 tokens. All but `round_robin` and `affinity` get
room for 40,960 more tokens for each engine. Prompts hold the recorded replies, so generated tokens are never asked for
again, and the peers store only prompts. A hit's time is the median of up to 20.

OffloadingConnector has chunks of one block, which give the longest hits, and `sync_load_budget_bytes` lets a hit run
in the step that loads it. On a CPU its copy is `memmove`; its scheduler, manager and LRU policy are unchanged.

LMCache has one server for both engines, reached by shared memory. Its metrics are off, it evicts only when 95% full,
and `eager_prefetch` starts each lookup while the request still waits.

On a GPU, OffloadingConnector keeps its own copy and defaults, and `memplane_fp8` takes the place of `two_nodes`.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.model_files import kv_shape
from memplane.benchmarks.namespaces import NamespaceCluster
from memplane.benchmarks.plain_vllm import plain_vllm
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.benchmarks.server_process import server_process
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES, free_port
from memplane.engine.config import count_gpus, default_model
from memplane.kvpool.config import Codec

NUM_REPLICAS = 2
POOL_CONTEXTS = 10  # For each replica: together they hold the working set with room to spare.
LMCACHE_DEFAULT_CHUNK_TOKENS = 256
TWO_NODES = "two_nodes"
Servers = AbstractContextManager[list[str]]
"""Starts a set-up, gives its URLs, and stops all of it."""


class Setup(NamedTuple):
    name: str
    start: Callable[[], Servers]
    replays: bool = True
    times_hits: bool = True
    is_sticky: bool = True
    """A session keeps to one of its URLs. If not, requests take them in turn."""
    recomputes: bool = False
    """It cannot hold the conversations, so a round takes it minutes, and it runs only one."""
    is_optional: bool = True
    """If it fails, the report says so and goes on."""


class Setups:
    def __init__(self, model_name: str | None, lmcache_folder: Path, context: int | None = None) -> None:
        self._lmcache_programs = lmcache_folder.absolute() / "bin"
        self.on_gpu = count_gpus() > 0
        self.model = default_model(model_name or (None if self.on_gpu else CPU_MODEL), replicas=NUM_REPLICAS)
        self.context = context or (32768 if self.on_gpu else 4096)
        self.chunk_tokens = 64 if self.on_gpu else 32
        self.num_threads = max(1, len(os.sched_getaffinity(0)) // NUM_REPLICAS)
        self.engine_tokens = self.context + 2 * self.chunk_tokens  # The least that takes the longest request.
        token_bytes = kv_shape(self.model.name).token_bytes
        self.engine_bytes = self.engine_tokens * token_bytes
        self.pool_bytes = POOL_CONTEXTS * self.context * token_bytes
        """For each engine."""
        args = self.model.engine_args
        args.update(max_model_len=self.context, block_size=self.chunk_tokens, kv_cache_memory_bytes=self.engine_bytes)
        if self.on_gpu:
            args["gpu_memory_utilization"] = 0.4  # Both share a card. With the cache's size given, only checked.

    def choose(self, only: str | None) -> list[Setup]:
        """`only` is names between commas. The order is always the same."""
        plain = partial(Setup, start=self.vllm, times_hits=False, recomputes=True, is_optional=False)
        every = [
            Setup("memplane", self.one_node, is_optional=False),
            Setup("offloading", self.offloading),
            Setup("lmcache", partial(self.lmcache, self.chunk_tokens)),
            Setup("all_memory", self.all_memory, times_hits=False),
            Setup("memplane_fp8", partial(self.one_node, "fp8"), replays=False)
            if self.on_gpu
            else Setup(TWO_NODES, self.two_nodes),
            Setup("lmcache_default", partial(self.lmcache, LMCACHE_DEFAULT_CHUNK_TOKENS), replays=False),
            plain("round_robin", is_sticky=False),
            plain("affinity"),
        ]
        if only is None:
            return every
        known = [setup.name for setup in every]
        wanted = [name.strip() for name in only.split(",")]
        for name in wanted:
            if name not in known:
                raise BenchmarkError(f"No set-up here is called {name!r}. Give --only some of {','.join(known)}.")
        return [setup._replace(is_optional=False) for setup in every if setup.name in wanted]

    @contextmanager
    def one_node(self, codec: Codec = "exact") -> Iterator[list[str]]:
        with memplane_up(self.model, {"pool": {"dram": NUM_REPLICAS * self.pool_bytes, "codec": codec}}) as server:
            yield [server.url]

    @contextmanager
    def two_nodes(self) -> Iterator[list[str]]:
        with (
            NamespaceCluster(NUM_REPLICAS, self.pool_bytes + SPARE_STORE_BYTES) as nodes,
            memplane_up(self.model, {"pool": {"dram": self.pool_bytes}}, nodes.address) as server,
        ):
            yield [server.url]

    def vllm(self, **options: JsonValue) -> Servers:
        return plain_vllm(self.model, self.num_threads, NUM_REPLICAS, options)

    def all_memory(self) -> Servers:
        return self.vllm(kv_cache_memory_bytes=self.engine_bytes + self.pool_bytes)

    def offloading(self) -> Servers:
        return self.vllm(kv_transfer_config=offloading_config(self.pool_bytes, on_gpu=self.on_gpu))

    @contextmanager
    def lmcache(self, chunk_tokens: int) -> Iterator[list[str]]:
        """One cache server for both engines, which reach it through shared memory."""
        program = self._lmcache_programs / "lmcache"
        if not program.exists():
            raise BenchmarkError(f"{program} is missing. Run `make lmcache`, or give --lmcache.")
        port = free_port()
        http_port = free_port()
        command = [str(program), "server", "--host=127.0.0.1", f"--port={port}", "--disable-observability"]
        command += ["--http-host=127.0.0.1", f"--http-port={http_port}", f"--max-workers={NUM_REPLICAS}"]
        command += [f"--l1-size-gb={NUM_REPLICAS * self.pool_bytes / 2**30}", "--eviction-policy=LRU"]
        command += [f"--chunk-size={chunk_tokens}", "--eviction-trigger-watermark=0.95"]
        if not self.on_gpu:
            command += ["--supported-transfer-mode=engine_driven", f"--shm-name=bench-{port}", "--no-l1-use-lazy"]
        extra: dict[str, JsonValue] = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        extra["lmcache.mp.eager_prefetch"] = True  # The lookup then runs while a request waits, and not after.
        options = {"kv_transfer_config": _transfer_config("LMCacheMPConnector", extra)}
        python = str(self._lmcache_programs / "python")
        with server_process("lmcache server", command, http_port, {"OMP_NUM_THREADS": "1"}) as server:
            server.wait_until_ready("/healthcheck")
            with plain_vllm(self.model, self.num_threads, NUM_REPLICAS, options, python) as urls:
                yield urls

    def lmcache_versions(self) -> str:
        script = "from importlib.metadata import version as v; print('LMCache', v('lmcache'), 'on vLLM', v('vllm'))"
        return subprocess.check_output([self._lmcache_programs / "python", "-c", script], text=True).strip()


def offloading_config(tier_bytes: int, *, on_gpu: bool) -> JsonValue:
    """For one engine. Its defaults suit this traffic: chunks of one block, and only prompts stored, on first sight."""
    extra: dict[str, JsonValue] = {"cpu_bytes_to_use": tier_bytes}
    if not on_gpu:
        extra["spec_module_path"] = "memplane.engine.cpu.offloading"
        extra["spec_name"] = "MemmoveOffloadingSpec"
        # On a CPU a load overlaps with nothing, so every hit may as well run in the step that loads it.
        extra["sync_load_budget_bytes"] = tier_bytes
    return _transfer_config("OffloadingConnector", extra)


def _transfer_config(connector: str, extra: dict[str, JsonValue]) -> JsonValue:
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}
