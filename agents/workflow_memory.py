"""The capsules that a workflow's agents have before them, and what is written back when they are done."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from memplane.agents import sql_threads
from memplane.agents.ledger.change import Ledger, LedgerChange
from memplane.agents.ledger.reader import AWAITING, action_rows, is_memory_erased
from memplane.agents.roles.moves import WorkflowFailure
from memplane.agents.roles.transcript import EXCERPT_CHARS, excerpt, quoted_result
from memplane.agents.template import TemplateConfig
from memplane.agents.workflow import ENDED, Action, Outcome, Owner, shortened
from memplane.memory import prompt, rows
from memplane.memory.capsule import MAX_TEXT_CHARS, Ref
from memplane.memory.prompt import Entry
from memplane.memory.revision import Draft, Revision
from memplane.storage.database import Row
from memplane.storage.records import new_id
from memplane.wire.errors import ApiError

Recaller = Callable[[str, str, str, int], Awaitable[Sequence[str]]]
"""Takes a tenant, a subject, a query and a limit, and returns ids. Raises ConnectionError or WorkflowFailure."""

REBUILD_POLL_S = 1.0


class RecalledCapsules(NamedTuple):
    attempt: int = 0
    """How often the agents have had to begin again, because what they had read was corrected."""
    entries: Sequence[Entry] = ()


class WorkflowMemory:
    def __init__(self, ledger: Ledger, recall: Recaller) -> None:
        self._ledger = ledger
        self._recall = recall

    def load(self, owner: Owner, row: Row, template: TemplateConfig) -> RecalledCapsules | None:
        """None if the workflow has yet to read its capsules, or one of them no longer holds."""
        if row.memory is None:
            return None if template.reads_memory or row.subject else RecalledCapsules()
        if is_memory_erased(row):
            return None
        try:
            with self._ledger.engine.connect() as db:
                found = rows.usable(db, owner.tenant, None, _refs(row), time.time())
        except ApiError:
            return None
        return RecalledCapsules(row.memory["attempt"], list(map(Entry.of, found)))

    async def renew(self, owner: Owner, row: Row, template: TemplateConfig) -> None:
        """Read them, as they are now. Raises WorkflowFailure."""
        ids = (
            await self._recall(owner.tenant, row.subject or "", row.task, template.recall.limit)
            if template.recall
            else ()
        )
        while True:
            try:
                return await sql_threads.write(self._read_if_unchanged, owner, row, template, ids)
            except rows.BeingRebuilt:
                await asyncio.sleep(REBUILD_POLL_S)
            except ApiError as refusal:
                raise WorkflowFailure(f"The template's `capsules` cannot be read. {refusal.message}") from None

    def finish(self, owner: Owner, seen: Row, report: str, findings: Sequence[Action] | None) -> bool:
        """End the workflow, and remember it unless `findings` is None. False if its memory was corrected first."""
        with self._ledger.change(owner) as change:
            if (row := change.row).status in ENDED:
                return True
            if is_memory_erased(row):
                return False
            try:
                sources = rows.usable(change.db, owner.tenant, None, _refs(seen), change.now_s)
            except ApiError:
                return False
            if findings is not None:
                remembered = _write_back(change, [each for each in sources if each.kind != rows.SEAL], findings, report)
                change.update(memory=(row.memory or {}) | {"remembered": remembered})
            change.set_status("succeeded", report)
        return True

    def _read_if_unchanged(self, owner: Owner, seen: Row, template: TemplateConfig, recalled: Sequence[str]) -> None:
        with self._ledger.change(owner) as change:
            if change.row.status not in ENDED and change.row.memory == seen.memory:
                _read(change, template.capsules, recalled)


def _refs(row: Row) -> list[Ref]:
    return [Ref(**ref) for name in ("capsules", "seal") for ref in (row.memory or {}).get(name, ())]


def _read(change: LedgerChange, named: Sequence[str], recalled: Sequence[str]) -> None:
    db = change.db
    tenant = change.owner.tenant
    row = change.row
    matches = (
        each for each in rows.find(db, tenant, recalled).values() if rows.status_of(each, change.now_s) == "valid"
    )
    refs = [entry.ref for entry in prompt.select(db, tenant, row.subject or "", named, matches, change.now_s)]
    seal = [dict(prompt.make_seal(db, tenant, row.subject).ref)] if row.subject else []
    for action in action_rows(db, change.owner, AWAITING) if row.memory else ():
        change.refuse(action, Outcome("denied", "It was planned on memory that no longer holds."), "memory")
    change.note_reads(refs)
    attempt = row.memory["attempt"] + 1 if row.memory else 0
    change.update(memory={"attempt": attempt, "capsules": list(map(dict, refs)), "seal": seal})


def _write_back(change: LedgerChange, sources: Sequence[Row], findings: Sequence[Action], report: str) -> list[str]:
    """All of it is untrusted: tools and models wrote it."""
    db = change.db
    tenant = change.owner.tenant
    row = change.row
    revision = Revision(db, tenant)
    subject = row.subject or ""
    ids = dict[str, None]()
    origin = {"workflow": row.id} | ({} if subject else {"shared_by": f"the template {row.template}"})
    for action in findings:
        text = f"{action.tool} {excerpt(action.arguments)} returned: {shortened(quoted_result(action), EXCERPT_CHARS)}"
        # The same finding is stored once, for as long as it stays valid.
        same = rows.of_kind(db, tenant, subject, "finding", text)
        if not (capsule_id := next((each.id for each in same if rows.status_of(each, change.now_s) == "valid"), "")):
            capsule_id = new_id("cap")
            provenance = origin | {"action": action.id, "tool": action.tool}
            revision.write([Draft(capsule_id, "finding", subject, text, "untrusted", provenance, sources)])
        ids[capsule_id] = None
    sources = list(({each.id: each for each in sources} | rows.find(db, tenant, ids)).values())
    text = f"Task: {excerpt(row.task)}\nOutcome: {shortened(report, MAX_TEXT_CHARS // 2)}"
    summary = Draft(new_id("cap"), "summary", subject, text, "untrusted", origin, sources)
    revision.write([summary])
    return [*ids, summary.id]
