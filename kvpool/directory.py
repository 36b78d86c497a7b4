"""Where the shards are."""

from typing import Protocol

from memplane.wire.frames import Address


class ShardDirectory(Protocol):
    """Both calls may block, and raise ConnectionError."""

    secret: bytes

    def nodes(self) -> list[str]:
        """Those that have a shard."""

    def address(self, node: str) -> Address: ...
