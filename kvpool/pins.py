"""Pins: prefixes kept in DRAM for a stated time, within a quota of their own."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping

from memplane.kvpool.tier import Tier
from memplane.kvpool.tree import Chunk

MAX_TTL_S = 24 * 3600


class PinRefused(Exception):
    """The message gives the cause and the fix."""


class Pins:
    """Unless its quota says otherwise, a tenant may pin a quarter of the tier. All together may pin half."""

    def __init__(self, tier: Tier, quotas: Mapping[str, int]) -> None:
        self._tier, self._quotas = tier, quotas
        self._pins: dict[bytes, tuple[Chunk, float]] = {}  # By name.
        self._expiries: list[tuple[float, bytes]] = []
        self._num_pins_on: Counter[Chunk] = Counter()  # A chunk under several pins counts once against the quota.
        self.tenant_bytes: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Chunk]:
        """The last chunk of each."""
        return (chunk for chunk, _ in self._pins.values())

    def pin(self, name: bytes, last: Chunk, ttl_s: float, now_s: float) -> None:
        """Pinning under a name again can only lengthen its time."""
        if not 0 < ttl_s <= MAX_TTL_S:
            raise PinRefused(f"A pin lasts for more than 0 and at most {MAX_TTL_S} s. Change its TTL.")
        self.expire(now_s)
        pinned, until_s = self._pins.get(name, (None, 0.0))
        if pinned is not last:
            self._check_quota(last)
            self.release(name)
            self._count(last, +1)
            self._tier.hold(last)
        self._pins[name] = last, max(until_s, now_s + ttl_s)
        if pinned is None:
            heapq.heappush(self._expiries, (now_s + ttl_s, name))

    def release(self, name: bytes) -> bool:
        """Returns whether there was such a pin."""
        if pin := self._pins.pop(name, None):
            self._count(pin[0], -1)
            self._tier.let_go(pin[0])
        return pin is not None

    def release_removed(self) -> None:
        for name in [name for name, (last, _) in self._pins.items() if not self._tier.has(last)]:
            self.release(name)

    def expire(self, now_s: float) -> None:
        while self._expiries and self._expiries[0][0] <= now_s:
            _, name = heapq.heappop(self._expiries)
            if name in self._pins and (until_s := self._pins[name][1]) > now_s:
                heapq.heappush(self._expiries, (until_s, name))
            else:
                self.release(name)

    def _check_quota(self, last: Chunk) -> None:
        more = sum(chunk.num_bytes for chunk in last.to_root() if chunk not in self._num_pins_on)
        quota, own = self._quotas.get(last.tenant, self._tier.capacity_bytes // 4), self.tenant_bytes[last.tenant]
        if own + more > quota:
            raise PinRefused(
                f"The pin needs {more} bytes, and {quota - own} of the tenant's {quota} are left. "
                f"Release a pin, or raise pool.quotas.{last.tenant}.pinned."
            )
        if self.tenant_bytes.total() + more > self._tier.capacity_bytes // 2:
            raise PinRefused("Pins would take more than half of DRAM. Wait for some to end, or raise pool.dram.")

    def _count(self, last: Chunk, step: int) -> None:
        for chunk in last.to_root():
            before = self._num_pins_on[chunk]
            self._num_pins_on[chunk] += step
            if 0 in (before, before + step):
                self.tenant_bytes[chunk.tenant] += step * chunk.num_bytes
            if not before + step:
                del self._num_pins_on[chunk]
