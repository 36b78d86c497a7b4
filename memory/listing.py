"""Lists a tenant's capsules, newest first."""

import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.capsule import Author, CapsulePage, Listing, Status
from memplane.storage.capsule_tables import capsules, links
from memplane.wire.errors import ApiError

Condition = sql.ColumnElement[bool]
_STORED_STATUSES = ("valid", "stale", "expired")


def page(db: sql.Connection, author: Author, wanted: Listing, now_s: float) -> CapsulePage:
    if wanted.all_subjects and not author.may_curate:
        raise ApiError(403, "Listing every subject's capsules needs the role 'curate'. Give a `subject` instead.")
    query = rows.LIGHT.where(capsules.c.kind != rows.SEAL)
    if not author.may_curate:
        query = query.where(~capsules.c.is_unshared)
    if wanted.kind:
        query = query.where(capsules.c.kind.in_(set(wanted.kind)))
    if wanted.trust:
        query = query.where(capsules.c.trust == wanted.trust)
    if wanted.status:
        query = query.where(_status_at(now_s) == wanted.status)
    if wanted.depends_on is not None:
        query = query.join(links, rows.IS_CURRENT)
        query = query.where(links.c.source_id == wanted.depends_on, links.c.tenant == author.tenant)
    if wanted.after is not None:
        query = query.where(capsules.c.number < rows.managed(db, author, wanted.after, wanted.subject).number)
    query = query.order_by(capsules.c.number.desc()).limit(wanted.limit + 1)
    parts = _parts(author.tenant, wanted, now_s)
    found = {row.number: row for part in parts for row in db.execute(query.where(part))}
    data = []
    num_chars = 0
    for number in sorted(found, reverse=True)[: wanted.limit]:
        row = found[number]
        data.append(rows.as_capsule(row, now_s))
        num_chars += len(row.text)
        if num_chars > rows.FULL_PAGE_CHARS:
            break
    return CapsulePage(data=data, has_more=len(found) > len(data))


def _parts(tenant: str, wanted: Listing, now_s: float) -> list[Condition]:
    """Together they cover the list. Each is one run of an index, which is read only until the page is full.

    The stale and the expired have runs of their own. Any other filter passes over the capsules that it rejects.
    """
    own = capsules.c.tenant == tenant
    subjects = {"", wanted.subject or ""}
    if wanted.status not in ("stale", "expired"):
        if wanted.all_subjects:
            return [own & (capsules.c.status == each) for each in _STORED_STATUSES]
        return [own & (capsules.c.subject == each) for each in subjects]
    listed = sql.true() if wanted.all_subjects else (capsules.c.subject + "").in_(subjects)
    stored = {"stale", wanted.status}  # A stale capsule whose window has closed counts as expired.
    # In a query of their own, since SQLite would rather walk the whole table than sort these few.
    due = sql.select(capsules.c.number).where(capsules.c.expires_at <= now_s).correlate(None)
    unswept = capsules.c.number.in_(due) & (capsules.c.tenant + "" == tenant)
    return [listed & unswept, *(listed & own & (capsules.c.status == each) for each in stored)]


def _status_at(now_s: float) -> sql.ColumnElement[Status]:
    """`rows.status_of`, in SQL."""
    return sql.case(
        (capsules.c.valid_until <= now_s, "expired"),
        (capsules.c.status != "valid", capsules.c.status),
        (capsules.c.is_unshared, "unshared"),
        (capsules.c.expires_at <= now_s, "stale"),
        (capsules.c.valid_from > now_s, "upcoming"),
        else_="valid",
    )
