"""Summaries that have gone stale, and their next versions. The caller asks the model."""

import time
from typing import NamedTuple

from memplane.memory import chores, rows
from memplane.memory.revision import redraft
from memplane.memory.store import Store, Summary
from memplane.storage.capsule_tables import capsules
from memplane.storage.database import Row
from memplane.wire.errors import ApiError

INSTRUCTION = "Summarise the memory above in a few sentences. Keep every name, number and identifier exactly as it is."
MAX_TOKENS = 256
SECOND_TRY_TOKENS = 1024
LEASE_S = 300.0  # If its rebuilder dies or fails, another tries after this long.
WAIT_FOR_SOURCES_S = 2.0


class Rebuild(NamedTuple):
    summary: Row
    sources: list[Row]
    """Those that are valid."""
    expired: list[Row]
    """It goes on depending on them, so that it hears if they return."""


def take_rebuild(store: Store) -> Rebuild | None:
    """The summary that has waited longest, of those that need not wait for a source."""
    due = rows.LIGHT.where(chores.AWAITS_REBUILD).order_by(capsules.c.rebuild_at).limit(1)
    while True:
        with store.engine.connect() as db:
            if not (row := db.execute(due, {"now_s": time.time()}).first()):
                return None
            sources = rows.find(db, row.tenant, [each["id"] for each in row.based_on]).values()
            now_s = time.time()
        statuses = {source.id: rows.status_of(source, now_s) for source in sources}
        valid = [source for source in sources if statuses[source.id] == "valid"]
        expired = [source for source in sources if statuses[source.id] == "expired"]
        # A passage that its document has lost is the one source that cannot return.
        is_waiting = any(
            statuses[each.id] in ("stale", "unshared") and not (each.kind == "passage" and each.position is None)
            for each in sources
        )
        if rows.status_of(row, now_s) == "expired" or "workflow" in row.provenance:  # No summary can replace a report.
            put_off(store, row, None)
        elif any(source.rebuild_at for source in sources):
            put_off(store, row, WAIT_FOR_SOURCES_S)
        elif upcoming := [source.valid_from for source in sources if statuses[source.id] == "upcoming"]:
            put_off(store, row, min(max(upcoming) - now_s, LEASE_S))
        elif is_waiting or not valid:
            put_off(store, row, None, row.rebuild_at)
        elif put_off(store, row, LEASE_S, row.rebuild_at):
            return Rebuild(row, valid, expired)


def put_off(store: Store, summary: Row, delay_s: float | None, if_due_at: float | None = None) -> bool:
    """For good, with no `delay_s`."""
    same = capsules.update().filter_by(number=summary.number, tag=summary.tag, status="stale")
    same = same if if_due_at is None else same.filter_by(rebuild_at=if_due_at)
    with store.engine.begin() as db:
        return db.execute(same.values(rebuild_at=None if delay_s is None else time.time() + delay_s)).rowcount > 0


def finish_rebuild(store: Store, rebuild: Rebuild, summary: Summary) -> None:
    """Raises ApiError if a source has changed meanwhile."""
    (embedded,) = store.embedded([(summary.text, "summary")])
    old = rebuild.summary
    with store.revise(old.tenant) as revision:
        row = rows.find(revision.db, old.tenant, [old.id]).get(old.id)
        if row and (row.tag, row.status) == (old.tag, "stale"):
            summary.check(revision)
            sources = rows.usable(
                revision.db, row.tenant, row.subject, list(map(rows.ref_of, rebuild.sources)), revision.now_s
            )
            expired = rows.find(revision.db, row.tenant, [each.id for each in rebuild.expired]).values()
            if any(rows.status_of(each, revision.now_s) != "expired" for each in expired):
                raise ApiError(409, "A source has returned meanwhile.")
            sources += expired
            trust = "untrusted" if "untrusted" in (row.trust, summary.trust) else "trusted"
            changes = {"text": summary.text, "entities": None, "provenance": row.provenance | {"model": summary.model}}
            revision.write([redraft(row, **changes, trust=trust, sources=sources, embedded=embedded)])
