"""Uses a shard as an engine does: through a Mover, over the shard's socket."""

import numpy as np
from stepped_pool import content

from memplane.kvpool.hit import find_chunks
from memplane.kvpool.mover import Chunks, Mover

MIB = 1 << 20


class Engine:
    """Its cache is eight blocks of a mebibyte."""

    block_bytes = MIB

    def __init__(self, local_shard):
        self.cache = np.zeros((8, MIB), np.uint8)
        self.num_attached = 0
        self.mover = Mover(local_shard, self, 1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.mover.link.close()

    def attach(self, slab):
        self.num_attached += 1

    def detach(self, slab):
        self.num_attached -= 1

    def load(self, slab, offsets, block_ids, after):
        for offset, block_id in zip(offsets, block_ids, strict=True):
            self.cache[block_id] = slab[offset : offset + MIB]

    def store(self, slab, offsets, block_ids, after):
        for offset, block_id in zip(offsets, block_ids, strict=True):
            slab[offset : offset + MIB] = self.cache[block_id]

    def put(self, *chains):
        """As the stores of one step."""
        wanted = []
        first = 0
        for keys in chains:
            self.cache[first : first + len(keys)] = [content(key, MIB) for key in keys]
            wanted.append(Chunks("acme", None, keys, range(first, first + len(keys))))
            first += len(keys)
        self.mover.store(wanted)

    def get(self, keys):
        """How many chunks were advertised, and how many read back. None if the shard is away."""
        hit = find_chunks(self.mover.link, keys)
        if hit is None:
            return None
        self.cache[:] = 0
        count = self.mover.load(keys[: hit.end], hit.parts[0], range(hit.end))
        assert all(np.array_equal(self.cache[index], content(keys[index], MIB)) for index in range(count))
        return hit.end, count

    def call(self, method, *arguments):
        with self.mover.link.use() as shard:
            return shard.call(method, *arguments)
