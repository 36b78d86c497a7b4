"""Writes capsules, and corrects, expires and distrusts them. Its calls block, and may come on any thread."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

import numpy as np
import sqlalchemy as sql

from memplane.memory import chores, rows
from memplane.memory.capsule import MAX_TEXT_CHARS, Author, Capsule, Correction, NewCapsule, Ref, Trust, Withdrawal
from memplane.memory.prompt import Entry, least_trust
from memplane.memory.recall.embedder import Embedder, signature
from memplane.memory.recall.windows import embedded_texts
from memplane.memory.revision import Draft, Readers, Revised, Revision, redraft
from memplane.storage.capsule_tables import Embedding, capsules
from memplane.storage.database import Row, lock_tenant
from memplane.storage.records import digest_of, key_reused, new_id
from memplane.wire.errors import ApiError


class Summary(NamedTuple):
    """What a model wrote, and what it had before it."""

    text: str
    model: str
    read: Sequence[Entry]

    @property
    def trust(self) -> Trust:
        return least_trust(self.read)

    def check(self, revision: Revision) -> None:
        """Raises ApiError if one has changed. An id that is erased and used again begins at version 1 again."""
        found = rows.usable(revision.db, revision.tenant, None, [entry.ref for entry in self.read], revision.now_s)
        if not {row.tag for row in found} <= {entry.tag for entry in self.read}:
            raise ApiError(409, "A source was erased while it was being summarised. Read the sources again.")


class Store:
    def __init__(self, engine: sql.Engine, embedder: Embedder, readers: Readers) -> None:
        self.engine = engine
        self.embedder = embedder
        self.readers = readers

    @contextmanager
    def revise(self, tenant: str) -> Iterator[Revision]:
        with self.engine.begin() as db:
            lock_tenant(db, tenant)
            yield Revision(db, tenant)

    def embedded(self, texts_and_kinds: Sequence[tuple[str, str]]) -> list[tuple[str, Embedding]]:
        """For each, the model's signature, and the vectors of its windows, end to end."""
        windows = [embedded_texts(text, kind) for text, kind in texts_and_kinds]
        distinct = list(dict.fromkeys(window for each in windows for window in each))
        vectors = dict(zip(distinct, self.embedder.embed(distinct), strict=True))
        name = signature(self.embedder.name)
        return [(name, np.concatenate([vectors[window] for window in each])) for each in windows]

    def get(self, author: Author, capsule_id: str, subject: str | None) -> Row:
        with self.engine.connect() as db:
            return rows.managed(db, author, capsule_id, subject)

    def check_new(self, author: Author, new: NewCapsule, key: str | None) -> Capsule | tuple[str, list[Row]]:
        """The capsule that this idempotency key has already made; or else the new one's subject and sources."""
        with self.engine.connect() as db:
            return _check_new(db, author, new, key)

    def add(self, author: Author, new: NewCapsule, key: str | None = None, summary: Summary | None = None) -> Capsule:
        text = summary.text if summary else new.text
        assert text
        (embedded,) = self.embedded([(text, "note")])
        with self.revise(author.tenant) as revision:
            if isinstance(checked := _check_new(revision.db, author, new, key), Capsule):
                return checked
            if summary:
                summary.check(revision)
            draft = Draft(
                id=new.id or new_id("cap"),
                kind="summary" if summary else "note",
                subject=checked[0],
                text=text,
                trust="untrusted" if summary and summary.trust == "untrusted" else label(author, new.trust),
                provenance={"key": author.key_name, "source": new.source, "model": summary.model if summary else None},
                sources=checked[1],
                valid_from=_seconds(new.valid_from),
                valid_until=_seconds(new.valid_until),
                entities=new.entities,
                embedded=embedded,
                columns={"idempotency_key": key, "request_digest": key and _digest(new)},
            )
            revision.write([draft])
            return rows.as_capsule(rows.find(revision.db, author.tenant, [draft.id])[draft.id], revision.now_s)

    def correct(self, author: Author, seen: Row, correction: Correction) -> Revised:
        """`seen` is the capsule as the request found it. Of two corrections that overlap, the second is refused."""
        if len(correction.text) > MAX_TEXT_CHARS:
            raise ApiError(400, f"A capsule holds at most {MAX_TEXT_CHARS} characters. Add it as a document.")
        if seen.is_unshared:
            raise ApiError(409, "It is unshared, and so are its words. Add what may be known as a new capsule.")
        if seen.kind == "passage" and seen.position is None and seen.status == "stale":
            raise ApiError(409, "Its document no longer has this passage. Correct the document, or add a note.")
        if seen.kind == "passage" and correction.depends_on is not None:
            raise ApiError(400, "A passage depends on its document alone. Leave out `depends_on`.")
        (embedded,) = self.embedded([(correction.text, seen.kind)])
        with self.revise(author.tenant) as revision:
            row = changeable(revision, author, seen.id, correction.subject, correction.if_version or seen.version)
            wanted = correction.depends_on
            _refuse_cycle(revision, row.id, wanted or [])
            wanted = [source["id"] for source in row.based_on] if wanted is None else wanted
            sources = _sources(revision.db, author.tenant, row.subject, wanted, revision.now_s)
            valid_until = _seconds(correction.valid_until)
            if "valid_until" not in correction.model_fields_set and (row.valid_until or 0) > revision.now_s:
                valid_until = row.valid_until
            valid_from = _seconds(correction.valid_from)
            if "valid_from" not in correction.model_fields_set and (row.valid_from or 0) > revision.now_s:
                valid_from = row.valid_from
            draft = redraft(
                row,
                kind="passage" if row.kind == "passage" else "note",  # No rebuild may write over a person's words.
                text=correction.text,
                trust=label(author, correction.trust, row.trust),
                provenance={
                    "key": author.key_name,
                    "source": correction.source or (row.provenance.get("source") if row.kind == "passage" else None),
                    "digest": row.provenance.get("digest"),
                },
                sources=sources,
                valid_from=valid_from,
                valid_until=valid_until,
                entities=correction.entities,
                embedded=embedded,
            )
            _spread(revision, row)
            revision.write([draft])
            return revision.finish(row.id, self.readers)

    def expire(self, author: Author, capsule_id: str, request: Withdrawal) -> Revised:
        with self.revise(author.tenant) as revision:
            row = changeable(revision, author, capsule_id, request.subject, request.if_version)
            if row.status != "expired":
                _expire(revision, row)
            return revision.finish(row.id, self.readers)

    def distrust(self, author: Author, capsule_id: str, request: Withdrawal) -> Revised:
        """Its next version has the same words and is untrusted. One that is out of use only loses the label."""
        with self.revise(author.tenant) as revision:
            row = changeable(revision, author, capsule_id, request.subject, request.if_version)
            if row.status == "valid" and not row.is_unshared:
                sources = rows.find(revision.db, row.tenant, [source["id"] for source in row.based_on]).values()
                parts = [each for each in rows.passages(revision.db, row.tenant, row.id) if each.status == "valid"]
                _spread(revision, row)
                revision.write([redraft(row, trust="untrusted", sources=list(sources))])
                document = list(rows.find(revision.db, row.tenant, [row.id]).values())
                revision.write([redraft(each, sources=document) for each in parts])
            else:
                revision.update([{"id": row.id, "trust": "untrusted"}])
            return revision.finish(row.id, self.readers)

    def share(self, author: Author, capsule_id: str) -> Capsule:
        with self.revise(author.tenant) as revision:
            row = changeable(revision, author, capsule_id, None, None)
            if row.subject and not row.is_unshared:
                raise ApiError(400, "The capsule is one subject's. Add what everyone may know as a new capsule.")
            if row.is_unshared:
                shared = {"provenance": row.provenance | {"shared_by": author.key_name or "curator"}}
                indexed = {"embedder": "" if row.status == "valid" else None, "serial": revision.serial}
                revision.update([{"id": row.id, "is_unshared": False, **shared, **indexed}])
                revision.wake_summaries([row.id])
            return rows.as_capsule(rows.managed(revision.db, author, capsule_id, None), revision.now_s)

    def expire_due(self, limit: int = 500) -> bool:
        """Record the windows that have closed. Returns whether there were any."""
        now_s = time.time()
        by_tenant = dict[str, list[str]]()
        due = sql.select(*capsules.c["tenant", "id"]).where(chores.HAS_EXPIRED)
        with self.engine.connect() as db:
            for tenant, capsule_id in db.execute(due.limit(limit), {"now_s": now_s}):
                by_tenant.setdefault(tenant, []).append(capsule_id)
        for tenant, ids in by_tenant.items():
            with self.revise(tenant) as revision:
                for row in rows.find(revision.db, tenant, ids).values():
                    if row.status == "valid" and rows.status_of(row, now_s) == "expired":
                        _expire(revision, row)
                self.readers.outdate(revision.db, tenant, revision.retired)
                revision.log_purge()
        return bool(by_tenant)

    def embed_due(self, limit: int = 64) -> bool:
        """Embed capsules that were written without, or under another model. Returns whether there were any."""
        name = signature(self.embedder.name)
        by_tenant: dict[str, list[Row]] = {}
        with self.engine.connect() as db:
            for row in db.execute(rows.LIGHT.where(chores.LACKS_EMBEDDING).limit(limit), {"embedder_name": name}):
                by_tenant.setdefault(row.tenant, []).append(row)
        for tenant, found in by_tenant.items():
            embedded = self.embedded([(row.text, row.kind) for row in found])
            with self.revise(tenant) as revision:
                for row, (_, vector) in zip(found, embedded, strict=True):
                    same = capsules.update().filter_by(number=row.number, tag=row.tag, status="valid")
                    revision.db.execute(same.values(embedding=vector, embedder=name, serial=revision.serial))
        return bool(by_tenant)


