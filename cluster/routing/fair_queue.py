"""A bounded queue in which tenants take turns, by the work that they ask for."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)


class _Place(NamedTuple):
    cost: float
    counts: bool


class FairQueue(Generic[Item]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lines: dict[str, dict[Item, _Place]] = {}
        self._num_counted: Counter[str] = Counter()
        self._served: dict[str, float] = {}
        self._clock = 0.0  # Of the tenant served last. One that has been away starts here, with nothing saved up.

    def push(self, tenant: str, item: Item, cost: float, *, counts: bool = True) -> None:
        """An item that does not count is never shed."""
        self._served[tenant] = max(self._served.get(tenant, 0.0), self._clock)
        self._lines.setdefault(tenant, {})[item] = _Place(cost, counts)
        self._num_counted[tenant] += counts

    def pop(self) -> Item | None:
        if not self._lines:
            return None
        tenant = min(self._lines, key=self._served.__getitem__)
        item, place = next(iter(self._lines[tenant].items()))
        self._clock = self._served[tenant]
        self._served[tenant] += place.cost
        self.remove(tenant, item)
        return item

    def shed(self) -> Item | None:
        """Past the limit, take out the newest item of the tenant that has most."""
        if self._num_counted.total() <= self._limit:
            return None
        tenant = max(reversed(self._lines), key=self._num_counted.__getitem__)
        item = next(item for item, place in reversed(self._lines[tenant].items()) if place.counts)
        self.remove(tenant, item)
        return item

    def remove(self, tenant: str, item: Item) -> None:
        if place := self._lines.get(tenant, {}).pop(item, None):
            self._num_counted[tenant] -= place.counts
            if not self._lines[tenant]:
                del self._lines[tenant]
