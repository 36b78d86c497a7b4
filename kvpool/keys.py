"""Chunk keys: a chained hash of the tokens, rooted in all else that shapes the bytes or who may see them.

    model root = H(weights, dtype, layout, position scaling, ...)
    chain root = H(model root, tenant's salt, adapter)
    key[i]     = H(key[i - 1], the tokens of chunk i, the media that overlap it)

H is BLAKE3, cut to 16 bytes.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from blake3 import blake3

Key = bytes
KEY_BYTES = 16
KEY_VERSION = 1


class Media(NamedTuple):
    """An image or a sound. Its tokens are placeholders that say nothing of its content."""

    digest: str
    first_token: int
    num_tokens: int


def model_root(identity: Mapping[str, object]) -> Key:
    return _hash_json(["model", KEY_VERSION, identity])


class KeyChain:
    """The keys of one sequence of tokens, extended as it grows."""

    def __init__(
        self, model: Key, chunk_tokens: int, *, salt: str, adapter: str | None = None, media: Sequence[Media] = ()
    ) -> None:
        self.keys: list[Key] = []
        self._last = _hash_json(["chain", model.hex(), salt, adapter])
        self._chunk_tokens = chunk_tokens
        self._packer = struct.Struct(f"<{chunk_tokens}I")
        self._media: dict[int, list[Media]] = {}
        for item in media:
            last_token = item.first_token + item.num_tokens - 1
            for index in range(item.first_token // chunk_tokens, last_token // chunk_tokens + 1):
                self._media.setdefault(index, []).append(item)

    def extend(self, tokens: Sequence[int]) -> None:
        """Add a key for each whole chunk of `tokens`, the sequence from its start, that has none yet."""
        size = self._chunk_tokens
        for index in range(len(self.keys), len(tokens) // size):
            content = self._last + self._packer.pack(*tokens[index * size : (index + 1) * size])
            if index in self._media:
                content += json.dumps(self._media[index]).encode()
            self._last = blake3(content).digest(KEY_BYTES)
            self.keys.append(self._last)


def _hash_json(value: object) -> Key:
    return blake3(json.dumps(value, sort_keys=True).encode()).digest(KEY_BYTES)
