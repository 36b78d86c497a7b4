"""Where each version's KV begins, and the numbered log of purges that every shard and engine follows.

An entry is kept for an hour, and for as long as a disk is awaited for it. A disk that has missed a dropped entry is
emptied when it returns.
"""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sql

from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.messages import SHARED
from memplane.kvpool.purge import Purge
from memplane.memory import rows
from memplane.memory.capsule import Ref
from memplane.memory.chores import PURGE_COUNTER
from memplane.storage.capsule_tables import counters, marks, places, pool_disks, purges
from memplane.storage.database import Row, batches, count_up, lock_tenant, read_counter, upsert

ENTRIES_PER_PAGE = 500
KEPT_S = 3600.0
_DROPPED_COUNTER = "purges_dropped"
_IDENTITY_COUNTER = "purges_identity"


class Place(NamedTuple):
    """A prompt as far as the end of a capsule, which takes its chunks from `first_chunk` on."""

    root: str
    keys: Sequence[Key]
    first_chunk: int


class Mark(NamedTuple):
    ref: Ref
    tag: str
    keys: Sequence[Key]
    """Of the parts of the first chunk that overlaps it."""
    place: Place


def record(engine: sql.Engine, tenant: str, found: Collection[Mark]) -> bool:
    """Call before the prompt is sent. False if a version is no longer valid, since its purge has been logged."""
    with engine.begin() as db:
        lock_tenant(db, tenant)
        current = rows.find(db, tenant, {mark.ref.id for mark in found}).values()
        if not {mark.tag for mark in found} <= {row.tag for row in current if row.status == "valid"}:
            return False
        for ref, _, keys, place in found:
            version = {"tenant": tenant, **dict(ref)}
            upsert(db, marks, version | {"chunk_keys": b"".join(keys), "recorded_at": time.time()}, replace=False)
            if place.root and len(place.keys) > place.first_chunk:
                where = {"root": place.root, "chunk_keys": b"".join(place.keys), "first_chunk": place.first_chunk}
                upsert(db, places, version | where)
    return True


def find_places(db: sql.Connection, tenant: str, ids: Collection[str], roots: Collection[str]) -> dict[str, Place]:
    found = db.execute(places.select().where(places.c.tenant == tenant, places.c.id.in_(ids)))
    return {row.id: Place(row.root, _split(row.chunk_keys), row.first_chunk) for row in found if row.root in roots}


class Branches(NamedTuple):
    """The KV of sessions, and their tags."""

    keys: Sequence[bytes] = ()
    tags: Sequence[str] = ()


def append(
    db: sql.Connection,
    tenant: str,
    tags: Mapping[Ref, str],
    scrub_since_s: float | None = None,
    branches: Branches | None = None,
) -> int | None:
    """Log a purge of these versions, if there is anything to do."""
    found: list[Row] = []
    for ids in batches({ref.id for ref in tags}):  # Only a capsule's current version has marks.
        found += db.execute(marks.delete().where(marks.c.tenant == tenant, marks.c.id.in_(ids)).returning(marks)).all()
        db.execute(places.delete().where(places.c.tenant == tenant, places.c.id.in_(ids)))
    if not found and scrub_since_s is None:
        return None
    marked = {row.id for row in found}
    branches = branches or Branches()
    number = count_up(db, PURGE_COUNTER)
    entry = {
        "number": number,
        "chunk_keys": b"".join(row.chunk_keys for row in found),
        "tags": [*(tag for ref, tag in tags.items() if ref.id in marked), *branches.tags],
        "branches": [keys.hex() for keys in branches.keys],
        "scrubs": scrub_since_s is not None,
        "since": min([scrub_since_s or time.time(), *(row.recorded_at for row in found)]),
        "logged_at": time.time(),
    }
    db.execute(purges.insert(), entry)
    return number


