"""An engine's connection to its node's shard, which outlives the shard's stalls and deaths."""

import logging
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from memplane.kvpool.messages import LeaseId, ShardIdentity, SlotGrant
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import Buffer, Slab
from memplane.wire.client import BlockingClient
from memplane.wire.errors import ApiError
from memplane.wire.frames import Address

logger = logging.getLogger(__name__)
CALL_DEADLINE_S = 2.5  # Longer than a shard waits for another node.
RETRY_S = 0.2
LOCAL_SECRET = b""  # The socket's folder keeps other users out. vLLM would write a real secret to its log.


class LocalShard(NamedTuple):
    """How an engine reaches its node's shard."""

    socket_path: str
    slab_source: str
    """The name of a SlabSource class, as in `package.module:Class`. It is made in the engine's process."""
    slab_arguments: dict[str, str]


class MappedSlabs(NamedTuple):
    epoch: str
    buffers: list[Buffer]
    """Writable. Even after the shard's death, no memory is reused while anything refers to its buffer."""


class SlabSource(Protocol):
    def map(self) -> MappedSlabs:
        """Raises ConnectionError."""


class Device(Protocol):
    """What must know of a slab before it copies, as a GPU must."""

    def attach(self, slab: Buffer) -> None: ...
    def detach(self, slab: Buffer) -> None: ...


class ShardLink:
    """After one failed call, every use fails at once until a thread finds the shard answering again.

    With a `device`, that thread also keeps the slabs mapped. It unmaps them when the shard dies, in an idle engine
    too, because the next shard needs their room. While the shard answers, the thread sleeps on its socket.
    """

    def __init__(self, shard: LocalShard, device: Device | None = None) -> None:
        self.slabs: list[Slab] = []
        self.unsettled: list[LeaseId] = []
        """Leases and reservations whose end the shard may not have heard of. Add to it only inside `use`."""
        self._address = Address(shard.socket_path)
        self._device = device
        self._source: SlabSource | None = None
        if device:
            self._source = pkgutil.resolve_name(shard.slab_source)(**shard.slab_arguments)
        self._client: BlockingClient | None = None
        self._identity: ShardIdentity | None = None
        self._num_users = 0
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._connect()
        self._watcher = threading.Thread(target=self._watch, name="memplane-link", daemon=True)
        self._watcher.start()

    @property
    def epoch(self) -> str | None:
        """Of the shard whose slabs are mapped."""
        return self._identity.epoch if self._identity else None

    @contextmanager
    def use(self) -> Iterator[BlockingClient]:
        """Keeps `slabs` mapped. Whatever goes wrong with a call leaves it as a ConnectionError."""
        with self._changed:
            client = self._client
            if client is None:
                raise ConnectionError("the shard is not answering")
            self._num_users += 1
        try:
            yield client
        except (ConnectionError, ApiError) as error:
            if self._client:
                logger.warning("Serving without the KV pool until its shard answers: %s", error)
            self._hang_up()
            raise ConnectionError(str(error)) from None
        finally:
            with self._changed:
                self._num_users -= 1
                self._changed.notify_all()

    def check(self, grant: SlotGrant) -> SlotGrant:
        """That it speaks of the slabs that are mapped, and not of a later shard's."""
        if grant.epoch != self.epoch:
            raise ConnectionError("the shard was replaced")
        return grant

    def close(self) -> None:
        self._closed.set()
        self._hang_up()
        self._watcher.join()
        self._unmap()

    def _hang_up(self) -> None:
        with self._changed:
            if self._client:
                self._client.close()
            self._client = None

    def _watch(self) -> None:
        while True:
            client = self._client
            if client and not self._closed.is_set():
                client.wait_until_lost()
            self._hang_up()
            with self._changed:
                self._changed.wait_for(lambda: self._num_users == 0)
            if self._closed.wait(RETRY_S):
                return
            self._connect()

    def _connect(self) -> None:
        """Nothing is using the link."""
        if self._identity and not self._identity.process.is_alive():
            self._unmap()
        client = BlockingClient(self._address, LOCAL_SECRET, CALL_DEADLINE_S)
        try:
            self._identify(client)
            while self.unsettled:
                client.call(ShardServer.release, self.unsettled[-1])
                client.call(ShardServer.finish_write, self.unsettled[-1], False)
                self.unsettled.pop()
        except (ConnectionError, ApiError) as error:
            logger.debug("The shard is still away: %s", error)
            client.close()
        else:
            self._client = client

    def _identify(self, client: BlockingClient) -> None:
        if self._identity and client.call(ShardServer.identify) == self._identity:
            return
        self._unmap()
        mapped = self._source.map() if self._source else None  # First, since it makes a restarted shard listen.
        identity = client.call(ShardServer.identify)
        if self._device and mapped:
            if mapped.epoch != identity.epoch:
                raise ConnectionError("the shard was replaced")
            self.slabs = list(map(Slab, mapped.buffers))
            for slab in self.slabs:
                self._device.attach(slab.data)
        self._identity = identity

    def _unmap(self) -> None:
        while self._device and self.slabs:
            self._device.detach(self.slabs.pop().data)
        self._identity = None
