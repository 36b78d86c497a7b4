"""`bench policy`: hit rate against capacity on a recorded trace, and the SSD writes that it takes.

It is a simulation, through the pool's own trees and policies, of a trace that `traces.py` reads. A request hits its
longest cached prefix, and then all its blocks are admitted. The optimum evicts the block whose next use is farthest
away.

The figures:
- `hit_rate`, `lru`, `optimum`: the share of blocks that hit under each policy. `unlimited` is that with no eviction.
- `gap_closed`: the share of the way from LRU to the optimum.
- `least_gain_over_lru`: the worst gain over all the plotted capacities.
- `ssd_writes_over_write_through`, `ssd_hit_rate_cost`: here the capacity is an SSD behind DRAM, which by default is a
  quarter as large, or holds the longest request if that is more. The baseline writes every block through under the same
  eviction policy. The larger the SSD, the more writes pay for themselves, and the fewer are saved.

The policy sees no future and holds no number learned from the public traces. But its traits, its smoothing and the
price of a write were each chosen from a few tried on them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from memplane.benchmarks.data import published_file
from memplane.benchmarks.result import Result
from memplane.benchmarks.simulator import Optimum, replay, replay_tiered
from memplane.benchmarks.traces import MOONCAKE_FILE, MOONCAKE_SOURCE, read_trace
from memplane.kvpool.policy.base import Lru, Policy
from memplane.kvpool.policy.lifetime import Lifetime

DEFAULT_SHARE = 0.02
_SCALES = (0.25, 0.5, 1, 2, 4, 8)


def measure(
    path: Path | None, capacity: int | None, dram_blocks: int | None, progress: Callable[[str], None]
) -> Result:
    path = path or published_file(MOONCAKE_FILE, MOONCAKE_SOURCE)
    trace = read_trace(path)
    num_blocks = sum(len(turn.keys) for _, turn in trace)
    num_distinct = len({key for _, turn in trace for key in turn.keys})
    capacity = capacity or max(int(num_distinct * DEFAULT_SHARE), 1)
    dram_blocks = dram_blocks or max(capacity // 4, *(len(turn.keys) for _, turn in trace))
    capacities = sorted({dram_blocks, *(max(int(capacity * scale), 1) for scale in _SCALES)})
    policies: dict[str, Policy] = {"lru": Lru(), "lifetime": Lifetime(), "optimum": Optimum(trace)}
    hits = {}
    rates = {}
    for name, policy in policies.items():
        progress(f"Replaying {len(trace)} requests under {name}")
        hits[name] = dict(zip(capacities, replay(trace, policy, capacities), strict=True))
        rates[name] = {size: sum(counts) / num_blocks for size, counts in hits[name].items()}

    progress("Replaying them with an SSD")
    tiered = replay_tiered(trace, Lifetime(), dram_blocks, capacity)
    # Under write-through, each tier admits every block that it lacks.
    through_writes = num_blocks - sum(hits["lifetime"][capacity])
    through_hits = sum(map(max, hits["lifetime"][dram_blocks], hits["lifetime"][capacity]))
    ours, lru, optimum = (rates[name][capacity] for name in ("lifetime", "lru", "optimum"))
    figures = {
        "hit_rate": ours,
        "lru": lru,
        "optimum": optimum,
        "unlimited": 1 - num_distinct / num_blocks,
        "gap_closed": (ours - lru) / (optimum - lru) if optimum > lru else 1.0,
        "least_gain_over_lru": min(rates["lifetime"][size] - rates["lru"][size] for size in capacities),
        "ssd_writes_over_write_through": tiered.num_writes / through_writes,
        "ssd_hit_rate": tiered.num_hits / num_blocks,
        "write_through_hit_rate": through_hits / num_blocks,
        "ssd_hit_rate_cost": (through_hits - tiered.num_hits) / num_blocks,
        "capacity_blocks": capacity,
        "dram_blocks": dram_blocks,
    }
    method = (
        f"A simulation of {path.name}: {len(trace)} requests, {num_blocks} blocks, {num_distinct} distinct. A request "
        "hits its longest cached prefix, and then all its blocks are admitted; tails leave before heads. The ssd "
        f"figures put {capacity} blocks of SSD behind {dram_blocks} of DRAM, both empty at first, against writing "
        "every block through under the same eviction policy."
    )

    def draw(axes: Any) -> None:
        for name, by_size in rates.items():
            axes.plot(capacities, list(by_size.values()), "o-", label=name)
        axes.axvline(capacity, color="grey", linestyle=":")
        axes.set(xscale="log", xlabel="capacity, blocks", ylabel="share of blocks served from cache", ylim=(0, None))
        axes.legend()

    return Result("policy", method, figures, draw)
