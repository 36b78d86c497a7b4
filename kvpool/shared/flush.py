"""Writes to the shared tier all that DRAM holds, and whatever else waits to be written."""

import time

from memplane.kvpool.index.keys import Key
from memplane.kvpool.shared.circuit_breaker import CircuitBreaker
from memplane.kvpool.shared.contents import Contents
from memplane.kvpool.shared.writer import SegmentWriter
from memplane.kvpool.tiers.tier import Tier

STALL_S = 10.0
POLL_S = 0.01


def flush_shared(writer: SegmentWriter, contents: Contents, breaker: CircuitBreaker, dram: Tier) -> int:
    """It blocks, so call it without the shard's lock. Returns how many chunks are not written."""
    with breaker.locked() as moved_s:
        ready = {chunk for chunk in dram.chunks.values() if chunk not in dram.unready}
        tails = {chunk for chunk in ready if ready.isdisjoint(chunk.each_child()) and writer.is_for(chunk.tenant)}
        tails.update(tail.chunk for tail in writer.tails.values())
        for chunk in sorted(tails, key=lambda chunk: chunk.visit.used_s):  # The newest goes first.
            writer.hurry(chunk)
    waiting = [chunk.key for chunk in tails]
    uploads: set[str] | None = None
    while uploads is None or uploads:
        with breaker.locked() as now_s:
            writer.advance(now_s)
            while waiting and waiting[-1] not in writer.tails:
                waiting.pop()
                moved_s = now_s
            if not waiting:
                uploads = set(contents.uploading) if uploads is None else uploads & contents.uploading
            is_away = not writer.can_write and bool(breaker.fault or breaker.coordinator_fault)
            if is_away or now_s - max(moved_s, writer.moved_s) > STALL_S:
                break
        time.sleep(POLL_S)
    missing: set[Key] = set()
    for chunk in tails:
        with breaker.locked():
            missing.update(writer.missing(chunk))
    return len(missing)
