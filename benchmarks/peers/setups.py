"""The set-ups that `bench peers` compares. All have the same model, threads and engine cache."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.model_files import kv_shape
from memplane.benchmarks.plain_vllm import plain_vllm, server
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import count_gpus, default_model
from memplane.kvpool.config import Codec

NUM_REPLICAS = 2
POOL_CONTEXTS = 10  # For each replica: together they hold the working set with room to spare.
LMCACHE_DEFAULT_CHUNK_TOKENS = 256


@dataclass
class Setups:
    model_name: str | None
    lmcache_folder: Path

    def __post_init__(self) -> None:
        self.on_gpu = count_gpus() > 0
        self.model = default_model(self.model_name or (None if self.on_gpu else CPU_MODEL), replicas=NUM_REPLICAS)
        self.context, self.chunk_tokens = (32768, 64) if self.on_gpu else (4096, 32)
        self.engine_tokens = self.context + 2 * self.chunk_tokens  # The least that takes the longest request.
        token_bytes = kv_shape(self.model.name).token_bytes
        self.engine_bytes, self.pool_bytes = (
            self.engine_tokens * token_bytes,
            POOL_CONTEXTS * self.context * token_bytes,
        )
        self.num_threads = max(1, len(os.sched_getaffinity(0)) // NUM_REPLICAS)
        args = self.model.engine_args
        args.update(max_model_len=self.context, block_size=self.chunk_tokens, kv_cache_memory_bytes=self.engine_bytes)
        if self.on_gpu:
            args["gpu_memory_utilization"] = 0.4  # Both share a card. With the cache's size given, only checked.

    def memplane(self, state_dir: Path, codec: Codec = "exact") -> Config:
        """On a GPU there is one node, with both replicas' bytes."""
        pool = {"dram": self.pool_bytes * (NUM_REPLICAS if self.on_gpu else 1), "codec": codec}
        document = {"http": {"port": free_port()}, "state_dir": state_dir, "models": [self.model], "pool": pool}
        return Config.model_validate(document)

    @contextmanager
    def vllm(self, **options: JsonValue) -> Iterator[list[str]]:
        with plain_vllm(self.model, self.num_threads, NUM_REPLICAS, options) as urls:
            yield urls

    @contextmanager
    def lmcache(self, chunk_tokens: int) -> Iterator[list[str]]:
        """One cache server for both engines, which reach it through shared memory."""
        programs, port, http_port = self.lmcache_folder.absolute() / "bin", free_port(), free_port()
        if not (programs / "lmcache").exists():
            raise BenchmarkError(f"{self.lmcache_folder} has no LMCache. Run `make lmcache`, or give --lmcache.")
        command = [str(programs / "lmcache"), "server", "--host=127.0.0.1", f"--port={port}", "--disable-observability"]
        command += ["--http-host=127.0.0.1", f"--http-port={http_port}", f"--max-workers={NUM_REPLICAS}"]
        command += [f"--l1-size-gb={NUM_REPLICAS * self.pool_bytes / 2**30}", "--eviction-policy=LRU"]
        command += [f"--chunk-size={chunk_tokens}", "--eviction-trigger-watermark=0.95"]
        if not self.on_gpu:
            command += ["--supported-transfer-mode=engine_driven", f"--shm-name=bench-{port}", "--no-l1-use-lazy"]
        extra: JsonValue = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
        transfer = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
        with server("lmcache server", command, {"OMP_NUM_THREADS": "1"}) as wait:
            wait(f"http://127.0.0.1:{http_port}/healthcheck")
            options: dict[str, JsonValue] = {"kv_transfer_config": transfer}
            with plain_vllm(self.model, self.num_threads, NUM_REPLICAS, options, str(programs / "python")) as urls:
                yield urls

    def lmcache_versions(self) -> str:
        script = "from importlib.metadata import version as v; print('LMCache', v('lmcache'), 'on vLLM', v('vllm'))"
        return subprocess.check_output([self.lmcache_folder / "bin/python", "-c", script], text=True).strip()
