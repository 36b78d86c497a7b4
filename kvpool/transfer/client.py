"""Reads chunks from other shards into this one's DRAM, where they stay, or pass through a bounce buffer.

A read goes in batches. While one moves, the holder is asked for the next and the last is checked, and the engine copies
out each chunk as soon as it has passed.

The holder first brings from its disks what is not in its DRAM. If the chunks end a conversation, it then evicts its own
copy first, unless that is used again. A stalled read may still land, so its slots are kept from reuse until it ends.
"""

import logging
import math
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from memplane.kvpool.index.keys import Key, checksum
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.messages import CheckpointEnds, PeerPrefix, RemotePrefix
from memplane.kvpool.rate import Rate
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.transfer import transport
from memplane.kvpool.transfer.agent import AgentInfo, TransferAgent, TransferError
from memplane.kvpool.transfer.server import RemoteLease

logger = logging.getLogger(__name__)
ASK_DEADLINE_S = 1.5
STALL_S = 2.5  # For any one batch.
SHUN_S = 5.0
FORGET_PEER_S = 24 * 3600
NUM_FETCHERS = 8
BATCH_BYTES = 4 << 20, 64 << 20  # The least, and the most.
GROWTH_S = 0.5  # Batches double for this long, so that on a slow link they stay within STALL_S.
_POLL_S = 0.0002, 0.004


class PeerCalls(Protocol):
    def call(self, node: str, method: str, *arguments: Any) -> Future[Any]:
        """A method of that node's ShardServer. It returns at once; the future may end late."""


class _Batch(NamedTuple):
    handle: int
    chunks: Sequence[Chunk]
    lease: RemoteLease


@dataclass
class _Peer:
    rate: Rate = field(default_factory=Rate)
    agent_info: AgentInfo | None = None
    transport: str | None = None
    asked_s: float = 0.0
    shunned_until_s: float = -math.inf


class _Failure(Exception):
    pass


