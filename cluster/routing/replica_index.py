"""A router's replicas, indexed and totalled as they change, so that no request needs a pass over them all."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from memplane.cluster.routing.waiting_chunks import WaitingChunks
from memplane.engine.channel.backlog import Backlog
from memplane.engine.channel.messages import Heartbeat

QUEUED_REQUESTS = 2  # For each replica: enough to keep it busy.


@dataclass(eq=False)
class ReplicaState:
    id: str
    heartbeat: Heartbeat
    heartbeat_s: float
    waiting: WaitingChunks
    is_answering: bool = True
    backlog: Backlog = field(default_factory=Backlog)
    num_running: int = 0
    last_turn: int = 0

    @property
    def load(self) -> int:
        return self.num_running + self.heartbeat.others_running

    @property
    def has_free_slot(self) -> bool:
        return self.load < self.heartbeat.info.max_num_seqs

    @property
    def capacity_chunks(self) -> int:
        cache = self.heartbeat.info.cache
        return cache.capacity_tokens // cache.chunk_tokens

    @property
    def turnovers(self) -> int:
        """How often its cache must fill and drain before the prompts that wait have all begun."""
        return len(self.waiting) // max(self.capacity_chunks, 1) if len(self.backlog) >= QUEUED_REQUESTS else 0

    def wait_s(self, now_s: float) -> float:
        return self.backlog.left_s(now_s) + max(self.heartbeat.others_work_s - (now_s - self.heartbeat_s), 0)


@dataclass
class FleetTotals:
    """Of the replicas that answer."""

    num_replicas: int = 0
    num_nodes: int = 0
    num_idle: int = 0
    num_overbooked: int = 0
    """Those whose waiting prompts would fill their cache."""
    num_slots: int = 0
    load: int = 0
    """The requests of all ingresses."""
    num_running: int = 0
    """Those of this one."""
    capacity_tokens: int = 0


class ReplicaGroup:
    """A set of replicas that can be drawn from without being copied."""

    def __init__(self) -> None:
        self.members: list[ReplicaState] = []
        self._places: dict[ReplicaState, int] = {}

    def set(self, replica: ReplicaState, *, belongs: bool) -> None:
        if belongs and replica not in self._places:
            self._places[replica] = len(self.members)
            self.members.append(replica)
        elif not belongs and replica in self._places:
            last = self.members[-1]
            self.members[self._places[replica]] = last
            self._places[last] = self._places[replica]
            self.members.pop()
            del self._places[replica]


class ReplicaIndex:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaState] = {}
        self.totals = FleetTotals()
        self.with_free_slots = ReplicaGroup()
        """Those that answer and have a free slot."""
        self.idle = ReplicaGroup()
        self.by_node: dict[str, list[ReplicaState]] = {}
        self.by_root: dict[str, list[ReplicaState]] = {}
        self._num_on_node = Counter[str]()  # That answer.
        self._answering: list[ReplicaState] | None = None

    def add(self, replica: ReplicaState) -> None:
        info = replica.heartbeat.info
        self.replicas[replica.id] = replica
        self.by_node.setdefault(info.node, []).append(replica)
        self.by_root.setdefault(info.cache.root, []).append(replica)
        self._enter(replica)
        self._answering = None

    def remove(self, replica: ReplicaState) -> None:
        with self.changing(replica):
            replica.is_answering = False  # So that its requests, which end later, count for nothing.
        del self.replicas[replica.id]
        info = replica.heartbeat.info
        for groups, name in ((self.by_node, info.node), (self.by_root, info.cache.root)):
            groups[name].remove(replica)
            if not groups[name]:
                del groups[name]
        if info.node not in self.by_node:
            del self._num_on_node[info.node]

    @contextmanager
    def changing(self, replica: ReplicaState) -> Iterator[None]:
        """Around any change to its heartbeat, its requests, or whether it answers."""
        was_answering = replica.is_answering
        self._count(replica, -1)
        yield
        self._enter(replica)
        if replica.is_answering != was_answering:
            self._answering = None

    def answering(self) -> list[ReplicaState]:
        """In the order in which they joined. The list is shared."""
        if self._answering is None:
            self._answering = [replica for replica in self.replicas.values() if replica.is_answering]
        return self._answering

    def _enter(self, replica: ReplicaState) -> None:
        self._count(replica, 1)
        self.with_free_slots.set(replica, belongs=replica.is_answering and replica.has_free_slot)
        self.idle.set(replica, belongs=replica.is_answering and replica.load == 0)

    def _count(self, replica: ReplicaState, sign: int) -> None:
        if not replica.is_answering:
            return
        info = replica.heartbeat.info
        totals = self.totals
        had_node = bool(self._num_on_node[info.node])
        self._num_on_node[info.node] += sign
        totals.num_nodes += bool(self._num_on_node[info.node]) - had_node
        totals.num_replicas += sign
        totals.num_idle += sign * (replica.load == 0)
        totals.num_overbooked += sign * (replica.turnovers > 0)
        totals.num_slots += sign * info.max_num_seqs
        totals.load += sign * replica.load
        totals.num_running += sign * replica.num_running
        totals.capacity_tokens += sign * info.cache.capacity_tokens