class PurgeLog:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def latest(self) -> int:
        with self._engine.connect() as db:
            return read_counter(db, PURGE_COUNTER)

    def page(self, after: int) -> list[tuple[Purge, list[str]]]:
        """Each with its tags. One entry stands for those that have been dropped."""
        query = purges.select().where(purges.c.number > after).order_by(purges.c.number).limit(ENTRIES_PER_PAGE)
        with self._engine.connect() as db:
            found = db.execute(query).all()
            dropped = read_counter(db, _DROPPED_COUNTER)
            page = [(_purge_of(row), row.tags) for row in found if row.number > dropped]
            if after >= dropped:
                return page
            clean = list(db.scalars(sql.select(pool_disks.c.id).where(pool_disks.c.settled >= dropped)))
        return [(Purge(dropped, [], scrubs=False, clean_disks=clean), []), *page]

    def after(self, number: int) -> list[Purge]:
        """All the pages from there on."""
        found: list[Purge] = []
        while page := self.page(found[-1].number if found else number):
            found += [purge for purge, _ in page]
        return found

    def identity(self) -> str:
        """Tells this log from another database's, whose numbers mean nothing here."""
        with self._engine.begin() as db:
            upsert(db, counters, {"name": _IDENTITY_COUNTER, "value": secrets.randbits(63)}, replace=False)
            return f"{read_counter(db, _IDENTITY_COUNTER):x}"

    def note_store(self, identity: str, settled: int) -> int:
        """The shared tier counts as the disk of a node of its own. Returns the last purge that it has taken."""
        self.note_disks(SHARED, [identity], settled)
        with self._engine.connect() as db:
            return db.execute(sql.select(pool_disks.c.settled).filter_by(id=identity)).scalar_one()

    def trim(self, through: int) -> int:
        """Drop the old entries up to that number, as far as no disk is awaited for one. Returns the last dropped."""
        is_awaited = sql.exists().where(_is_behind(purges.c.number, purges.c.since))
        is_needed = (purges.c.number > through) | (purges.c.logged_at > time.time() - KEPT_S) | is_awaited
        with self._engine.begin() as db:
            first = db.scalar(sql.select(purges.c.number).where(is_needed).order_by(purges.c.number).limit(1))
            last = through if first is None else first - 1
            dropped = read_counter(db, _DROPPED_COUNTER)
            if last > dropped:
                db.execute(purges.delete().where(purges.c.number <= last))
                upsert(db, counters, {"name": _DROPPED_COUNTER, "value": last})
        return max(last, dropped)

    def note_disks(self, node: str, ids: Collection[str], settled: int) -> None:
        with self._engine.begin() as db:
            replaced = pool_disks.update().filter_by(node=node, left_at=None).where(pool_disks.c.id.not_in(ids))
            db.execute(replaced.values(left_at=time.time()))
            for disk in ids:  # A shard that restarts counts from 0 again.
                best = max(settled, db.scalar(sql.select(pool_disks.c.settled).filter_by(id=disk)) or 0)
                upsert(db, pool_disks, {"id": disk, "node": node, "settled": best, "left_at": None})

    def nodes_with_disks(self) -> set[str]:
        """Those not yet known to have left."""
        with self._engine.connect() as db:
            return set(db.scalars(sql.select(pool_disks.c.node).filter_by(left_at=None)))

    def note_departures(self, nodes: Collection[str], *, are_disks_lost: bool = False) -> None:
        with self._engine.begin() as db:
            db.execute(pool_disks.update().where(pool_disks.c.node.in_(nodes)).values(left_at=time.time()))
            if are_disks_lost:
                db.execute(pool_disks.delete().where(pool_disks.c.left_at > 0, pool_disks.c.node != SHARED))

    def write_off(self, node: str) -> bool:
        """Forget the disks of a node that has left. Returns whether there were any."""
        with self._engine.begin() as db:
            return db.execute(pool_disks.delete().filter_by(node=node).where(pool_disks.c.left_at > 0)).rowcount > 0

    def nodes_behind(self, number: int) -> set[str]:
        """Those whose disks have not taken this purge, and were in use after its KV was first made."""
        since = sql.select(purges.c.since).filter_by(number=number).scalar_subquery()
        with self._engine.connect() as db:
            return set(db.scalars(sql.select(pool_disks.c.node).where(_is_behind(number, since))))


def _is_behind(number: int | sql.ColumnElement[int], since: sql.ColumnElement[float]) -> sql.ColumnElement[bool]:
    return (pool_disks.c.settled < number) & (pool_disks.c.left_at.is_(None) | (pool_disks.c.left_at >= since))


def _purge_of(row: Row) -> Purge:
    return Purge(row.number, _split(row.chunk_keys), row.scrubs, [_split(bytes.fromhex(each)) for each in row.branches])


def _split(packed: bytes) -> list[Key]:
    return [packed[start : start + KEY_BYTES] for start in range(0, len(packed), KEY_BYTES)]
