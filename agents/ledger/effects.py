"""The effect ledger: a call is claimed, and its budget spent, in one transaction before it is sent.

pending ──> claimed ──> executed, failed, in_doubt
  │  ^         └──> pending again, if the answer was lost and a second send can do no harm
  v  │
awaiting_approval ──> denied
"""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sql

from memplane.agents.authority.scope import Denial, Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger.change import CHECK_THE_TOOL, Ledger, LedgerChange
from memplane.agents.ledger.reader import (
    AWAITING,
    PENDING,
    action_row,
    action_rows,
    as_action,
    count_actions,
    is_memory_erased,
)
from memplane.agents.roles.moves import WorkflowFailure
from memplane.agents.workflow import ENDED, Action, Call, Outcome, Owner
from memplane.memory import rows
from memplane.storage.database import Row
from memplane.storage.workflow_tables import actions, workflows
from memplane.wire.errors import ApiError

OnHeld = Callable[[Owner, str], None]
"""Called with the id of an action that has begun to await approval, after the commit and on its thread."""

MAX_SENDS = 3
_COUNTS_AS_A_CALL = actions.c.claimed_at.is_not(None) | actions.c.counted_digest.is_not(None) & (PENDING | AWAITING)
_MAY_HAVE_ACTED = (
    actions.c.status.in_(["failed", "in_doubt"]) & (actions.c.num_sends > 0) & actions.c.resolved_by.is_(None)
)


class Effects:
    def __init__(
        self, ledger: Ledger, config: WorkflowsConfig, worker: str, on_held: OnHeld = lambda owner, action_id: None
    ) -> None:
        self._ledger = ledger
        self._config = config
        self.worker = worker
        self._on_held = on_held

    def propose(self, owner: Owner, place: str, call: Call, untrusted: bool, veto: tuple[str, str] | None) -> Action:
        """Record the agents' call, once for each place. A `veto` is who has turned it down already, and why."""
        with self._ledger.change(owner) as change:
            if earlier := action_rows(change.db, owner, actions.c.place == place):
                return as_action(earlier[0])
            if is_memory_erased(change.row):
                raise WorkflowFailure("The call was drafted on memory that has been erased.")
            row = change.add_action(call, None, place=place, untrusted=untrusted)
            if change.row.status in ENDED:
                veto = "ledger", "The workflow has ended."
            return change.refuse(row, Outcome("denied", veto[1]), veto[0]) if veto else as_action(row)

    def claim(self, owner: Owner, action: Action, grant: Grant) -> int | None:
        """The number of the send that the caller must now make. Of any attempts at once, at most one gets it."""
        with self._ledger.change(owner) as change:
            if not _is_idle(row := action_row(change.db, owner, action.id)):
                return None
            if change.row.status not in ENDED and (outdated := _why_outdated(change, row)):
                change.refuse(row, Outcome("denied", outdated), "memory")
                return None
            try:
                if change.row.status in ENDED or change.row.expires_at <= change.now_s:
                    raise Denial("The workflow has ended.")
                if row.counted_digest not in (None, action.digest) or action.call.digest != action.digest:
                    raise Denial("The call differs from the one that was approved or first sent.")
                counted, why_approval = ({}, None) if row.counted_digest else _count(change, action, grant)
                if not row.counted_digest and not self._config.is_read_only(row.tool):
                    why_approval = _why_it_may_repeat(change, row) or why_approval
            except Denial as denial:
                change.refuse(row, Outcome("denied", str(denial)), "ledger")
                return None
            if not why_approval:
                claimed = {"claimed_at": row.claimed_at or int(change.now_s), "num_sends": row.num_sends + 1}
                change.move(row, "verdict", "allowed", "oracle", **counted, **claimed, sender=self.worker, reason=None)
                return row.num_sends + 1
            expires_at = min(round(change.now_s + grant.approval_timeout_s), change.row.expires_at)
            held = {"status": "awaiting_approval", "reason": why_approval, "expires_at": expires_at}
            change.move(row, "verdict", "awaiting_approval", "oracle", **counted, **held)
        self._on_held(owner, action.id)
        return None

    def refuse(self, owner: Owner, action_id: str, outcome: Outcome, decided_by: str) -> None:
        """One that has been claimed is left to its sender."""
        with self._ledger.change(owner) as change:
            if _is_idle(row := action_row(change.db, owner, action_id)):
                change.refuse(row, outcome, decided_by)

    def settle(self, owner: Owner, action_id: str, send: int, outcome: Outcome) -> None:
        """Record what became of a send. `in_doubt` stands for any lost answer."""
        with self._ledger.change(owner) as change:
            row = action_row(change.db, owner, action_id)
            is_read = self._config.is_read_only(row.tool)
            if row.sender and row.num_sends == send:
                if is_read and outcome.status == "in_doubt":
                    _record(change, row, Outcome("failed", outcome.reason))
                elif outcome.status == "in_doubt":
                    self._lose(change, row, outcome.reason)
                elif outcome.status == "failed" and send > 1 and not is_read:
                    _record(
                        change, row, Outcome("in_doubt", f"Sent again, it failed: {outcome.reason} {CHECK_THE_TOOL}")
                    )
                else:
                    _record(change, row, outcome)
            elif outcome.status == "executed" and row.status != "executed" and not is_read:
                _record(change, row, outcome)  # The sender had been given up for dead, and has the truth after all.

    def abandon(self, worker: str, action_id: str | None = None) -> None:
        """The worker will not report on its sends, or on this one."""
        which = [actions.c.sender == worker, *([actions.c.id == action_id] if action_id else [])]
        with self._ledger.engine.connect() as db:
            found = db.execute(sql.select(*workflows.c["tenant", "id"]).join(actions).where(*which).distinct()).all()
        for owner in (Owner(*each) for each in found):
            with self._ledger.change(owner) as change:
                for row in action_rows(change.db, owner, *which):
                    self._lose(change, row, "The worker stopped while the call was under way.")

    def _lose(self, change: LedgerChange, row: Row, cause: str | None) -> None:
        is_read = self._config.is_read_only(row.tool)
        is_harmless = is_read or self._config.idempotency_argument(row.tool)
        if is_harmless and row.num_sends < MAX_SENDS and change.row.status not in ENDED:
            change.move(row, "effect", "unanswered", None, sender=None, reason=f"{cause} It will be sent again.")
        else:
            _record(
                change, row, Outcome("failed", cause) if is_read else Outcome("in_doubt", f"{cause} {CHECK_THE_TOOL}")
            )


