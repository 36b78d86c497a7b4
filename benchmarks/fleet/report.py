"""`memplane bench fleet`: its parts run in turn, each on namespace nodes of its own.

Each part's module has its `METHOD`. Their main figures:
- `inter_token_p99_over_mixed` (`roles.py`): the 99th percentile of the gaps between a stream's tokens, with one engine
  for each role, over that with both doing everything. Both arms prefill 256 tokens a step, which shortens the mixed
  engines' stalls.
- `streams_failed` (`failover.py`): the streams that did not end with exactly the tokens of a run that has no fault and
  shares no KV with it.
- `throughput_over_fifo` (`admission.py`): turns a second, over the same cluster with `http.max_hold_s: 0`. The contexts
  are twice the engines' caches and the pool together. That is three times the pool, which has a copy of what the
  engines hold.
- `reuse_after_replacing_all_nodes` (`shared_tier.py`): the share of the contexts, as they stood at the kill, that new
  nodes reuse. Each context's last, unfilled chunk is never stored. The tier is on SeaweedFS if `weed` is on the path,
  and otherwise in a folder.
"""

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
