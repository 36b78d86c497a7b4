"""What the pool holds of a prompt, and how much of that is quicker to load than to compute."""

from collections.abc import Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.link import ShardLink
from memplane.kvpool.messages import SHARED, LookupResult, retry_while_pending
from memplane.kvpool.server import ShardServer
from memplane.wire.client import BlockingClient


class Hit(NamedTuple):
    """A chunk counts only if every part of it is there. Each end is a number of chunks from the prompt's start."""

    parts: list[LookupResult]

    @property
    def dram_end(self) -> int:
        return min(len(found.slots) for found in self.parts)

    @property
    def local_end(self) -> int:
        return min(found.num_chunks for found in self.parts)

    @property
    def end(self) -> int:
        return min(found.remote.num_chunks if found.remote else found.num_chunks for found in self.parts)

    @property
    def is_shared(self) -> bool:
        """Some of what this node lacks comes from the shared tier."""
        return any(found.remote and found.remote.node == SHARED for found in self.parts)

    def load_s(self, end: int) -> float:
        return sum(_load_s(found, end) for found in self.parts)

    def best_end(self, num_in_engine: int, compute_chunk_s: float) -> int:
        """Where to stop loading: at the end of DRAM, of the disks, or of another node's."""

        def saved_s(end: int) -> tuple[float, int]:
            return max(end - num_in_engine, 0) * compute_chunk_s - self.load_s(end), end

        return max(self.dram_end, self.local_end, self.end, key=saved_s)


def find_chunks(link: ShardLink, keys: Sequence[Key], num_parts: int = 1, holders: Sequence[str] = ()) -> Hit | None:
    """`holders` are nodes to try for what this one lacks. None if the shard is away."""

    def find(shard: BlockingClient, own_keys: Sequence[Key]) -> LookupResult:
        found = retry_while_pending(lambda: shard.call(ShardServer.lookup, own_keys))
        if not holders or found.num_chunks == len(keys):
            return found
        remote = shard.call(ShardServer.find_remote, own_keys, holders)
        least = found.remote.num_chunks if found.remote else found.num_chunks + 1  # A node beats the shared tier.
        return found._replace(remote=remote) if remote and remote.num_chunks >= least else found

    try:
        with link.use() as shard:
            return Hit([find(shard, part_keys(keys, part)) for part in range(num_parts)])
    except ConnectionError:
        return None


def _load_s(found: LookupResult, end: int) -> float:
    disk_s = max(min(end, found.num_chunks) - len(found.slots), 0) * found.disk_chunk_s
    return disk_s + (max(end - found.num_chunks, 0) * found.remote.chunk_s if found.remote else 0)
