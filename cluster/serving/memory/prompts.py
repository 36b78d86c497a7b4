"""Chooses the capsules of a prompt, by name and by utility, and reads them as they are at this moment."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import sqlalchemy as sql

from memplane.memory import prompt, purge_log, rows
from memplane.memory.capsule import Ref
from memplane.memory.prompt import Entry
from memplane.memory.purge_log import Place
from memplane.memory.recall.index import Found, content_of
from memplane.memory.recall.search import Searcher
from memplane.memory.recall.usage import UsageHistory
from memplane.memory.recall.utility import ReuseEstimate, utility
from memplane.memory.store import Store

if TYPE_CHECKING:
    from memplane.cluster.serving.replica_set import ReplicaSet

CANDIDATES_PER_PLACE = 3


class Prompts:
    def __init__(self, store: Store, searcher: Searcher, usage_history: UsageHistory) -> None:
        self._engine = store.engine
        self._searcher = searcher
        self._usage_history = usage_history

    def search(self, tenant: str, subject: str, query: str, limit: int) -> list[Found]:
        """It blocks."""
        return self._searcher.search(tenant, subject, query, limit)

    async def recall(self, model: "ReplicaSet", tenant: str, subject: str, query: str, limit: int) -> list[str]:
        """The most useful first. It gives more than `limit`, in case some are in the prompt already."""
        roots = model.roots()

        def find() -> tuple[list[Found], dict[str, Place]]:
            found = self.search(tenant, subject, query, CANDIDATES_PER_PLACE * limit)
            with self._engine.connect() as db:
                return found, purge_log.find_places(db, tenant, [each.row.id for each in found], roots)

        found, places = await asyncio.to_thread(find)
        now_s = time.time()

        def score(each: Found) -> float:
            place = places.get(each.row.id)
            uses = self._usage_history.uses(tenant, each.row.id, now_s)
            estimates = [ReuseEstimate(*shares) for shares in model.estimate_reuse(*place)] if place else []
            return utility(each.row, each.relevance, uses, estimates, now_s)

        return [each.row.id for each in sorted(found, key=score, reverse=True)]


def assemble(
    engine: sql.Engine,
    tenant: str,
    subject: str,
    named: Sequence[str | Ref],
    recalled: Sequence[str] = (),
    limit: int = 0,
) -> list[Entry]:
    """With up to `limit` of those recalled. It blocks, and raises ApiError."""
    with engine.connect() as db:
        found = rows.find(db, tenant, recalled)
        now_s = time.time()
        entries = prompt.select(db, tenant, subject, named, [], now_s)
        present = {content_of(entry.text) for entry in entries}
        more = [found[each] for each in recalled if each in found and content_of(found[each].text) not in present]
        if more := [row for row in more if rows.status_of(row, now_s) == "valid"][:limit]:
            entries += prompt.select(db, tenant, subject, [], more, now_s)
    return [*entries, prompt.ensure_seal(engine, tenant, subject)] if subject else entries


def confirm(engine: sql.Engine, tenant: str, quoted: Sequence[str | Ref]) -> tuple[str, list[Entry]]:
    """The subject and the entries of a prompt of the cluster's own. It blocks, and raises ApiError."""
    with engine.connect() as db:
        found = rows.usable(db, tenant, None, quoted, time.time())
    return max((row.subject for row in found), default=""), list(map(Entry.of, found))
