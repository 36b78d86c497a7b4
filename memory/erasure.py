"""Erases capsules and sessions with all that was derived from them, down to the database's free pages."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sql

from memplane.memory import purge_log, rows
from memplane.memory.capsule import Author, ErasureRequest, Ref
from memplane.memory.revision import Revision
from memplane.memory.sessions import quoting
from memplane.memory.sessions.store import no_such_session
from memplane.memory.store import Store, need_curator
from memplane.storage.capsule_tables import capsules, erasures, history, links
from memplane.storage.database import Row, batches, count_up
from memplane.storage.records import digest_of, key_reused, new_id
from memplane.wire.errors import ApiError

_RETAINED = ["audit_digests", "ids_and_counts", "backups", "tool_servers_and_endpoints", "process_memory"]


def erase(store: Store, author: Author, request: ErasureRequest, key: str | None = None) -> Row:
    """Returns its row of `erasures`."""
    tenant, digest = author.tenant, key and digest_of([key, request.model_dump()])
    with store.revise(tenant) as revision:
        db = revision.db
        if key is not None and (
            earlier := db.execute(erasures.select().filter_by(idempotency_key=key, tenant=tenant)).first()
        ):
            if earlier.request_digest != digest:
                raise key_reused()
            return earlier
        origin = {"idempotency_key": key, "request_digest": digest}
        return _erase(store, revision, *_named(db, author, request), request.subject, origin)


def erase_session(store: Store, tenant: str, session_id: str) -> Row:
    """Its forks stay."""
    with store.revise(tenant) as revision:
        if not (sessions := quoting.find(revision.db, tenant, [session_id])):
            raise no_such_session()
        return _erase(store, revision, [], sessions, None, {})


def _erase(
    store: Store,
    revision: Revision,
    named: Collection[Row],
    sessions: dict[str, Row],
    subject: str | None,
    origin: dict[str, Any],
) -> Row:
    db, tenant = revision.db, revision.tenant
    while True:  # A session goes with any capsule that it has read, and takes its own transcripts along.
        transcripts = rows.find(db, tenant, quoting.own_capsules(db, tenant, sessions)).values()
        whole, parts = _closure(revision, [*named, *transcripts])
        refs = parts | _versions(revision, whole)
        if not (more := quoting.readers_of(db, tenant, refs) - sessions.keys()):
            break
        sessions = sessions | quoting.find(db, tenant, more)
    for row in _one_of_each_document(whole):
        revision.outdate_document(row)
    store.readers.outdate(db, tenant, revision.retired)
    workflows = store.readers.erase(db, tenant, subject, refs)
    _delete(revision, whole, parts)
    tags = {**revision.retired, **{rows.ref_of(row): row.tag for row in whole.values()}}
    since_s = min((row.created_at for row in (*whole.values(), *sessions.values())), default=revision.now_s)
    if whole:
        count_up(db, f"erasures/{tenant}")
    erased = [*(row.id for row in whole.values() if row.kind != rows.SEAL), *sessions, *workflows]
    purge = purge_log.append(db, tenant, tags, since_s, quoting.delete(db, sessions))
    entry = {
        "id": new_id("era"),
        "tenant": tenant,
        "erased": erased,
        "purge": purge,
        "is_compacted": not whole and not erased,
    }
    return db.execute(erasures.insert().values(entry | origin).returning(erasures)).one()


def find_erasure(engine: sql.Engine, tenant: str, erasure_id: str) -> Row:
    with engine.connect() as db:
        if row := db.execute(erasures.select().filter_by(id=erasure_id, tenant=tenant)).first():
            return row
    raise ApiError(404, "There is no erasure with that id. Use the one that POST /v1/erasures gave.")


def retained(engine: sql.Engine) -> list[str]:
    return _RETAINED if engine.dialect.name == "sqlite" else [*_RETAINED, "postgresql_dead_rows_and_wal"]


def compact(engine: sql.Engine) -> None:
    """For all erasures that wait. SQLite zeroes deleted rows, but not its log, nor copies left by a page split."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        if not (waiting := list(db.scalars(sql.select(erasures.c.id).filter_by(is_compacted=False).limit(1000)))):
            return
        if db.dialect.name == "sqlite":
            db.exec_driver_sql("VACUUM")
            if db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
                return  # A reader is in the way.
        db.execute(erasures.update().where(erasures.c.id.in_(waiting)).values(is_compacted=True))


def _named(db: sql.Connection, author: Author, request: ErasureRequest) -> tuple[Collection[Row], dict[str, Row]]:
    """Capsules, and sessions."""
    if request.subject:
        own = db.execute(rows.LIGHT.filter_by(subject=request.subject, tenant=author.tenant)).all()
        return own, quoting.of_subject(db, author.tenant, request.subject)
    need_curator(author, None)
    found, sessions = rows.find(db, author.tenant, ids := request.ids or []), quoting.find(db, author.tenant, ids)
    if unknown := [each for each in ids if each not in found and each not in sessions]:
        raise rows.no_such_capsule(unknown[0])
    return found.values(), sessions | quoting.forks_of(db, sessions)


def _closure(revision: Revision, named: Collection[Row]) -> tuple[dict[str, Row], set[Ref]]:
    """The capsules that go whole, and the earlier versions of others that were derived from what goes."""
    db, tenant = revision.db, revision.tenant
    whole, parts = {row.id: row for row in named}, set[Ref]()
    # What was made from a whole document may quote the passage. Its other passages do not.
    documents = {row.based_on[0]["id"] for row in named if row.kind == "passage"} - whole.keys()
    level = whole.keys() | documents
    while level:
        edges = [
            edge
            for ids in batches(level)
            for edge in db.execute(links.select().where(links.c.tenant == tenant, links.c.source_id.in_(ids)))
        ]
        found, level = rows.find(db, tenant, {edge.id for edge in edges}), set()
        for edge in edges:
            row, ref = found[edge.id], Ref(id=edge.id, version=edge.version)
            is_derived = edge.source_id in whole or Ref(id=edge.source_id, version=edge.source_version) in parts
            is_derived |= edge.source_id in documents and row.kind != "passage"
            if is_derived and row.id not in whole and ref not in parts:
                level.add(row.id)
                if ref.version == row.version:
                    whole[row.id] = row
                else:
                    parts.add(ref)
    return whole, parts


def _versions(revision: Revision, whole: dict[str, Row]) -> set[Ref]:
    earlier = sql.select(*history.c["id", "version"]).filter_by(tenant=revision.tenant)
    found = (row for ids in batches(whole) for row in revision.db.execute(earlier.where(history.c.id.in_(ids))))
    return set(map(rows.ref_of, (*found, *whole.values())))


def _one_of_each_document(whole: dict[str, Row]) -> Collection[Row]:
    """Of the documents that stay, and lose a passage."""
    by_document = {row.based_on[0]["id"]: row for row in whole.values() if row.kind == "passage"}
    return [row for document, row in by_document.items() if document not in whole]


def _delete(revision: Revision, whole: Collection[str], parts: Collection[Ref]) -> None:
    for table in (capsules, history, links):
        theirs = table.delete().filter_by(tenant=revision.tenant)
        for ids in batches(whole):
            revision.db.execute(theirs.where(table.c.id.in_(ids)))
        for ref in parts if table is not capsules else ():
            revision.db.execute(theirs.filter_by(**dict(ref)))
