"""`bench routing`: time to first token under our router and the usual ones, simulated at rates measured live.

First it measures prefill and load rates on two live nodes, replays 60 shortened requests there at 0.6 of saturation,
and simulates the same. `simulator_mean_error` and `simulator_p99_error` compare the two. The simulator leaves out that
engines prefill several prompts together, and that namespace nodes share their cores.

Then it simulates each trace on 8 and 64 replicas, at 0.2, 0.5, 0.8 and 1.0 of the load that saturates session affinity.
Requests arrive on time, whatever has become of earlier ones. Every router has the same memory under LRU: a tenth of the
trace's distinct blocks, or the longest request on each replica if that is more. The longest-prefix baseline gets the
best of three load guards.

`decision_s` and `decision_64_s` time the routing of 100,000 tokens among 64 replicas, hashing included, in a CPU's
chunks of 32 tokens and in a GPU's of 64.
"""

import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from memplane.benchmarks import live_routing
from memplane.benchmarks.fleet_simulator import CHOOSERS, Memplane, Rates, SessionAffinity, Setting, simulate
from memplane.benchmarks.result import Result
from memplane.benchmarks.traces import Request, read_trace
from memplane.cluster.routing.router import Prompt, Router
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.events.journal import RUN_CHUNKS, Change, ShardEvents
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import Key, KeyChain

FLEET_SIZES = (8, 64)
LOADS = (0.2, 0.5, 0.8, 1.0)
LIVE_LOAD = 0.6
MEMORY_SHARE = 0.1
DECISION_TOKENS = 100_000
_MEASURES: dict[str, Callable[[list[float]], Any]] = {"mean": np.mean, "p99": lambda times: np.percentile(times, 99)}
_Ratios = dict[str, dict[str, list[float]]]  # By measure and baseline, one for each load.


def check_live(
    url: str, requests: Sequence[Request], progress: Callable[[str], None]
) -> tuple[Rates, dict[str, float]]:
    """Needs a cluster of two replicas, on two nodes."""
    progress("Measuring rates")
    setting = Setting(2, sum(len(turn.keys) for _, turn in requests), live_routing.measure_rates(url))
    time_scale = _saturating_scale(requests, setting) / LIVE_LOAD
    progress(f"Replaying {len(requests)} requests live, for {requests[-1].time_s * time_scale:.0f} s")
    live_s = live_routing.replay_live(url, requests, time_scale)
    simulated_s = simulate(requests, Memplane, setting, time_scale).ttfts_s
    figures = {"live_mean_ttft_s": statistics.mean(live_s), "simulated_mean_ttft_s": statistics.mean(simulated_s)}
    figures |= {f"simulator_{name}_error": float(f(simulated_s) / f(live_s) - 1) for name, f in _MEASURES.items()}
    return setting.rates, figures


