"""The records of requests that one ingress holds: its own, and copies of other ingresses'. Nothing here does I/O."""

import heapq
import hmac
import json
import time
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from memplane.cluster.serving.request_record import RequestOrder
from memplane.memory.access import Viewer

REQUESTS_PER_TENANT = 1000
NUM_COPIES = 2
COPIES_PER_TENANT = NUM_COPIES * REQUESTS_PER_TENANT
TRIM_EVERY = 250
MAX_ERASURES = 4096
Position = tuple[float, str]
"""A record's place in a list: when its request began or how long it took, and its id."""


class Entry(NamedTuple):
    tenant: str
    id: str
    subject: str | None
    began_s: float
    ended_s: float
    origin: str
    """The ingress that served it."""
    record: bytes
    """As JSON, which only the ingress that is asked for it has to read. Lists filter by the fields below."""
    status: str
    model: str
    session: str | None
    miss: str | None


class RequestQuery(NamedTuple):
    """Which records a list holds, and in which order. A filter that is None admits all."""

    status: str | None = None
    model: str | None = None
    session: str | None = None
    miss: str | None = None
    order: RequestOrder = "newest"

    def admits(self, entry: Entry) -> bool:
        return (
            self.status in (None, entry.status)
            and self.model in (None, entry.model)
            and self.session in (None, entry.session)
            and self.miss in (None, entry.miss)
        )

    def position(self, entry: Entry) -> Position:
        """The greatest comes first."""
        return entry.began_s if self.order == "newest" else entry.ended_s - entry.began_s, entry.id

    def first(self, entries: Iterable[Entry], limit: int) -> list[Entry]:
        return heapq.nlargest(limit, entries, key=self.position)


class Erased(NamedTuple):
    """It is remembered, for the copies that are on their way and the ingresses that have not heard."""

    tenant: str
    digest: bytes
    """Of the subject, under the cluster's secret."""
    time_s: float


class RecentRequests:
    def __init__(self, secret: bytes) -> None:
        self.started_s = time.time()
        """Since when some ingress has run without a break. It takes the earliest that another ingress tells it."""
        self._secret = secret
        self._own: dict[str, OrderedDict[str, Entry]] = defaultdict(OrderedDict)
        self._copies: dict[str, dict[str, Entry]] = defaultdict(dict)
        self._erased_s: dict[tuple[str, bytes], float] = {}

    def add_own(self, entry: Entry) -> bool:
        """Returns whether it is kept: not if its subject has been erased since it began."""
        if self.is_erased(entry):
            return False
        own = self._own[entry.tenant]
        own[entry.id] = entry
        own.move_to_end(entry.id)
        if len(own) > REQUESTS_PER_TENANT:
            own.popitem(last=False)
        return True

    def add_copy(self, entry: Entry) -> None:
        copies = self._copies[entry.tenant]
        known = copies.get(entry.id)
        if self.is_erased(entry) or (known and known.ended_s >= entry.ended_s):
            return
        copies[entry.id] = entry
        if len(copies) > COPIES_PER_TENANT + TRIM_EVERY:
            latest = sorted(copies.values(), key=attrgetter("ended_s"))[-COPIES_PER_TENANT:]
            self._copies[entry.tenant] = {each.id: each for each in latest}

    def own(self) -> list[Entry]:
        return [entry for entries in self._own.values() for entry in entries.values()]

    def orphans(self, running: Container[str]) -> list[Entry]:
        """The copies whose own ingress has gone."""
        return [entry for entries in self._copies.values() for entry in entries.values() if entry.origin not in running]

    def find(self, viewer: Viewer, request_id: str) -> list[Entry]:
        found = (held.get(viewer.tenant, {}).get(request_id) for held in (self._own, self._copies))
        return [entry for entry in found if entry and viewer.may_see(entry.subject)]

    def page(self, viewer: Viewer, before: Position | None, limit: int, query: RequestQuery) -> list[Entry]:
        listed = latest_of_each(entry for entry in self._of(viewer.tenant) if viewer.lists(entry.subject))
        rest = (entry for entry in listed if before is None or query.position(entry) < before)
        return query.first(filter(query.admits, rest), limit)

    def erasure(self, tenant: str, subject: str, now_s: float) -> Erased:
        return Erased(tenant, self._digest(tenant, subject), now_s)

    def erasures(self) -> list[Erased]:
        return [Erased(*key, time_s) for key, time_s in self._erased_s.items()]

    def erase(self, erasures: Iterable[Erased]) -> list[Erased]:
        """Returns those that are new here. All that is held of their subjects goes, whatever the nodes' clocks say."""
        new = []
        digests: dict[str, set[bytes]] = defaultdict(set)
        for erased in erasures:
            if erased.time_s > self._erased_s.get((erased.tenant, erased.digest), 0):
                self._erased_s[erased.tenant, erased.digest] = erased.time_s
                digests[erased.tenant].add(erased.digest)
                new.append(erased)
        for tenant in digests:
            self._drop_subjects(tenant, digests[tenant])
        if len(self._erased_s) > MAX_ERASURES:
            self._erased_s = dict(heapq.nlargest(MAX_ERASURES, self._erased_s.items(), key=lambda each: each[1]))
        return [each for each in new if (each.tenant, each.digest) in self._erased_s]  # Or it would circle for ever.

    def is_erased(self, entry: Entry) -> bool:
        if not entry.subject or not self._erased_s:
            return False
        return entry.began_s <= self._erased_s.get((entry.tenant, self._digest(entry.tenant, entry.subject)), 0)

    def _drop_subjects(self, tenant: str, digests: Container[bytes]) -> None:
        subjects = {entry.subject for entry in self._of(tenant) if entry.subject}
        gone = {subject for subject in subjects if self._digest(tenant, subject) in digests}
        for held in (self._own, self._copies):
            for entry in [entry for entry in held.get(tenant, {}).values() if entry.subject in gone]:
                del held[tenant][entry.id]

    def _of(self, tenant: str) -> Iterator[Entry]:
        for held in (self._own, self._copies):
            yield from held.get(tenant, {}).values()

    def _digest(self, tenant: str, subject: str) -> bytes:
        return hmac.digest(self._secret, json.dumps(["erased", tenant, subject]).encode(), "sha256")[:16]


def latest_of_each(entries: Iterable[Entry]) -> Iterable[Entry]:
    """One for each id. Several ingresses hold a record, and a client may use an id twice."""
    return {entry.id: entry for entry in sorted(entries, key=attrgetter("began_s"))}.values()
