"""A shard with no Ray. Its slab is a file, which engines in other processes can map."""

import mmap
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Self

import numpy as np

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.host import ShardHost
from memplane.kvpool.link import LocalShard, MappedSlabs
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import Buffer
from memplane.wire.frames import Address

_SUFFIX = ".slab"


class ListedShards:
    """A ShardDirectory in which shards enter themselves."""

    def __init__(self) -> None:
        self.secret = secrets.token_bytes(32)
        self.addresses: dict[str, Address] = {}

    def nodes(self) -> list[str]:
        return list(self.addresses)

    def address(self, node: str) -> Address:
        try:
            return self.addresses[node]
        except KeyError:
            raise ConnectionError("that node has no shard") from None


class SlabFile:
    """A SlabSource. Each shard has a new file, so a late write to a dead one's slab harms nothing."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def map(self) -> MappedSlabs:
        try:
            (path,) = self._folder.glob(f"*{_SUFFIX}")
            return MappedSlabs(path.stem, [_map_file(path)])
        except (ValueError, OSError):
            raise ConnectionError("the shard has no slab") from None


class StandaloneShard:
    """It serves from the moment that it is made, until `close` or the end of its `with` block."""

    server: ShardServer
    buffer: Buffer

    def __init__(
        self,
        config: PoolConfig,
        folder: Path,
        node: str = "local",
        *,
        peers: ListedShards | None = None,
        awaits_purges: bool = False,
    ) -> None:
        """The slab goes in `folder`. Shards that are given the same `peers` read each other's KV. Raises DiskError."""
        self._config = config
        self._node = node
        self._is_alone = peers is None
        self._awaits_purges = awaits_purges
        self._host: ShardHost | None = None
        folder.mkdir(parents=True, exist_ok=True)
        self._slab_folder = Path(tempfile.mkdtemp(dir=folder)).absolute()
        self._socket_path = Path(tempfile.mkdtemp(), "shard")  # In `folder`, it could be too long for a socket.
        self.directory = peers or ListedShards()
        source = f"{__name__}:{SlabFile.__name__}"
        self.local = LocalShard(str(self._socket_path), source, {"folder": str(self._slab_folder)})
        try:
            self.restart()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def restart(self) -> None:
        """Its DRAM is empty afterwards, and its address is new."""
        self.stop()
        path = self._slab_folder / "new"
        with path.open("wb") as file:
            file.truncate(self._config.dram)
        self.buffer = _map_file(path)
        self._host = ShardHost(
            self._config,
            [self.buffer],
            self.directory,
            self._node,
            is_alone=self._is_alone,
            awaits_purges=self._awaits_purges,
        )
        self.server = self._host.server
        self._slab_path = path.rename(path.with_name(self.server.shard.epoch + _SUFFIX))
        self.directory.addresses[self._node] = self._host.listen(self._socket_path, "127.0.0.1")

    def stop(self) -> None:
        """As if it had died: it stays in the directory, and `restart` brings it back."""
        if self._host:
            self._slab_path.unlink(missing_ok=True)
            self._host.close()
            self._host = None

    def close(self) -> None:
        self.stop()
        self.directory.addresses.pop(self._node, None)
        for folder in (self._slab_folder, self._socket_path.parent):
            shutil.rmtree(folder, ignore_errors=True)


def _map_file(path: Path) -> Buffer:
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
