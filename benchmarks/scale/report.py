"""`bench scale`: how memplane's own costs grow, and what they would be in a very large cluster."""

from collections.abc import Callable
from pathlib import Path

from memplane.benchmarks.result import Result, bars
from memplane.benchmarks.scale import calls, fleet, growth
from memplane.engine.channel.messages import Heartbeat

NUM_SESSIONS, CONTEXT = 100, 8192


def measure(folder: Path, progress: Callable[[str], None]) -> Result:
    progress("Timing ten times the sessions, and ten times the context")
    base = growth.cost(NUM_SESSIONS, CONTEXT)
    ratios: dict[str, float] = {}
    for name, size in (("sessions", (10 * NUM_SESSIONS, CONTEXT)), ("context", (NUM_SESSIONS, 10 * CONTEXT))):
        time_s, peak_bytes = growth.cost(*size)
        ratios |= {f"time_10x_{name}": time_s / base.time_s, f"memory_10x_{name}": peak_bytes / base.peak_bytes}
    progress(f"Routing among {fleet.NUM_REPLICAS:,} replicas")
    call_s = calls.call_cpu_s(Heartbeat(growth.REPLICA_INFO, 10_000))
    figures = ratios | {"turn_s": base.time_s / (NUM_SESSIONS * growth.NUM_TURNS)} | fleet.project(folder, call_s)
    method = (
        f"Growth: {NUM_SESSIONS} sessions of {growth.NUM_TURNS} turns, up to {CONTEXT} tokens, and ten times either, "
        "through the real keys, router, shard, journal and miss explainer in one thread, with no KV copied and a "
        f"pool of {growth.POOL_SHARE:g} of the chunks. The rest "
        f"is a projection, from costs measured here, to {fleet.NUM_REPLICAS:,} replicas of Qwen3-8B on "
        f"{fleet.NUM_NODES} nodes with 1 TiB of DRAM each and a petabyte of disk in all. Each replica ends one "
        f"request a second, of {fleet.PROMPT_TOKENS} tokens with {fleet.NEW_TOKENS} new, in "
        f"{fleet.MESSAGES_PER_REQUEST} messages. A message is priced as both ends of a call over loopback. "
        "Tokenising and HTTP are left out, so cores are lower bounds."
    )
    return Result("scale", method, figures, bars(ratios, "cost of ten times the work, over that of one"))
