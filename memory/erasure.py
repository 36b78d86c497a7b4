"""Erases capsules and sessions with all that was derived from them, down to the database's free pages."""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from memplane.memory import chores, purge_log, rows
from memplane.memory.capsule import Author, ErasureRequest, Ref
from memplane.memory.revision import Revision
from memplane.memory.sessions import quoting, redaction
from memplane.memory.sessions.store import no_such_session
from memplane.memory.store import Store
from memplane.storage import session_tables
from memplane.storage.capsule_tables import capsules, erasures, history, links
from memplane.storage.database import Row, batches, count_up
from memplane.storage.records import digest_of, key_reused, new_id
from memplane.wire.errors import ApiError

MAX_DUE = 10_000
MAX_EXPIRING = 100
_DRAWN_ID = re.compile(r"cap_[0-9a-f]{24}")
_RETAINED = ["audit_digests", "ids_and_counts", "backups", "tool_servers_and_endpoints", "process_memory"]


class Record(NamedTuple):
    """Of an erasure. A dry run has no id."""

    id: str | None
    tenant: str
    purge: int | None
    is_compacted: bool
    erased: list[str]
    redacted: list[str]
    derived: Sequence[str] = ()


class _Named(NamedTuple):
    capsules: Collection[Row] = ()
    sessions: Mapping[str, Row] = {}
    forks: Mapping[str, Row] = {}
    subject: str | None = None


def erase(store: Store, author: Author, request: ErasureRequest, key: str | None = None) -> Record:
    tenant = author.tenant
    digest = key and digest_of([key, request.model_dump(exclude={"dry_run"})])
    origin = {"idempotency_key": key and digest_of(key), "request_digest": digest}
    with store.revise(tenant) as revision:
        earlier = erasures.select().filter_by(idempotency_key=origin["idempotency_key"], tenant=tenant)
        if key is not None and not request.dry_run and (row := revision.db.execute(earlier).first()):
            if row.request_digest != digest:
                raise key_reused()
            return _record_of(row)
        return _erase(store, revision, _named(revision.db, author, request), origin, request.dry_run)


def erase_session(store: Store, tenant: str, session_id: str, dry_run: bool = False) -> Record:
    """Its forks stay."""
    with store.revise(tenant) as revision:
        if not (sessions := quoting.find(revision.db, tenant, [session_id])):
            raise no_such_session()
        return _erase(store, revision, _Named(sessions=sessions), {}, dry_run)


def erase_due(store: Store) -> bool:
    """The capsules whose time is up, of one tenant. Returns whether there were any."""
    due = rows.LIGHT.where(chores.AWAITS_ERASURE)
    now = {"now_s": time.time()}
    with store.engine.connect() as db:
        if not (first := db.execute(due.limit(1), now).first()):
            return False
    with store.revise(first.tenant) as revision:
        found = revision.db.execute(due.where(capsules.c.tenant + "" == first.tenant).limit(MAX_DUE), now).all()
        _erase(store, revision, _Named(found), {}, dry_run=False)
    return True


def expire_sessions(store: Store) -> bool:
    """Those of stored responses whose time is up, of one tenant. Returns whether there were any.

    Their KV is left to age, since live conversations may share it. Only summaries take a whole erasure.
    """
    due = sql.select(*session_tables.sessions.c["id", "tenant"]).where(chores.SESSION_HAS_EXPIRED)
    now = {"now_s": time.time()}
    with store.engine.connect() as db:
        if not (first := db.execute(due.limit(1), now).first()):
            return False
    with store.revise(first.tenant) as revision:
        db = revision.db
        own = due.where(session_tables.sessions.c.tenant + "" == first.tenant).limit(MAX_EXPIRING)
        ids = list(db.scalars(own, now))
        transcripts = rows.find(db, first.tenant, quoting.own_capsules(db, first.tenant, ids))
        quoting.delete(db, ids)
        if transcripts:
            _erase(store, revision, _Named(transcripts.values()), {}, dry_run=False)
    return True


