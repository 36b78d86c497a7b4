"""One transaction on a tenant's memory: new versions, all that goes stale by them, and the purge of their KV."""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import sqlalchemy as sql

from memplane.memory import purge_log, rows
from memplane.memory.capsule import Receipt, Ref, Trust, find_entities
from memplane.memory.sessions import quoting
from memplane.storage.capsule_tables import Embedding, capsules, history, links
from memplane.storage.database import Row, batches, count_up
from memplane.wire.errors import ApiError

_UNINDEXED = {"embedding": None, "embedder": None}


class Readers(Protocol):
    """Whatever else quotes capsules. It is told within the transaction."""

    def outdate(self, db: sql.Connection, tenant: str, refs: Collection[Ref]) -> list[str]:
        """Returns the actions that had been claimed on these versions."""

    def erase(
        self, db: sql.Connection, tenant: str, subject: str | None, refs: Collection[Ref]
    ) -> tuple[list[str], list[str]]:
        """Returns the subject's, which lose every payload, and the others that lose what was built on these."""


class Revised(NamedTuple):
    receipt: Receipt
    purge: int | None
    """Its number in the log, if any KV was ever made of what changed."""


@dataclass
class Draft:
    """A version to be written. Its trust and its window are narrowed to those of its sources."""

    id: str
    kind: str
    subject: str
    text: str
    trust: Trust
    provenance: Mapping[str, str | None]
    sources: Sequence[Row] = ()
    valid_from: float | None = None
    valid_until: float | None = None
    entities: list[str] | None = None
    position: int | None = None
    embedded: tuple[str, Embedding] | None = None
    """With the model's signature. Without it, that is done in the background."""
    replaces: Row | None = None
    columns: dict[str, Any] = field(default_factory=dict)


