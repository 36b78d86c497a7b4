"""Hashes into chunk keys only what is new in a prompt. The keys are those that a KeyChain gives.

One digest of many chunks' tokens costs about as much as a single key, and names the keys of them all.
"""

import json
from collections import OrderedDict
from collections.abc import Sequence

from blake3 import blake3

from memplane.engine.protocols.packed_tokens import pack
from memplane.kvpool.index.keys import Key, KeyChain, Media

SEGMENT_CHUNKS = 32
MAX_SEGMENTS = 1 << 14  # About 11 MiB.


class KeyCache:
    def __init__(self) -> None:
        self._segments: OrderedDict[bytes, bytes] = OrderedDict()  # Their keys, joined. Oldest first.

    def keys(
        self,
        tokens: Sequence[int],
        model: Key,
        chunk_tokens: int,
        *,
        salt: str,
        adapter: str | None = None,
        media: Sequence[Media] = (),
        lookahead: int = 0,
    ) -> list[Key]:
        """Nothing is shared between salts, so speed tells no tenant of another's prompts."""
        chain = KeyChain(model, chunk_tokens, salt=salt, adapter=adapter, media=media, lookahead=lookahead)
        size = SEGMENT_CHUNKS * chunk_tokens
        if len(tokens) < size + lookahead:
            chain.extend(tokens)
            return chain.keys
        packed = pack(tokens)
        state = blake3(json.dumps([model.hex(), chunk_tokens, salt, adapter, media, lookahead]).encode())
        state.update(packed[:lookahead].tobytes())
        rest = memoryview(packed)[lookahead:].cast("B")
        step = size * packed.itemsize
        digests = [state.update(rest[end - step : end]).digest() for end in range(step, len(rest) + 1, step)]
        known = []
        for digest in digests:
            if digest not in self._segments:
                break
            known.append(self._segments[digest])
        if known:
            chain.adopt(b"".join(known))
        chain.extend(tokens)
        for index in reversed(range(len(digests))):  # Tails leave before heads, without which they are of no use.
            if index >= len(known):
                first = index * SEGMENT_CHUNKS
                self._segments[digests[index]] = b"".join(chain.keys[first : first + SEGMENT_CHUNKS])
            self._segments.move_to_end(digests[index])
        while len(self._segments) > MAX_SEGMENTS:
            self._segments.popitem(last=False)
        return chain.keys
