"""Keeps the shared tier: learns what was written, applies purges, holds the cap, and says what may be read.

Shards read another's segment only once it has passed here. So one that lands late, from a node that was given up for
dead, takes the purges that its writer missed before anyone sees it. The store is the only record: a coordinator
that starts lists it.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

from memplane.kvpool.config import SharedConfig
from memplane.kvpool.purge import Purge
from memplane.kvpool.shared.messages import CatalogueUpdate, Change, ShardReport, TierState
from memplane.kvpool.shared.pruning import Kept, newest, survivors
from memplane.kvpool.shared.segment import SEGMENT_BYTES, Segment, new_name, pack, seal, unseal
from memplane.kvpool.shared.store import Listed, SegmentStore
from memplane.kvpool.tiers.copies import Unreadable

LIST_PERIOD_S = 30.0
LISTING_SHARE = 0.02  # Of the time. A large store is listed less often.
HURRIED_SHARE = 0.2  # When a shard starts, since the one that it replaces may not have told of its last writes.
SNAPSHOT_PERIOD_S = 300.0
UNFINISHED_S = 600.0  # An unreadable object that is younger may still be being written.
CHANGES_PER_UPDATE = 1000
NUM_THREADS = 16


class PurgeSource(Protocol):
    """The cluster's purges. Its calls block."""

    def identity(self) -> str: ...

    def after(self, number: int) -> list[Purge]: ...

    def note_store(self, identity: str, settled: int) -> int:
        """Record that the store has taken the purges up to there. Returns the most that it is known to have taken."""


class _Snapshot(NamedTuple):
    log: str
    segments: list[Segment]
    used_s: list[float]


