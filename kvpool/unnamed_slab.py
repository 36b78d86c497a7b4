"""The slab of a pool that runs alone: shared memory with no name, so that even a kill leaves nothing behind.

Engines open it through the pool's own descriptor in /proc. The kernel allows that only to the same user, and only
within one namespace of process ids. The shard needs the second anyway, to tell a slow writer from a dead one.
"""

import errno
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from pydantic import ByteSize

from memplane.kvpool.link import CALL_DEADLINE_S, LOCAL_SECRET, LocalShard, MappedSlabs
from memplane.kvpool.messages import ShardIdentity, pauses
from memplane.kvpool.private_socket import PoolError, private_socket
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import Buffer
from memplane.wire.client import BlockingClient
from memplane.wire.errors import ApiError
from memplane.wire.frames import Address

logger = logging.getLogger(__name__)
SHARED_MEMORY = Path("/dev/shm")
WAIT_FOR_ROOM_S = 3.0  # Engines take a moment to let go of the slab of a pool that has just ended.
_PREFIX = "memplane-slab-"


@contextmanager
def unnamed_slab(num_bytes: int) -> Iterator[Buffer]:
    """All its pages are taken now. If they ran out later, an engine would die as it wrote. Raises PoolError."""
    try:
        descriptor, name = tempfile.mkstemp(prefix=_PREFIX, dir=SHARED_MEMORY)
    except OSError as error:
        raise PoolError(f"{SHARED_MEMORY} cannot be written ({error.strerror}). Mount a tmpfs there.") from None
    try:
        Path(name).unlink()
        _allocate(descriptor, num_bytes)
        yield _map(descriptor)
    finally:
        os.close(descriptor)


def pool_at(socket_path: Path) -> LocalShard:
    """Raises PoolError."""
    path = str(private_socket(socket_path))
    return LocalShard(path, f"{__name__}:{PoolSlab.__name__}", {"socket_path": path})


class PoolSlab:
    """A SlabSource. It logs each change in whether the pool can be used."""

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._fault: str | None = None

    def map(self) -> MappedSlabs:
        try:
            identity = self._identify()
            slabs = MappedSlabs(identity.epoch, [_map_from(identity)])
        except (PoolError, ConnectionError) as error:
            if str(error) != self._fault:
                logger.warning("Serving without the KV pool at %s. %s", self._socket_path, error)
            self._fault = str(error)
            raise ConnectionError(self._fault) from None
        logger.info("Using the KV pool at %s.", self._socket_path)
        self._fault = None
        return slabs

    def _identify(self) -> ShardIdentity:
        path = private_socket(Path(self._socket_path))  # A cleaner of old files may have removed its folder.
        try:
            with closing(BlockingClient(Address(str(path)), LOCAL_SECRET, CALL_DEADLINE_S)) as client:
                return client.call(ShardServer.identify)
        except (ConnectionError, ApiError):
            raise ConnectionError("It does not answer, and will be used once `memplane pool` runs there.") from None


def _allocate(descriptor: int, num_bytes: int) -> None:
    for pause_s in pauses(WAIT_FOR_ROOM_S, longest_s=0.2):
        room = shutil.disk_usage(SHARED_MEMORY)
        if not room.total or room.free >= num_bytes:  # A tmpfs with no limit gives its size as 0.
            try:
                os.posix_fallocate(descriptor, 0, num_bytes)
                return
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                    raise
        elif room.total < num_bytes:
            break
        time.sleep(pause_s)
    wanted = ByteSize(num_bytes).human_readable()
    free = ByteSize(shutil.disk_usage(SHARED_MEMORY).free).human_readable()
    raise PoolError(
        f"The pool needs {wanted} of {SHARED_MEMORY}, which has {free} free. "
        "Lower --dram or pool.dram, or enlarge it: in Docker, with --shm-size."
    )


def _map_from(identity: ShardIdentity) -> Buffer:
    with suppress(OSError):
        for link in Path(f"/proc/{identity.process.pid}/fd").iterdir():
            with suppress(OSError):  # Others of its descriptors come and go.
                if link.readlink().name.startswith(_PREFIX):
                    with link.open("r+b") as file:
                        if identity.process.is_alive():  # So its id was not another's.
                            return _map(file.fileno())
    raise ConnectionError("Its memory is out of reach. Run it as the same user, in the same namespace of process ids.")


def _map(descriptor: int) -> Buffer:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
