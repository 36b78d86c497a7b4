"""What a change of memory does to the workflows that have read it, within that change's own transaction."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sql

from memplane.agents.ledger import scrubbing
from memplane.agents.ledger.change import LedgerChange
from memplane.agents.ledger.reader import AWAITING, PENDING, action_rows
from memplane.agents.workflow import Outcome, Owner
from memplane.memory.capsule import Ref
from memplane.storage.capsule_tables import reads
from memplane.storage.database import Row, batches, lock_tenant
from memplane.storage.workflow_tables import actions, workflows


class QuotingWorkflows:
    def outdate(self, db: sql.Connection, tenant: str, refs: Collection[Ref]) -> list[str]:
        """Deny the calls that wait, and wake their agents to plan again. Returns those that had been claimed."""
        causes = {read.action_id: read.id for read in _reads(db, tenant, refs) if read.action_id}
        summary = sql.select(*actions.c["id", "workflow_id", "claimed_at", "status"]).order_by(actions.c.number)
        found = [row for ids in batches(causes) for row in db.execute(summary.where(actions.c.id.in_(ids)))]
        for workflow_id in {row.workflow_id for row in found if row.status in ("pending", "awaiting_approval")}:
            change = _change(db, tenant, workflow_id)
            for row in action_rows(db, change.owner, PENDING | AWAITING, actions.c.sender.is_(None)):
                if row.id in causes:
                    reason = f"It was planned on a version of the capsule '{causes[row.id]}' that no longer holds."
                    change.refuse(row, Outcome("denied", reason), "memory")
                    change.wake()
            if change.woken_run:
                change.update(woken_at=0)  # No worker has heard of this change, so the next sweep must start the run.
        return [row.id for row in found if row.claimed_at]

    def erase(
        self, db: sql.Connection, tenant: str, subject: str | None, refs: Collection[Ref]
    ) -> tuple[list[str], list[str]]:
        """Call after `outdate`. Returns the subject's workflows, and the others whose agents had read these."""
        theirs = sql.select(workflows.c.id).filter_by(subject=subject, tenant=tenant)
        own = sorted(db.scalars(theirs)) if subject is not None else []
        found = _reads(db, tenant, refs)
        drafts = defaultdict[str, set[str]](set)
        for read in found:
            drafts[read.workflow_id].add(read.action_id)
        others = sorted({read.workflow_id for read in found if not read.action_id}.difference(own))
        for workflow_id in own:
            scrubbing.erase(_change(db, tenant, workflow_id))
        for workflow_id in others:
            scrubbing.redact(_change(db, tenant, workflow_id), refs, drafts[workflow_id])
        if found:
            one = reads.delete().filter_by(tenant=tenant, id=sql.bindparam("which"), version=sql.bindparam("when"))
            db.execute(
                one, [{"which": name, "when": version} for name, version in {(each.id, each.version) for each in found}]
            )
        return own, others


def _reads(db: sql.Connection, tenant: str, refs: Collection[Ref]) -> list[Row]:
    wanted = {(ref.id, ref.version) for ref in refs}
    theirs = reads.select().where(reads.c.tenant == tenant)
    found = (db.execute(theirs.where(reads.c.id.in_(ids))) for ids in batches({ref.id for ref in refs}))
    return [read for some in found for read in some if (read.id, read.version) in wanted]


def _change(db: sql.Connection, tenant: str, workflow_id: str) -> LedgerChange:
    head = lock_tenant(db, tenant)
    assert head
    return LedgerChange(db, Owner(tenant, workflow_id), *head)
