"""What a shard holds, as numbered batches of events for routers.

Each tier holds whole prefixes, so one key speaks for the run of chunks that it ends. The keys told are those where a
prefix begins, forks or ends, and between them about one in `run_chunks`, chosen by its content.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk, Tree

RUN_CHUNKS = 8
MAX_KEYS_PER_TIER = 1 << 16  # Past this, those used longest ago are taken back.
KEPT_BATCHES = 256


class Change(NamedTuple):
    tier: int
    """0 is DRAM."""
    added: list[Key]
    removed: list[Key]


class ShardEvents(NamedTuple):
    epoch: str
    serial: int
    after: int | None
    """The serial that these changes follow. None for a snapshot, which replaces all that was known."""
    changes: list[Change]


class Journal:
    def __init__(self, epoch: str, tiers: Sequence[Tree], run_chunks: int = RUN_CHUNKS) -> None:
        self._epoch = epoch
        self._tiers = tiers
        self._run_chunks = run_chunks
        self._told: list[dict[Key, None]] = [{} for _ in tiers]
        self._batches: deque[list[Change]] = deque(maxlen=KEPT_BATCHES)
        self._serial = 0
        for tier, told in zip(tiers, self._told, strict=True):
            newest = (chunk.key for chunk in reversed(tier.chunks.values()) if self._ends_run(chunk))
            told.update(dict.fromkeys(reversed(list(itertools.islice(newest, MAX_KEYS_PER_TIER)))))
            tier.changed = set()

    def since(self, epoch: str | None, serial: int) -> ShardEvents:
        self.publish()
        if epoch == self._epoch and 0 <= (count := self._serial - serial) <= len(self._batches):
            batches = itertools.islice(self._batches, len(self._batches) - count, None)
            return ShardEvents(self._epoch, self._serial, serial, [change for batch in batches for change in batch])
        return ShardEvents(
            self._epoch, self._serial, None, [Change(i, list(told), []) for i, told in enumerate(self._told)]
        )

    def publish(self) -> None:
        changes = (self._change(index) for index, tier in enumerate(self._tiers) if tier.changed)
        if batch := [change for change in changes if change.added or change.removed]:
            self._batches.append(batch)
            self._serial += 1

    def _change(self, index: int) -> Change:
        tier = self._tiers[index]
        told = self._told[index]
        change = Change(index, [], [])
        keys = tier.changed
        tier.changed = set()
        for key in keys or ():
            if (chunk := tier.chunks.get(key)) and self._ends_run(chunk):
                if told.pop(key, True):
                    change.added.append(key)
                told[key] = None
            elif key in told:
                del told[key]
                change.removed.append(key)
        for key in list(itertools.islice(told, max(len(told) - MAX_KEYS_PER_TIER, 0))):
            del told[key]
            change.removed.append(key)
        return change

    def _ends_run(self, chunk: Chunk) -> bool:
        if chunk.is_in_checkpoint:
            return False
        is_passed_through = isinstance(chunk.children, Chunk) and not chunk.children.is_in_checkpoint
        return chunk.key[-1] % self._run_chunks == 0 or chunk.parent is None or not is_passed_through
