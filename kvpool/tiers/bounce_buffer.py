"""Passes chunks through a bounded share of DRAM, when DRAM cannot hold them under all that precedes them.

    a load     disk, another node or the shared tier ──> bounce buffer ──> engine
    a store    engine ──> bounce buffer ──> disk, or with none the shared tier

Nobody can look a chunk up in the buffer. Its slot is free again once the last hold on it has gone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.messages import RemotePrefix
from memplane.kvpool.tiers.copies import Copy
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.tier import Tier

MOST_BYTES = 64 << 20
BUFFERS_IN_DRAM = 16
Fetch = Callable[[str, Sequence[Key], Sequence[Chunk]], None]
Sink = Callable[[Chunk, Key | None], None]
"""Takes a chunk that has been written, with its parent's key, to a slower tier."""


class _PendingWrite(NamedTuple):
    """A chunk that an engine is writing, and where it goes next."""

    chunk: Chunk
    sink: Sink
    parent: Key | None


class BounceBuffer:
    def __init__(self, dram: Dram, placement: Placement) -> None:
        self._dram = dram
        self._placement = placement
        self._bound: dict[Key, _PendingWrite] = {}
        self._outgoing: list[Chunk] = []

    def load(
        self, keys: Sequence[Key], held: Sequence[Chunk], remote: RemotePrefix | None, fetch: Fetch | None, now_s: float
    ) -> list[Chunk]:
        """Begin to bring in the first of `keys`, which may lie anywhere in a prompt, and hold each.

        `held`: what the same reader has already, which counts against its buffer.
        """
        chunks = list[Chunk]()
        borrowed = list[Chunk]()
        count = sum(chunk in self._dram.passing for chunk in held)
        for key in keys:
            if borrowed or not (chunk := self._dram.chunks.get(key)):
                if not borrowed and (disk := self._placement.disk_with(key)):
                    chunk = self._read(disk, disk.chunks[key], count, now_s)
                elif remote and fetch and (chunk := self._add(key, remote.tenant, remote.chunk_bytes, count, now_s)):
                    borrowed.append(chunk)
                else:
                    break
                if not chunk:
                    break
                count += 1
            self._dram.hold(chunk)
            chunks.append(chunk)
        if borrowed and remote and fetch:
            fetch(remote.node, (), borrowed)
        return chunks

    def reserve(
        self, sink: Sink, parent: Key | None, keys: Sequence[Key], tenant: str, size: int, now_s: float
    ) -> list[Chunk]:
        """Begin writes of the first of `keys`, for a tier that has `parent`. A tenant's share two buffers."""
        self._outgoing = [chunk for chunk in self._outgoing if chunk in self._dram.passing]
        most = self._most_chunks(tenant, size)
        chunks = []
        num_free = 2 * most - sum(chunk.tenant == tenant for chunk in self._outgoing)
        for key in keys[: max(min(most, num_free), 0)]:
            if key in self._bound or not (chunk := self._placement.add_passing(key, tenant, size, now_s)):
                break
            self._bound[key] = _PendingWrite(chunk, sink, parent)
            parent = key
            chunks.append(chunk)
        self._outgoing += chunks
        return chunks

    def finish_write(self, chunk: Chunk, *, publish: bool) -> None:
        _, sink, parent = self._bound.pop(chunk.key)
        if publish and self._dram.slot(chunk).generation:
            sink(chunk, parent)
        self._dram.end_write(chunk, is_sound=publish)

    def on_its_way(self, key: Key) -> Chunk | None:
        """From an engine to a disk."""
        if bound := self._bound.get(key):
            return bound.chunk
        return next((each for each in self._outgoing if each.key == key and each in self._dram.passing), None)

    def _most_chunks(self, tenant: str, size: int) -> int:
        return max(min(MOST_BYTES // size, self._dram.most_chunks(tenant, size) // BUFFERS_IN_DRAM), 1)

    def _add(self, key: Key, tenant: str, size: int, num_in_buffer: int, now_s: float) -> Chunk | None:
        is_full = num_in_buffer >= self._most_chunks(tenant, size)
        return None if is_full else self._placement.add_passing(key, tenant, size, now_s)

    def _read(self, disk: Tier, original: Chunk, num_in_buffer: int, now_s: float) -> Chunk | None:
        disk.hold(original)  # What makes room in DRAM may need room on that disk.
        if chunk := self._add(original.key, original.tenant, original.num_bytes, num_in_buffer, now_s):
            self._placement.copies.begin(Copy(disk, original, self._dram, chunk), now_s)
        disk.release(original)
        return chunk
