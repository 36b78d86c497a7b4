"""`memplane bench fleet`: its parts run in turn, each on namespace nodes of its own."""

from collections.abc import Callable, Sequence
from pathlib import Path

from memplane.benchmarks.fleet import admission, failover, roles, shared_tier
from memplane.benchmarks.result import Result, bars

PARTS = {"roles": roles, "failover": failover, "admission": admission, "shared": shared_tier}
_RATIOS = ("inter_token_p99_over_mixed", "throughput_over_fifo", "reuse_after_replacing_all_nodes", "streams_failed")


def measure(folder: Path, parts: Sequence[str], progress: Callable[[str], object]) -> Result:
    figures: dict[str, float] = {}
    for name in parts:
        figures |= PARTS[name].measure(folder, progress)
    method = " ".join(f"{name.capitalize()}: {PARTS[name].METHOD}" for name in parts)
    return Result(
        "fleet",
        method,
        figures,
        bars({name: figures[name] for name in _RATIOS if name in figures}, "Ratios, and a count"),
    )