def _is_idle(row: Row) -> bool:
    return row.status == "pending" and row.sender is None


def _why_outdated(change: LedgerChange, row: Row) -> str | None:
    try:
        rows.usable(change.db, change.owner.tenant, change.row.subject or "", as_action(row).based_on, change.now_s)
    except ApiError as refusal:
        return f"It was planned on memory that does not hold. {refusal.message}"
    return None


def _why_it_may_repeat(change: LedgerChange, row: Row) -> str | None:
    """A submission's own list was written before any error, so none of its calls is a second try."""
    if not change.row.uses_agents and row.place is not None:
        return None
    unsure = action_rows(change.db, change.owner, actions.c.tool == row.tool, _MAY_HAVE_ACTED, limit=1)
    return f"The earlier call {unsure[0].id} of {row.tool} may have taken effect. Check that first." if unsure else None


def _count(change: LedgerChange, action: Action, grant: Grant) -> tuple[dict[str, Any], str | None]:
    """The columns that count the call against its limits, and why it needs approval. Raises Denial."""
    if grant.max_calls is not None:
        same_tool = actions.c.tool == action.tool
        if count_actions(change.db, change.owner, same_tool, _COUNTS_AS_A_CALL) >= grant.max_calls:
            raise Denial(f"The template's max_calls for {action.tool} is {grant.max_calls}, and that is spent.")
    why_approval = grant.why_approval
    for charge in grant.charges:
        total = change.total_with(charge.budget, charge.amount)
        brings = f"It would bring the total of '{charge.argument}' to {total:f}"
        if charge.most is not None and total > charge.most:
            raise Denial(f"{brings}, and the most is {charge.most:f}.")
        if charge.most_unapproved is not None and total > charge.most_unapproved:
            why_approval = f"{brings}. Above {charge.most_unapproved:f}, that needs approval."
    spent = {charge.budget: str(charge.amount) for charge in grant.charges}
    return {"counted_digest": action.digest, "spent": spent}, why_approval


def _record(change: LedgerChange, row: Row, outcome: Outcome) -> None:
    change.move(
        row, "effect", outcome.status, None, **vars(outcome), sender=None, decided_by=row.approved_by or "oracle"
    )
