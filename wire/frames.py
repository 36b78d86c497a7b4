"""Frames on a stream socket, and the handshake that comes before them.

    server ── nonce ──────────────▶ client
    server ◀─ nonce, proof ──────── client        a proof is an HMAC of the other's nonce, under the cluster's secret
    server ── proof ──────────────▶ client
    then, both ways:  | length: 4 bytes | that many bytes |

Neither end reads a frame, or sends one, until the other has given its proof.
"""

import hmac
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

MAX_FRAME_BYTES = 256 << 20  # The largest are a prompt's images, as tensors.
NONCE_BYTES = 32
PROOF_BYTES = 32
HANDSHAKE_S = 5.0
_LENGTH = struct.Struct("<I")


class Address(NamedTuple):
    """Of one server. With no port, `host` is the path of a Unix socket."""

    host: str
    port: int | None = None
    name: str = ""
    """The proofs cover it, so a server that has inherited a dead one's port is not taken for it."""


class FrameTooLarge(ConnectionError):
    def __init__(self, num_bytes: int) -> None:
        super().__init__(f"a message of {num_bytes >> 20} MiB is over the limit of {MAX_FRAME_BYTES >> 20} MiB")


def prove(secret: bytes, name: str, side: Literal["client", "server"], nonce: bytes) -> bytes:
    return hmac.digest(secret, b"%s%s%s" % (nonce, side.encode(), name.encode()), "sha256")


def pack(payload: bytes) -> bytes:
    if len(payload) > MAX_FRAME_BYTES:
        raise FrameTooLarge(len(payload))
    return _LENGTH.pack(len(payload)) + payload


class FrameReader:
    """Cuts a stream into frames. It holds only bytes that have really come, and at most one frame of them."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises FrameTooLarge as soon as a length says so."""
        pending = self._pending
        pending += data
        while len(pending) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(pending)
            if length > MAX_FRAME_BYTES:
                raise FrameTooLarge(length)
            end = _LENGTH.size + length
            if len(pending) < end:
                return
            frame = bytes(memoryview(pending)[_LENGTH.size : end])
            del pending[:end]
            yield frame
