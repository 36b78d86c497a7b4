"""Who holds which prefixes, as far as a router knows. Being wrong costs a miss and nothing else."""

import heapq
import itertools
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from memplane.kvpool.events.journal import ShardEvents
from memplane.kvpool.index.keys import Key

Holder = TypeVar("Holder", bound=Hashable)
_TABLE_BYTE = -2  # The last is not uniform: a journal chooses its keys by that one.


class Holders(Generic[Holder]):
    """Whoever holds a key holds all that precede it."""

    def __init__(self) -> None:
        # A bit for each holder, in a table for each value of one of the key's bytes. A single table of ten million
        # keys stops the process for most of a second whenever it is rebuilt.
        self._masks: list[dict[Key, int]] = [{} for _ in range(256)]
        self._bits: dict[Holder, int] = {}
        self._names: dict[int, Holder] = {}
        self._free_bits: list[int] = []

    def __len__(self) -> int:
        return sum(map(len, self._masks))

    def add(self, holder: Holder, keys: Iterable[Key]) -> None:
        if holder not in self._bits:
            self._bits[holder] = heapq.heappop(self._free_bits) if self._free_bits else 1 << len(self._bits)
            self._names[self._bits[holder]] = holder
        bit = self._bits[holder]
        for key in keys:
            masks = self._masks[key[_TABLE_BYTE]]
            masks[key] = masks[key] | bit if key in masks else bit

    def remove(self, holder: Holder, keys: Iterable[Key]) -> None:
        others = ~self._bits.get(holder, 0)
        for key in keys:
            masks = self._masks[key[_TABLE_BYTE]]
            if mask := masks.get(key, 0) & others:
                masks[key] = mask
            else:
                masks.pop(key, None)

    def forget(self, holder: Holder, keys: Iterable[Key]) -> None:
        """`keys` are all that it holds."""
        self.remove(holder, keys)
        if bit := self._bits.pop(holder, 0):
            del self._names[bit]
            heapq.heappush(self._free_bits, bit)

    def match(self, keys: Sequence[Key]) -> dict[Holder, int]:
        """How many of `keys`, from the first, each holds."""
        steps = []
        seen = 0
        tables = self._masks
        masks = [tables[key[_TABLE_BYTE]].get(key, 0) for key in keys]
        for count in itertools.compress(range(len(keys), 0, -1), reversed(masks)):
            if new := masks[count - 1] & ~seen:
                seen |= new
                steps.append((count, new))
        return HolderRanking(steps, self._bits, self._names).counts()

    def rank(self, keys: Sequence[Key]) -> "HolderRanking[Holder]":
        """For a large fleet, where each look at the table misses the processor's cache. Good until the next change.

        The best holders' count is exact. Behind it ever more keys are skipped, so the others' may be up to half short.
        """
        steps: list[tuple[int, int]] = []
        seen = 0
        count = len(keys)
        while count > 0:
            key = keys[count - 1]
            if mask := self._masks[key[_TABLE_BYTE]].get(key):
                if new := mask & ~seen:
                    seen |= new
                    steps.append((count, new))
                count -= min(steps[0][0] - count, (count - 1) // 2)
            count -= 1
        return HolderRanking(steps, self._bits, self._names)


class HolderRanking(Generic[Holder]):
    """The holders of one prompt, by how much of it they hold."""

    def __init__(self, steps: list[tuple[int, int]], bits: dict[Holder, int], names: dict[int, Holder]) -> None:
        """A step is a count of keys, and the mask of those who hold just that many. The largest count is first."""
        self._steps = steps
        self._bits = bits
        self._names = names

    def counts(self, among: Iterable[Holder] | None = None) -> dict[Holder, int]:
        """The largest first. Those who hold nothing are left out."""
        wanted = -1 if among is None else sum(self._bits.get(holder, 0) for holder in set(among))
        return {holder: count for count, mask in self._steps for holder in self._holders(mask & wanted)}

    def best_first(self, rng: random.Random) -> Iterator[Holder]:
        """Among equals, it begins at a random place."""
        for _, mask in self._steps:
            place = rng.randrange(len(self._bits))
            later = mask >> place << place
            yield from self._holders(later)
            yield from self._holders(mask ^ later)

    def _holders(self, mask: int) -> Iterator[Holder]:
        while mask:
            yield self._names[mask & -mask]
            mask &= mask - 1


class PrefixIndex:
    """The shards' journals, put together. A holder is a node and a tier."""

    def __init__(self) -> None:
        self.holders: Holders[tuple[str, int]] = Holders()
        # By node and tier. The garbage collector would search sets, but skips a dict that holds only bytes.
        self._keys: dict[str, dict[int, dict[Key, None]]] = {}
        self._positions: dict[str, tuple[str, int]] = {}

    def position(self, node: str) -> tuple[str | None, int]:
        """What to ask that node's journal for next."""
        return self._positions.get(node, (None, 0))

    def tiers_of(self, nodes: Iterable[str]) -> list[tuple[str, int]]:
        return [(node, tier) for node in nodes for tier in self._keys.get(node, ())]

    def apply(self, node: str, events: ShardEvents) -> None:
        """After a gap the node is forgotten, so that the next answer is a snapshot."""
        if events.after is None or self.position(node) != (events.epoch, events.after):
            self.forget(node)
            if events.after is not None:
                return
        self._positions[node] = events.epoch, events.serial
        for tier, added, removed in events.changes:
            keys = self._keys.setdefault(node, {}).setdefault(tier, {})
            keys.update(dict.fromkeys(added))
            for key in removed:
                keys.pop(key, None)
            self.holders.add((node, tier), added)
            self.holders.remove((node, tier), removed)

    def forget(self, node: str) -> None:
        self._positions.pop(node, None)
        for tier, keys in self._keys.pop(node, {}).items():
            self.holders.forget((node, tier), keys)
