"""What people decide: whether a call may be sent, and what became of one whose outcome is not certain."""

from memplane.agents.ledger.change import Ledger, LedgerChange
from memplane.agents.ledger.reader import action_row, as_action, is_own_call, is_resolvable
from memplane.agents.workflow import Action, ActionStatus, Approval, Outcome, Owner, Rejection, Resolution
from memplane.storage.database import Row
from memplane.wire.errors import ApiError

Decision = Approval | Rejection | Resolution
ANONYMOUS = "approver"


def decide(ledger: Ledger, owner: Owner, action_id: str, key_name: str | None, decision: Decision) -> Action:
    """`key_name` is None where no keys are set. A decision that is sent again changes nothing, and is no error."""
    person = key_name or ANONYMOUS
    with ledger.change(owner) as change:
        row = action_row(change.db, owner, action_id)
        if is_own_call(key_name, change.row.key_name, row):
            raise ApiError(403, "This key submitted the workflow or the call. Use another with the role 'approve'.")
        if _is_repeat(row, decision, person):
            return as_action(row)
        if isinstance(decision, Resolution):
            return _resolve(change, row, decision.outcome, person)
        _need(row, "awaiting_approval")
        if row.expires_at <= change.now_s:
            raise ApiError(409, "The time for approving this action has passed. It is denied.")
        if isinstance(decision, Rejection):
            action = change.refuse(row, Outcome("denied", _reason(decision, person)), person, "rejected")
        else:
            action = _approve(change, row, decision.digest, person)
        change.wake()
        return action


def _is_repeat(row: Row, decision: Decision, person: str) -> bool:
    if isinstance(decision, Approval):
        return row.approved_by == person and row.counted_digest == decision.digest
    if isinstance(decision, Rejection):
        return row.status == "denied" and row.decided_by == person and row.reason == _reason(decision, person)
    return row.resolved_by == person and row.status == decision.outcome


def _reason(rejection: Rejection, person: str) -> str:
    return f"Rejected by {person}: {rejection.reason}" if rejection.reason else f"Rejected by {person}."


def _approve(change: LedgerChange, row: Row, digest: str, person: str) -> Action:
    if not digest == row.counted_digest == as_action(row).digest:
        raise ApiError(409, "The digest is not this action's. Read the action again, and send its `digest`.")
    approved = {"status": "pending", "reason": None, "expires_at": None, "approved_by": person, "decided_by": person}
    return change.move(row, "verdict", "approved", person, **approved)


def _resolve(change: LedgerChange, row: Row, outcome: str, person: str) -> Action:
    if not is_resolvable(row):
        _need(row, "in_doubt")
    found = {"status": outcome, "reason": f"{person} found that it {outcome}.", "resolved_by": person}
    return change.move(row, "effect", f"resolved_{outcome}", person, **found, decided_by=person)


def _need(row: Row, status: ActionStatus) -> None:
    if row.status != status:
        raise ApiError(409, f"The action is {row.status}, and not {status}. Read the workflow again.")
