"""Takes the KV of corrected memory out of every tier, by following the cluster's numbered log of purges."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers.tier import Tier

MAX_TOMBSTONES = 1 << 18  # They need outlast only the requests and reads that were under way.
REMEMBERED_COUNTS = 256


class Purge(NamedTuple):
    number: int
    keys: Sequence[Key]
    """Each goes with all that follows it."""
    scrubs: bool
    """Also wipe the disks' free room, where evicted copies may lie."""
    branches: Sequence[Sequence[Key]] = ()
    """Prefixes that anyone may send again, so their keys are not barred. The last key of each goes with all that
    follows it, and those before it as far as nothing else follows them."""
    clean_disks: Sequence[str] | None = None
    """If given, this entry stands for all up to its number, which the log has dropped. These disks have taken them."""


class Purged(NamedTuple):
    applied: int
    """Nothing of the log up to this number can be found, or stored again."""
    settled: int
    """Up to this number, that also holds on the disks themselves."""
    counts: dict[int, int]
    """How many chunks each of the latest purges removed."""
    epoch: str
    disk_ids: list[str]


class Purges:
    def __init__(
        self, shard: Shard, disk_ids: Sequence[str] = (), on_applied: Callable[[Purge], None] = lambda _: None
    ) -> None:
        self._on_applied = on_applied
        self._disk_ids = list(disk_ids)
        self._shard = shard
        self._placement = shard.placement
        self._applied = self._settled = self._settling = self._last_scrub = 0
        self._counts: OrderedDict[int, int] = OrderedDict()
        self._busy: list[tuple[Tier, Chunk]] = []
        self._syncs: list[Future[None]] | None = None

    def apply(self, page: Sequence[Purge], latest: int) -> Purged:
        """Call until `settled` reaches `latest`, each time with the entries that follow `applied`."""
        for purge in page:
            if purge.clean_disks is not None and purge.number > self._applied:
                self._skip_to(purge.number, purge.clean_disks)
            elif purge.number == self._applied + 1:
                self._counts[purge.number] = self._remove(purge)
                self._applied = purge.number
                self._last_scrub = purge.number if purge.scrubs else self._last_scrub
            else:
                continue
            self._on_applied(purge)
        while len(self._counts) > REMEMBERED_COUNTS:
            self._counts.popitem(last=False)
        if self._applied >= latest:
            self._placement.is_behind = False
        return self.progress()

    def progress(self) -> Purged:
        self._settle()
        return Purged(self._applied, self._settled, dict(self._counts), self._shard.epoch, self._disk_ids)

    def _skip_to(self, number: int, clean_disks: Sequence[str]) -> None:
        """Any other disk may hold what was purged, and nothing says what, so it is emptied."""
        self._applied = number
        for disk, disk_id in zip(self._placement.disks, self._disk_ids, strict=True):
            if disk_id not in clean_disks:
                self._last_scrub = number
                for key in list(disk.chunks):
                    if chunk := disk.chunks.get(key):
                        disk.remove(chunk)

    def _remove(self, purge: Purge) -> int:
        placement = self._placement
        removed = set[Key]()
        placement.tombstones.update(dict.fromkeys(purge.keys))
        for *stem, last in (*([key] for key in purge.keys), *purge.branches):
            for tier in (placement.dram, *placement.disks):
                for key in (last, *reversed(stem)):
                    if chunk := tier.chunks.get(key):
                        if chunk.is_continued and key != last:
                            break
                        removed.update(each.key for each in tier.remove(chunk))
        self._shard.dram.void_passing(removed.union(purge.keys, *purge.branches))
        while len(placement.tombstones) > MAX_TOMBSTONES:
            placement.tombstones.popitem(last=False)
        if removed:
            self._shard.pins.release_removed()
        return len(removed)

    def _settle(self) -> None:
        disks = self._placement.disks
        if self._settling == self._settled < self._applied:
            self._settling = self._applied
            self._busy = [(disk, chunk) for disk in disks for chunk in disk.lingering]
        # A chunk that is still being read or written has not given up its room.
        if self._settling == self._settled or any(chunk in disk.lingering for disk, chunk in self._busy):
            return
        if self._syncs is None:
            self._syncs = [sync for disk in disks for sync in disk.settle(scrub=self._last_scrub > self._settled)]
        if all(sync.done() for sync in self._syncs):
            if not any(sync.exception() for sync in self._syncs):
                self._settled = self._settling
                self._busy = []
            self._syncs = None
