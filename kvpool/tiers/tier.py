"""A tier: a tree of chunks, and the room that they take."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk, Tree
from memplane.kvpool.messages import DiskLocation
from memplane.kvpool.policy.base import LastUse, Policy
from memplane.kvpool.tiers.allocator import Allocator

REGION_STRIDE = 1 << 40  # A chunk's address is its slab or file times this, plus its offset there.


class Tier(Tree):
    overhead_bytes = 0
    """The room that a chunk takes beyond its own bytes."""

    def __init__(self, name: str, policy: Policy, region_bytes: Sequence[int], quotas: Mapping[str, int]) -> None:
        super().__init__(policy)
        self.name = name
        self.capacity_bytes = sum(region_bytes)
        self.limit_bytes: float = math.inf
        """Lowered for a time when the file system takes no more."""
        self.used_bytes = self.num_evicted = self._largest_chunk_bytes = 0
        self.tenant_bytes: Counter[str] = Counter()
        self.unready: set[Chunk] = set()
        """Those whose bytes are still being written."""
        self._allocator = Allocator(region_bytes)
        self._quotas = quotas

    @property
    def free_bytes(self) -> int:
        return int(min(self.capacity_bytes, self.limit_bytes)) - self.used_bytes

    def could_hold(self, tenant: str, num_bytes: int) -> bool:
        largest_bytes = self._allocator.largest_bytes - self.overhead_bytes
        return num_bytes <= min(largest_bytes, self._quotas.get(tenant, math.inf))

    def most_chunks(self, tenant: str, num_bytes: int) -> int:
        return min(self.capacity_bytes, self._quotas.get(tenant, self.capacity_bytes)) // num_bytes

    def is_over_quota(self, tenant: str, num_bytes: int) -> bool:
        """Whether it would be, with this much more."""
        return self.tenant_bytes[tenant] + num_bytes > self._quotas.get(tenant, math.inf)

    def has_room(self, tenant: str, num_bytes: int) -> bool:
        size = num_bytes + self.overhead_bytes
        return size <= self.free_bytes and self._allocator.fits(size) and not self.is_over_quota(tenant, num_bytes)

    def may_write(self, num_bytes: int, now_s: float) -> bool:
        return True

    def locate(self, chunk: Chunk) -> DiskLocation:
        raise NotImplementedError

    def note_uses(self, now_s: float) -> list[Future[None]]:
        """Make the latest uses outlast a restart, in a tier that does."""
        return []

    def settle(self, *, scrub: bool) -> list[Future[None]]:
        """Make the removals so far outlast a restart, and with `scrub` wipe the free room, in a tier that does."""
        return []

    def begin_write(self, key: Key, parent: Chunk | None, visit: LastUse, tenant: str, num_bytes: int) -> Chunk:
        """There must be room. The chunk is held until `end_write`."""
        chunk = Chunk(key, parent, visit, tenant, num_bytes, self._allocate(num_bytes), num_holds=1)
        self.unready.add(chunk)
        self.insert(chunk)
        return chunk

    def end_write(self, chunk: Chunk, *, is_sound: bool) -> None:
        """Nothing is writing to its room any more. If it was removed meanwhile, it stays removed."""
        if self.has(chunk):
            if is_sound:
                self._publish(chunk)
            else:
                self.remove(chunk)
        self.release(chunk)

    def insert(self, chunk: Chunk) -> None:
        super().insert(chunk)
        self._count_in(chunk)

    def count_ready(self, keys: Sequence[Key]) -> int:
        """How many of `keys`, from the first, can be read."""
        count = self.count_prefix(keys)
        if self.unready:
            return next((index for index in range(count) if self.chunks[keys[index]] in self.unready), count)
        return count

    def describe(self) -> dict[str, object]:
        num_ready = len(self.chunks) - len(self.unready)
        room = {"bytes": self.used_bytes, "chunks": num_ready, "capacity": self.capacity_bytes}
        fragmented = self._allocator.bytes_in_gaps_below(self._largest_chunk_bytes + self.overhead_bytes)
        return {"name": self.name, **room, "evictions": self.num_evicted, "fragmented_bytes": fragmented}

    def _allocate(self, num_bytes: int) -> int:
        place = self._allocator.allocate(num_bytes + self.overhead_bytes)
        assert place
        return place[0] * REGION_STRIDE + place[1]

    def _count_in(self, chunk: Chunk) -> None:
        self.used_bytes += chunk.num_bytes + self.overhead_bytes
        self.tenant_bytes[chunk.tenant] += chunk.num_bytes
        self._largest_chunk_bytes = max(self._largest_chunk_bytes, chunk.num_bytes)

    def _publish(self, chunk: Chunk) -> None:
        self.unready.remove(chunk)

    def _forget(self, chunk: Chunk) -> None:
        self.unready.discard(chunk)

    def _free(self, chunk: Chunk) -> None:
        self._allocator.free(*divmod(chunk.address, REGION_STRIDE), chunk.num_bytes + self.overhead_bytes)
        self.used_bytes -= chunk.num_bytes + self.overhead_bytes
        self.tenant_bytes[chunk.tenant] -= chunk.num_bytes
