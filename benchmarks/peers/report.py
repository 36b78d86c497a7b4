"""`bench peers`: the same agent traffic on memplane, on plain vLLM, and on others that offload KV."""

import math
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.peers.setups import LMCACHE_DEFAULT_CHUNK_TOKENS, NUM_REPLICAS, Setups
from memplane.benchmarks.replay import figures, load, plots
from memplane.benchmarks.replay.endpoint import Endpoint, discover
from memplane.benchmarks.replay.sender import Outcome
from memplane.benchmarks.replay.source import Source
from memplane.benchmarks.result import Result, bars
from memplane.kvpool.config import Codec

NUM_SESSIONS, NUM_HITS, HIT_ROUNDS = 20, 10, 2
_SHOWN = ("ttft_mean_s", "ttft_p50_s", "ttft_p99_s", "inter_token_p50_s", "requests_per_s", "reuse_over_ceiling")
Servers = AbstractContextManager[list[str]]
_Part = Callable[[str, Endpoint], None]


class Comparison:
    def __init__(self, setups: Setups, num_turns: int, progress: Callable[[str], None]) -> None:
        self._setups, self._progress = setups, progress
        self._source = Source("mlperf", NUM_SESSIONS, num_turns)
        self._workload = self._source.fit(Endpoint((), context=setups.context), token_counter(setups.model.name))
        self._found: dict[str, figures.Figures] = {}
        self._ttfts_s: dict[str, list[float]] = {}
        self._sent: list[tuple[str, list[Outcome]]] = []
        self._notes: list[str] = []

    def measure(self, memplane: Callable[[Codec], Servers]) -> Result:
        setups = self._setups
        self._run(memplane("exact"), "memplane", self._replay, self._hit)
        self._run(setups.vllm(), "vllm", self._replay_on_plain)
        everything = setups.vllm(kv_cache_memory_bytes=setups.engine_bytes + setups.pool_bytes)
        self._try(everything, "all_memory", self._replay)
        if setups.on_gpu:
            self._try(setups.vllm(kv_offloading_size=setups.pool_bytes / 2**30), "offloading", self._replay, self._hit)
            self._run(memplane("fp8"), "memplane_fp8", self._hit)
        else:
            self._notes.append("vLLM's OffloadingConnector could not run: it needs a GPU.")
        if self._try(setups.lmcache(setups.chunk_tokens), "lmcache", self._replay, self._hit):
            self._try(setups.lmcache(LMCACHE_DEFAULT_CHUNK_TOKENS), "lmcache_default", self._hit)
            self._notes.append(
                f"lmcache is {setups.lmcache_versions()}, behind affinity, with one server for both engines and "
                f"chunks of {setups.chunk_tokens} tokens, like ours; lmcache_default keeps its own size of "
                f"{LMCACHE_DEFAULT_CHUNK_TOKENS}. ttft_over_lmcache is against the faster."
            )
        return self._result()

    def _try(self, servers: Servers, name: str, *parts: _Part) -> bool:
        try:
            self._run(servers, name, *parts)
        except BenchmarkError as error:
            self._found.pop(name, None)
            self._ttfts_s.pop(name, None)
            self._notes.append(f"{name} could not run: {error}")
            self._progress(self._notes[-1])
        return name in self._found

    def _run(self, servers: Servers, name: str, *parts: _Part) -> None:
        self._progress(f"{name}: starting")
        with servers as urls:
            endpoint = discover(Endpoint(tuple(urls), chunk_tokens=self._setups.chunk_tokens))
            for part in parts:
                part(name, endpoint)

    def _replay_on_plain(self, _: str, endpoint: Endpoint) -> None:
        self._replay("round_robin", replace(endpoint, is_sticky=False, salt=f"{endpoint.salt}-"))
        self._replay("affinity", endpoint)

    def _replay(self, name: str, endpoint: Endpoint) -> None:
        plan = load.Plan(endpoint, dict(enumerate(self._workload.sessions)), NUM_SESSIONS)
        before, timed = self._send(name, "lead-in", load.lead_ins(plan)), self._send(name, "replay", plan)
        self._working_set = figures.mark_ceilings(before + timed, endpoint.chunk_tokens)
        found = figures.summarise(timed, figures.Objective())
        self._found[name] = {key: value for key, value in found.items() if key in _SHOWN}
        self._ttfts_s[name] = [each.first_token_s for each in timed]

    def _hit(self, name: str, endpoint: Endpoint) -> None:
        """The same prompts for all. They go in a circle, so each has left the engine's cache when its turn comes."""
        sessions = list(enumerate(self._workload.sessions))[-NUM_HITS:]

        def plan(repeats: int, concurrency: int) -> load.Plan:
            steps = {index: (each, each.steps[-1:] * repeats) for index, each in sessions}
            return load.single_tokens(endpoint, steps, concurrency)

        self._send(name, "store", plan(1, NUM_REPLICAS))
        sent = [each for _ in range(HIT_ROUNDS) for each in self._send(name, "hit", plan(2, 1))]
        pairs = [
            (first.first_token_s, second.first_token_s)
            for first, second in zip(sent[::2], sent[1::2], strict=True)
            if (first.cached_tokens or 0) >= first.prompt_tokens - LMCACHE_DEFAULT_CHUNK_TOKENS
            and (first.reused or {}).get("engine", 0) < first.prompt_tokens / 2
        ]
        found = self._found.setdefault(name, {})
        if pairs:
            found["hits"], found["hit_ttft_s"] = len(pairs), statistics.median(first_s for first_s, _ in pairs)
            found["hit_load_s"] = statistics.median(first_s - second_s for first_s, second_s in pairs)

    def _send(self, name: str, phase: str, plan: load.Plan) -> list[Outcome]:
        outcomes = load.run(plan, phase, lambda line: self._progress(f"{name}, {line}"))
        if failed := next((each for each in outcomes if each.error), None):
            raise BenchmarkError(f"A request to {name} failed with {failed.error!r}. No ratio would be fair.")
        self._sent.append((name, outcomes))
        return outcomes

    def _result(self) -> Result:
        setups, found, ours = self._setups, self._found, self._found["memplane"]
        plain = found["round_robin"], found["affinity"]
        ratios = {
            "reuse_over_ceiling": ours["reuse_over_ceiling"],
            "ttft_over_best_vllm": ours["ttft_mean_s"] / min(each["ttft_mean_s"] for each in plain),
            "throughput_over_best_vllm": ours["requests_per_s"] / max(each["requests_per_s"] for each in plain),
        }
        faster = min("lmcache", "lmcache_default", key=lambda name: found.get(name, {}).get("hit_ttft_s", math.inf))
        for ratio, own, peer, figure in (
            ("ttft_over_lmcache", "memplane", faster, "hit_ttft_s"),
            ("ttft_over_lmcache_default", "memplane", "lmcache_default", "hit_ttft_s"),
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
            bars({name: each[key] for name, each in found.items() if key in each}, label)
            for key, label in (
                ("requests_per_s", "requests a second"),
                ("reuse_over_ceiling", "reuse over the ceiling"),
            )
        ]
        draw = plots.distributions(self._ttfts_s, "seconds to the first token")
        rows = [row for name, outcomes in self._sent for row in figures.rows(outcomes, setup=name)]
        return Result("peers", method, ratios | each_figure, draw, details=details, requests=rows)
