"""Capsules with their history, as they leave one cluster and enter another."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql
from pydantic import BaseModel, Field

from memplane.memory import rows
from memplane.memory.archive_format import Imported, Record
from memplane.memory.capsule import Author, Capsule
from memplane.memory.revision import Draft, Revision
from memplane.memory.store import Store
from memplane.storage.capsule_tables import capsules, history
from memplane.storage.database import Row
from memplane.wire.errors import ApiError

CAPSULES_PER_PAGE = 500


class ArchivePage(BaseModel):
    data: list[Capsule] = Field(description="Every version of each capsule, oldest first.")
    has_more: bool
    after: int = Field(description="Send this as `?after=` for the next page.")


def export_page(engine: sql.Engine, tenant: str, after: int) -> ArchivePage:
    # `tenant || ''` keeps the planner on the primary key. By the tenant's index, each page would sort them all.
    query = rows.LIGHT.where(capsules.c.tenant + "" == tenant, capsules.c.number > after, capsules.c.kind != rows.SEAL)
    data = list[Capsule]()
    size = 0
    now_s = time.time()
    with engine.connect() as db:
        for row in db.execute(query.order_by(capsules.c.number).limit(CAPSULES_PER_PAGE)).all():
            versions = rows.versions(db, row, now_s) if row.version > 1 else [rows.as_capsule(row, now_s)]
            data = data + versions
            after = row.number
            if (size := size + sum(len(each.text) for each in versions)) > rows.FULL_PAGE_CHARS:
                break
    return ArchivePage(data=data, has_more=bool(data), after=after)


def import_records(store: Store, author: Author, records: Sequence[Record]) -> Imported:
    """All or none. Sources come before what depends on them, and each capsule's versions together, oldest first."""
    by_id: dict[str, list[Record]] = {}
    for record in records:
        rows.refuse_reserved(record.id)
        versions = by_id.setdefault(record.id, [])
        if versions and versions[-1].version >= record.version:
            raise ApiError(400, f"The versions of '{record.id}' do not rise. Give each once, oldest first.")
        versions.append(record)
    with store.engine.connect() as db:
        present = rows.find(db, author.tenant, by_id)
    latest = [each[-1] for each in by_id.values() if each[-1].id not in present]
    indexed = [each for each in latest if each.kind not in rows.NOT_RECALLED and each.status in ("valid", "upcoming")]
    vectors = store.embedded([(each.text, each.kind) for each in indexed])
    embedded = dict(zip((each.id for each in indexed), vectors, strict=True))
    with store.revise(author.tenant) as revision:
        present = rows.find(revision.db, author.tenant, by_id)
        for capsule_id, (*earlier, record) in by_id.items():
            if not (row := present.get(capsule_id)):
                _insert(revision, record, earlier, embedded.get(capsule_id))
            elif row.subject != (record.subject or "") or not _holds(revision, row, record):
                raise ApiError(409, f"'{capsule_id}' exists, and is another capsule or an older one. Erase it first.")
    return Imported(added=len(by_id) - len(present), present=len(present))


def _holds(revision: Revision, row: Row, record: Record) -> bool:
    versions = rows.versions(revision.db, row, revision.now_s)
    return any((each.version, each.text) == (record.version, record.text) for each in versions)


def _insert(revision: Revision, record: Record, earlier: Sequence[Record], embedded: Any) -> None:
    sources = rows.find(revision.db, revision.tenant, record.source_ids)
    now_s = revision.now_s
    for source_id in record.source_ids:
        if source_id not in sources or sources[source_id].subject not in ("", record.subject):
            raise ApiError(
                400, f"'{record.id}' depends on '{source_id}', which is unknown or another subject's. Add it."
            )
    if record.kind == "passage" and [(each.kind, each.subject or None) for each in sources.values()] != [
        ("document", record.subject)
    ]:
        raise ApiError(400, f"The passage '{record.id}' must depend on one document of its subject. Make it a note.")
    based_on = [dict(ref) for ref in record.based_on] or [dict(rows.ref_of(source)) for source in sources.values()]
    is_behind = record.kind != "passage" and any(each["version"] != sources[each["id"]].version for each in based_on)
    is_orphan = any(rows.status_of(source, now_s) not in ("valid", "unshared") for source in sources.values())
    status = "stale" if is_behind or is_orphan else "valid"
    status = record.status if record.status in ("stale", "expired") else status
    columns: dict[str, Any] = {"version": record.version, "status": status, "based_on": based_on}
    columns |= {"created_at": record.created_at or now_s, "updated_at": record.updated_at or now_s}
    if status != "valid":
        columns |= {"embedder": None, "embedding": None, "expires_at": None}
        columns["rebuild_at"] = now_s if (record.kind, status) == ("summary", "stale") else None
    same = record.model_dump(include={"id", "kind", "text", "trust", "provenance", "entities", "position"})
    draft = Draft(
        **same,
        subject=record.subject or "",
        sources=list(sources.values()),
        valid_from=record.valid_from,
        valid_until=record.valid_until,
        embedded=embedded,
        columns=columns,
    )
    revision.db.execute(capsules.insert(), current := revision.columns_of(draft))
    past = [_as_history(each, now_s) for each in earlier]
    if past:
        revision.db.execute(history.insert(), list(map(revision.history_row, past)))
    revision.link([*past, current])


def _as_history(record: Record, now_s: float) -> dict[str, Any]:
    times = {"created_at": record.created_at or now_s, "updated_at": record.updated_at or now_s}
    derived = {"status": "stale", "entities": record.entities or [], "depends_on": record.source_ids}
    return record.model_dump() | times | derived
