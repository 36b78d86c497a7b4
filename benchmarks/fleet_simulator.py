"""Replays a trace on simulated replicas, under our router and under the usual ones.

A replica prefills one request at a time, in order, and decoding is left out. Its node's pool is a real tree under LRU.
Our router learns of it through a real journal and view; the others are shown the trees themselves.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from memplane.benchmarks.traces import Request
from memplane.cluster.routing.router import DRAM_BYTES_PER_S, Prompt, Route, Router
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.events.journal import Journal
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk, Tree
from memplane.kvpool.messages import ReadSpeeds
from memplane.kvpool.policy.base import ChunkRun, FinishedRequest, LastUse, Lru


class Rates(NamedTuple):
    """Seconds."""

    request_s: float
    """To the first token, with nothing to load or prefill."""
    prefill_token_s: float
    dram_token_s: float
    remote_token_s: float


class Setting(NamedTuple):
    num_replicas: int
    blocks_each: int
    """In a node's pool."""
    rates: Rates
    replicas_per_node: int = 1


@dataclass(eq=False)
class Job:
    index: int
    turn: FinishedRequest
    arrival_s: float
    holders: Sequence["SimulatedReplica"] = ()
    num_loaded: int = 0
    num_computed: int = 0
    node: str = ""
    ttft_s: float = math.inf


@dataclass(eq=False)
class SimulatedReplica:
    name: str
    node: str
    pool: Tree
    queue: deque[Job] = field(default_factory=deque)
    loaded: deque[Job] = field(default_factory=deque)
    is_busy: bool = False
    num_assigned: int = 0
    last_assigned: int = -1


class Chooser(Protocol):
    def has_room(self, now_s: float) -> bool: ...
    def choose(self, job: Job, now_s: float) -> SimulatedReplica: ...
    def finish(self, job: Job, replica: SimulatedReplica, now_s: float) -> None: ...


class RoundRobin:
    def __init__(self, replicas: Sequence[SimulatedReplica], setting: Setting, block_tokens: int) -> None:
        self._replicas = replicas

    def has_room(self, now_s: float) -> bool:
        return True

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        return self._replicas[job.index % len(self._replicas)]

    def finish(self, job: Job, replica: SimulatedReplica, now_s: float) -> None:
        pass

    def _least_busy(self) -> SimulatedReplica:
        return min(self._replicas, key=lambda each: (each.num_assigned, each.last_assigned))


class SessionAffinity(RoundRobin):
    """A session stays where it began, which is the least busy replica. Its second block names it, not its first."""

    def __init__(self, replicas: Sequence[SimulatedReplica], setting: Setting, block_tokens: int) -> None:
        super().__init__(replicas, setting, block_tokens)
        self._homes: dict[Key, SimulatedReplica] = {}

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        session = job.turn.keys[:2][-1]
        return self._homes.get(session) or self._homes.setdefault(session, self._least_busy())


class LongestPrefix(RoundRobin):
    """The replica that holds most of the prompt, among those with at most `guard` more requests than the least busy."""

    def __init__(self, replicas: Sequence[SimulatedReplica], setting: Setting, block_tokens: int, guard: int) -> None:
        super().__init__(replicas, setting, block_tokens)
        self._guard = guard

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        most = self._least_busy().num_assigned + self._guard
        allowed = (each for each in self._replicas if each.num_assigned <= most)
        # A first block in common is not worth a queue.
        return max(
            allowed, key=lambda r: (max(r.pool.count_prefix(job.turn.keys), 1), -r.num_assigned, -r.last_assigned)
        )


def speeds_of(rates: Rates) -> ReadSpeeds:
    return ReadSpeeds(remote=DRAM_BYTES_PER_S * rates.dram_token_s / rates.remote_token_s)


def heartbeat_of(replica: SimulatedReplica, setting: Setting, block_tokens: int) -> Heartbeat:
    """When it is idle. A node's engines hold a quarter as much as its pool."""
    rates = setting.rates
    cache = CacheShape(
        root="00",
        chunk_tokens=block_tokens,
        chunk_bytes=int(DRAM_BYTES_PER_S * rates.dram_token_s * block_tokens),
        capacity_tokens=setting.blocks_each * block_tokens // (4 * setting.replicas_per_node),
    )
    return Heartbeat(ReplicaInfo(replica.node, cache, {}, 256, rates.request_s), 1 / rates.prefill_token_s)


class Memplane:
    """The production router, with reads from other nodes. Each node has one replica."""

    def __init__(self, replicas: Sequence[SimulatedReplica], setting: Setting, block_tokens: int) -> None:
        self._replicas = {replica.name: replica for replica in replicas}
        self._block_tokens = block_tokens
        self._view = PrefixIndex()
        self._routes: dict[Job, Route] = {}
        # A block of a trace is as long as a run of real chunks.
        self._journals = {replica.name: Journal("", [replica.pool], run_chunks=1) for replica in replicas}
        self._router = Router(self._view, dict.fromkeys(self._replicas, speeds_of(setting.rates)), run_chunks=1, seed=0)
        for replica in replicas:
            self._router.update(replica.name, heartbeat_of(replica, setting, block_tokens), 0)

    def has_room(self, now_s: float) -> bool:
        return self._router.has_room(now_s)

    def choose(self, job: Job, now_s: float) -> SimulatedReplica:
        keys = job.turn.keys
        route = self._routes[job] = self._router.assign(
            Prompt(len(keys) * self._block_tokens, lambda info: keys), now_s
        )
        job.holders = [self._replicas[node] for node in route.holders]
        return self._replicas[route.replica.id]

    def finish(self, job: Job, replica: SimulatedReplica, now_s: float) -> None:
        self._router.end(self._routes.pop(job), now_s)
        self._view.apply(replica.name, self._journals[replica.name].since(*self._view.position(replica.name)))


