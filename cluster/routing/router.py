"""Chooses the replica where a request costs least. It makes no call, and time is an argument.

A replica's cost is the wait for its prefill queue or for room in its cache, the bytes to load from each tier, the
tokens left to prefill, and the harm that the choice would do to later requests.

That harm is computing again what another replica has or is computing, and evicting KV to make room for a copy. A prefix
that many requests share is exempt, and gains a replica for each USES_PER_COPY. Near ties go to the replica with the
fewest requests. A node's replicas share one pool, so of them only those whose waiting prompts would fill their cache
the fewest times are considered. The router's index of the pool has no checkpoints, so it may overestimate a hit.
"""

import itertools
import random
import statistics
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from memplane.cluster.routing.engine_caches import EngineCaches
from memplane.cluster.routing.replica_index import QUEUED_REQUESTS, ReplicaIndex, ReplicaState
from memplane.cluster.routing.shortlist import PrefixMatches, Shortlist
from memplane.cluster.routing.waiting_chunks import WaitingChunks
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.kvpool.events.journal import RUN_CHUNKS
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import ReadSpeeds

# Until a shard has measured its own. They are hopeful, since only what is tried gets measured.
DRAM_BYTES_PER_S = 10e9
DISK_BYTES_PER_S = 3e9
REMOTE_BYTES_PER_S = 3e9
# What a choice costs later requests, in seconds for each second of prefill: that which another replica would be spared,
# and that which would restore as much KV as a copy pushes out.
REPEAT_WEIGHT = 50.0
COPY_WEIGHT = 0.5
STEP_SHARE = 0.1  # How much each running request lengthens a step.
NEAR = 1.02
SAME_SPEED = 1.3  # Smaller differences are taken for noise.
USES_PER_COPY = 4
REMEMBERED_PREFIXES = 4096
REMEMBERED_REPLIES = 16
MAX_HOLDERS = 2
MAX_COMPARED = 64  # In a larger fleet, only a shortlist is.
_UNSHARED: tuple[int, Set[str]] = 0, frozenset()
_UNMEASURED = ReadSpeeds()
QUEUED_S = 2.0  # For each replica: enough to keep it busy. The rest wait where tenants take turns.


class Prompt(NamedTuple):
    num_tokens: int
    keys: Callable[[ReplicaInfo], Sequence[Key]]
    home: str | None = None
    """A replica that takes it for as long as it has a free slot."""


@dataclass(eq=False)
class Route:
    replica: ReplicaState
    holders: list[str]
    work_s: float
    expected_s: float
    num_new_tokens: int = 0
    """That the replica is expected to compute."""
    started_s: float | None = None


