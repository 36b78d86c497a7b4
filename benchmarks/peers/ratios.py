"""The ratios between the rows of `bench peers`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from memplane.benchmarks.peers.setups import TWO_NODES
from memplane.benchmarks.peers.traffic import Row
from memplane.benchmarks.replay.figures import Figures


class _Ratio(NamedTuple):
    name: str
    figure: str
    peers: tuple[str, ...]
    """It is against the best of those that ran."""
    own: str = "memplane"

    @property
    def best(self) -> Callable[[list[float]], float]:
        return max if self.figure == "requests_per_s" else min


_PLAIN = ("round_robin", "affinity")
_RATIOS = (
    _Ratio("throughput_over_lmcache", "requests_per_s", ("lmcache",)),
    _Ratio("throughput_over_offloading", "requests_per_s", ("offloading",)),
    _Ratio("throughput_over_all_memory", "requests_per_s", ("all_memory",)),
    _Ratio("throughput_over_best_vllm", "requests_per_s", _PLAIN),
    _Ratio("two_nodes_over_one", "requests_per_s", ("memplane",), own=TWO_NODES),
    _Ratio("ttft_over_lmcache", "hit_ttft_s", ("lmcache", "lmcache_default")),
    _Ratio("ttft_over_lmcache_default", "hit_ttft_s", ("lmcache_default",)),
    _Ratio("ttft_over_offloading", "hit_ttft_s", ("offloading",)),
    _Ratio("load_over_offloading", "hit_load_s", ("offloading",)),
    _Ratio("fp8_load_over_offloading", "hit_load_s", ("offloading",), own="memplane_fp8"),
    _Ratio("replay_ttft_over_lmcache", "ttft_mean_s", ("lmcache",)),
    _Ratio("replay_ttft_over_offloading", "ttft_mean_s", ("offloading",)),
    _Ratio("ttft_over_all_memory", "ttft_mean_s", ("all_memory",)),
    _Ratio("ttft_over_best_vllm", "ttft_mean_s", _PLAIN),
)


def ratios(rows: Mapping[str, Row]) -> Figures:
    """Those that these rows allow. Each compares only the rounds that all of its rows ran."""
    found = {}
    for ratio in _RATIOS:
        peers = [rows[name] for name in ratio.peers if name in rows]
        if ratio.own not in rows or not peers:
            continue
        num_rounds = min(len(row.timed_rounds) for row in (rows[ratio.own], *peers))
        ours = rows[ratio.own].summary(num_rounds).get(ratio.figure)
        values = (row.summary(num_rounds).get(ratio.figure, 0) for row in peers)
        theirs = [value for value in values if value > 0]
        if ours is not None and theirs:
            found[ratio.name] = ours / ratio.best(theirs)
    return found