MakeChooser = Callable[[Sequence[SimulatedReplica], Setting, int], Chooser]
CHOOSERS: dict[str, MakeChooser] = {
    "memplane": Memplane,
    "round_robin": RoundRobin,
    "session_affinity": SessionAffinity,
    **{f"longest_prefix_{guard}": functools.partial(LongestPrefix, guard=guard) for guard in (0, 1, 4)},
}


class Outcome(NamedTuple):
    jobs: list[Job]
    busy_s: float
    """Of all replicas together."""

    @property
    def ttfts_s(self) -> list[float]:
        return [job.ttft_s for job in self.jobs]


def simulate(trace: Sequence[Request], make_chooser: MakeChooser, setting: Setting, time_scale: float = 1.0) -> Outcome:
    """Requests arrive at their times in the trace, multiplied by `time_scale`, whatever has become of earlier ones."""
    fleet = _Fleet(make_chooser, setting, trace[0].turn.chunk_tokens)
    jobs = [Job(index, turn, time_s * time_scale) for index, (time_s, turn) in enumerate(trace)]
    for job in jobs:
        fleet.run_until(job.arrival_s)
        fleet.arrive(job)
    fleet.run_until(math.inf)
    return Outcome(jobs, fleet.busy_s)


class _Fleet:
    def __init__(self, make_chooser: MakeChooser, setting: Setting, block_tokens: int) -> None:
        pools = defaultdict[int, Tree](lambda: Tree(Lru()))
        nodes = [number // setting.replicas_per_node for number in range(setting.num_replicas)]
        replicas = [SimulatedReplica(str(number), str(node), pools[node]) for number, node in enumerate(nodes)]
        self._chooser = make_chooser(replicas, setting, block_tokens)
        self._capacity = setting.blocks_each
        self._request_s = setting.rates.request_s
        self._prefill_s, self._dram_s, self._remote_s = (block_tokens * token_s for token_s in setting.rates[1:])
        self._waiting: deque[Job] = deque()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._now_s = 0.0
        self.busy_s = 0.0

    def arrive(self, job: Job) -> None:
        self._now_s = job.arrival_s
        self._waiting.append(job)
        self._dispatch()

    def run_until(self, end_s: float) -> None:
        while self._events and self._events[0][0] <= end_s:
            self._now_s, _, happen = heapq.heappop(self._events)
            happen()

    def _after(
        self, delay_s: float, happen: Callable[[Job, SimulatedReplica], None], job: Job, replica: SimulatedReplica
    ) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._serials), lambda: happen(job, replica)))

    def _dispatch(self) -> None:
        while self._waiting and self._chooser.has_room(self._now_s):
            job = self._waiting.popleft()
            replica = self._chooser.choose(job, self._now_s)
            replica.num_assigned = replica.num_assigned + 1
            replica.last_assigned = job.index
            replica.queue.append(job)
            self._serve(replica)

    def _serve(self, replica: SimulatedReplica) -> None:
        """As in vLLM, a request is looked up when it reaches the head of the queue, and others run while it loads."""
        while not replica.is_busy and (replica.loaded or replica.queue):
            if replica.loaded:
                job = replica.loaded.popleft()
                replica.is_busy = True
                job.num_computed = len(job.turn.keys) - max(replica.pool.count_prefix(job.turn.keys), job.num_loaded)
                self.busy_s += (work_s := self._request_s + job.num_computed * self._prefill_s)
                self._after(work_s, self._finish, job, replica)
            else:
                self._load(replica.queue.popleft(), replica)

    def _load(self, job: Job, replica: SimulatedReplica) -> None:
        keys = job.turn.keys
        num_local = replica.pool.count_prefix(keys)
        holder = max([replica, *job.holders], key=lambda each: each.pool.count_prefix(keys))
        job.num_loaded = holder.pool.count_prefix(keys)
        if holder.pool is not replica.pool:
            holder.pool.cool(holder.pool.chunks[keys[job.num_loaded - 1]])
            _store(replica.pool, keys[: job.num_loaded], self._capacity, self._now_s)
        if job.num_loaded:
            self._after(
                num_local * self._dram_s + (job.num_loaded - num_local) * self._remote_s, self._end_load, job, replica
            )
        else:
            replica.loaded.append(job)

    def _end_load(self, job: Job, replica: SimulatedReplica) -> None:
        replica.loaded.append(job)
        self._serve(replica)

    def _finish(self, job: Job, replica: SimulatedReplica) -> None:
        job.ttft_s = self._now_s - job.arrival_s
        job.node = replica.node
        _store(replica.pool, job.turn.keys, self._capacity, self._now_s)
        replica.num_assigned = replica.num_assigned - 1
        replica.is_busy = False
        self._chooser.finish(job, replica, self._now_s)
        self._serve(replica)
        self._dispatch()


def _store(pool: Tree, keys: Sequence[Key], capacity: int, now_s: float) -> None:
    count = pool.count_prefix(keys)
    visit = LastUse(now_s)
    pool.touch(keys, [ChunkRun(len(keys), visit)])
    last = pool.chunks[keys[count - 1]] if count else None
    for key in keys[count:]:
        last = Chunk(key, last, visit)
        pool.insert(last)
    while len(pool.chunks) > capacity and (victim := pool.leaves.coldest(now_s)):
        pool.remove(victim)
