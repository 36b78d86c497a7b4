"""`bench scale`: how memplane's own costs grow, and what they would be in a very large cluster.

`METHOD` describes the set-up. The figures:
- `time_10x_*`, `memory_10x_*`: the cost of ten times the sessions or the context, over that of one.
- `following_cores`: what each ingress spends on heartbeats and shards' events.
- `decision_s`: routing a conversation's next turn, hashing included. `request_s` is all of an ingress's work on it.
- `ingresses_needed`: if each conversation keeps to one ingress.
- `unseen_*`: the same if every prompt is new to its ingress, and so is tokenised whole.
- `view_keys`, `view_gib`: the size of each router's index of the pool.
- `index_gib_each`, `recovery_s`: the size of a node's disk index, and the time to open it.
- `simulated_reuse`: the share of earlier turns' blocks that was reused, over 16 s of turns from 4,000 synthetic
  conversations, on replicas that are busy 0.6 of the time.
- `simulated_busiest_node`: the busiest node's prefill, over the mean.
- `simulated_*_over_hashing`, `simulated_*_over_affinity`: time to first token, over hashing each conversation to a
  replica, and over session affinity by one router that sees all load at once.
"""

from collections.abc import Callable
from pathlib import Path

from memplane.benchmarks.overhead.random_model import TOKENIZER_MODEL
from memplane.benchmarks.result import Result, bars
from memplane.benchmarks.scale import balance, calls, fleet, growth, live, setting
from memplane.engine.channel.messages import Heartbeat

NUM_SESSIONS = 100
CONTEXT = 8192
METHOD = (
    f"Growth: {NUM_SESSIONS} sessions of {growth.NUM_TURNS} turns, up to {CONTEXT} tokens, and ten times either, "
    "through the real keys, router, shard, journal and miss explainer in one thread, with no KV copied and a "
    f"pool of {growth.POOL_SHARE:g} of the chunks. Then a projection, from costs measured here, to "
    f"{setting.NUM_REPLICAS:,} replicas of Qwen3-8B on {setting.NUM_NODES} nodes with 1 TiB of DRAM each and a "
    f"petabyte of disk in all. Each replica ends one request a second, of {setting.PROMPT_TOKENS} tokens with "
    f"{setting.NEW_TOKENS} new, in {setting.MESSAGES_PER_REQUEST} messages. A request is priced as the CPU time of a "
    f"real ingress, with HTTP and the tokenizer of {TOKENIZER_MODEL}, before {setting.REPLICAS_PER_NODE} stand-in "
    "replicas; a heartbeat as both ends of a call over loopback. An ingress has one core, and a conversation keeps to "
    "one ingress, except in the figures named unseen. Those named measured are of the same ingress before "
    f"{setting.NUM_REPLICAS:,} stand-in replicas on the real channel, and stand-in shards with full tiers and the "
    f"fleet's rate of events; no engine runs. Those named simulated are of {live.NUM_INGRESSES} production routers "
    "with late heartbeats and events, on replicas that only prefill, with each request sent to any of the routers."
)


def measure(folder: Path, progress: Callable[[str], None]) -> Result:
    progress("Timing ten times the sessions, and ten times the context")
    base = growth.cost(NUM_SESSIONS, CONTEXT)
    ratios: dict[str, float] = {}
    for name, size in (("sessions", (10 * NUM_SESSIONS, CONTEXT)), ("context", (NUM_SESSIONS, 10 * CONTEXT))):
        time_s, peak_bytes = growth.cost(*size)
        ratios |= {f"time_10x_{name}": time_s / base.time_s, f"memory_10x_{name}": peak_bytes / base.peak_bytes}
    figures = ratios | {"turn_s": base.time_s / (NUM_SESSIONS * growth.NUM_TURNS)}
    figures |= measure_fleet(folder, progress)
    progress(f"Simulating {live.NUM_INGRESSES} ingresses")
    figures |= balance.measure(setting.NUM_REPLICAS, live.NUM_INGRESSES)
    return Result("scale", METHOD, figures, bars(ratios, "cost of ten times the work, over that of one"))


def measure_fleet(folder: Path, progress: Callable[[str], None]) -> dict[str, float]:
    folder.mkdir(exist_ok=True)
    small, large = live.measure(folder, (1, setting.NUM_NODES), setting.TOLD_KEYS, progress)
    progress(f"Routing among {setting.NUM_REPLICAS:,} replicas")
    call_s = calls.call_cpu_s(Heartbeat(growth.REPLICA_INFO, 10_000))
    return {
        **fleet.project(folder / "index", call_s, small.request_s - small.decision_s),
        "measured_following_cores": large.following_cores,
        "measured_decision_s": large.decision_s,
        "measured_request_s": large.request_s,
        **fleet.ingresses_needed(large.request_s, large.following_cores, "measured_ingresses_needed"),
        **fleet.ingresses_needed(large.unseen_request_s, large.following_cores, "measured_unseen_ingresses_needed"),
        "measured_requests_per_s": large.requests_per_s,
        "measured_first_token_s": large.first_token_s,
        "measured_ingress_gib": large.resident_bytes / 2**30,
    }