def label(author: Author, asked: Trust | None, default: Trust = "trusted") -> Trust:
    """Only a curator's words can be trusted."""
    if asked == "trusted" and not author.may_curate:
        raise ApiError(403, "Only a key with the role 'curate' writes trusted capsules. Leave out `trust`.")
    return (asked or default) if author.may_curate else "untrusted"


def need_curator(author: Author, subject: str | None) -> None:
    if not subject and not author.may_curate:
        raise ApiError(
            403, "Changing shared capsules needs the role 'curate'. Use a key that has it, or give a `subject`."
        )


def need_same_subject(row: Row, subject: str | None) -> None:
    if subject and not row.subject:
        raise ApiError(400, "The capsule is shared, so a change reaches every subject. Leave out `subject` to make it.")


def changeable(revision: Revision, author: Author, capsule_id: str, subject: str | None, version: int | None) -> Row:
    row = rows.managed(revision.db, author, capsule_id, subject)
    need_curator(author, row.subject)
    need_same_subject(row, subject)
    if version not in (None, row.version):
        raise ApiError(409, f"The capsule is at version {row.version}, not {version}. Read it again, and then decide.")
    return row


def _check_new(db: sql.Connection, author: Author, new: NewCapsule, key: str | None) -> Capsule | tuple[str, list[Row]]:
    now_s = time.time()
    tenant = author.tenant
    if key is not None and (row := db.execute(rows.LIGHT.filter_by(idempotency_key=key, tenant=tenant)).first()):
        if row.request_digest != _digest(new):
            raise key_reused()
        return rows.as_capsule(row, now_s)
    if new.id and new.id in (each if isinstance(each, str) else each.id for each in new.depends_on):
        raise ApiError(400, f"'{new.id}' would depend on itself, which is a cycle. Take it out of `depends_on`.")
    rows.refuse_reserved(new.id or "")
    if new.id and rows.find(db, tenant, [new.id]):
        raise ApiError(409, f"The id '{new.id}' is taken. Correct that capsule, or choose another id.")
    may_inherit = new.subject is None and author.may_curate
    sources = _sources(db, tenant, None if may_inherit else new.subject or "", new.depends_on, now_s)
    if len(subjects := {new.subject or "", *(source.subject for source in sources)} - {""}) > 1:
        raise ApiError(400, "Its sources belong to different subjects. Derive it from one subject's, and shared ones.")
    subject = subjects.pop() if subjects else ""
    need_curator(author, subject)
    label(author, new.trust)
    return subject, sources


