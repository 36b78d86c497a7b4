"""Copies of chunks between tiers that are under way, and what becomes of those that fail or stall."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.rate import Rate
from memplane.kvpool.tiers.tier import Tier

logger = logging.getLogger(__name__)
Direction = Literal["read", "write"]
STALL_S: dict[Direction, float] = {"read": 2.0, "write": 10.0}
RETRY_FULL_DISK_S = 60.0


class Unreadable(Exception):
    """A chunk's bytes are missing, or are not what was written."""


class Lost(Exception):
    """A restart would find none of a disk's chunks."""


class Copy(NamedTuple):
    source: Tier
    original: Chunk
    target: Tier
    duplicate: Chunk


@dataclass
class _Lane:
    """The copies that wait for one disk in one direction, oldest first."""

    copies: dict[Future[None], Copy] = field(default_factory=dict)
    busy_since_s: float = 0.0
    moved_s: float = 0.0
    """When its oldest copy became the oldest."""
    timed_s: float = 0.0
    """Until when its time has been counted in a rate."""
    is_stalled: bool = False


class Copies:
    """Both ends of a copy are held until its I/O has returned, however late: no timeout could stop it."""

    def __init__(self, dram: Tier, start: Callable[[Copy], Future[None]], wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when there is something to collect."""
        self._counts: dict[Tier, Counter[str]] = defaultdict(Counter)
        self.outgoing_bytes: Counter[Tier] = Counter()
        """By source, in writes."""
        self.read_rates: dict[Tier, Rate] = defaultdict(Rate)
        """By disk, in bytes."""
        self._dram = dram
        self._start = start
        self._wake = wake
        self._lanes: dict[tuple[Tier, Direction], _Lane] = defaultdict(_Lane)
        self._finished: deque[tuple[_Lane, Future[None]]] = deque()
        self._full_until_s: dict[Tier, float] = {}

    def begin(self, copy: Copy, now_s: float) -> None:
        copy.source.hold(copy.original)
        lane = self._lanes[(copy.source, "read") if copy.target is self._dram else (copy.target, "write")]
        if copy.target is not self._dram:
            self.outgoing_bytes[copy.source] += copy.original.num_bytes
        if not lane.copies:
            lane.busy_since_s = lane.moved_s = lane.timed_s = now_s
        future = self._start(copy)
        lane.copies[future] = copy
        future.add_done_callback(lambda _: self._note_finished(lane, future))

    def describe(self, disk: Tier) -> dict[str, int]:
        names = ("bytes_read", "bytes_written", "failed_reads", "failed_writes", "stalls")
        return {name: self._counts[disk][name] for name in names}

    def count_direct_read(self, disk: Tier, num_bytes: int) -> None:
        self._counts[disk]["bytes_read"] += num_bytes

    def is_stalled(self, disk: Tier, direction: Direction) -> bool:
        return self._lanes[disk, direction].is_stalled

    def writes(self) -> Collection[Future[None]]:
        return [future for lane in self._write_lanes() for future in lane.copies]

    def writing_for_s(self, now_s: float) -> float | None:
        """How long some disk has had writes waiting without a break."""
        return max((now_s - lane.busy_since_s for lane in self._write_lanes()), default=None)

    def collect(self, now_s: float) -> None:
        while self._finished:
            lane, future = self._finished.popleft()
            if future is next(iter(lane.copies)):
                lane.moved_s = now_s
            copy = lane.copies.pop(future)
            lane.is_stalled &= bool(lane.copies)
            error = None if future.cancelled() else future.exception()
            is_sound = not future.cancelled() and error is None
            if error:
                self._fail(copy, error, now_s)
            if copy.target is self._dram:
                self._counts[copy.source]["bytes_read"] += is_sound * copy.original.num_bytes
                if is_sound:
                    self.read_rates[copy.source].add(
                        copy.original.num_bytes, min(now_s - lane.timed_s, STALL_S["read"]), now_s
                    )
                lane.timed_s = now_s
            else:
                self._counts[copy.target]["bytes_written"] += is_sound * copy.original.num_bytes
                self.outgoing_bytes[copy.source] -= copy.original.num_bytes
            copy.target.end_write(copy.duplicate, is_sound=is_sound)
            copy.source.release(copy.original)

    def check_disks(self, now_s: float) -> None:
        """Give up on a lane that has stopped moving. It is used again once its last copy has returned."""
        for (disk, direction), lane in self._lanes.items():
            if lane.copies and not lane.is_stalled and now_s - lane.moved_s > STALL_S[direction]:
                logger.warning("%s has not finished a %s in %.0f s.", disk.name, direction, now_s - lane.moved_s)
                lane.is_stalled = True
                self._counts[disk]["stalls"] += 1
                for future, copy in lane.copies.items():
                    future.cancel()
                    if copy.target.has(copy.duplicate):
                        copy.target.remove(copy.duplicate)
        for disk in [disk for disk, until_s in self._full_until_s.items() if until_s <= now_s]:
            disk.limit_bytes = math.inf
            del self._full_until_s[disk]

    def _write_lanes(self) -> list[_Lane]:
        lanes = (lane for (_, direction), lane in self._lanes.items() if direction == "write")
        return [lane for lane in lanes if lane.copies and not lane.is_stalled]

    def _note_finished(self, lane: _Lane, future: Future[None]) -> None:
        self._finished.append((lane, future))
        self._wake()

    def _fail(self, copy: Copy, error: BaseException, now_s: float) -> None:
        source, original, target, _ = copy
        if isinstance(error, Lost):
            if target.has(copy.duplicate):
                logger.warning("%s starts again empty: %s", target.name, error)
                for root in [chunk for chunk in target.chunks.values() if chunk.parent is None]:
                    target.remove(root)
            self._counts[target]["failed_writes"] += 1
        elif target is self._dram or isinstance(error, Unreadable):
            if source.has(original):
                logger.warning("A chunk on %s is lost, with those that follow it: %s", source.name, error)
                source.remove(original)
            self._counts[source]["failed_reads"] += 1
        else:
            if target not in self._full_until_s:
                logger.warning("%s will not grow for %.0f s: %s", target.name, RETRY_FULL_DISK_S, error)
            # It can go on in the room that it already has.
            unwritten_bytes = sum(chunk.num_bytes + target.overhead_bytes for chunk in target.unready)
            if target.has(copy.duplicate):
                target.limit_bytes = min(target.limit_bytes, target.used_bytes - unwritten_bytes)
            self._full_until_s.setdefault(target, now_s + RETRY_FULL_DISK_S)
            self._counts[target]["failed_writes"] += 1
