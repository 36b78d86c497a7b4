"""A bounded queue in which tenants take turns, by the work that they ask for."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)


class _Place(NamedTuple):
    cost: float
    request: Hashable | None


class FairQueue(Generic[Item]):
    def __init__(self, limit: int) -> None:
        """`limit` counts requests, each of which may have many items."""
        self._limit = limit
        self._lines: dict[str, dict[Item, _Place]] = {}
        self._requests: dict[str, dict[Hashable, set[Item]]] = defaultdict(dict)
        self._served: dict[str, float] = {}
        self._clock = 0.0  # Of the tenant served last. One that has been away starts here, with nothing saved up.

    def __bool__(self) -> bool:
        return bool(self._lines)

    def heads(self) -> list[Item]:
        """Each tenant's oldest."""
        return [next(iter(line)) for line in self._lines.values()]

    def push(self, tenant: str, item: Item, cost: float, request: Hashable | None) -> None:
        """An item of no request is neither counted nor shed."""
        if not self._lines:
            self._served.clear()  # What was served while nobody waited is owed to nobody.
        self._served[tenant] = max(self._served.get(tenant, 0.0), self._clock)
        self._lines.setdefault(tenant, {})[item] = _Place(cost, request)
        if request is not None:
            self._requests[tenant].setdefault(request, set()).add(item)

    def pop(self, may_go: Callable[[str], bool] = lambda tenant: True) -> Item | None:
        if (tenant := min(filter(may_go, self._lines), key=self._served.__getitem__, default=None)) is None:
            return None
        item, place = next(iter(self._lines[tenant].items()))
        self._clock = self._served[tenant]
        self._served[tenant] += place.cost
        self.remove(tenant, item)
        return item

    def shed(self) -> list[Item]:
        """Past the limit, take out the newest request of the tenant that has most."""
        if sum(len(self._requests[tenant]) for tenant in self._lines) <= self._limit:
            return []
        tenant = max(reversed(self._lines), key=lambda tenant: len(self._requests[tenant]))
        items = list(next(reversed(self._requests[tenant].values())))
        for item in items:
            self.remove(tenant, item)
        return items

    def remove(self, tenant: str, item: Item) -> None:
        if not (place := self._lines.get(tenant, {}).pop(item, None)):
            return
        if not self._lines[tenant]:
            del self._lines[tenant]
        if place.request is not None:
            self._requests[tenant][place.request].remove(item)
            if not self._requests[tenant][place.request]:
                del self._requests[tenant][place.request]