class Coordinator:
    """One thread at a time may call it."""

    def __init__(self, config: SharedConfig, quotas: Mapping[str, int], log: PurgeSource) -> None:
        self.settled = 0
        """Nothing of the log up to this number is left in the store."""
        self._config = config
        self._quotas = quotas
        self._log = log
        self._store = SegmentStore(config)
        self._terms = TierState()
        self._segments: dict[str, Segment] = {}
        self._used_s: dict[str, float] = {}
        self._doomed: set[str] = set()
        self._tenant_bytes: Counter[str] = Counter()
        self._unfinished_bytes = 0
        self._last_scrub = 0
        self._listed_s = 0.0
        self._listing_s = 0.0
        self._list_at_s = 0.0
        self._saved_s = -math.inf
        self._is_saved = True
        self._epoch = ""
        self._journal: list[Change] = []

    def sweep(self, reports: Sequence[ShardReport], num_shards: int, latest: int, now_s: float) -> None:
        """`reports` are of those shards that answered. If it raises OSError, the next call makes up for it."""
        through = min([latest, *(report.purged for report in reports)]) if len(reports) == num_shards else 0
        arrivals = {segment.name: segment for report in reports for segment in report.written}
        if any(not report.epoch for report in reports):
            self._list_at_s = min(self._list_at_s, self._listed_s + self._listing_s / HURRIED_SHARE)
        is_due = now_s >= self._list_at_s
        if (is_due or through > self.settled) and (identity := self._store.identify()) != self._terms.identity:
            self._open(identity)
            is_due = True
        if latest > self._terms.purged:
            self._read_log(self._terms.purged)
        is_erasing = min(through, self._last_scrub) > self.settled
        with ThreadPoolExecutor(NUM_THREADS, "memplane-keep") as threads:
            if is_due or is_erasing:
                arrivals = self._list(threads, arrivals, is_erasing, now_s)
            for report in reports:
                self._used_s.update((name, now_s) for name in report.used if name in self._segments)
                self._drop([name for name in report.broken if name in self._segments])
            new = [each for name, each in arrivals.items() if name not in self._segments and name not in self._doomed]
            try:
                self._admit(threads, new, latest, self._most_bytes(num_shards), now_s)
            except Exception:
                self._list_at_s = 0.0  # To find again what was listed, and any head that was written.
                raise
            self._delete_doomed(threads)
        if through > self.settled:
            self.settled = self._log.note_store(self._terms.identity, through)
        used_bytes = self._tenant_bytes.total() + self._unfinished_bytes
        free_bytes = max(self._config.capacity * 255 // 256 - used_bytes, 0)  # The rest is for the snapshot.
        self._terms = self._terms._replace(used_bytes=used_bytes, allowance_bytes=free_bytes // max(num_shards, 1))
        if len(self._journal) > 4 * len(self._segments) + 100 * CHANGES_PER_UPDATE:
            self._begin_epoch()
        if not self._is_saved and now_s - self._saved_s > SNAPSHOT_PERIOD_S:
            self._save(now_s)

    def updates(self, report: ShardReport) -> list[CatalogueUpdate]:
        """For the shard that gave this report to the last sweep."""
        start = report.serial if report.epoch == self._epoch else 0
        *pages, last = (
            CatalogueUpdate(self._epoch, first, self._journal[first : first + CHANGES_PER_UPDATE], None, [])
            for first in range(start, len(self._journal) + 1, CHANGES_PER_UPDATE)
        )
        return [*pages, last._replace(terms=self._terms, heard=[segment.name for segment in report.written])]

    def _open(self, identity: str) -> None:
        log = self._log.identity()
        try:
            snapshot = unseal(self._store.read_snapshot(), _Snapshot)
        except Unreadable:
            snapshot = _Snapshot(log, [], [])
        self.settled = self._log.note_store(identity, 0)
        self._segments = {segment.name: segment for segment in snapshot.segments if snapshot.log == log}
        self._used_s = dict(zip(self._segments, snapshot.used_s, strict=False))
        self._tenant_bytes = _bytes_by_tenant(self._segments.values())
        self._doomed.clear()
        self._list_at_s = 0.0
        self._terms = TierState(identity, log, self.settled)
        self._begin_epoch()

    def _read_log(self, after: int) -> list[Purge]:
        purges = self._log.after(after)
        scrubs = (purge.number for purge in purges if purge.scrubs or purge.clean_disks is not None)
        self._last_scrub = max([self._last_scrub, *scrubs])
        return purges

    def _begin_epoch(self) -> None:
        self._epoch = new_name()
        self._journal = list(self._segments.values())

    def _list(
        self, threads: ThreadPoolExecutor, reported: dict[str, Segment], is_erasing: bool, now_s: float
    ) -> dict[str, Segment]:
        """Forgets the segments that have gone, and returns those that are new."""
        began_s = time.monotonic()
        listed = self._store.list_segments()
        self._listing_s = time.monotonic() - began_s
        self._forget([name for name in self._segments if name not in listed])
        unknown = [name for name in listed if name not in self._segments and name not in self._doomed]
        headers = threads.map(lambda name: reported.get(name) or self._store.read_header(name), unknown)
        arrivals = {}
        self._unfinished_bytes = 0
        for name, segment in zip(unknown, headers, strict=True):
            if segment and segment.num_bytes == listed[name].num_bytes:
                arrivals[name] = segment
                self._used_s[name] = min(listed[name].written_s, now_s)
            else:
                self._note_unreadable(name, listed[name], is_erasing, now_s)
        self._listed_s = now_s
        self._list_at_s = now_s + max(LIST_PERIOD_S, self._listing_s / LISTING_SHARE)
        return arrivals

    def _note_unreadable(self, name: str, listed: Listed, is_erasing: bool, now_s: float) -> None:
        """Nothing says whose KV it has, so an erasure takes it."""
        if is_erasing or now_s - listed.written_s > UNFINISHED_S:
            self._doomed.add(name)
        else:
            self._unfinished_bytes += listed.num_bytes

    def _admit(
        self, threads: ThreadPoolExecutor, new: list[Segment], latest: int, most_bytes: int, now_s: float
    ) -> None:
        """Apply the purges that any segment may have missed, and the cap. Only then do the new ones become known."""
        own = [segment for segment in new if segment.log == self._terms.log]
        since = min([self._terms.purged, *(segment.purged for segment in own)])
        purges = self._read_log(since) if since < max(latest, self._terms.purged) else []
        purged = purges[-1].number if purges else self._terms.purged
        for segment in new:
            self._used_s.setdefault(segment.name, now_s)
        tenant_bytes = self._tenant_bytes + _bytes_by_tenant(new)
        is_full = tenant_bytes.total() > most_bytes
        is_over = is_full or any(tenant_bytes[tenant] > quota for tenant, quota in self._quotas.items())
        if purges or is_over:
            candidates = {**self._segments, **{segment.name: segment for segment in new}}
            # Where the log has dropped entries, nothing says what a segment from before them may hold.
            dropped = max((purge.number for purge in purges if purge.clean_disks is not None), default=0)
            suspect = {segment.name for segment in own if segment.purged < dropped}
            suspect.update(self._segments if self._terms.purged < dropped else ())
            kept = survivors([each for name, each in candidates.items() if name not in suspect], purges)
            if is_over:  # Some way below the limit, since choosing takes a walk through them all.
                kept = newest(kept, self._used_s, most_bytes - (self._config.capacity - most_bytes) / 4, self._quotas)
            staying = {each.segment.name: each.segment for each in kept if each.is_whole}
            heads = threads.map(partial(self._cut, purged), (each for each in kept if not each.is_whole))
            staying |= {head.name: head for head in heads if head}
            self._drop([name for name in self._segments if name not in staying])
            for segment in (segment for segment in new if segment.name not in staying):
                self._doomed.add(segment.name)
                del self._used_s[segment.name]
            new = [segment for name, segment in staying.items() if name not in self._segments]
        for segment in new:
            self._segments[segment.name] = segment
            self._tenant_bytes[segment.tenant] += segment.num_bytes
            self._journal.append(segment)
            self._is_saved = False
        self._terms = self._terms._replace(purged=purged)

    def _cut(self, purged: int, kept: Kept) -> Segment | None:
        """What comes before a purged chunk is written again, since other prompts may share it."""
        segment, count, _ = kept
        chunks = self._store.read(segment, 0, count)
        if len(chunks) < count:
            return None
        head = segment.head(count, purged if segment.log == self._terms.log else segment.purged)
        self._store.write(head, pack(head, chunks))
        self._used_s[head.name] = self._used_s[segment.name]
        return head

    def _most_bytes(self, num_shards: int) -> int:
        """It keeps the rest free, for what the shards write between two sweeps."""
        capacity = self._config.capacity
        return capacity - min(max(capacity // 10, 2 * SEGMENT_BYTES * num_shards), capacity // 2)

    def _drop(self, names: Collection[str]) -> None:
        self._doomed.update(names)
        self._forget(names)

    def _forget(self, names: Collection[str]) -> None:
        for name in names:
            segment = self._segments.pop(name)
            self._tenant_bytes[segment.tenant] -= segment.num_bytes
            del self._used_s[name]
            self._journal.append(name)
            self._is_saved = False

    def _delete_doomed(self, threads: ThreadPoolExecutor) -> None:
        names = list(self._doomed)
        for name, _ in zip(names, threads.map(self._store.delete, names), strict=True):
            self._doomed.remove(name)

    def _save(self, now_s: float) -> None:
        self._saved_s = now_s
        times_s = [self._used_s[name] for name in self._segments]
        self._store.write_snapshot(seal(_Snapshot(self._terms.log, list(self._segments.values()), times_s)))
        self._is_saved = True


def _bytes_by_tenant(segments: Collection[Segment]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for segment in segments:
        totals[segment.tenant] += segment.num_bytes
    return totals
