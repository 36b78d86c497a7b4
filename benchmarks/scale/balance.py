"""Simulates many ingresses on a large fleet. Each runs the production router, and hears of the others only late."""

import heapq
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from memplane.benchmarks.fleet_simulator import (
    Job,
    MakeChooser,
    Rates,
    RoundRobin,
    SessionAffinity,
    Setting,
    SimulatedReplica,
    heartbeat_of,
    simulate,
    speeds_of,
)
from memplane.benchmarks.scale.setting import NEW_TOKENS, REPLICAS_PER_NODE
from memplane.benchmarks.traces import Request
from memplane.cluster.routing.fleet import BUSY_HEARTBEAT_S, shared_heartbeat_s
from memplane.cluster.routing.router import Prompt, Route, Router
from memplane.cluster.routing.shard_watch import events_period_s
from memplane.kvpool.events.journal import Journal
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.policy.base import FinishedRequest

# In blocks of NEW_TOKENS. A turn's prefill takes 0.6 s, so one a second keeps a replica that share of the time busy.
RATES = Rates(request_s=0.02, prefill_token_s=0.58 / NEW_TOKENS, dram_token_s=3e-6, remote_token_s=1e-5)
SYSTEM_BLOCKS = 1
FIRST_BLOCKS = 8  # After those, in a conversation's first prompt.
CONVERSATIONS_EACH = 4  # For each replica.
OPENING_S = 30.0  # Their first prompts arrive over this long;
RUNNING_S = 16.0  # and after a pause, their turns over this long.
_PAUSE_S = 15.0
_POOL_BLOCKS = 1024


class _Ingress:
    def __init__(self, router: Router, names: Sequence[str], rng: random.Random) -> None:
        self.router = router
        self.due_s = {name: rng.uniform(0, shared_heartbeat_s(len(names))) for name in names}
        """The time of each replica's next heartbeat."""
        self.queue = sorted((due_s, name) for name, due_s in self.due_s.items())

    def ask_by(self, name: str, due_s: float) -> None:
        if due_s < self.due_s.get(name, float("inf")):
            self.due_s[name] = due_s
            heapq.heappush(self.queue, (due_s, name))


class ManyIngresses:
    """Each request comes to one at random, so none has seen a conversation's other turns but by chance."""

    def __init__(
        self, replicas: Sequence[SimulatedReplica], setting: Setting, block_tokens: int, num_ingresses: int
    ) -> None:
        self._replicas = {replica.name: replica for replica in replicas}
        self._nodes = {replica.node: replica for replica in replicas}
        self._block_tokens = block_tokens
        self._rng = random.Random(0)
        self._view = PrefixIndex()
        self._journals = {node: Journal("", [each.pool], run_chunks=1) for node, each in self._nodes.items()}
        self._polls = [(self._rng.uniform(0, events_period_s(len(self._nodes))), node) for node in self._nodes]
        heapq.heapify(self._polls)
        self._heartbeats = {each.name: heartbeat_of(each, setting, block_tokens) for each in replicas}
        self._routes: dict[str, dict[Job, tuple[_Ingress, Route]]] = {name: {} for name in self._replicas}
        speeds = dict.fromkeys(self._nodes, speeds_of(setting.rates))
        self._ingresses = [
            _Ingress(Router(self._view, speeds, run_chunks=1, seed=seed), list(self._replicas), self._rng)
            for seed in range(num_ingresses)
        ]
        for ingress in self._ingresses:
            for name, heartbeat in self._heartbeats.items():
                ingress.router.update(name, heartbeat, 0)

    def has_room(self, now_s: float) -> bool:
        return True

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        ingress = self._rng.choice(self._ingresses)
        self._take_events(now_s)
        self._take_heartbeats(ingress, now_s)
        keys = job.turn.keys
        route = ingress.router.assign(Prompt(len(keys) * self._block_tokens, lambda info: keys), now_s)
        ingress.ask_by(route.replica.id, now_s + BUSY_HEARTBEAT_S)
        self._routes[route.replica.id][job] = ingress, route
        job.holders = [self._nodes[node] for node in route.holders]
        return self._replicas[route.replica.id]

    def finish(self, job: Job, replica: SimulatedReplica, now_s: float) -> None:
        ingress, route = self._routes[replica.name].pop(job)
        ingress.router.end(route, now_s)

    def _take_events(self, now_s: float) -> None:
        while self._polls[0][0] <= now_s:
            node = self._polls[0][1]
            self._view.apply(node, self._journals[node].since(*self._view.position(node)))
            period_s = events_period_s(len(self._nodes))
            heapq.heapreplace(self._polls, (_next_after(now_s, self._polls[0][0], period_s), node))

    def _take_heartbeats(self, ingress: _Ingress, now_s: float) -> None:
        """Those that fell due since its last request."""
        shared_s = shared_heartbeat_s(len(self._replicas))
        while ingress.queue[0][0] <= now_s:
            due_s, name = heapq.heappop(ingress.queue)
            if ingress.due_s[name] != due_s:
                continue
            del ingress.due_s[name]
            others = [route for owner, route in self._routes[name].values() if owner is not ingress]
            backlogs = dict.fromkeys(route.replica.backlog for route in others)
            work_s = sum(backlog.left_s(now_s) for backlog in backlogs)
            idle = self._heartbeats[name]
            ingress.router.update(name, replace(idle, others_running=len(others), others_work_s=work_s), now_s)
            period_s = min(BUSY_HEARTBEAT_S, shared_s) if ingress.router.replicas[name].num_running else shared_s
            ingress.ask_by(name, _next_after(now_s, due_s, period_s))


