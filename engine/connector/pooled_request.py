"""What the connector's scheduler remembers of a request that uses the pool."""

import time
from concurrent.futures import Future

from vllm.v1.request import Request

from memplane.engine.connector.checkpoint_lookup import CheckpointHit, CheckpointHits
from memplane.engine.connector.identity import ChunkFormat
from memplane.engine.connector.options import options_of
from memplane.engine.connector.reporter import NOTHING_LOADED
from memplane.engine.connector.splices import SplicePlan
from memplane.kvpool.hit import Hit
from memplane.kvpool.index.keys import KEY_BYTES, Key, KeyChain, Media


class PooledRequest:
    def __init__(self, request: Request, chunks: ChunkFormat) -> None:
        self.request = request
        self.options = options_of(request)
        self.arrival_s = time.monotonic()
        self._format = chunks
        self._chain: KeyChain | None = None

        self.lookup: Future[Hit | SplicePlan | CheckpointHits | None] | None = None
        self.looked_up_at_preemption = 0
        self.answered_s: float | None = None
        """When the scheduler first had the lookup's answer."""
        self.load_span = range(0)
        """The tokens last offered to the scheduler."""
        self.checkpoint_hit: CheckpointHit | None = None
        """Where they come from, if they end at a checkpoint."""
        self.loaded = NOTHING_LOADED
        self.load_began_s = 0.0
        self.loaded_at_preemption: int | None = None
        self.skipped_some = False
        self.failed_ends: list[int] = []
        """In chunks, of the loads that failed as a whole. The next one is shorter."""

        self.stash = self.options.stash
        """Until it has been offered."""
        self.num_offered_chunks = 0
        self.store_at = 0
        """There is nothing to store until it has computed this many tokens."""
        self.plan_store(0)

    @property
    def reusable_chunks(self) -> int:
        """The last token must run, to give logits."""
        num_tokens = self.request.num_tokens
        return min((num_tokens - 1) // self._format.chunk_tokens, self._format.count_chunks(num_tokens))

    @property
    def reusable_tokens(self) -> int:
        num_spliced = sum(source.num_tokens for source in self.options.sources)
        return max(self.reusable_chunks * self._format.chunk_tokens, num_spliced)

    def plan_store(self, num_tokens: int) -> None:
        """What these tokens gave has been dealt with."""
        size = self._format.chunk_tokens
        self.store_at = (num_tokens // size + 1) * size
        if self.stash:
            self.store_at = min(self.store_at, self.request.num_prompt_tokens)

    def keys(self, num_chunks: int) -> list[Key]:
        """Of its first chunks."""
        if not num_chunks:
            return []
        self._chain = self._chain or self._begin_chain()
        if len(self._chain.keys) < num_chunks:
            self._chain.extend(self.request.all_token_ids)
        return self._chain.keys[:num_chunks]

    def _begin_chain(self) -> KeyChain:
        request = self.request
        size = self._format.chunk_tokens
        digests = self.options.media or [item.mm_hash for item in request.mm_features]
        places = [item.mm_position for item in request.mm_features]
        media = [Media(digest, place.offset, place.length) for digest, place in zip(digests, places, strict=True)]
        salt = request.cache_salt or ""
        root = self._format.root
        lookahead = self._format.lookahead
        chain = KeyChain(root, size, salt=salt, adapter=self.options.adapter, media=media, lookahead=lookahead)
        given = self.options.keys
        if given and len(given) == self._format.count_chunks(request.num_prompt_tokens) * KEY_BYTES:
            chain.adopt(given)
        return chain
