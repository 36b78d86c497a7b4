"""What a shard and its clients say to each other. No KV travels in these."""

from typing import NamedTuple

from memplane.kvpool.process import Process
from memplane.kvpool.slab import Slot


class Ticket(NamedTuple):
    """Names a lease or a reservation. The client chooses it, so it can give back one whose reply never came."""

    owner: Process
    serial: int


class Found(NamedTuple):
    epoch: str
    slots: list[Slot]
    """Where the chunks lie at this moment. Nothing keeps them there."""
    more_coming: bool
    """The next chunk is being written at this moment."""


class Grant(NamedTuple):
    """Slots to read or to write, for the keys from `first` on."""

    epoch: str
    first: int
    slots: list[Slot]
    more_coming: bool = False


class Usage(NamedTuple):
    capacity_bytes: int
    used_bytes: int
    num_chunks: int
    num_leases: int
    num_pending_writes: int
