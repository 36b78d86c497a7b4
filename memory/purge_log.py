"""Where each version's KV begins, and the numbered log of purges that every shard and engine follows."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sql

from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.purge import Purge
from memplane.memory import rows
from memplane.memory.capsule import Ref
from memplane.memory.chores import PURGE_COUNTER
from memplane.storage.capsule_tables import marks, places, pool_disks, purges
from memplane.storage.database import Row, batches, count_up, lock_tenant, read_counter, upsert

ENTRIES_PER_PAGE = 500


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
    marked, branches = {row.id for row in found}, branches or Branches()
    entry = {
        "number": (number := count_up(db, PURGE_COUNTER)),
        "chunk_keys": b"".join(row.chunk_keys for row in found),
        "tags": [*(tag for ref, tag in tags.items() if ref.id in marked), *branches.tags],
        "branches": [keys.hex() for keys in branches.keys],
        "scrubs": scrub_since_s is not None,
        "since": min([scrub_since_s or time.time(), *(row.recorded_at for row in found)]),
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
        """Each with its tags."""
        query = purges.select().where(purges.c.number > after).order_by(purges.c.number).limit(ENTRIES_PER_PAGE)
        with self._engine.connect() as db:
            return [(_purge_of(row), row.tags) for row in db.execute(query)]

    def note_disks(self, node: str, ids: Collection[str], settled: int) -> None:
        with self._engine.begin() as db:
            for disk in ids:  # A shard that restarts counts from 0 again.
                best = max(settled, db.scalar(sql.select(pool_disks.c.settled).filter_by(id=disk)) or 0)
                upsert(db, pool_disks, {"id": disk, "node": node, "settled": best, "left_at": None})

    def nodes_with_disks(self) -> set[str]:
        """Those not yet known to have left."""
        with self._engine.connect() as db:
            return set(db.scalars(sql.select(pool_disks.c.node).filter_by(left_at=None)))

    def note_departures(self, nodes: Collection[str]) -> None:
        with self._engine.begin() as db:
            db.execute(pool_disks.update().where(pool_disks.c.node.in_(nodes)).values(left_at=time.time()))

    def write_off(self, node: str) -> bool:
        """Forget the disks of a node that has left. Returns whether there were any."""
        with self._engine.begin() as db:
            return db.execute(pool_disks.delete().filter_by(node=node).where(pool_disks.c.left_at > 0)).rowcount > 0

    def nodes_behind(self, number: int) -> set[str]:
        """Those whose disks have not taken this purge, and were in use after its KV was first made."""
        since = sql.select(purges.c.since).filter_by(number=number).scalar_subquery()
        was_there = pool_disks.c.left_at.is_(None) | (pool_disks.c.left_at >= since)
        with self._engine.connect() as db:
            return set(db.scalars(sql.select(pool_disks.c.node).where(pool_disks.c.settled < number, was_there)))


def _purge_of(row: Row) -> Purge:
    return Purge(row.number, _split(row.chunk_keys), row.scrubs, [_split(bytes.fromhex(each)) for each in row.branches])


def _split(packed: bytes) -> list[Key]:
    return [packed[start : start + KEY_BYTES] for start in range(0, len(packed), KEY_BYTES)]