def _erase(store: Store, revision: Revision, named: _Named, origin: dict[str, Any], dry_run: bool) -> Record:
    """A dry run does it all and then rolls back, so it cannot differ from the real one."""
    db = revision.db
    tenant = revision.tenant
    sessions = {**named.sessions, **named.forks}
    transcripts = rows.find(db, tenant, quoting.own_capsules(db, tenant, sessions)).values()
    whole, parts = _closure(revision, [*named.capsules, *transcripts])
    refs = parts | _versions(revision, whole)
    readers = quoting.find(db, tenant, quoting.readers_of(db, tenant, refs) - sessions.keys())
    for row in _one_of_each_document(whole):
        revision.outdate_document(row)
    store.readers.outdate(db, tenant, refs | revision.retired.keys())
    own_workflows, other_workflows = store.readers.erase(db, tenant, named.subject, refs)
    drawn = [row.id for row in whole.values() if _is_drawn(revision, row)]
    _delete(revision, whole, parts)
    branches = quoting.take_branches(db, sessions | readers)
    quoting.delete(db, sessions)
    for session_id in readers:
        redaction.redact(db, session_id, refs, whole.keys())
    tags = {**revision.retired, **{rows.ref_of(row): row.tag for row in whole.values()}}
    since_s = min((row.created_at for row in (*whole.values(), *sessions.values())), default=revision.now_s)
    if whole:
        count_up(db, f"erasures/{tenant}")
    shown = [row for row in whole.values() if row.kind != rows.SEAL]
    record = Record(
        id=new_id("era"),
        tenant=tenant,
        purge=purge_log.append(db, tenant, tags, since_s, branches),
        is_compacted=not (whole or sessions or own_workflows),
        erased=[*(row.id for row in shown), *sessions, *own_workflows],
        redacted=[*sorted(readers), *other_workflows],
        derived=[*_beyond(shown, named), *named.forks],
    )
    if dry_run:
        db.rollback()
        return record._replace(id=None, purge=None)
    kept = [*drawn, *sessions, *own_workflows]
    stored = {name: value for name, value in record._asdict().items() if name in erasures.c}
    db.execute(erasures.insert(), stored | origin | {"erased": kept})
    return record


def _beyond(gone: Collection[Row], named: _Named) -> list[str]:
    """What was not named. A document stands for its passages."""
    ids = {row.id for row in named.capsules}
    ids |= {row.id for row in gone if row.kind == "passage" and row.based_on[0]["id"] in ids}
    return [row.id for row in gone if row.id not in ids]


def _is_drawn(revision: Revision, row: Row) -> bool:
    """Any other id may have been made from what is erased, by its caller or by version 0.1."""
    kind = rows.versions(revision.db, row, revision.now_s)[0].kind if row.version > 1 else row.kind
    return kind in ("note", "passage", "summary") and bool(_DRAWN_ID.fullmatch(row.id))


def find_erasure(engine: sql.Engine, tenant: str, erasure_id: str | None) -> Record:
    with engine.connect() as db:
        if row := db.execute(erasures.select().filter_by(id=erasure_id, tenant=tenant)).first():
            return _record_of(row)
    raise ApiError(404, "There is no erasure with that id. Use the one that POST /v1/erasures gave.")


def _record_of(row: Row) -> Record:
    return Record(row.id, row.tenant, row.purge, row.is_compacted, row.erased, row.redacted)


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


def _named(db: sql.Connection, author: Author, request: ErasureRequest) -> _Named:
    if request.subject:
        own = db.execute(rows.LIGHT.filter_by(subject=request.subject, tenant=author.tenant)).all()
        return _Named(own, quoting.of_subject(db, author.tenant, request.subject), subject=request.subject)
    if not author.may_curate:
        raise ApiError(403, "Erasing by id needs the role 'curate'. Use a key that has it.")
    ids = request.ids or []
    found = rows.find(db, author.tenant, ids)
    sessions = quoting.find(db, author.tenant, ids)
    if unknown := [each for each in ids if each not in found and each not in sessions]:
        raise ApiError(404, f"There is no capsule '{unknown[0]}', and no such session. Check the id.")
    forks = {name: row for name, row in quoting.forks_of(db, sessions).items() if name not in sessions}
    return _Named(found.values(), sessions, forks)


def _closure(revision: Revision, named: Collection[Row]) -> tuple[dict[str, Row], set[Ref]]:
    """The capsules that go whole, and the earlier versions of others that were derived from what goes."""
    db = revision.db
    tenant = revision.tenant
    whole = {row.id: row for row in named}
    parts = set[Ref]()
    # What was made from a whole document may quote the passage. Its other passages do not.
    documents = {row.based_on[0]["id"] for row in named if row.kind == "passage"} - whole.keys()
    level = whole.keys() | documents
    while level:
        edges = [
            edge
            for ids in batches(level)
            for edge in db.execute(links.select().where(links.c.tenant == tenant, links.c.source_id.in_(ids)))
        ]
        found = rows.find(db, tenant, {edge.id for edge in edges})
        level = set()
        for edge in edges:
            row = found[edge.id]
            ref = Ref(id=edge.id, version=edge.version)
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
    # That is a digest of the first version.
    revision.update([{"id": ref.id, "request_digest": None} for ref in parts if ref.version == 1])
