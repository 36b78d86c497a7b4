"""A segment: one object of the shared tier, which holds a few chunks that follow each other. It never changes.

    | header: 4,096 bytes | chunk | its checksum | chunk | its checksum | ...

A header, like the catalogue's snapshot, is a sealed record: MAGIC, a length, a checksum, and MessagePack.
"""

import secrets
import struct
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from memplane.kvpool.index.keys import KEY_BYTES, Key, checksum
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.slab import Buffer

T = TypeVar("T")
VERSION = 1
MAGIC = b"memplane" + VERSION.to_bytes(4, "little")
HEADER_BYTES = 4096
CHECKSUM_BYTES = 16
SEGMENT_BYTES = 8 << 20  # Arrow sends under 10 MiB in one request. The parts of a broken upload would escape erasure.
MOST_CHUNKS = 128
_SEAL = struct.Struct(f"<{len(MAGIC)}sQ{CHECKSUM_BYTES}s")


class Segment(msgspec.Struct, array_like=True, frozen=True, gc=False):
    name: str
    tenant: str
    parent: Key | None
    """Of its first chunk."""
    packed_keys: bytes
    chunk_bytes: int
    log: str
    """Names the log of purges that its writer followed."""
    purged: int
    """How far its writer had applied that log."""

    @property
    def keys(self) -> list[Key]:
        return [self.packed_keys[start : start + KEY_BYTES] for start in range(0, len(self.packed_keys), KEY_BYTES)]

    @property
    def num_chunks(self) -> int:
        return len(self.packed_keys) // KEY_BYTES

    @property
    def num_bytes(self) -> int:
        return self.offset(self.num_chunks)

    def offset(self, index: int) -> int:
        return HEADER_BYTES + index * (self.chunk_bytes + CHECKSUM_BYTES)

    def head(self, num_chunks: int, purged: int) -> "Segment":
        """A new one, with its first chunks."""
        packed_keys = self.packed_keys[: num_chunks * KEY_BYTES]
        return msgspec.structs.replace(self, name=new_name(), packed_keys=packed_keys, purged=purged)


def new_name() -> str:
    return secrets.token_hex(12)


def seal(record: object) -> bytes:
    content = msgspec.msgpack.encode(record)
    return _SEAL.pack(MAGIC, len(content), xxhash.xxh3_128_digest(content)) + content


def unseal(sealed: bytes, kind: type[T]) -> T:
    """Raises Unreadable."""
    try:
        magic, length, digest = _SEAL.unpack_from(sealed)
        content = sealed[_SEAL.size : _SEAL.size + length]
        if magic == MAGIC and xxhash.xxh3_128_digest(content) == digest:
            return msgspec.msgpack.decode(content, type=kind)
    except (struct.error, msgspec.DecodeError):
        pass
    raise Unreadable("a header fails its checksum")


def pack(segment: Segment, chunks: Sequence[Buffer]) -> Buffer:
    content = np.zeros(segment.num_bytes, np.uint8)
    header = seal(segment)
    content[:HEADER_BYTES].data[: len(header)] = header
    rows = content[HEADER_BYTES:].reshape(segment.num_chunks, -1)
    for row, key, chunk in zip(rows, segment.keys, chunks, strict=True):
        row[:-CHECKSUM_BYTES] = chunk
        row[-CHECKSUM_BYTES:].data[:] = checksum(key, row[:-CHECKSUM_BYTES])
    return content


def unpack(segment: Segment, first: int, content: Buffer) -> list[Buffer]:
    """The chunks in `content`, which was read from that one's offset, as far as they are sound."""
    chunks = []
    for index, key in enumerate(segment.keys[first:]):
        row = content[segment.offset(index) - HEADER_BYTES : segment.offset(index + 1) - HEADER_BYTES]
        chunk = row[: segment.chunk_bytes]
        if row[segment.chunk_bytes :].tobytes() != checksum(key, chunk):
            break
        chunks.append(chunk)
    return chunks
