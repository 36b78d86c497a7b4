"""Reads capsules, and says which of them may be used, and by whom."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sql
from prometheus_client import Counter

from memplane.memory.access import Viewer
from memplane.memory.capsule import Author, Capsule, Ref, Status
from memplane.storage.capsule_tables import capsules, history, links
from memplane.storage.database import Row, batches
from memplane.wire.errors import ApiError

SEAL = "seal"
"""The kind of a subject's hidden capsule. It has no text; its tag marks where a prompt becomes that subject's."""
NOT_RECALLED = ("document", "transcript", SEAL)
FULL_PAGE_CHARS = 8 << 20
_BLOCKED = Counter(
    "memplane_stale_memory_blocked",
    "Times that a prompt, a derived capsule or an action was refused an outdated capsule.",
)

LIGHT = sql.select(*(column for column in capsules.c if column.name != "embedding"))
IS_CURRENT = (links.c.id == capsules.c.id) & (links.c.tenant == capsules.c.tenant)
IS_CURRENT &= links.c.version == capsules.c.version
_BY_ID = LIGHT.where(
    capsules.c.tenant == sql.bindparam("tenant"), capsules.c.id.in_(sql.bindparam("ids", expanding=True))
)
_OF_KIND = LIGHT.filter_by(**{name: sql.bindparam(name) for name in ("kind", "subject", "tenant", "text")})
_LINKS = sql.select(*links.c["id", "version"]).where(
    links.c.tenant == sql.bindparam("tenant"), links.c.source_id.in_(sql.bindparam("ids", expanding=True))
)


class BeingRebuilt(ApiError):
    pass


def find(db: sql.Connection, tenant: str, ids: Iterable[str]) -> dict[str, Row]:
    return {row.id: row for part in batches(ids) for row in db.execute(_BY_ID, {"tenant": tenant, "ids": part})}


def dependents(db: sql.Connection, tenant: str, ids: Iterable[str]) -> dict[str, Row]:
    """In two steps: given a join and many ids, SQLite walks all of the tenant's capsules."""
    edges = {tuple(edge) for part in batches(ids) for edge in db.execute(_LINKS, {"tenant": tenant, "ids": part})}
    found = find(db, tenant, {capsule_id for capsule_id, _ in edges}).values()
    return {row.id: row for row in sorted(found, key=lambda row: row.number) if (row.id, row.version) in edges}


def of_kind(db: sql.Connection, tenant: str, subject: str, kind: str, text: str) -> list[Row]:
    """Those with this very text, oldest first. No id is made from a text, since an id outlasts an erasure."""
    found = db.execute(_OF_KIND, {"tenant": tenant, "subject": subject, "kind": kind, "text": text})
    return sorted(found, key=lambda row: row.number)


def passages(db: sql.Connection, tenant: str, document: str) -> list[Row]:
    """In order, and then those that the document no longer has."""
    found = (row for row in dependents(db, tenant, [document]).values() if row.kind == "passage")
    return sorted(found, key=lambda row: (row.position is None, row.position, row.number))


def ref_of(row: Row) -> Ref:
    return Ref(id=row.id, version=row.version)


def status_of(row: Row, now_s: float) -> Status:
    """A window closes at its time, though the sweep that records it comes a moment later."""
    if row.valid_until is not None and row.valid_until <= now_s:
        return "expired"
    if row.status != "valid":
        return row.status
    if row.is_unshared:
        return "unshared"
    if row.expires_at is not None and row.expires_at <= now_s:
        return "stale"
    return "upcoming" if row.valid_from is not None and row.valid_from > now_s else "valid"


def as_capsule(row: Row, now_s: float) -> Capsule:
    derived = {"status": status_of(row, now_s), "depends_on": [source["id"] for source in row.based_on]}
    return Capsule.model_validate(row._asdict() | derived | {"subject": row.subject or None})


def no_such_capsule(capsule_id: str) -> ApiError:
    return ApiError(404, f"There is no capsule '{capsule_id[:128]}'. Check its id and its subject.")


def refuse_reserved(capsule_id: str) -> None:
    if capsule_id.startswith(f"{SEAL}_"):
        raise ApiError(400, f"Ids that begin with '{SEAL}_' are memplane's own. Choose another.")


def usable(
    db: sql.Connection, tenant: str, subject: str | None, wanted: Sequence[str | Ref], now_s: float
) -> list[Row]:
    """Each once, or a ApiError: they must be valid, at any version given, and shared or of `subject`.

    A `subject` of None admits any.
    """
    ids = dict.fromkeys(each if isinstance(each, str) else each.id for each in wanted)
    found = find(db, tenant, ids)
    for each in wanted:
        capsule_id = each if isinstance(each, str) else each.id
        row = found.get(capsule_id)
        if row is None or (subject is not None and row.subject not in ("", subject)):
            raise no_such_capsule(capsule_id)
        if isinstance(each, Ref) and each.version != row.version:
            _BLOCKED.inc()
            raise ApiError(
                409, f"The capsule '{row.id}' is at version {row.version}, not {each.version}. Read it again."
            )
        if (status := status_of(row, now_s)) != "valid":
            _BLOCKED.inc()
            if row.rebuild_at:
                raise BeingRebuilt(409, f"The summary '{row.id}' is stale. Retry once it has been rebuilt.")
            remedy = "Have a curator share it" if status == "unshared" else "Correct it"
            raise ApiError(409, f"The capsule '{row.id}' is {status}. {remedy}, or leave it out.")
    return [found[capsule_id] for capsule_id in ids]


def managed(db: sql.Connection, author: Author, capsule_id: str, subject: str | None) -> Row:
    """For a request that names one capsule."""
    row = find(db, author.tenant, [capsule_id]).get(capsule_id)
    is_listed = row and row.kind != SEAL and (author.may_curate or not row.is_unshared)
    if row and is_listed and Viewer(author.tenant, subject, author.may_curate).may_see(row.subject):
        return row
    raise no_such_capsule(capsule_id)


def versions(db: sql.Connection, row: Row, now_s: float) -> list[Capsule]:
    """Oldest first."""
    earlier = sql.select(history.c.capsule).filter_by(tenant=row.tenant, id=row.id).order_by(history.c.version)
    return [*map(Capsule.model_validate, db.scalars(earlier)), as_capsule(row, now_s)]
