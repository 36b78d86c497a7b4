"""A shard's side of a read by another shard: it keeps the chunks in DRAM, and says where they lie."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from memplane.kvpool.index.keys import Key, checksum
from memplane.kvpool.messages import LeaseId, SlotGrant, retry_while_pending
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers.slab import PENDING, Slot
from memplane.kvpool.transfer.agent import AgentInfo

WAIT_FOR_DISK_S = 2.0
REMEMBERED_CHECKSUMS = 1 << 16


class RemoteLease(NamedTuple):
    """Of as many of the chunks asked for, from the first, as are in DRAM."""

    agent_info: AgentInfo
    addresses: list[int]
    checksums: list[bytes]


class TransferServer:
    """Its calls block, and may come on any thread."""

    def __init__(
        self, shard: Shard, agent_info: AgentInfo, locked: Callable[[], AbstractContextManager[float]]
    ) -> None:
        """`locked` holds the shard's lock, and gives its time."""
        self._shard = shard
        self._agent_info = agent_info
        self._locked = locked
        self._process = Process.current()
        self._checksums: OrderedDict[int, bytes] = OrderedDict()  # By generation.

    def lease_to_peer(self, serial: int, wanted: Sequence[Key], prefix: Sequence[Key] = ()) -> RemoteLease:
        """A lease's first call may give the whole `prefix`, which is then leased, and read from disk if need be."""
        if prefix:
            retry_while_pending(lambda: self._lease(serial, prefix))
        dram = self._shard.dram
        slots = retry_while_pending(lambda: self._lease_buffered(serial, wanted)).slots
        deadline_s = time.monotonic() + WAIT_FOR_DISK_S
        while any(dram.generation(slot) == slot.generation | PENDING for slot in slots):
            if time.monotonic() > deadline_s:
                break
            time.sleep(0.001)
        with self._locked():
            chunks = self._shard.leased(LeaseId(self._process, serial))[-len(slots) :][: self._count_sound(slots)]
        sums = [
            self._checksums.get(slot.generation) or checksum(chunk.key, dram.view(chunk))
            for chunk, slot in zip(chunks, slots, strict=False)
        ]
        with self._locked():  # A lease can expire, and a checksum of another chunk's bytes would vouch for them.
            count = self._count_sound(slots[: len(chunks)])
            self._checksums.update(zip((slot.generation for slot in slots[:count]), sums, strict=False))
            while len(self._checksums) > REMEMBERED_CHECKSUMS:
                self._checksums.popitem(last=False)
        return RemoteLease(self._agent_info, [dram.view(chunk).ctypes.data for chunk in chunks[:count]], sums[:count])

    def end_remote_lease(self, serial: int, last_copied: Key | None) -> None:
        """A conversation that has moved will go on where it is now, so unless it is used here again it leaves first."""
        with self._locked():
            self._shard.release(LeaseId(self._process, serial))
            if last_copied and (chunk := self._shard.dram.chunks.get(last_copied)):
                self._shard.dram.cool(chunk)

    def _count_sound(self, slots: Sequence[Slot]) -> int:
        changed = (index for index, slot in enumerate(slots) if self._shard.dram.generation(slot) != slot.generation)
        return next(changed, len(slots))

    def _lease_buffered(self, serial: int, wanted: Sequence[Key]) -> SlotGrant:
        with self._locked() as now_s:
            return self._shard.lease_buffered(LeaseId(self._process, serial), wanted, now_s=now_s)

    def _lease(self, serial: int, prefix: Sequence[Key]) -> SlotGrant:
        with self._locked() as now_s:
            return self._shard.lease(LeaseId(self._process, serial), prefix, now_s=now_s)
