"""A shard's way to the store, and whether that is open. Call it under the shard's lock; no I/O happens there."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from memplane.kvpool.config import SharedConfig
from memplane.kvpool.shared.segment import Segment
from memplane.kvpool.shared.store import SegmentStore, StoreError, cause_of

logger = logging.getLogger(__name__)
STALL_S = 2.0
RETRY_S = 5.0
LATE_WRITE_S = 1.0  # A server that wakes may first carry out a write whose client has given up.
Locked = Callable[[], AbstractContextManager[float]]
"""Holds the shard's lock, and gives its time."""


class CircuitBreaker:
    """After a fault it is a probe that tries the store again, and never a request."""

    store: SegmentStore

    def __init__(self, config: SharedConfig, locked: Locked) -> None:
        self.locked = locked
        self.is_up = False
        self.fault: str | None = None
        self.coordinator_fault: str | None = None
        self.doubtful: list[Segment] = []
        """Writes that failed, and may have left something."""
        self.counts: Counter[str] = Counter()
        self._config = config
        self._identity = ""
        self._probe_at_s = 0.0
        self._is_probing = False
        self._prober = ThreadPoolExecutor(1, "memplane-probe")

    def expect(self, identity: str) -> None:
        if identity != self._identity:
            self._identity = identity
            self._probe_at_s = 0.0
            self.is_up = False

    def fail(self, cause: str, now_s: float, *, stops_reads: bool = True) -> None:
        if cause != self.fault:
            logger.warning("The shared tier at %s has a fault: %s.", self._config.url, cause)
        self.fault = cause
        self.is_up &= not stops_reads
        self._probe_at_s = now_s + RETRY_S

    def maintain(self, now_s: float) -> None:
        if self._identity and (self.doubtful or not self.is_up) and not self._is_probing and now_s >= self._probe_at_s:
            self._is_probing = True
            self._prober.submit(self._probe, self._identity, list(self.doubtful))

    def close(self) -> None:
        self._identity = ""
        self.is_up = False
        self._prober.shutdown(wait=False)

    def _probe(self, identity: str, doubtful: list[Segment]) -> None:
        cause = None
        try:
            if not hasattr(self, "store"):
                self.store = SegmentStore(self._config)
            began_s = time.monotonic()
            self.store.check(identity)
            if time.monotonic() - began_s > STALL_S:
                raise StoreError("it is too slow")
            time.sleep(LATE_WRITE_S if doubtful else 0)
            for segment in doubtful:
                self.store.delete(segment.name)
        except Exception as error:  # noqa: BLE001 - Any failure is counted, and costs a miss.
            cause = cause_of(error)
        with self.locked() as now_s:
            self._is_probing = False
            if cause:
                self.fail(cause, now_s)
            elif identity == self._identity:
                self.is_up = True
                self.fault = None
                del self.doubtful[: len(doubtful)]
