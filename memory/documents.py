"""A document is a name, and passages that depend on it. Sending it again corrects only those that have changed."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.capsule import Author, Correction, NewDocument, PassageCounts, Trust
from memplane.memory.passages import MAX_PASSAGES, Passage, split
from memplane.memory.revision import Draft, Revised, Revision
from memplane.memory.store import Store, label, need_curator, need_same_subject
from memplane.storage.database import Row
from memplane.storage.records import digest_of, new_id
from memplane.wire.errors import ApiError

CUT_FORMAT = "2"


class _Plan(NamedTuple):
    """By position in the new text."""

    document: Row | None
    kept: dict[int, Row]
    written: dict[int, Row | None]
    """With the passage that each replaces."""
    removed: list[Row]


def add_document(store: Store, author: Author, new: NewDocument) -> Revised:
    need_curator(author, new.subject)
    with store.engine.connect() as db:
        document_id = _known_id(db, author.tenant, new) or new_id("doc")
    return _put(store, author, document_id, new, label(author, new.trust), None)


def correct_document(store: Store, author: Author, seen: Row, correction: Correction) -> Revised:
    need_curator(author, seen.subject)
    need_same_subject(seen, correction.subject)
    if others := correction.model_dump(exclude_none=True).keys() - {"text", "if_version", "subject", "trust"}:
        raise ApiError(400, f"A document has no `{min(others)}` of its own. Leave it out, or correct one passage.")
    new = NewDocument(name=seen.text, text=correction.text, subject=seen.subject or None)
    trust = label(author, correction.trust, seen.trust)
    return _put(store, author, seen.id, new, trust, correction.if_version or seen.version)


def _known_id(db: sql.Connection, tenant: str, new: NewDocument) -> str | None:
    return next((row.id for row in rows.of_kind(db, tenant, new.subject or "", "document", new.name)), None)


def _put(
    store: Store, author: Author, document_id: str, new: NewDocument, trust: Trust, version: int | None
) -> Revised:
    with store.engine.connect() as db:
        known = rows.passages(db, author.tenant, document_id)
    kept = {row.provenance.get("digest") for row in known if row.position is not None and _keeps_its_words(row)}
    passages = split(new.text, lambda passage: not kept.isdisjoint(_digests(passage)))
    if len(passages) > MAX_PASSAGES:
        raise ApiError(400, f"It has more than {MAX_PASSAGES:,} passages. Split the document.")
    with store.engine.connect() as db:
        plan = _plan(db, author.tenant, document_id, passages, trust)
    texts = [_words(passages[at], old) for at, old in plan.written.items()]
    embedded = dict(zip(texts, store.embedded([(text, "passage") for text in texts]), strict=True))
    with store.revise(author.tenant) as revision:
        earlier = plan
        plan = _plan(revision.db, author.tenant, document_id, passages, trust)
        versions = {each.version if each else None for each in (earlier.document, plan.document)}
        has_twin = not plan.document and _known_id(revision.db, author.tenant, new)
        if has_twin or len(versions | ({version} if version else set())) > 1:
            raise ApiError(409, "The document has been changed by another request. Read it again, and then decide.")
        moved = [{"id": row.id, "position": at} for at, row in plan.kept.items() if row.position != at]
        if plan.written or plan.removed or moved or (plan.document and plan.document.status != "valid"):
            provenance = {"key": author.key_name, "source": new.name}
            replaced = [row for row in plan.written.values() if row]
            revision.cascade([document_id, *(row.id for row in replaced + plan.removed)], spare_passages=True)
            revision.withdraw(plan.removed, position=None)
            revision.update(moved)
            document = _write(
                revision, Draft(document_id, "document", new.subject or "", new.name, trust, provenance), plan
            )
            revision.write(
                [
                    Draft(
                        id=old.id if old else new_id("cap"),
                        kind="passage",
                        subject=document.subject,
                        text=_words(passages[at], old),
                        trust=trust,
                        provenance=provenance | _origin(passages[at], old),
                        sources=[document],
                        position=at,
                        embedded=embedded.get(_words(passages[at], old)),
                        replaces=old,
                    )
                    for at, old in plan.written.items()
                ]
            )
        revised = revision.finish(document_id, store.readers)
    num_added = sum(old is None for old in plan.written.values())
    revised.receipt.passages = PassageCounts(
        added=num_added, corrected=len(plan.written) - num_added, removed=len(plan.removed), unchanged=len(plan.kept)
    )
    return revised


def _origin(passage: Passage, old: Row | None) -> dict[str, str | None]:
    return {"digest": digest_of(passage.body), "cut": CUT_FORMAT if _words(passage, old) == passage.text else None}


def _keeps_its_words(row: Row) -> bool:
    """It was corrected, or cut by an earlier version. Cutting it again would outdate what was made from it."""
    return row.provenance.get("cut") != CUT_FORMAT


def _digests(passage: Passage) -> tuple[str, str]:
    """Version 0.1 took a section's first passage together with its headings."""
    return digest_of(passage.body), digest_of(passage.text)


def _words(passage: Passage, old: Row | None) -> str:
    """Its own words last only as long as its document gives it the same body."""
    if old and old.provenance.get("digest") in _digests(passage) and _keeps_its_words(old):
        return old.text
    return passage.text


def _write(revision: Revision, draft: Draft, plan: _Plan) -> Row:
    draft.replaces = plan.document
    revision.write([draft])
    return rows.find(revision.db, revision.tenant, [draft.id])[draft.id]


def _plan(db: sql.Connection, tenant: str, document_id: str, passages: Sequence[Passage], trust: Trust) -> _Plan:
    """A passage is known by the words that its document gave it, so one that was corrected by hand stays so."""
    plan = _Plan(rows.find(db, tenant, [document_id]).get(document_id), {}, {}, [])
    old = [row for row in rows.passages(db, tenant, document_id) if row.position is not None]
    by_digest: dict[str | None, deque[Row]] = defaultdict(deque)
    for row in old:
        by_digest[row.provenance.get("digest")].append(row)
    same = {}
    for at, passage in enumerate(passages):
        if found := next(filter(None, map(by_digest.get, _digests(passage))), None):
            same[at] = found.popleft()
    # A changed passage takes the place of one that followed the same unchanged passage.
    matched = {row.id for row in same.values()}
    gaps = defaultdict[str, deque[Row]](deque)
    anchor = ""
    for row in old:
        if row.id in matched:
            anchor = row.id
        else:
            gaps[anchor].append(row)
    anchor = ""
    is_relabelled = plan.document is not None and plan.document.trust != trust
    for at, passage in enumerate(passages):
        if at not in same:
            plan.written[at] = gaps[anchor].popleft() if gaps[anchor] else None
            continue
        row = same[at]
        anchor = row.id
        is_changed = is_relabelled or _words(passage, row) != row.text
        if row.status == "stale" or (row.status == "valid" and is_changed):
            plan.written[at] = row
        else:
            plan.kept[at] = row
    plan.removed.extend(row for gap in gaps.values() for row in gap)
    return plan