def measure(traces: dict[str, Path], rates: Rates, live: dict[str, float], progress: Callable[[str], None]) -> Result:
    figures = {"decision_s": _time_decision(32), "decision_64_s": _time_decision(64)}
    ratios = {}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as processes:
        cases = {
            f"{name}_{size}": processes.submit(_sweep, path, size, rates)
            for name, path in traces.items()
            for size in FLEET_SIZES
        }
        for case, outcome in cases.items():
            progress(f"Simulating {case} replicas")
            ratios[case] = outcome.result()
    for name in _MEASURES:
        for baseline in ("round_robin", "session_affinity", "longest_prefix"):
            worst = max(max(each[name][baseline]) for each in ratios.values())
            figures[f"{name}_over_{baseline}"] = worst
        figures |= {f"{case}_{name}_over_best": max(map(max, each[name].values())) for case, each in ratios.items()}
    figures |= live | {
        "prefill_tokens_per_s": 1 / rates.prefill_token_s,
        "remote_tokens_per_s": 1 / rates.remote_token_s,
    }
    method = (
        f"A simulation of {' and '.join(path.name for path in traces.values())} on {_listed(FLEET_SIZES)} replicas "
        f"that only prefill, at {_listed(LOADS)} of the load that saturates session affinity. Each ratio is our time "
        "to first token over the baseline's, at the load where that is worst. Every router has "
        f"{MEMORY_SHARE:.0%} of the distinct blocks in memory, or the longest request on each replica if that is "
        "more, under LRU. Only ours reads from other nodes. longest_prefix is the best of three load guards. The "
        f"rates and the simulator's error are from {live_routing.NUM_REQUESTS} shortened requests on two live nodes. "
        f"decision_s is for {DECISION_TOKENS:,} tokens among {FLEET_SIZES[-1]} replicas, keys included, in a CPU's "
        "chunks of 32 tokens; decision_64_s in a GPU's of 64."
    )

    def draw(axes: Any) -> None:
        for (case, by_measure), colour in zip(ratios.items(), ("C0", "C1", "C2", "C3"), strict=False):
            for name, style in zip(_MEASURES, ("o-", "x:"), strict=True):
                axes.plot(
                    LOADS, np.max(list(by_measure[name].values()), 0), style, color=colour, label=f"{case} {name}"
                )
        axes.axhline(1, color="grey")
        axes.set(xlabel="load", ylabel="our time to first token over the best baseline's", ylim=(0, None))
        axes.legend(ncols=2)

    return Result("routing", method, figures, draw)


def _listed(numbers: Sequence[float]) -> str:
    return f"{', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def _saturating_scale(trace: Sequence[Request], setting: Setting) -> float:
    """The stretch of time at which session affinity's work would keep every replica busy."""
    return simulate(trace, SessionAffinity, setting, 1e6).busy_s / setting.num_replicas / trace[-1].time_s


def _sweep(path: Path, num_replicas: int, rates: Rates) -> _Ratios:
    trace = read_trace(path)
    share = int(MEMORY_SHARE * len({key for _, turn in trace for key in turn.keys}) / num_replicas)
    setting = Setting(num_replicas, max(share, *(len(turn.keys) for _, turn in trace)), rates)
    full_scale = _saturating_scale(trace, setting)
    ratios = _Ratios({name: {} for name in _MEASURES})
    for load in LOADS:
        ttfts_s = {name: simulate(trace, make, setting, full_scale / load).ttfts_s for name, make in CHOOSERS.items()}
        for name, function in _MEASURES.items():
            for baseline in ("round_robin", "session_affinity", "longest_prefix"):
                best_s = min(function(times) for chooser, times in ttfts_s.items() if chooser.startswith(baseline))
                ratios[name].setdefault(baseline, []).append(float(function(ttfts_s["memplane"]) / best_s))
    return ratios


def _time_decision(chunk_tokens: int) -> float:
    """Every node holds a different share of the prompt, and 20,000 other keys."""
    rng = random.Random(0)
    view = PrefixIndex()
    router = Router(view, {})
    tokens = rng.choices(range(100_000), k=DECISION_TOKENS)
    cache = CacheShape(root="00", chunk_tokens=chunk_tokens, chunk_bytes=1 << 20, capacity_tokens=1 << 19)

    def keys(info: ReplicaInfo | None = None) -> list[Key]:
        chain = KeyChain(bytes(16), chunk_tokens, salt="")
        chain.extend(tokens)
        return chain.keys

    told = keys()[::RUN_CHUNKS]
    for name in map(str, range(FLEET_SIZES[-1])):
        held = [*told[: rng.randrange(len(told))], *(rng.randbytes(16) for _ in range(20_000))]
        view.apply(name, ShardEvents("", 0, None, [Change(0, held, [])]))
        router.update(name, Heartbeat(ReplicaInfo(name, cache, {}, 256, 0.01), 10_000), 0)
    times_s = []
    for _ in range(101):
        started_s = time.perf_counter()
        router.assign(Prompt(DECISION_TOKENS, keys), 0)
        times_s.append(time.perf_counter() - started_s)
    return statistics.median(times_s)
