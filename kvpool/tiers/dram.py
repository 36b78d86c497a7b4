"""The DRAM tier: chunks in the slots of slabs, whose generations tell other processes what each slot holds."""

import itertools
from collections.abc import Container, Mapping, Sequence

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.policy.base import LastUse, Policy
from memplane.kvpool.tiers.slab import PENDING, Buffer, Slab, Slot
from memplane.kvpool.tiers.tier import REGION_STRIDE, Tier


class Dram(Tier):
    def __init__(self, policy: Policy, slabs: Sequence[Slab], quotas: Mapping[str, int]) -> None:
        super().__init__("dram", policy, [len(slab.data) for slab in slabs], quotas)
        self._slabs = slabs
        self._generations = itertools.count(1)
        self._checkpoint_bytes = 0
        self.passing: set[Chunk] = set()
        """Those in a bounce buffer. They have a slot while they are held, and no place in the tree."""

    def describe(self) -> dict[str, object]:
        return super().describe() | {"checkpoint_bytes": self._checkpoint_bytes}

    def slot(self, chunk: Chunk) -> Slot:
        slab, offset = divmod(chunk.address, REGION_STRIDE)
        return Slot(slab, offset, self._slabs[slab].generation(offset) & ~PENDING)

    def view(self, chunk: Chunk) -> Buffer:
        slab, offset = divmod(chunk.address, REGION_STRIDE)
        return self._slabs[slab].data[offset : offset + chunk.num_bytes]

    def begin_write(self, key: Key, parent: Chunk | None, visit: LastUse, tenant: str, num_bytes: int) -> Chunk:
        chunk = super().begin_write(key, parent, visit, tenant, num_bytes)
        self._mark(chunk, next(self._generations) | PENDING)
        self._checkpoint_bytes += chunk.is_in_checkpoint * num_bytes
        return chunk

    def begin_passing(self, key: Key, visit: LastUse, tenant: str, num_bytes: int) -> Chunk:
        """As `begin_write`."""
        chunk = Chunk(key, None, visit, tenant, num_bytes, self._allocate(num_bytes), num_holds=1)
        self.passing.add(chunk)
        self._count_in(chunk)
        self._mark(chunk, next(self._generations) | PENDING)
        return chunk

    def end_write(self, chunk: Chunk, *, is_sound: bool) -> None:
        if chunk in self.passing:
            self._mark(chunk, self.slot(chunk).generation if is_sound else 0)
        super().end_write(chunk, is_sound=is_sound)

    def void_passing(self, keys: Container[Key]) -> None:
        """No reader will accept these, and no disk will take them."""
        for chunk in self.passing:
            if chunk.key in keys:
                self._mark(chunk, 0)

    def generation(self, slot: Slot) -> int:
        return self._slabs[slot.slab].generation(slot.offset)

    def _free(self, chunk: Chunk) -> None:
        if chunk in self.passing:
            self.passing.remove(chunk)
            self._mark(chunk, 0)
        super()._free(chunk)

    def _publish(self, chunk: Chunk) -> None:
        super()._publish(chunk)
        self._mark(chunk, self.slot(chunk).generation)

    def _forget(self, chunk: Chunk) -> None:
        super()._forget(chunk)
        self._mark(chunk, 0)
        self._checkpoint_bytes -= chunk.is_in_checkpoint * chunk.num_bytes

    def _mark(self, chunk: Chunk, generation: int) -> None:
        slab, offset = divmod(chunk.address, REGION_STRIDE)
        self._slabs[slab].set_generation(offset, generation)
