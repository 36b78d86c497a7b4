"""What a shard and its clients say to each other. No KV travels in these."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from memplane.kvpool.index.keys import Key
from memplane.kvpool.process import Process
from memplane.kvpool.tiers.slab import Slot

WAIT_FOR_WRITER_S = 1.0
SHARED = "shared"
"""The shared tier's name, where a node's is expected."""
UNSHARED_TENANT = "(unshared)"
"""Its KV stays on its node. It is for a check's copy of a prompt, whose keys no erasure knows."""


class ShardIdentity(NamedTuple):
    epoch: str
    process: Process


class LeaseId(NamedTuple):
    """Names a lease or a reservation. The client chooses it, so it can give back one whose reply never came."""

    owner: Process
    serial: int


class PeerPrefix(NamedTuple):
    """What a shard tells another of a prompt."""

    num_chunks: int
    tenant: str
    chunk_bytes: int
    disk_chunk_s: float
    """The mean time to read a chunk from its disks. 0 for those in DRAM, or if it is not known."""
    more_coming: bool


class RemotePrefix(NamedTuple):
    """The prefix that another node holds, or the shared tier."""

    node: str
    num_chunks: int
    tenant: str
    chunk_bytes: int
    chunk_s: float


class LookupResult(NamedTuple):
    epoch: str
    slots: list[Slot]
    """Where the chunks in DRAM lie at this moment. Nothing keeps them there."""
    num_chunks: int
    """With those that follow on disk."""
    more_coming: bool
    """The next chunk is being written at this moment."""
    disk_chunk_s: float = 0.0
    remote: RemotePrefix | None = None


class CheckpointEnds(NamedTuple):
    """Those that lie along a prompt. Each number is of the prompt's chunks."""

    ends: list[int]
    """The latest few."""
    num_chunks: int
    """How far the prompt's own chunks are held, with or without one."""
    shared_ends: Sequence[int] = ()
    """The latest few in the shared tier."""


class SlotGrant(NamedTuple):
    """Slots to read or to write, for the keys from `first` on."""

    epoch: str
    first: int
    slots: list[Slot]
    more_coming: bool = False
    """Asking again may give more."""


class DiskLocation(NamedTuple):
    """Where a chunk lies. The page with its checksum follows it."""

    path: str
    offset: int
    is_direct: bool


class ReadSpeeds(NamedTuple):
    """Bytes a second into a shard's DRAM. None until measured."""

    disks: Sequence[float | None] = ()
    remote: float | None = None

    def of_tier(self, tier: int) -> float | None:
        """The disks are numbered from 1."""
        return self.disks[tier - 1] if 0 < tier <= len(self.disks) else None


class StoreRequest(NamedTuple):
    """Chunks that an engine could write. They follow `parent`."""

    tenant: str
    parent: Key | None
    keys: Sequence[Key]
    chunk_bytes: int


class Pin(NamedTuple):
    """Pinning under a name again replaces what it held."""

    name: str
    keys: Sequence[Key]
    num_parts: int
    ttl_s: float
    is_implied: bool = False
    waits: bool = True
    """For chunks that are being written. Such a pin can only lengthen its name's time, and if it is refused the name
    keeps what it held. A waiting workflow's hold does not wait, and begins by giving up what the name held."""
    with_checkpoint: bool = False
    """It ends with the latest checkpoint along the keys, since what follows that is of no use."""


_Reply = TypeVar("_Reply", LookupResult, SlotGrant, PeerPrefix)


def retry_while_pending(ask: Callable[[], _Reply]) -> _Reply:
    """An agent's last turn may still be being stored, or room being made. A short wait beats computing it again."""
    reply = ask()
    for pause_s in pauses(WAIT_FOR_WRITER_S):
        if not reply.more_coming:
            break
        time.sleep(pause_s)
        reply = ask()
    return reply


def pauses(total_s: float, first_s: float = 0.002, longest_s: float = 0.02) -> Iterator[float]:
    """Ever longer ones, until that much time has passed."""
    deadline_s = time.monotonic() + total_s
    pause_s = first_s
    while time.monotonic() < deadline_s:
        yield pause_s
        pause_s = min(1.5 * pause_s, longest_s)
