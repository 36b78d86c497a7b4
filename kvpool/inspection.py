"""Reads chunks as each tier holds them, for a check. That is no use of them, and moves none."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.tier import REGION_STRIDE


class Stored(NamedTuple):
    content: bytes
    is_readable: bool
    """Its checksum holds. In DRAM there is none."""


class Inspector:
    """Its calls block, and may come on any thread."""

    def __init__(
        self, shard: Shard, locked: Callable[[], AbstractContextManager[object]], on_faulty: Callable[[Chunk], None]
    ) -> None:
        self._on_faulty = on_faulty
        self._shard = shard
        self._locked = locked
        self._tiers = {tier.name: tier for tier in (shard.dram, *shard.placement.disks)}

    def held(self, keys: Sequence[Key]) -> dict[str, int]:
        """How many of them, by tier."""
        with self._locked():
            return {name: tier.count_ready(keys) for name, tier in self._tiers.items()}

    def read(self, tier_name: str, key: Key) -> Stored | None:
        """None if it has left that tier."""
        from memplane.kvpool.tiers.disk import Disk  # The shard's callers import this file too, and need no Arrow.
        from memplane.kvpool.tiers.disk_files import aligned_buffer

        tier = self._tiers[tier_name]
        with self._locked():
            if (chunk := tier.chunks.get(key)) is None or chunk in tier.unready:
                return None
            tier.hold(chunk)
        try:
            if not isinstance(tier, Disk):
                return Stored(self._shard.dram.view(chunk).tobytes(), True)
            content = aligned_buffer(chunk.num_bytes)
            try:
                tier.files.read(key, *divmod(chunk.address, REGION_STRIDE), content)
            except Unreadable:
                return Stored(content.tobytes(), False)
            return Stored(content.tobytes(), True)
        finally:
            with self._locked():
                tier.release(chunk)

    def drop(self, key: Key, tier_name: str | None = None) -> None:
        """With all that follows it, from the tier where it is faulty, or from all of the node's."""
        with self._locked():
            for name, tier in self._tiers.items():
                if tier_name in (None, name) and (chunk := tier.chunks.get(key)):
                    if tier_name:
                        self._on_faulty(chunk)
                    tier.remove(chunk)
            self._shard.pins.release_removed()
