"""Chunk keys: a chained hash of the tokens, rooted in all else that shapes the bytes or who may see them.

    model root = H(weights, dtype, layout, position scaling, ...)
    chain root = H(model root, tenant's salt, adapter)
    key[i]     = H(key[i - 1], the tokens of chunk i, the media that overlap it)

H is BLAKE3, cut to 16 bytes. Where a cache comes in several parts, each has a chain of its own, told apart by a number
that lies outside the hash.

Layers that keep only a window or a state are stored at checkpoints. A checkpoint is a short branch under the last chunk
that it follows, so whatever reaches that chunk reaches it too. Its keys are that chunk's, with another such number.

    key[0] ── key[1] ── key[2] ── key[3]
                │                   └── 2 ── 1
                └── 2 ── 1
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from blake3 import blake3

from memplane.kvpool.tiers.slab import Buffer

Key = bytes
KEY_BYTES = 16
KEY_VERSION = 1
_NUMBER_BYTES = 2  # For the place in a checkpoint, and as many for the part.


class Media(NamedTuple):
    """An image or a sound. Its tokens are placeholders that say nothing of its content."""

    digest: str
    first_token: int
    num_tokens: int


def model_root(identity: Mapping[str, object]) -> Key:
    return _hash_json(["model", KEY_VERSION, identity])


def part_keys(keys: Sequence[Key], part: int) -> Sequence[Key]:
    """The keys of the share that some of an engine's workers hold. Those of the first part are the chain's own."""
    return [_numbered(key, part) for key in keys] if part else keys


def checkpoint_keys(last: Key, num_chunks: int = 1) -> list[Key]:
    """Of the checkpoint that follows `last`. They count down, so its final key is the same whatever its length."""
    return [_numbered(last, number << 8 * _NUMBER_BYTES) for number in range(num_chunks, 0, -1)]


def differ_only_in_number(key: Key, other: Key) -> bool:
    return key[2 * _NUMBER_BYTES :] == other[2 * _NUMBER_BYTES :]


def checksum(key: Key, content: Buffer) -> bytes:
    """It covers the key, so room that has since been given to another chunk fails it too."""
    state = xxhash.xxh3_128(key)
    state.update(content.data)
    return state.digest()


class KeyChain:
    """The keys of one sequence of tokens, extended as it grows."""

    def __init__(
        self,
        model: Key,
        chunk_tokens: int,
        *,
        salt: str,
        adapter: str | None = None,
        media: Sequence[Media] = (),
        lookahead: int = 0,
    ) -> None:
        """A draft's KV depends on the `lookahead` tokens that follow its chunk, so then the key covers those too."""
        self.keys: list[Key] = []
        self._last = _hash_json(["chain", model.hex(), salt, adapter])
        self._chunk_tokens = chunk_tokens
        self._lookahead = lookahead
        self._media: dict[int, list[Media]] = {}
        for item in sorted(media, key=lambda item: item.first_token):
            ends = item.first_token, item.first_token + item.num_tokens - 1
            first, last = (max(token - lookahead, 0) // chunk_tokens for token in ends)
            for index in range(first, last + 1):
                self._media.setdefault(index, []).append(item)

    def adopt(self, joined: bytes) -> None:
        """Take the first keys from someone who has hashed the same sequence."""
        assert not self.keys
        self.keys = np.frombuffer(joined, f"V{KEY_BYTES}").tolist()
        self._last = self.keys[-1]

    def extend(self, tokens: Sequence[int]) -> None:
        """Add a key for each whole chunk of `tokens`, the sequence from its start, that has none yet."""
        first = len(self.keys)
        size = self._chunk_tokens
        last = self._last
        packed = array("I", tokens[first * size + self._lookahead :])
        pieces = np.frombuffer(packed, f"V{4 * size}", len(packed) // size).tolist()
        if pieces and not first:
            pieces[0] = array("I", tokens[: self._lookahead]).tobytes() + pieces[0]
        for index, media in self._media.items():
            if 0 <= index - first < len(pieces):
                pieces[index - first] += json.dumps(media).encode()
        self.keys += [last := blake3(last + piece).digest(KEY_BYTES) for piece in pieces]
        self._last = last


def _numbered(key: Key, number: int) -> Key:
    return (int.from_bytes(key) ^ number << 8 * (KEY_BYTES - 2 * _NUMBER_BYTES)).to_bytes(KEY_BYTES)


def _hash_json(value: object) -> Key:
    return blake3(json.dumps(value, sort_keys=True).encode()).digest(KEY_BYTES)
