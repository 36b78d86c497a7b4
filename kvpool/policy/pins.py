"""Pins: prefixes kept in DRAM for a stated time, within a quota of their own."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.tiers.tier import Tier

MAX_TTL_S = 24 * 3600


class PinRefused(Exception):
    """The message gives the cause and the fix."""


class _PinCounts:
    """A chunk under several pins counts once."""

    def __init__(self) -> None:
        self._num_pins_on: Counter[Chunk] = Counter()
        self.tenant_bytes: Counter[str] = Counter()

    def more_for(self, last: Chunk) -> int:
        new = takewhile(lambda chunk: chunk not in self._num_pins_on, last.to_root())
        return sum(chunk.num_bytes for chunk in new)

    def count(self, last: Chunk, step: int) -> None:
        for chunk in last.to_root():
            before = self._num_pins_on[chunk]
            self._num_pins_on[chunk] += step
            if 0 in (before, before + step):
                self.tenant_bytes[chunk.tenant] += step * chunk.num_bytes
            if not before + step:
                del self._num_pins_on[chunk]


class Pins:
    """Unless its quota says otherwise, a tenant may pin a quarter of the tier. All together may pin half.

    An implied pin is one that nobody asked for in so many words. It gives way to any later pin.
    """

    def __init__(self, tier: Tier, quotas: Mapping[str, int]) -> None:
        self._tier = tier
        self._quotas = quotas
        self._pins: dict[bytes, tuple[Chunk, float]] = {}  # By name.
        self._implied: dict[str, dict[bytes, None]] = defaultdict(dict)  # By tenant, oldest first.
        self._expiries: list[tuple[float, bytes]] = []
        self._all = _PinCounts()
        self._firm = _PinCounts()
        self.names = self._pins.keys()
        self.tenant_bytes = self._all.tenant_bytes

    def __iter__(self) -> Iterator[Chunk]:
        """The last chunk of each."""
        return (chunk for chunk, _ in self._pins.values())

    @property
    def next_expiry_s(self) -> float:
        return self._expiries[0][0] if self._expiries else math.inf

    def pin(self, name: bytes, last: Chunk, ttl_s: float, now_s: float, *, is_implied: bool = False) -> None:
        """Pinning under a name again can only lengthen its time."""
        if not 0 < ttl_s <= MAX_TTL_S:
            raise PinRefused(f"A pin lasts for more than 0 and at most {MAX_TTL_S} s. Change its TTL.")
        self.expire(now_s)
        pinned, until_s = self._pins.get(name, (None, 0.0))
        self._check_quota(last, pinned if name not in self._implied[last.tenant] else None)
        self.release(name)
        self._make_room(last)
        self._tier.hold(last)
        self._all.count(last, +1)
        if is_implied:
            self._implied[last.tenant][name] = None
        else:
            self._firm.count(last, +1)
        self._pins[name] = last, max(until_s, now_s + ttl_s)
        if pinned is None:
            heapq.heappush(self._expiries, (now_s + ttl_s, name))

    def release(self, name: bytes) -> bool:
        """Returns whether there was such a pin."""
        if pin := self._pins.pop(name, None):
            last = pin[0]
            self._all.count(last, -1)
            if self._implied[last.tenant].pop(name, True):
                self._firm.count(last, -1)
            self._tier.release(last)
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

    def _quota(self, tenant: str) -> int:
        return self._quotas.get(tenant, self._tier.capacity_bytes // 4)

    def _check_quota(self, last: Chunk, replaced: Chunk | None) -> None:
        if replaced:
            self._firm.count(replaced, -1)
        more = self._firm.more_for(last)
        held = self._firm.tenant_bytes.copy()
        if replaced:
            self._firm.count(replaced, +1)
        if held[last.tenant] + more > (quota := self._quota(last.tenant)):
            raise PinRefused(
                f"The pin needs {more} bytes, and {quota - held[last.tenant]} of the tenant's {quota} are left. "
                f"Release a pin, or raise pool.quotas.{last.tenant}.pinned."
            )
        if held.total() + more > self._tier.capacity_bytes // 2:
            raise PinRefused("Pins would take more than half of DRAM. Wait for some to end, or raise pool.dram.")

    def _make_room(self, last: Chunk) -> None:
        held = self.tenant_bytes
        own = self._implied[last.tenant]
        while own and held[last.tenant] + self._all.more_for(last) > self._quota(last.tenant):
            self.release(next(iter(own)))
        while held.total() + self._all.more_for(last) > self._tier.capacity_bytes // 2:
            largest = max((tenant for tenant, names in self._implied.items() if names), key=held.__getitem__)
            self.release(next(iter(self._implied[largest])))
