"""Replays a trace through the pool's own trees, policies and placement, with no bytes and no waiting."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from memplane.benchmarks.traces import Request
from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk, Tree
from memplane.kvpool.policy.base import ChunkRun, FinishedRequest, LastUse, Lru, Policy
from memplane.kvpool.server import MAINTENANCE_PERIOD_S
from memplane.kvpool.tiers.copies import Copies, Copy
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.tier import Tier

_CHUNK_BYTES = 1 << 20


@dataclass(slots=True, eq=False)
class _Foreseen(LastUse):
    next_use: float = math.inf


class Optimum(Lru):
    """Evicts the block whose next use is farthest away. It alone is shown the future."""

    def __init__(self, trace: Sequence[Request]) -> None:
        self._runs: list[list[ChunkRun]] = []  # The next turn's are last.
        next_use: dict[Key, float] = {}
        for index, (time_s, turn) in reversed(list(enumerate(trace))):
            runs = []
            end = 0
            for use, blocks in itertools.groupby(next_use.get(key, math.inf) for key in turn.keys):
                end += len(list(blocks))
                runs.append(ChunkRun(end, _Foreseen(time_s, next_use=use)))
            self._runs.append(runs)
            next_use.update(dict.fromkeys(turn.keys, index))

    def record(self, turn: FinishedRequest, now_s: float) -> list[ChunkRun]:
        return self._runs.pop()

    def worth(self, visit: LastUse, now_s: float) -> float:
        assert isinstance(visit, _Foreseen)
        return -visit.next_use


def replay(trace: Sequence[Request], policy: Policy, capacities: Sequence[int]) -> list[list[int]]:
    """For each capacity, each request's hits. It hits its longest cached prefix, and then all of it is admitted."""
    trees = [Tree(policy) for _ in capacities]
    hits = [[0] * len(trace) for _ in capacities]
    for index, (now_s, turn) in enumerate(trace):
        runs = policy.record(turn, now_s)
        for tree, capacity, counts in zip(trees, capacities, hits, strict=True):
            counts[index] = count = tree.count_prefix(turn.keys)
            tree.touch(turn.keys, runs)
            last = tree.chunks[turn.keys[count - 1]] if count else None
            for end, visit in runs:
                for key in turn.keys[count:end]:
                    last = Chunk(key, last, visit)
                    tree.insert(last)
                count = max(count, end)
            while len(tree.chunks) > capacity and (victim := tree.leaves.coldest(now_s)):
                tree.remove(victim)
    return hits


class Tiered(NamedTuple):
    num_hits: int
    num_writes: int


def replay_tiered(trace: Sequence[Request], policy: Policy, dram_blocks: int, ssd_blocks: int) -> Tiered:
    """As a shard with one disk does it: room is made before a block enters, and a hit on disk passes through DRAM."""

    def copy_at_once(copy: Copy) -> Future[None]:
        future: Future[None] = Future()
        future.set_result(None)
        return future

    dram = Tier("dram", policy, [dram_blocks * _CHUNK_BYTES], {})
    ssd = Tier("ssd", policy, [ssd_blocks * _CHUNK_BYTES], {})
    copies = Copies(dram, copy_at_once, lambda: None)
    placement = Placement(dram, [ssd], policy, copies)
    num_hits = 0
    maintained_s = -math.inf
    for now_s, turn in trace:
        if now_s - maintained_s >= MAINTENANCE_PERIOD_S:
            maintained_s = now_s
            placement.maintain(maintained_s)
            copies.collect(now_s)
        keys = turn.keys
        visit = LastUse(now_s - 1e-7, running=True)
        dram.touch(keys, [ChunkRun(len(keys), visit)])
        placement.stage(keys, visit, now_s)
        while copies.writes():
            copies.collect(now_s)
            placement.stage(keys, visit, now_s)
        copies.collect(now_s)
        num_hits += (count := dram.count_prefix(keys))
        while count < len(keys):
            parent = dram.chunks[keys[count - 1]] if count else None
            if chunk := placement.add(keys[count], parent, visit, "", _CHUNK_BYTES, now_s):
                dram.end_write(chunk, is_sound=True)
            elif not copies.writes():
                break
            copies.collect(now_s)
            count = dram.count_prefix(keys) if chunk is None else count + 1
        placement.record(turn, now_s)
    return Tiered(num_hits, copies.describe(ssd)["bytes_written"] // _CHUNK_BYTES)
