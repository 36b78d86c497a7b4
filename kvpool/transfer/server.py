"""A shard's side of a read by another shard: it keeps the chunks in DRAM, and says where they lie."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from memplane.kvpool.index.keys import Key, checksum
from memplane.kvpool.messages import Grant, Ticket, patiently
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.transfer.fabric import AgentInfo

WAIT_FOR_DISK_S = 2.0
REMEMBERED_CHECKSUMS = 1 << 16


class Loan(NamedTuple):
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

    def lend(self, serial: int, wanted: Sequence[Key], prefix: Sequence[Key] = ()) -> Loan:
        """A loan's first call gives the whole `prefix`, which is leased, and read from disk if need be."""
        if prefix:
            patiently(lambda: self._lease(serial, prefix))
        dram, deadline_s = self._shard.dram, time.monotonic() + WAIT_FOR_DISK_S
        while True:
            with self._locked():
                chunks = [dram.chunks[key] for key in wanted[: dram.count_ready(wanted)]]
                generations = [dram.slot(chunk).generation for chunk in chunks]
                if len(chunks) == dram.count_prefix(wanted) or time.monotonic() > deadline_s:
                    break
            time.sleep(0.001)
        sums = [
            self._checksums.get(g) or checksum(c.key, dram.view(c)) for c, g in zip(chunks, generations, strict=True)
        ]
        with self._locked():  # A lease can expire, and a checksum of another chunk's bytes would vouch for them.
            count = next((index for index, chunk in enumerate(chunks) if not dram.has(chunk)), len(chunks))
            self._checksums.update(zip(generations[:count], sums, strict=False))
            while len(self._checksums) > REMEMBERED_CHECKSUMS:
                self._checksums.popitem(last=False)
        return Loan(self._agent_info, [dram.view(chunk).ctypes.data for chunk in chunks[:count]], sums[:count])

    def end_loan(self, serial: int, last_copied: Key | None) -> None:
        """A conversation that has moved will go on where it is now, so unless it is used here again it leaves first."""
        with self._locked():
            self._shard.release(Ticket(self._process, serial))
            if last_copied and (chunk := self._shard.dram.chunks.get(last_copied)):
                self._shard.dram.cool(chunk)

    def _lease(self, serial: int, prefix: Sequence[Key]) -> Grant:
        with self._locked() as now_s:
            return self._shard.lease(Ticket(self._process, serial), prefix, now_s=now_s)
