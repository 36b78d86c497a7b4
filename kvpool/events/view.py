"""Who holds which prefixes, as far as a router knows. Being wrong costs a miss and nothing else."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from memplane.kvpool.events.journal import ShardEvents
from memplane.kvpool.index.keys import Key

Holder = TypeVar("Holder", bound=Hashable)


class Holders(Generic[Holder]):
    """Whoever holds a key holds all that precede it."""

    def __init__(self) -> None:
        self._masks: dict[Key, int] = {}  # A bit for each holder.
        self._bits: dict[Holder, int] = {}
        self._names: dict[int, Holder] = {}
        self._free_bits: list[int] = []

    def __len__(self) -> int:
        return len(self._masks)

    def add(self, holder: Holder, keys: Iterable[Key]) -> None:
        if holder not in self._bits:
            self._bits[holder] = heapq.heappop(self._free_bits) if self._free_bits else 1 << len(self._bits)
            self._names[self._bits[holder]] = holder
        bit = self._bits[holder]
        for key in keys:
            self._masks[key] = self._masks[key] | bit if key in self._masks else bit

    def remove(self, holder: Holder, keys: Iterable[Key]) -> None:
        others = ~self._bits.get(holder, 0)
        for key in keys:
            if mask := self._masks.get(key, 0) & others:
                self._masks[key] = mask
            else:
                self._masks.pop(key, None)

    def forget(self, holder: Holder, keys: Iterable[Key]) -> None:
        """`keys` are all that it holds."""
        self.remove(holder, keys)
        if bit := self._bits.pop(holder, 0):
            del self._names[bit]
            heapq.heappush(self._free_bits, bit)

    def match(self, keys: Sequence[Key]) -> dict[Holder, int]:
        """How many of `keys`, from the first, each holds."""
        counts, seen = {}, 0
        for count in itertools.compress(range(len(keys), 0, -1), map(self._masks.get, reversed(keys))):
            if new := self._masks[keys[count - 1]] & ~seen:
                seen |= new
                while new:
                    counts[self._names[new & -new]] = count
                    new &= new - 1
        return counts


class View:
    """The shards' journals, put together. A holder is a node and a tier."""

    def __init__(self) -> None:
        self.holders: Holders[tuple[str, int]] = Holders()
        self._keys: dict[str, dict[int, set[Key]]] = {}
        self._positions: dict[str, tuple[str, int]] = {}

    def position(self, node: str) -> tuple[str | None, int]:
        """What to ask that node's journal for next."""
        return self._positions.get(node, (None, 0))

    def apply(self, node: str, events: ShardEvents) -> None:
        """After a gap the node is forgotten, so that the next answer is a snapshot."""
        if events.after is None or self.position(node) != (events.epoch, events.after):
            self.forget(node)
            if events.after is not None:
                return
        self._positions[node] = events.epoch, events.serial
        for tier, added, removed in events.changes:
            keys = self._keys.setdefault(node, {}).setdefault(tier, set())
            keys.update(added)
            keys.difference_update(removed)
            self.holders.add((node, tier), added)
            self.holders.remove((node, tier), removed)

    def forget(self, node: str) -> None:
        self._positions.pop(node, None)
        for tier, keys in self._keys.pop(node, {}).items():
            self.holders.forget((node, tier), keys)