class Hashing(RoundRobin):
    """Session affinity as many ingresses can keep it with no word between them."""

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        return random.Random(job.turn.keys[SYSTEM_BLOCKS]).choice(self._replicas)


def measure(num_replicas: int, num_ingresses: int) -> dict[str, float]:
    """Of the turns that follow the first prompts. `affinity` is one router that sees every replica's load at once."""
    trace = agents_trace(num_replicas)
    ours = figures(trace, partial(ManyIngresses, num_ingresses=num_ingresses), num_replicas)
    found = {"simulated_reuse": ours["reuse"], "simulated_busiest_node": ours["busiest_node"]}
    for name, make_chooser in (("hashing", Hashing), ("affinity", SessionAffinity)):
        theirs = figures(trace, make_chooser, num_replicas)
        found |= {f"simulated_{each}_over_{name}": ours[f"{each}_s"] / theirs[f"{each}_s"] for each in ("mean", "p99")}
    return found


def agents_trace(num_replicas: int) -> list[Request]:
    """A conversation's turns are 2 to 6 s apart, so there is one a second for each replica."""
    rng = random.Random(0)
    system = [b"system %d" % block for block in range(SYSTEM_BLOCKS)]
    trace = []
    for number in range(CONVERSATIONS_EACH * num_replicas):
        keys = system + [b"%d %d" % (number, SYSTEM_BLOCKS + block) for block in range(FIRST_BLOCKS)]
        trace.append(Request(rng.uniform(0, OPENING_S), FinishedRequest(keys, len(keys), NEW_TOKENS, 1)))
        time_s = rng.uniform(0, CONVERSATIONS_EACH)
        while time_s < RUNNING_S:
            keys = [*keys, b"%d %d" % (number, len(keys))]
            trace.append(Request(OPENING_S + _PAUSE_S + time_s, FinishedRequest(keys, len(keys), NEW_TOKENS, 1)))
            time_s += CONVERSATIONS_EACH * rng.uniform(0.5, 1.5)
    return sorted(trace, key=lambda request: request.time_s)


def figures(trace: Sequence[Request], make_chooser: MakeChooser, num_replicas: int) -> dict[str, float]:
    """`reuse` is of the blocks that earlier turns had. `busiest_node` is its work over the mean."""
    outcome = simulate(trace, make_chooser, Setting(num_replicas, _POOL_BLOCKS, RATES, REPLICAS_PER_NODE))
    turns = [job for job in outcome.jobs if job.arrival_s > OPENING_S]
    work_by_node = Counter[str]()
    for job in turns:
        work_by_node[job.node] += job.num_computed
    ttfts_s = [job.ttft_s for job in turns]
    num_reused = sum(len(job.turn.keys) - job.num_computed for job in turns)
    return {
        "reuse": num_reused / sum(len(job.turn.keys) - 1 for job in turns),
        "busiest_node": max(work_by_node.values()) / (work_by_node.total() * REPLICAS_PER_NODE / num_replicas),
        "mean_s": float(np.mean(ttfts_s)),
        "p99_s": float(np.percentile(ttfts_s, 99)),
    }


def _next_after(now_s: float, due_s: float, period_s: float) -> float:
    return due_s + period_s * (1 + (now_s - due_s) // period_s)