class Router:
    def __init__(
        self, view: PrefixIndex, speeds: dict[str, ReadSpeeds], run_chunks: int = RUN_CHUNKS, seed: int | None = None
    ) -> None:
        """Others keep `view` and `speeds`, which is by node, up to date."""
        self._index = ReplicaIndex()
        self.replicas: Mapping[str, ReplicaState] = self._index.replicas
        self.totals = self._index.totals
        self._view = view
        self.speeds = speeds
        self._engines = EngineCaches(run_chunks)
        self._shortlist = Shortlist(self._index, view, self._engines.holders, random.Random(seed))
        self._run_chunks = run_chunks
        self._shared: OrderedDict[Key, tuple[int, set[str]]] = OrderedDict()  # Uses of a prefix, and on which replicas.
        self._turns = itertools.count(1)
        self._usual_tokens_per_s = self._step_s = 0.0
        self._reply_s = 0.0  # How long a request usually keeps its room after its first token.
        self._num_new_heartbeats = 0

    def update(self, replica_id: str, heartbeat: Heartbeat, now_s: float) -> None:
        self._num_new_heartbeats += 1
        replica = self.replicas.get(replica_id)
        if replica is None:
            self._index.add(ReplicaState(replica_id, heartbeat, now_s, WaitingChunks(self._run_chunks)))
            return
        with self._index.changing(replica):
            replica.heartbeat = heartbeat
            replica.heartbeat_s = now_s
            replica.is_answering = True

    def avoid(self, replica_id: str) -> None:
        """Until its next heartbeat."""
        if replica := self.replicas.get(replica_id):
            with self._index.changing(replica):
                replica.is_answering = False

    def remove(self, replica_id: str) -> None:
        if replica := self.replicas.get(replica_id):
            self._index.remove(replica)
        self._engines.forget(replica_id)
        for _, users in self._shared.values():
            users.discard(replica_id)

    def answering(self) -> list[ReplicaState]:
        """The list is shared: do not change it."""
        return self._index.answering()

    def any_replica(self) -> ReplicaState | None:
        """That answers."""
        return next(iter(self.answering()), None)

    def has_room(self, now_s: float, queued_s: float = QUEUED_S) -> bool:
        if not self.totals.num_running:
            return bool(self.answering())
        with_free_slots = self._index.with_free_slots.members
        return any(len(each.backlog) < QUEUED_REQUESTS or each.wait_s(now_s) < queued_s for each in with_free_slots)

    def assign(self, prompt: Prompt, now_s: float, among: Collection[ReplicaState] = ()) -> Route:
        """Follow with `start` at its first token, and with `end` whatever happens."""
        self._update_medians()
        among, by_root = self._candidates(prompt, among)
        choices = []
        for replica in _roomiest(among):
            matches = by_root[replica.heartbeat.info.cache.root]
            load_s, work_s, harm_s = self._cost(replica, prompt.num_tokens, matches)
            wait_s = max(replica.wait_s(now_s), replica.turnovers * self._reply_s)
            expected_s = wait_s + load_s + work_s + self._step_s * (1 + STEP_SHARE * replica.load)
            choices.append((expected_s + harm_s, Route(replica, [], work_s, expected_s), matches))
        least = min(cost for cost, _, _ in choices)
        near = (choice for choice in choices if choice[0] <= least * NEAR)
        _, route, matches = min(near, key=lambda choice: (choice[1].replica.load, choice[1].replica.last_turn))
        route.holders = self._holders(route.replica, matches)
        route.num_new_tokens = round(route.work_s * self._tokens_per_s(route.replica))
        self._note(route, matches, now_s)
        return route

    def start(self, route: Route, now_s: float) -> None:
        route.started_s = now_s
        with self._index.changing(route.replica):
            route.replica.backlog.remove(route, now_s)
            route.replica.waiting.remove(route)

    def end(self, route: Route, now_s: float) -> None:
        if route.started_s is not None:
            self._reply_s += (now_s - route.started_s - self._reply_s) / REMEMBERED_REPLIES
        self.start(route, now_s)
        with self._index.changing(route.replica):
            route.replica.num_running -= 1

    def estimate_reuse(
        self, root: str, keys: Sequence[Key], first: int, now_s: float
    ) -> list[tuple[float, float, float]]:
        """For the chunks of a prefix from `first` on, on each replica compared: the prefill that KV would save, the
        time to load it, and the wait beyond the shortest. Each is a share of the time to prefill them all."""
        if len(self.answering()) > MAX_COMPARED and root in self._index.by_root:
            replicas, by_root = self._shortlist.draw(lambda info: keys)
            matches = by_root[root]
        else:
            replicas = self.answering()
            matches = self._match(keys)
        replicas = [replica for replica in replicas if replica.heartbeat.info.cache.root == root]
        shares = []
        least_wait_s = min((replica.wait_s(now_s) for replica in replicas), default=0)
        for replica in replicas:
            info = replica.heartbeat.info
            chunk_s = info.cache.chunk_tokens / replica.heartbeat.tokens_per_s
            in_engine = matches.engines.get(replica.id, 0)
            load_s, end = self._best_load(info, in_engine, chunk_s, matches)
            saved = max(end - first, 0) / (len(keys) - first)
            wait_s = replica.wait_s(now_s) - least_wait_s
            shares.append((saved, load_s / (len(keys) * chunk_s), wait_s / ((len(keys) - first) * chunk_s)))
        return shares

    def _update_medians(self) -> None:
        """In a large fleet, only once a good share of the replicas have spoken again."""
        num_needed = len(self.replicas) // 2 if len(self.replicas) > MAX_COMPARED else 1
        if self.replicas and self._num_new_heartbeats >= num_needed:
            heartbeats = [each.heartbeat for each in self.replicas.values()]
            self._usual_tokens_per_s = statistics.median(heartbeat.tokens_per_s for heartbeat in heartbeats)
            self._step_s = statistics.median(heartbeat.info.step_s for heartbeat in heartbeats)
            self._num_new_heartbeats = 0

    def _candidates(
        self, prompt: Prompt, among: Collection[ReplicaState]
    ) -> tuple[Collection[ReplicaState], dict[str, PrefixMatches]]:
        """With the prompt's matches, by root."""
        home = self.replicas.get(prompt.home or "")
        if not among and home and home.is_answering and home.has_free_slot:
            among = [home]
        if not among and len(self.answering()) > MAX_COMPARED:
            return self._shortlist.draw(prompt.keys)
        among = among or self.answering()
        with_free_slots = [each for each in among if each.has_free_slot]
        among = [each for each in with_free_slots if each.id == prompt.home] or with_free_slots or among
        infos = {each.heartbeat.info.cache.root: each.heartbeat.info for each in among}
        return among, {root: self._match(prompt.keys(info)) for root, info in infos.items()}

    def _match(self, keys: Sequence[Key]) -> PrefixMatches:
        return PrefixMatches.of(keys, self._engines.holders.match(keys), self._view.holders.match(keys))

    def _tokens_per_s(self, replica: ReplicaState) -> float:
        speed = replica.heartbeat.tokens_per_s
        if not replica.heartbeat.is_well_timed or 1 / SAME_SPEED < speed / self._usual_tokens_per_s < SAME_SPEED:
            return self._usual_tokens_per_s
        return speed

    def _cost(self, replica: ReplicaState, num_tokens: int, matches: PrefixMatches) -> tuple[float, float, float]:
        """The seconds of loading, of prefill, and of harm to later requests."""
        info = replica.heartbeat.info
        speed = self._tokens_per_s(replica)
        chunk_s = info.cache.chunk_tokens / speed
        in_engine = matches.engines.get(replica.id, 0)
        # What many requests share is copied once for them all, so that cost should not keep them on one replica.
        uses, replicas = self._shared.get(matches.keys[matches.best - 1], _UNSHARED) if matches.best else _UNSHARED
        uses_each = uses / max(len(replicas), 1)
        if replica.id in replicas or uses_each >= USES_PER_COPY:
            in_engine = max(in_engine, matches.longest)
        load_s, end = self._best_load(info, in_engine, chunk_s, matches)
        num_copied = max(end - max([in_engine, *matches.tiers.get(info.node, {}).values()]), 0)
        num_harmed = REPEAT_WEIGHT * (matches.best - end) / max(uses_each, 1) + COPY_WEIGHT * num_copied
        return load_s, max(num_tokens / speed - end * chunk_s, 0), num_harmed * chunk_s

    def _best_load(
        self, info: ReplicaInfo, in_engine: int, chunk_s: float, matches: PrefixMatches
    ) -> tuple[float, int]:
        """As the engine will choose it: its time, and where it ends."""
        best = 0.0, in_engine
        if in_engine >= matches.longest:
            return best
        speeds = self.speeds.get(info.node, _UNMEASURED)
        tiers = matches.tiers.get(info.node, {})
        end = tiers.get(0, 0)
        fetch_s = 0.0
        chunk_bytes = info.cache.chunk_bytes
        sources = [(tiers[tier], speeds.of_tier(tier) or DISK_BYTES_PER_S) for tier in sorted(tiers)]
        for count, rate in (*sources, (matches.longest, speeds.remote or REMOTE_BYTES_PER_S)):
            if count > end:
                fetch_s += (count - end) * chunk_bytes / rate
                end = count
            load_s = max(fetch_s, (end - in_engine) * chunk_bytes / DRAM_BYTES_PER_S)  # They overlap.
            if load_s - best[0] < (end - best[1]) * chunk_s:
                best = load_s, end
        return best

    def _holders(self, chosen: ReplicaState, matches: PrefixMatches) -> list[str]:
        """An engine's prompts count too: its shard's events may be on their way, and they skip most keys."""
        counts = {node: max(tiers.values()) for node, tiers in matches.tiers.items()}
        own = counts.get(chosen.heartbeat.info.node, 0)
        for replica in map(self.replicas.__getitem__, matches.engines):
            if replica.is_answering and replica.heartbeat.info.cache.root:
                node = replica.heartbeat.info.node
                counts[node] = max(counts.get(node, 0), matches.engines[replica.id])
        counts.pop(chosen.heartbeat.info.node, None)
        # A node with no more of the prompt's chunks may yet have a later checkpoint.
        least = 1 if chosen.heartbeat.info.cache.has_checkpoints else own + 1
        return sorted((node for node in counts if counts[node] >= least), key=lambda node: -counts[node])[:MAX_HOLDERS]

    def _note(self, route: Route, matches: PrefixMatches, now_s: float) -> None:
        replica = route.replica
        replica.last_turn = next(self._turns)
        # A prompt that is still queued will be there when the next that shares it has its turn.
        self._engines.note(replica.id, matches.keys, replica.capacity_chunks + len(replica.waiting))
        with self._index.changing(replica):
            replica.backlog.add(route, route.work_s, now_s)
            replica.waiting.add(route, matches.keys)
            replica.num_running += 1
        # A prompt that is only sent again, to an idle replica, gains nothing from a copy.
        if matches.best and (matches.best < len(matches.keys) or replica.load > 1):
            key = matches.keys[matches.best - 1]
            uses, users = self._shared.pop(key, (0, set()))
            users.add(replica.id)
            self._shared[key] = uses + 1, users
            if len(self._shared) > REMEMBERED_PREFIXES:
                self._shared.popitem(last=False)


def _roomiest(replicas: Collection[ReplicaState]) -> list[ReplicaState]:
    """On each node. Its replicas share one pool, so none of them is worth a longer wait for room."""
    fewest: dict[str, int] = {}
    counted = [(each, each.heartbeat.info.node, each.turnovers) for each in replicas]
    for _, node, turnovers in counted:
        fewest[node] = min(turnovers, fewest.get(node, turnovers))
    return [each for each, node, turnovers in counted if turnovers == fewest[node]]
