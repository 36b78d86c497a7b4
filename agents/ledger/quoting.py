"""What a change of memory does to the workflows that have read it, within that change's own transaction."""

from collections.abc import Collection

import sqlalchemy as sql

from memplane.agents.ledger.change import ERASED_ACTION, LedgerChange
from memplane.agents.ledger.reader import AWAITING, PENDING, action_rows
from memplane.agents.workflow import ENDED, Outcome, Owner
from memplane.memory.capsule import Ref
from memplane.storage.capsule_tables import reads
from memplane.storage.database import Row, batches, lock_tenant
from memplane.storage.workflow_tables import actions, audit_entries, events, workflows

_ERASED_WORKFLOW: dict[str, object] = dict.fromkeys(("subject", "result", "error", "kv", "memory"))
_ERASED_WORKFLOW |= {"task": "", "parameters": {}, "steps": [], "submission_digest": "", "is_erased": True}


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

    def erase(self, db: sql.Connection, tenant: str, subject: str | None, refs: Collection[Ref]) -> list[str]:
        """Cancel the subject's workflows and those that read these versions, and keep only their ids and statuses."""
        found = _reads(db, tenant, refs)
        ids = {read.workflow_id for read in found}
        if subject is not None:
            ids.update(db.scalars(sql.select(workflows.c.id).filter_by(subject=subject, tenant=tenant)))
        for workflow_id in ids:
            if (change := _change(db, tenant, workflow_id)).row.status not in ENDED:
                change.set_status("cancelled")
            change.audit("workflow", "erased", {})
        for some in batches(ids):
            db.execute(workflows.update().where(workflows.c.id.in_(some)).values(_ERASED_WORKFLOW))
            db.execute(actions.update().where(actions.c.workflow_id.in_(some)).values(ERASED_ACTION))
            db.execute(
                audit_entries.update().where(audit_entries.c.workflow_id.in_(some)).values(salt=None, payload=None)
            )
            db.execute(events.update().where(events.c.workflow_id.in_(some)).values(data={"erased": True}))
        if found:
            one = reads.delete().filter_by(tenant=tenant, id=sql.bindparam("which"), version=sql.bindparam("when"))
            db.execute(
                one, [{"which": name, "when": version} for name, version in {(each.id, each.version) for each in found}]
            )
        return sorted(ids)


def _reads(db: sql.Connection, tenant: str, refs: Collection[Ref]) -> list[Row]:
    wanted = {(ref.id, ref.version) for ref in refs}
    theirs = reads.select().where(reads.c.tenant == tenant)
    found = (db.execute(theirs.where(reads.c.id.in_(ids))) for ids in batches({ref.id for ref in refs}))
    return [read for some in found for read in some if (read.id, read.version) in wanted]


def _change(db: sql.Connection, tenant: str, workflow_id: str) -> LedgerChange:
    head = lock_tenant(db, tenant)
    assert head
    return LedgerChange(db, Owner(tenant, workflow_id), *head)