class TransferClient:
    def __init__(
        self,
        dram: Dram,
        transfer_agent: TransferAgent,
        peers: PeerCalls,
        locked: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._dram = dram
        self._transfer_agent = transfer_agent
        self._peers = peers
        self._locked = locked
        self._fetchers = ThreadPoolExecutor(NUM_FETCHERS, "memplane-fetch")
        self._known: dict[str, _Peer] = {}
        self._late: list[_Batch] = []  # Given up on. Their slots stay out of use until no more bytes can land.
        self._counts: Counter[str] = Counter()
        self.rate = Rate()

    def find(self, keys: Sequence[Key], nodes: Sequence[str]) -> RemotePrefix | None:
        """The one of `nodes` that holds most of `keys`. It blocks."""
        found = []
        now_s = time.monotonic()
        replies: dict[str, PeerPrefix] = self._ask(nodes, "holding", keys)
        for node, held in replies.items():
            chunk_s = max(held.disk_chunk_s, self._known[node].rate.seconds_for(held.chunk_bytes, now_s))
            found.append(RemotePrefix(node, held.num_chunks, held.tenant, held.chunk_bytes, chunk_s))
        return max(found, key=lambda remote: (remote.num_chunks, -remote.chunk_s), default=None)

    def find_checkpoints(self, keys: Sequence[Key], nodes: Sequence[str]) -> list[CheckpointEnds]:
        """It blocks."""
        return list(self._ask(nodes, "checkpoints", keys).values())

    def fetch(self, node: str, prefix: Sequence[Key], chunks: Sequence[Chunk]) -> None:
        """Fill `chunks`, whose writes have begun, and end each write. They end `prefix`, unless that is empty."""
        self._fetchers.submit(self._fetch, node, prefix, deque(chunks))

    def maintain(self) -> None:
        for node, peer in list(self._known.items()):
            if 0 < peer.asked_s < time.monotonic() - FORGET_PEER_S and not self._late:
                del self._known[node]
                if peer.agent_info:
                    self._transfer_agent.forget(peer.agent_info)
        for batch in list(self._late):
            try:
                if not self._transfer_agent.has_ended(batch.handle):
                    continue
            except TransferError:
                pass
            self._late.remove(batch)
            self._end(batch.chunks, is_sound=False)

    def describe(self) -> dict[str, object]:
        used = sorted({peer.transport for peer in list(self._known.values()) if peer.transport})
        untried = "untried" if transport.has_opened_rdma() else "tcp"
        counts = {name: self._counts[name] for name in ("bytes_read", "failed_reads")}
        late_bytes = sum(chunk.num_bytes for batch in self._late for chunk in batch.chunks)
        return {"transport": "+".join(used) or untried, "remote": counts | {"quarantined_bytes": late_bytes}}

    def close(self) -> None:
        self._fetchers.shutdown()
        self._transfer_agent.close()

    def _ask(self, nodes: Sequence[str], method: str, keys: Sequence[Key]) -> dict[str, Any]:
        """The replies of those that answer in time."""
        now_s = time.monotonic()
        peers = {node: self._known.setdefault(node, _Peer()) for node in nodes}
        for peer in peers.values():
            peer.asked_s = now_s
        asked = {node: self._peers.call(node, method, keys) for node in nodes if peers[node].shunned_until_s < now_s}
        wait(asked.values(), ASK_DEADLINE_S)
        replies = {node: reply.result() for node, reply in asked.items() if _has_answered(reply)}
        for node in asked.keys() - replies.keys():
            self._shun(node, "it does not answer")
        return replies

    def _fetch(self, node: str, prefix: Sequence[Key], waiting: deque[Chunk]) -> None:
        serial = secrets.randbits(62)
        moving = deque[_Batch]()
        try:
            if self._known.setdefault(node, _Peer()).shunned_until_s < time.monotonic():
                self._read(node, serial, prefix, waiting, moving)
        except (_Failure, TransferError) as error:
            self._shun(node, str(error))
        except Exception:
            logger.exception("A read from another node failed.")
        with self._locked():
            self._late += moving
            for chunk in (chunk for batch in moving for chunk in batch.chunks if self._dram.has(chunk)):
                self._dram.remove(chunk)
            self._end(waiting, is_sound=False)
            last_copied = prefix[-1] if prefix and prefix[-1] in self._dram.chunks else None
        self._peers.call(node, "end_remote_lease", serial, last_copied)

    def _read(
        self, node: str, serial: int, prefix: Sequence[Key], waiting: deque[Chunk], moving: deque[_Batch]
    ) -> None:
        peer = self._known[node]
        size = waiting[0].num_bytes
        started_s = time.monotonic()
        tcp_bytes = 0 if peer.transport else transport.tcp_bytes_received()
        least, most = (-(-num_bytes // size) for num_bytes in BATCH_BYTES)
        keys = [chunk.key for chunk in waiting]
        count = least
        num_asked = 0
        timed_s = started_s
        pending: Future[RemoteLease] | None = self._peers.call(node, "lease_to_peer", serial, keys[:count], prefix)
        while pending or moving:
            if pending and len(moving) < 2:
                wait([pending], STALL_S)
                if not _has_answered(pending):
                    raise _Failure("it does not answer")
                lease = pending.result()
                pending = None
                num_asked = num_asked + count
                if len(lease.addresses) == count and num_asked < len(keys):
                    count = min(2 * count, most) if time.monotonic() - started_s < GROWTH_S else count
                    count = min(
                        count, max((len(keys) - num_asked) * 2 // 3, least)
                    )  # A small last one is soon checked.
                    pending = self._peers.call(node, "lease_to_peer", serial, keys[num_asked : num_asked + count])
                if peer.agent_info and peer.agent_info.name != lease.agent_info.name:
                    self._transfer_agent.forget(peer.agent_info)
                peer.agent_info = lease.agent_info
                if chunks := [waiting[index] for index in range(len(lease.addresses))]:
                    handle = self._transfer_agent.begin_read(
                        lease.agent_info, lease.addresses, list(map(self._dram.view, chunks))
                    )
                    moving.append(_Batch(handle, [waiting.popleft() for _ in chunks], lease))
            else:
                num_bytes = self._land(moving)
                now_s = time.monotonic()
                for rate in (peer.rate, self.rate):
                    rate.add(num_bytes, now_s - timed_s, now_s)
                timed_s = now_s
                peer.transport = peer.transport or transport.name_transport(
                    num_bytes, transport.tcp_bytes_received() - tcp_bytes
                )

    def _land(self, moving: deque[_Batch]) -> int:
        """Wait for the oldest batch, and publish its chunks. Returns their bytes."""
        deadline_s = time.monotonic() + STALL_S
        pause_s, longest_pause_s = _POLL_S
        try:
            while not self._transfer_agent.has_ended(moving[0].handle):
                if time.monotonic() > deadline_s:
                    raise _Failure("a read has stalled")
                pause_s = min(1.5 * pause_s, longest_pause_s)
                time.sleep(pause_s)
        except TransferError:
            self._end(moving.popleft().chunks, is_sound=False)
            raise
        _, chunks, lease = moving.popleft()
        for index, (chunk, expected) in enumerate(zip(chunks, lease.checksums, strict=True)):
            if checksum(chunk.key, self._dram.view(chunk)) != expected:
                self._end(chunks[index:], is_sound=False)
                raise _Failure("a chunk failed its checksum")
            self._end([chunk], is_sound=True)
        return sum(chunk.num_bytes for chunk in chunks)

    def _end(self, chunks: Sequence[Chunk], *, is_sound: bool) -> None:
        with self._locked():
            for chunk in chunks:
                self._counts["bytes_read"] += is_sound * chunk.num_bytes
                self._dram.end_write(chunk, is_sound=is_sound)

    def _shun(self, node: str, reason: str) -> None:
        logger.warning("Node %s is left out for %.0f s, because %s.", node[:8], SHUN_S, reason)
        self._known[node].shunned_until_s = time.monotonic() + SHUN_S
        self._counts["failed_reads"] += 1


def _has_answered(reply: Future[Any]) -> bool:
    return reply.done() and not reply.cancelled() and reply.exception() is None
