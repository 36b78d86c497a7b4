"""What a shard and its clients say to each other. No KV travels in these."""

from collections.abc import Sequence
from typing import NamedTuple

from memplane.kvpool.keys import Key
from memplane.kvpool.process import Process
from memplane.kvpool.slab import Slot


class Ticket(NamedTuple):
    """Names a lease or a reservation. The client chooses it, so it can give back one whose reply never came."""

    owner: Process
    serial: int


class Found(NamedTuple):
    epoch: str
    slots: list[Slot]
    """Where the chunks in DRAM lie at this moment. Nothing keeps them there."""
    num_chunks: int
    """With those that follow on disk."""
    more_coming: bool
    """The next chunk is being written at this moment."""


class Grant(NamedTuple):
    """Slots to read or to write, for the keys from `first` on."""

    epoch: str
    first: int
    slots: list[Slot]
    more_coming: bool = False


class Offer(NamedTuple):
    """Chunks that an engine could write. They follow `parent`."""

    tenant: str
    parent: Key | None
    keys: Sequence[Key]
    chunk_bytes: int
