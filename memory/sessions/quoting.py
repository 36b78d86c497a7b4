"""Which sessions a change of memory reaches, and how they are erased within its transaction."""

from collections.abc import Collection, Iterable

import sqlalchemy as sql

from memplane.memory.capsule import Ref
from memplane.memory.purge_log import Branches
from memplane.storage import session_tables
from memplane.storage.database import Row, batches
from memplane.storage.session_tables import reads, sessions

_HEADS = sql.select(*sessions.c["id", "tag", "family", "ancestors", "created_at"])
_OWN_ROWS = (
    session_tables.messages,
    session_tables.directives,
    session_tables.responses,
    session_tables.output_items,
    session_tables.branches,
    reads,
)


def readers_of(db: sql.Connection, tenant: str, refs: Collection[Ref]) -> set[str]:
    theirs = reads.select().filter_by(tenant=tenant)
    wanted = {(ref.id, ref.version) for ref in refs}
    found = (db.execute(theirs.where(reads.c.id.in_(ids))) for ids in batches({ref.id for ref in refs}))
    return {read.session_id for some in found for read in some if (read.id, read.version) in wanted}


def find(db: sql.Connection, tenant: str, ids: Iterable[str]) -> dict[str, Row]:
    theirs = _HEADS.filter_by(tenant=tenant)
    return {row.id: row for some in batches(ids) for row in db.execute(theirs.where(sessions.c.id.in_(some)))}


def of_subject(db: sql.Connection, tenant: str, subject: str) -> dict[str, Row]:
    return {row.id: row for row in db.execute(_HEADS.filter_by(subject=subject, tenant=tenant))}


def forks_of(db: sql.Connection, named: dict[str, Row]) -> dict[str, Row]:
    families = batches({row.family for row in named.values()})
    kin = (row for some in families for row in db.execute(_HEADS.where(sessions.c.family.in_(some))))
    return {row.id: row for row in kin if not named.keys().isdisjoint(row.ancestors)}


def own_capsules(db: sql.Connection, tenant: str, ids: Collection[str]) -> set[str]:
    """The transcripts of these sessions that no other has."""
    owned = sql.select(*reads.c["id", "session_id"]).filter_by(tenant=tenant, is_own=True)
    own = {row.id for some in batches(ids) for row in db.execute(owned.where(reads.c.session_id.in_(some)))}
    owners = (row for some in batches(own) for row in db.execute(owned.where(reads.c.id.in_(some))))
    return own - {row.id for row in owners if row.session_id not in ids}


def take_branches(db: sql.Connection, found: dict[str, Row]) -> Branches:
    """Where the KV of these sessions is, for a purge."""
    table = session_tables.branches
    keys = list[bytes]()
    for some in batches(found):
        keys += db.scalars(table.delete().where(table.c.session_id.in_(some)).returning(table.c.chunk_keys))
    return Branches(keys, [row.tag for row in found.values()])


def delete(db: sql.Connection, ids: Collection[str]) -> None:
    for some in batches(ids):
        for table in _OWN_ROWS:
            db.execute(table.delete().where(table.c.session_id.in_(some)))
        db.execute(sessions.delete().where(sessions.c.id.in_(some)))
