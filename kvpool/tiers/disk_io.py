"""A disk's threads: several that read, and one that writes chunks and manifest in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from memplane.kvpool.index.keys import Key
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.disk_files import DiskFiles
from memplane.kvpool.tiers.manifest import Manifest, Row
from memplane.kvpool.tiers.slab import Buffer
from memplane.kvpool.tiers.write_budget import WriteBudget

NUM_READERS = 8
BATCH_BYTES = 64 << 20  # These share one sync.
YIELD_TO_READS_S = 0.1  # For each write, so that endless reads only slow them.


class _Write(NamedTuple):
    row: Row
    content: Callable[[], Buffer] | None = None
    future: Future[None] | None = None


class _Job(NamedTuple):
    work: Callable[[], None]
    future: Future[None]


class DiskIo:
    def __init__(self, files: DiskFiles, manifest: Manifest, budget: WriteBudget | None) -> None:
        self._files = files
        self._manifest = manifest
        self._budget = budget
        self._readers = ThreadPoolExecutor(NUM_READERS, "memplane-read")
        self._reads: set[Future[None]] = set()
        self._no_reads = threading.Event()
        self._no_reads.set()
        self._writes: deque[_Write | _Job] = deque()
        self._unlogged: set[Key] = set()  # Removals that the manifest has yet to take.
        self._changed = threading.Condition()
        self._closing = False
        self._was_full = False  # From then on, freed room goes back to the file system, where the manifest can use it.
        self._writer = threading.Thread(target=self._write_for_ever, name="memplane-write", daemon=True)
        self._writer.start()

    def read(self, key: Key, file: int, offset: int, into: Buffer) -> Future[None]:
        def read() -> None:
            self._files.read(key, file, offset, into)

        with self._changed:
            future = self._readers.submit(read)
            self._reads.add(future)
            self._no_reads.clear()
        future.add_done_callback(self._end_read)
        return future

    def write(self, row: Row, content: Callable[[], Buffer] | None) -> Future[None]:
        """Done once chunk and row would both outlast a power cut. With no `content`, only the row is renewed."""
        future: Future[None] = Future()
        self._queue(_Write(row, content, future))
        return future

    def remove(self, row: Row) -> None:
        self._queue(_Write(row))

    def in_turn(self, work: Callable[[], None]) -> Future[None]:
        """Run it once the writes and removals so far are durable, and before any later write."""
        job = _Job(work, Future())
        self._queue(job)
        return job.future

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._writer.join()

    def _end_read(self, future: Future[None]) -> None:
        with self._changed:
            self._reads.remove(future)
            if not self._reads:
                self._no_reads.set()

    def _queue(self, write: _Write | _Job) -> None:
        with self._changed:
            self._writes.append(write)
            self._changed.notify()

    def _write_for_ever(self) -> None:
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        if not (batch := self._next_batch()):
            return False
        try:
            if isinstance(batch, _Job):
                self._write_batch([])
                batch.future.set_result(batch.work())
            else:
                self._write_batch(batch)
        except Exception as error:  # noqa: BLE001 - Every write must end, or its chunks are held for ever.
            self._was_full = True
            for *_, future in [batch] if isinstance(batch, _Job) else batch:
                if future and not future.done() and (future.running() or future.set_running_or_notify_cancel()):
                    future.set_exception(error)
        return True

    def _next_batch(self) -> list[_Write] | _Job:
        batch: list[_Write] = []
        keys = set()
        num_bytes = 0
        with self._changed:
            self._changed.wait_for(lambda: self._writes or self._closing)
            while self._writes and num_bytes < BATCH_BYTES:
                # A batch logs its removals first, so one that undoes a write of this batch must wait for the next.
                if batch and (isinstance(self._writes[0], _Job) or self._writes[0].row.key in keys):
                    break
                if isinstance(write := self._writes.popleft(), _Job):
                    return write
                batch.append(write)
                if write.future:
                    num_bytes += write.row.num_bytes if write.content else 0
                    keys.add(write.row.key)
        return batch

    def _write_batch(self, batch: list[_Write]) -> None:
        for row in (row for row, _, future in batch if not future):
            self._unlogged.add(row.key)
            if self._was_full and row.num_bytes:
                self._files.give_back(row.file, row.offset, row.num_bytes)
        # Before their room is written over, so that a crash leaves no row that speaks of other bytes.
        if self._unlogged:
            self._manifest.append(list(map(Row, self._unlogged)))
            self._unlogged.clear()
        if self._budget:
            self._budget.save()
        written = []
        renewed = [(row, future) for row, content, future in batch if future and not content]
        for row, content, future in batch:
            if content and future:
                self._no_reads.wait(YIELD_TO_READS_S)
                if future.set_running_or_notify_cancel():
                    try:
                        self._files.write(row.key, row.file, row.offset, content())
                        written.append((row, future))
                    except (OSError, Unreadable) as error:
                        self._was_full |= isinstance(error, OSError)
                        self._files.give_back(row.file, row.offset, row.num_bytes)
                        future.set_exception(error)
        for file in {row.file for row, _ in written}:
            self._files.sync(file)
        if logged := renewed + written:  # Recovery needs each parent's last row before its children's.
            self._manifest.append([row for row, _ in logged], has_chunks=bool(written))
        for _, future in logged:
            future.set_result(None)
        with suppress(OSError):
            self._manifest.compact_if_long()