def _sources(
    db: sql.Connection, tenant: str, subject: str | None, wanted: Sequence[str | Ref], now_s: float
) -> list[Row]:
    sources = rows.usable(db, tenant, subject, wanted, now_s)
    if seal := next((row for row in sources if row.kind == rows.SEAL), None):
        raise rows.no_such_capsule(seal.id)
    return sources


def _refuse_cycle(revision: Revision, capsule_id: str, wanted: Sequence[str | Ref]) -> None:
    """It walks all that depends on the capsule, stale or not."""
    sources = {each if isinstance(each, str) else each.id for each in wanted}
    seen = {capsule_id}
    level = {capsule_id}
    while level and sources:
        if looped := level & sources:
            raise ApiError(
                400, f"'{min(looped)}' is or depends on this capsule, so that would be a cycle. Leave it out."
            )
        level = rows.dependents(revision.db, revision.tenant, level).keys() - seen
        seen |= level


def _spread(revision: Revision, row: Row) -> None:
    revision.cascade([row.id])
    if row.kind == "passage":
        revision.outdate_document(row)


def _expire(revision: Revision, row: Row) -> None:
    _spread(revision, row)
    valid_until = min(row.valid_until or revision.now_s, revision.now_s)
    valid_from = row.valid_from if (row.valid_from or 0) < valid_until else None  # Its time had not yet come.
    revision.withdraw([row], "expired", valid_from=valid_from, valid_until=valid_until)


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _digest(new: NewCapsule) -> str:
    return digest_of(new.model_dump(mode="json", exclude_defaults=True))
