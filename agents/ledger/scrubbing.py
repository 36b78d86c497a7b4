"""What an erasure takes out of a workflow."""

from collections.abc import Collection

from memplane.agents.ledger.change import ERASED_ACTION, LedgerChange
from memplane.agents.ledger.reader import Condition, action_rows
from memplane.agents.workflow import ENDED, Step, attempt_prefix
from memplane.memory.capsule import Ref
from memplane.storage.workflow_tables import actions, audit_entries, events

ERASED_TEXT = "[erased]"
_ERASED_EVENT = {"erased": True}
_ERASED_WORKFLOW: dict[str, object] = dict.fromkeys(("subject", "result", "error", "kv", "memory"))
_ERASED_WORKFLOW |= {"task": "", "parameters": {}, "steps": [], "submission_digest": "", "token": "", "is_erased": True}


def erase(change: LedgerChange) -> None:
    """Cancel it, and keep only its ids and statuses."""
    if change.row.status not in ENDED:
        change.set_status("cancelled")
    change.audit("workflow", "erased", {})
    change.update(**_ERASED_WORKFLOW)
    change.db.execute(actions.update().filter_by(workflow_id=change.row.id).values(ERASED_ACTION))
    change.db.execute(events.update().filter_by(workflow_id=change.row.id).values(data=_ERASED_EVENT))
    _erase_payloads(change)


def redact(change: LedgerChange, refs: Collection[Ref], planned: Collection[str]) -> None:
    """Take what its agents wrote with these versions before them. `planned` are the actions that rest on those.

    The task stays, and so does every call that was sent. A workflow that is under way plans again.
    """
    db = change.db
    row = change.row
    if row.is_erased:
        return
    is_current = any(Ref(**ref) in refs for ref in row.memory["capsules"])
    is_current |= bool(row.memory.get("is_erased"))
    steps = [
        step | {"output": ERASED_TEXT, "answer": None, "problem": None}
        if is_current or not step["place"].startswith(attempt_prefix(row.memory["attempt"]))
        else step
        for step in row.steps
    ]
    change.update(steps=steps, kv=None)
    drafts = {each.id for each in action_rows(db, change.owner, actions.c.claimed_at.is_(None)) if each.id in planned}
    db.execute(actions.update().where(actions.c.id.in_(drafts)).values(ERASED_ACTION))
    _erase_payloads(change, audit_entries.c.action_id.in_(drafts))
    ending = {name: ERASED_TEXT for name in ("result", "error") if is_current and getattr(row, name)}
    if is_current:
        change.update(**ending, memory=row.memory | {"capsules": [], "remembered": [], "is_erased": True})
        _erase_payloads(change, audit_entries.c.kind == "workflow", audit_entries.c.event.in_(ENDED))
    shown = (Step.model_validate(step).model_dump() for step in steps)
    for event in db.execute(events.select().filter_by(workflow_id=row.id).order_by(events.c.number)).all():
        if event.type == "step":
            data = next(shown)
        elif event.type == "action":
            data = _ERASED_EVENT if event.data.get("id") in drafts else event.data
        else:
            data = event.data | ending if event.data["status"] in ENDED else event.data
        if data != event.data:
            db.execute(events.update().filter_by(workflow_id=row.id, number=event.number).values(data=data))
    change.audit("workflow", "redacted", {})


def _erase_payloads(change: LedgerChange, *conditions: Condition) -> None:
    entries = audit_entries.update().filter_by(workflow_id=change.row.id).where(*conditions)
    change.db.execute(entries.values(salt=None, payload=None))
