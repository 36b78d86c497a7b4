"""The chunks of one tier, each under the chunk before it.

Only leaves are evicted. So every prefix held is whole, tails leave before heads, and a hold on a chunk protects all
that precede it.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memplane.kvpool.index.keys import Key, checkpoint_keys, differ_only_in_number
from memplane.kvpool.index.ranking import Ranking
from memplane.kvpool.policy.base import ChunkRun, LastUse, Policy

_LONG_AGO = LastUse(0.0)


@dataclass(slots=True, eq=False, repr=False)
class Chunk:
    key: Key
    parent: "Chunk | None"
    visit: LastUse
    """Right for a leaf. A later use of its descendants reaches it only as they leave."""
    tenant: str = ""
    num_bytes: int = 0
    address: int = 0
    num_holds: int = 0
    children: "Chunk | dict[Chunk, None] | None" = None  # Nearly all have one, and a collection is as big as a chunk.

    @property
    def is_in_checkpoint(self) -> bool:
        return self.parent is not None and differ_only_in_number(self.key, self.parent.key)

    @property
    def is_continued(self) -> bool:
        """Some prompt goes on after it. Its own checkpoint does not count."""
        return not all(child.is_in_checkpoint for child in self.each_child())

    def each_child(self) -> Sequence["Chunk"]:
        return [self.children] if isinstance(self.children, Chunk) else list(self.children or ())

    def family(self) -> list["Chunk"]:
        """Itself and all its descendants, each after its parent."""
        family = [self]
        for member in family:
            family += member.each_child()
        return family

    def to_root(self) -> Iterator["Chunk"]:
        chunk: Chunk | None = self
        while chunk:
            yield chunk
            chunk = chunk.parent


class Tree:
    def __init__(self, policy: Policy) -> None:
        self.chunks: dict[Key, Chunk] = {}
        self.leaves = Ranking(policy)
        """Those that nothing holds."""
        self.changed: set[Key] | None = None
        """For a journal: the keys that have come, gone or been used, and the parents of the first two."""
        self.lingering: set[Chunk] = set()
        """Removed, but still held, and so still in their room."""

    def count_prefix(self, keys: Sequence[Key]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self.chunks)

    def checkpoints(self, keys: Sequence[Key]) -> Iterator[int]:
        """After how many of `keys` it has one, latest first."""
        ends = range(self.count_prefix(keys), 0, -1)
        return (end for end in ends if checkpoint_keys(keys[end - 1])[0] in self.chunks)

    def has(self, chunk: Chunk) -> bool:
        return self.chunks.get(chunk.key) is chunk

    def insert(self, chunk: Chunk) -> None:
        self.chunks[chunk.key] = chunk
        if self.changed is not None:
            self.changed.update((chunk.key, (chunk.parent or chunk).key))
        if parent := chunk.parent:
            if parent.children is None:
                parent.children = chunk
                self.leaves.withdraw(parent)
            elif isinstance(parent.children, Chunk):
                parent.children = {parent.children: None, chunk: None}
            else:
                parent.children[chunk] = None
        self._offer(chunk)

    def remove(self, chunk: Chunk) -> list[Chunk]:
        """With all its descendants, held or not. Returns them all."""
        family = chunk.family()
        if self.changed is not None:
            self.changed.update(member.key for member in (chunk.parent or chunk, *family))
        for member in reversed(family):
            del self.chunks[member.key]
            self.leaves.withdraw(member)
            member.children = None
            self._forget(member)
            if member.num_holds:
                self.lingering.add(member)
            else:
                self._free(member)
        if parent := chunk.parent:
            if isinstance(parent.children, dict) and len(parent.children) > 1:
                del parent.children[chunk]
                if len(parent.children) == 1:
                    (parent.children,) = parent.children
            else:
                parent.children = None
            if chunk.visit.used_s > parent.visit.used_s:
                parent.visit = chunk.visit
            self._offer(parent)
        return family

    def touch(self, keys: Sequence[Key], runs: Sequence[ChunkRun]) -> None:
        """Note a use of as many of `keys` as are here."""
        num_here = self.count_prefix(keys)
        for end, visit in runs if num_here else ():
            chunk = self.chunks[keys[min(end, num_here) - 1]]
            if visit.used_s >= chunk.visit.used_s:
                self.leaves.withdraw(chunk)
                chunk.visit = visit
                self._offer(chunk)
                if self.changed is not None:
                    self.changed.add(chunk.key)
            if end >= num_here:
                break

    def cool(self, chunk: Chunk) -> None:
        """If it ends a branch, put that first in line for eviction, as far as it has no fork."""
        if isinstance(chunk.children, Chunk) and not chunk.children.children:  # The rest of a reply.
            chunk = chunk.children
        if chunk.children:
            return
        self.leaves.withdraw(chunk)
        for each in itertools.takewhile(lambda each: not isinstance(each.children, dict), chunk.to_root()):
            each.visit = _LONG_AGO
        self._offer(chunk)

    def hold(self, chunk: Chunk) -> None:
        """Keep it from eviction; and, even if it is removed, keep its room from being given to another."""
        chunk.num_holds += 1
        self.leaves.withdraw(chunk)

    def release(self, chunk: Chunk) -> None:
        chunk.num_holds -= 1
        if self.has(chunk):
            self._offer(chunk)
        elif not chunk.num_holds:
            self.lingering.discard(chunk)
            self._free(chunk)

    def _offer(self, chunk: Chunk) -> None:
        if not chunk.num_holds and chunk.children is None:
            self.leaves.offer(chunk)

    def _forget(self, chunk: Chunk) -> None:
        """It can no longer be found."""

    def _free(self, chunk: Chunk) -> None:
        """Nothing uses its room any more."""