class Revision:
    def __init__(self, db: sql.Connection, tenant: str) -> None:
        """The tenant must be locked."""
        self.db = db
        self.tenant = tenant
        self.now_s = time.time()
        self.serial = count_up(db, f"revisions/{tenant}")
        self._stale: dict[str, None] = {}
        self._retired: dict[Ref, str] = {}  # With their tags.

    def write(self, drafts: Sequence[Draft]) -> None:
        values = [self.columns_of(draft) for draft in drafts]
        old = [draft.replaces for draft in drafts if draft.replaces]
        if fresh := [each for each in values if each["version"] == 1]:
            self.db.execute(capsules.insert(), fresh)
        if old:
            self._retired |= {rows.ref_of(row): row.tag for row in old}
            ended = [rows.as_capsule(row, self.now_s).model_dump() | {"status": "stale"} for row in old]
            self.db.execute(history.insert(), [self.history_row(capsule) for capsule in ended])
            self.update([each for each in values if each["version"] > 1])
            self.wake_summaries([row.id for row in old if row.status != "valid" or row.is_unshared])
        self.link(values)
        for draft in drafts:
            self._stale.pop(draft.id, None)

    def wake_summaries(self, returned: Iterable[str]) -> None:
        """Those that have been waiting for these sources."""
        waiting = rows.dependents(self.db, self.tenant, returned).values()
        stale = (row for row in waiting if (row.kind, row.status) == ("summary", "stale"))
        self.update([{"id": row.id, "rebuild_at": self.now_s} for row in stale])

    def columns_of(self, draft: Draft) -> dict[str, Any]:
        if draft.valid_from is not None and draft.valid_until is not None and draft.valid_until <= draft.valid_from:
            raise ApiError(400, "`valid_until` is not after `valid_from`. Correct one of them.")
        ends = [draft.valid_until, *(source.expires_at for source in draft.sources)]
        documents = [each.id for each in draft.sources if each.kind == "document" and draft.kind != "passage"]
        parts = [
            each for name in documents for each in rows.passages(self.db, self.tenant, name) if each.status == "valid"
        ]
        is_trusted = draft.trust == "trusted" and all(each.trust == "trusted" for each in (*draft.sources, *parts))
        is_private = draft.kind == "summary" and any(each.kind == "transcript" for each in draft.sources)
        is_unshared = _is_unshared(draft)
        embedder, embedding = (
            (None, None)
            if is_private or is_unshared or draft.kind in rows.NOT_RECALLED
            else draft.embedded or ("", None)
        )
        return {
            **{name: getattr(draft, name) for name in ("id", "kind", "subject", "text", "position")},
            "tenant": self.tenant,
            "version": draft.replaces.version + 1 if draft.replaces else 1,
            "tag": secrets.token_hex(4),
            "status": "valid",
            "trust": "trusted" if is_trusted else "untrusted",
            "valid_from": draft.valid_from,
            "valid_until": draft.valid_until,
            "expires_at": min((end for end in ends if end is not None), default=None),
            "rebuild_at": None,
            "created_at": draft.replaces.created_at if draft.replaces else self.now_s,
            "updated_at": self.now_s,
            "serial": self.serial,
            "based_on": [{"id": source.id, "version": source.version} for source in draft.sources],
            "entities": find_entities(draft.text) if draft.entities is None else draft.entities,
            "provenance": {name: value for name, value in draft.provenance.items() if value is not None},
            "embedder": embedder,
            "embedding": embedding,
            "is_unshared": is_unshared,
        } | draft.columns

    def history_row(self, capsule: Mapping[str, Any]) -> dict[str, Any]:
        return {"tenant": self.tenant, "id": capsule["id"], "version": capsule["version"], "capsule": capsule}

    def link(self, versions: Iterable[Mapping[str, Any]]) -> None:
        edges = [
            {"tenant": self.tenant, "id": each["id"], "version": each["version"]}
            | {"source_id": source["id"], "source_version": source["version"]}
            for each in versions
            for source in each["based_on"]
        ]
        if edges:
            self.db.execute(links.insert(), edges)

    def update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        """Each has an `id`, and all have the same columns."""
        if changes:
            one = capsules.update().where(capsules.c.tenant == self.tenant, capsules.c.id == sql.bindparam("which"))
            self.db.execute(one, [{**change, "which": change["id"]} for change in changes])

    def withdraw(self, found: Collection[Row], status: str = "stale", **columns: Any) -> None:
        """Take them out of use and out of the index. What depends on them is left to `cascade`."""
        self._retired |= {rows.ref_of(row): row.tag for row in found}
        if status == "stale":
            self._stale |= dict.fromkeys(row.id for row in found)
        rebuild_at = sql.case((capsules.c.kind == "summary", self.now_s)) if status == "stale" else None
        values = {"status": status, "serial": self.serial, "expires_at": None, "rebuild_at": rebuild_at}
        for numbers in batches(row.number for row in found):
            self.db.execute(
                capsules.update().where(capsules.c.number.in_(numbers)).values(values | _UNINDEXED | columns)
            )

    def cascade(self, ids: Iterable[str], *, spare_passages: bool = False) -> None:
        """Make stale all that was derived from these. Nothing valid depends on what is stale, so it stops there."""
        level = list(ids)
        while level:
            found = rows.dependents(self.db, self.tenant, level).values()
            valid = [row for row in found if row.status == "valid" and not (spare_passages and row.kind == "passage")]
            self.withdraw(valid)
            level = [row.id for row in valid]

    def outdate_document(self, passage: Row) -> None:
        """What was made from a whole document rests on each of its passages."""
        document = next(iter(rows.find(self.db, self.tenant, [passage.based_on[0]["id"]]).values()))
        if document.status == "valid":
            self.cascade([document.id], spare_passages=True)
            self.write([redraft(document)])

    def finish(self, capsule_id: str, readers: Readers) -> Revised:
        row = rows.find(self.db, self.tenant, [capsule_id])[capsule_id]
        claimed = readers.outdate(self.db, self.tenant, self._retired) if self._retired else []
        stale = [*self._stale, *sorted(quoting.readers_of(self.db, self.tenant, self._retired))]
        receipt = Receipt(id=row.id, version=row.version, stale=stale, claimed_actions=claimed)
        return Revised(receipt, self.log_purge())

    def log_purge(self) -> int | None:
        return purge_log.append(self.db, self.tenant, self._retired)

    @property
    def retired(self) -> Mapping[Ref, str]:
        return self._retired


def _is_unshared(draft: Draft) -> bool:
    """What a tool told a workflow may be one customer's, though it names no subject. So may what quotes that."""
    is_unowned = not draft.subject and "workflow" in draft.provenance
    may_quote = draft.kind != "finding" and any(source.is_unshared for source in draft.sources)
    return (is_unowned or may_quote) and "shared_by" not in draft.provenance


def redraft(row: Row, **changes: Any) -> Draft:
    """The next version of it, as it is but for these changes. Its `sources` must be given anew."""
    kept = ("id", "kind", "subject", "text", "trust", "provenance", "valid_from", "valid_until", "position", "entities")
    return Draft(**{name: getattr(row, name) for name in kept} | changes, replaces=row)
