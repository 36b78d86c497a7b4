"""`bench peers`: the same agent traffic on memplane, on plain vLLM, and on others that offload KV."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.peers.setups import LMCACHE_CHUNK_TOKENS, NUM_REPLICAS, Setups
from memplane.benchmarks.replay import figures, load, plots
from memplane.benchmarks.replay.endpoint import Endpoint, discover
from memplane.benchmarks.replay.source import Source
from memplane.benchmarks.result import Result, bars
from memplane.kvpool.config import Codec

NUM_SESSIONS, NUM_HITS = 20, 12
_SHOWN = ("ttft_mean_s", "ttft_p50_s", "ttft_p99_s", "inter_token_p50_s", "requests_per_s", "reuse_over_ceiling")
Servers = AbstractContextManager[list[str]]


class Comparison:
    def __init__(self, setups: Setups, num_turns: int, progress: Callable[[str], None]) -> None:
        self._setups, self._progress = setups, progress
        self._source = Source("mlperf", NUM_SESSIONS, num_turns)
        self._workload = self._source.fit(Endpoint((), context=setups.context), token_counter(setups.model.name))
        self._found: dict[str, figures.Figures] = {}
        self._ttfts_s: dict[str, list[float]] = {}
        self._rows: list[dict[str, Any]] = []
        self._notes: list[str] = []

    def measure(self, memplane: Callable[[Codec], Servers]) -> Result:
        setups = self._setups
        self._run("memplane", memplane("exact"), offloads=True)
        self._run("round_robin", setups.vllm(), is_sticky=False)
        self._run("affinity", setups.vllm())
        self._try("all_memory", setups.vllm(kv_cache_memory_bytes=setups.engine_bytes + setups.pool_bytes), False)
        if self._try("lmcache", setups.lmcache(), True):
            self._notes.append(
                f"lmcache is {setups.lmcache_versions()}, behind affinity, with one server for both engines and "
                f"chunks of {LMCACHE_CHUNK_TOKENS} tokens."
            )
        if setups.on_gpu:
            self._try("offloading", setups.vllm(kv_offloading_size=setups.pool_bytes / 2**30), True)
            self._run("memplane_fp8", memplane("fp8"), offloads=True)
        else:
            self._notes.append("vLLM's OffloadingConnector could not run: it needs a GPU.")
        return self._result()

    def _try(self, name: str, servers: Servers, offloads: bool) -> bool:
        try:
            self._run(name, servers, offloads=offloads)
        except BenchmarkError as error:
            self._notes.append(f"{name} could not run: {error}")
            self._progress(self._notes[-1])
        return name in self._found

    def _run(self, name: str, servers: Servers, *, is_sticky: bool = True, offloads: bool = False) -> None:
        def progress(line: str) -> None:
            self._progress(f"{name}, {line}")

        progress("starting")
        with servers as urls:
            endpoint = discover(Endpoint(tuple(urls), chunk_tokens=self._setups.chunk_tokens, is_sticky=is_sticky))
            plan = load.Plan(endpoint, dict(enumerate(self._workload.sessions)), NUM_SESSIONS)
            outcomes = load.run(load.lead_ins(plan), "lead-in", progress)
            outcomes += (timed := load.run(plan, "replay", progress))
            # Each prompt goes twice: it has left the engine's cache, and then it is there.
            hits = load.run(load.returns(plan, timed, NUM_HITS, 2), "hit", progress) if offloads else []
        if failed := next((each for each in outcomes + hits if each.error), None):
            raise BenchmarkError(f"A request to {name} failed with {failed.error!r}. No ratio would be fair.")
        self._working_set = figures.mark_ceilings(outcomes, endpoint.chunk_tokens)
        found = {key: value for key, value in figures.summarise(timed, figures.Objective()).items() if key in _SHOWN}
        pairs = [
            (first.first_token_s, second.first_token_s)
            for first, second in zip(hits[::2], hits[1::2], strict=True)
            if (first.cached_tokens or 0) >= first.prompt_tokens - LMCACHE_CHUNK_TOKENS
        ]
        if pairs:
            found["hits"], found["hit_ttft_s"] = len(pairs), statistics.median(first_s for first_s, _ in pairs)
            found["hit_load_s"] = statistics.median(first_s - second_s for first_s, second_s in pairs)
        self._found[name], self._ttfts_s[name] = found, [each.first_token_s for each in timed]
        self._rows += figures.rows(outcomes + hits, setup=name)

    def _result(self) -> Result:
        setups, found, ours = self._setups, self._found, self._found["memplane"]
        plain = found["round_robin"], found["affinity"]
        ratios = {
            "reuse_over_ceiling": ours["reuse_over_ceiling"],
            "ttft_over_best_vllm": ours["ttft_mean_s"] / min(each["ttft_mean_s"] for each in plain),
            "throughput_over_best_vllm": ours["requests_per_s"] / max(each["requests_per_s"] for each in plain),
        }
        for ratio, own, peer, figure in (
            ("ttft_over_lmcache", "memplane", "lmcache", "hit_ttft_s"),
            ("replay_ttft_over_lmcache", "memplane", "lmcache", "ttft_mean_s"),
            ("throughput_over_lmcache", "memplane", "lmcache", "requests_per_s"),
            ("ttft_over_all_memory", "memplane", "all_memory", "ttft_mean_s"),
            ("throughput_over_all_memory", "memplane", "all_memory", "requests_per_s"),
            ("load_over_offloading", "memplane", "offloading", "hit_load_s"),
            ("fp8_load_over_offloading", "memplane_fp8", "offloading", "hit_load_s"),
        ):
            if figure in found.get(own, {}) and found.get(peer, {}).get(figure, 0) > 0:
                ratios[ratio] = found[own][figure] / found[peer][figure]
        ratios["working_set_over_engine_cache"] = self._working_set / (NUM_REPLICAS * setups.engine_tokens)
        ratios["length_scale"] = self._workload.scale
        method = (
            f"{setups.model.name}, dtype {setups.model.engine_args.get('dtype', 'auto')}; {NUM_REPLICAS} engines with "
            f"{setups.num_threads} CPU thread(s) and a cache of {setups.engine_tokens} tokens each. "
            f"{self._source.describe(self._workload)} All run at once, in a closed loop. memplane has "
            f"{'one node' if setups.on_gpu else 'two nodes joined by TCP'}, and {setups.pool_bytes / 2**30:.2f} GiB of "
            "pool for each engine; peers that offload get as much, and all_memory is vLLM behind affinity with those "
            "bytes in its own cache. The client chooses among the peers' engines, so they pay for no proxy. A hit is "
            "a prompt that has left the engine's cache, sent alone; its load is its time less that of sending it "
            f"again. {' '.join(self._notes)}"
        )
        each_figure = {f"{name}_{key}": value for name, each in found.items() for key, value in each.items()}
        details = [
            bars({name: each.get(key, 0) for name, each in found.items()}, label)
            for key, label in (
                ("requests_per_s", "requests a second"),
                ("reuse_over_ceiling", "reuse over the ceiling"),
            )
        ]
        draw = plots.distributions(self._ttfts_s, "seconds to the first token")
        return Result("peers", method, ratios | each_figure, draw, details=details, requests=self._rows)
