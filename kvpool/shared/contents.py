"""What a shard knows the shared tier to hold, and what it owes the coordinator. Call it under the shard's lock."""

import itertools
from collections.abc import Sequence

from memplane.kvpool.index.keys import Key
from memplane.kvpool.purge import MAX_TOMBSTONES, Purge
from memplane.kvpool.shared.catalogue import Catalogue, Span
from memplane.kvpool.shared.messages import CatalogueUpdate, ShardReport, TierState
from memplane.kvpool.shared.segment import Segment

WRITTEN_PER_REPORT = 10_000


class Contents:
    def __init__(self, *, is_behind: bool) -> None:
        self.catalogue = Catalogue()
        self.terms = TierState()
        self.applied = 0
        """The shard's last purge."""
        self.is_behind = is_behind
        """It has not heard all of the log."""
        self.uploading: set[str] = set()
        self.used: set[str] = set()
        self._own: dict[str, Segment] = {}  # Those that the coordinator has not heard of, in the order of their writes.
        self._own_bytes = 0
        self._broken: set[str] = set()
        self._barred: dict[Key, int] = {}  # Until the catalogue has taken the purge of this number.
        self._least_purged = 0  # A catalogue from before this may hold anything.
        self._epoch = ""
        self._serial = 0

    @property
    def is_known(self) -> bool:
        return bool(self.terms.identity) and not self.is_behind and self.terms.purged >= self._least_purged

    @property
    def room_bytes(self) -> int:
        return self.terms.allowance_bytes - self._own_bytes

    def readable(self, keys: Sequence[Key]) -> list[Span]:
        if not self.is_known:
            return []
        if self._barred:
            keys = list(itertools.takewhile(lambda key: key not in self._barred, keys))
        return self.catalogue.spans(keys, self.uploading)

    def begin_upload(self, segment: Segment) -> None:
        self._own[segment.name] = segment
        self._own_bytes += segment.num_bytes
        self.uploading.add(segment.name)
        self.catalogue.add(segment)

    def end_upload(self, name: str, *, is_sound: bool) -> None:
        self.uploading.remove(name)
        if not is_sound:
            self._disown(name)
            self.catalogue.remove(name)

    def note_broken(self, name: str) -> None:
        self._disown(name)
        self.catalogue.remove(name)
        self._broken.add(name)

    def note_purge(self, purge: Purge) -> None:
        self.applied = purge.number
        self._barred.update(dict.fromkeys(itertools.chain(purge.keys, *purge.branches), purge.number))
        if purge.clean_disks is not None or len(self._barred) > MAX_TOMBSTONES:
            self._least_purged = purge.number
            self._barred.clear()
            for name in list(self._own):
                self.catalogue.remove(name)

    def report(self, doubtful: Sequence[Segment]) -> ShardReport:
        # A segment waits for those before it, or the coordinator could take it for an orphan.
        landed = itertools.takewhile(lambda segment: segment.name not in self.uploading, self._own.values())
        written = list(itertools.islice(landed, WRITTEN_PER_REPORT))
        untold = itertools.islice(self._own.values(), len(written), None)
        purged = min([self.applied, *(segment.purged for segment in (*untold, *doubtful))])
        report = ShardReport(self._epoch, self._serial, written, list(self.used), list(self._broken), purged)
        self.used.clear()
        self._broken.clear()
        return report

    def update(self, update: CatalogueUpdate) -> bool:
        """False if it does not follow what the shard has."""
        if update.epoch != self._epoch and not update.first:
            self._begin_epoch(update.epoch)
        if (update.epoch, update.first) != (self._epoch, self._serial):
            return False
        self._serial += len(update.changes)
        for change in update.changes:
            if isinstance(change, str):
                self.catalogue.remove(change)
            else:
                self._disown(change.name)
                self.catalogue.add(change)
        for name in update.heard:
            if self._disown(name):  # The coordinator did not take it.
                self.catalogue.remove(name)
        if update.terms:
            self.terms = update.terms
            purged = min([update.terms.purged, *(segment.purged for segment in self._own.values())])
            self._barred = {key: number for key, number in self._barred.items() if number > purged}
        return True

    def _begin_epoch(self, epoch: str) -> None:
        self._epoch = epoch
        self._serial = 0
        self.terms = TierState()
        self.catalogue = Catalogue()
        for segment in self._own.values():
            if segment.purged >= self._least_purged:
                self.catalogue.add(segment)

    def _disown(self, name: str) -> bool:
        segment = self._own.pop(name, None)
        self._own_bytes -= segment.num_bytes if segment else 0
        return segment is not None
