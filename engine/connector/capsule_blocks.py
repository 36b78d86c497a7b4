"""Which blocks of vLLM's own prefix cache follow which capsule, so that a purge evicts those and no others."""

import itertools
from collections import OrderedDict
from collections.abc import Collection

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from memplane.engine.connector.options import options_of

PURGE_METHOD = "memplane_purge"
MAX_DEAD_TAGS = 1 << 17  # They need outlast only the requests that were under way.


class CapsuleBlocks:
    """A tag names one version of a capsule. A request says at which token each of its tags stands."""

    def __init__(self, blocks: BlockPool, num_groups: int) -> None:
        self._blocks = blocks
        self._num_groups = num_groups
        self._running: dict[str, Request] = {}
        self._tags_by_hash: dict[bytes, frozenset[str]] = {}
        self._dead: OrderedDict[str, None] = OrderedDict()
        self._prune_at = 2 * len(blocks.blocks)

    def admit(self, request: Request) -> None:
        if options_of(request).quotes:
            self._running[request.request_id] = request

    def finish(self, request: Request) -> None:
        if self._running.pop(request.request_id, None):
            self._note(request)
            if dead := {tag: token for tag, token in options_of(request).quotes.items() if tag in self._dead}:
                self._evict(set(dead))
                self.evict_from(request, max(min(dead.values()) - self._blocks.num_hash_lookahead_tokens, 0))

    def evict_from(self, request: Request, first_token: int) -> None:
        """For one that has ended. This reaches the windows and states that it has already given back."""
        first = first_token // self._blocks.hash_block_size
        for block_hash, group in itertools.product(request.block_hashes[first:], range(self._num_groups)):
            while cached := self._blocks.get_cached_block(block_hash, [group]):
                self._blocks.evict_blocks({cached[0].block_id})
        del request.block_hashes[first:]  # Or vLLM would cache its last state as it frees the blocks.

    def purge(self, tags: Collection[str]) -> None:
        """A request that is running keeps its blocks, but no other finds them. Those it fills later go at its end."""
        self._dead.update(dict.fromkeys(tags))
        while len(self._dead) > MAX_DEAD_TAGS:
            self._dead.popitem(last=False)
        for request in self._running.values():
            self._note(request)
        self._evict(set(tags))

    def _note(self, request: Request) -> None:
        quotes = sorted(options_of(request).quotes.items(), key=lambda quote: -quote[1])
        tags = frozenset[str]()
        lookahead = self._blocks.num_hash_lookahead_tokens
        for index, block_hash in enumerate(request.block_hashes):
            while quotes and quotes[-1][1] < (index + 1) * self._blocks.hash_block_size + lookahead:
                tags |= {quotes.pop()[0]}
            if tags:
                self._tags_by_hash[block_hash] = tags
        if len(self._tags_by_hash) > self._prune_at:
            cached = {block_hash for block_hash, _ in self._cached()}
            self._tags_by_hash = {key: tags for key, tags in self._tags_by_hash.items() if key in cached}

    def _evict(self, tags: set[str]) -> None:
        doomed = (block for key, block in self._cached() if not tags.isdisjoint(self._tags_by_hash.get(key, ())))
        self._blocks.evict_blocks(set(doomed))

    def _cached(self) -> list[tuple[bytes, int]]:
        """A block may also be found by the hashes of parts of it."""
        others = self._blocks.cached_block_hashes_by_block
        cached = (block for block in self._blocks.blocks if block.block_hash)
        return [
            (get_block_hash(each), block.block_id)
            for block in cached
            for each in (block.block_hash, *others.get(block.block_id, ()))
        ]


# vLLM gives a connector no channel of its own, but calls any method of EngineCore by name, between two steps.
setattr(EngineCore, PURGE_METHOD, lambda core, tags: core.scheduler.connector.quotes.purge(tags))
