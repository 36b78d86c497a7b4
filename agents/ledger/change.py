"""One transaction on one workflow. Its changes, events and audit entries are stored together or not at all."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal, localcontext
from functools import cached_property
from typing import Any

import sqlalchemy as sql
from prometheus_client import Counter

from memplane.agents.audit import Entry, Kind, payload_digest
from memplane.agents.ledger.reader import (
    AWAITING,
    PENDING,
    action_rows,
    as_action,
    may_have_acted,
    no_such_workflow,
    workflow_row,
)
from memplane.agents.workflow import ENDED, Action, Call, Outcome, Owner, Status
from memplane.memory.capsule import Ref
from memplane.storage.capsule_tables import reads
from memplane.storage.database import Row, lock_tenant, upsert
from memplane.storage.records import new_id
from memplane.storage.workflow_tables import actions, audit_entries, audit_heads, budgets, events, workflows

OnChange = Callable[[Owner, int | None], None]
"""Called after the commit and on its thread, with the number of the run that should now start, if one should."""

CHECK_THE_TOOL = "Check at the tool whether it took effect, then resolve it."
ERASED_ACTION: dict[str, Any] = {
    "arguments": {},
    "reason": None,
    "result": None,
    "counted_digest": None,
    "based_on": [],
}
_SUM_DIGITS = 80
_DENIALS = Counter(
    "memplane_denials",
    "Actions that were denied. `by` is `token`, `oracle`, `ledger`, `memory`, `validator`, `approver` or `timeout`.",
    ["by"],
)
for _decider in ("token", "oracle", "ledger", "memory", "validator", "approver", "timeout"):
    _DENIALS.labels(_decider)


class Ledger:
    def __init__(self, engine: sql.Engine, on_change: OnChange = lambda owner, run: None) -> None:
        self.engine = engine
        self._on_change = on_change

    @contextmanager
    def change(self, owner: Owner, *, is_new: bool = False) -> Iterator["LedgerChange"]:
        with self.engine.begin() as db:
            if not (head := lock_tenant(db, owner.tenant, is_new=is_new)):
                raise no_such_workflow()
            change = LedgerChange(db, owner, *head)
            yield change
        self._on_change(owner, change.woken_run)


class LedgerChange:
    def __init__(self, db: sql.Connection, owner: Owner, num_entries: int, last_hash: str) -> None:
        self.db = db
        self.owner = owner
        self.now_s = time.time()
        self.woken_run: int | None = None
        self._num_entries = num_entries
        self._last_hash = last_hash

    @cached_property
    def row(self) -> Row:
        """The workflow as this change first saw it."""
        return workflow_row(self.db, self.owner)

    def update(self, **values: Any) -> None:
        mine = workflows.update().filter_by(id=self.row.id)
        self.db.execute(mine.values(values | {"updated_at": int(self.now_s)}))

    def set_status(self, status: Status, result: str | None = None, error: str | None = None) -> None:
        """Ending a workflow revokes its token: what is not being sent is denied, and nothing more can be claimed."""
        values: dict[str, Any] = {"status": status, "result": result, "error": error}
        if status in ENDED:
            for row in action_rows(self.db, self.owner, PENDING | AWAITING, actions.c.sender.is_(None)):
                self.refuse(row, Outcome("denied", "The workflow ended before the call was sent."), "ledger")
            self.update(expires_at=None, woken_at=None)
            self.audit("workflow", status, {"result": result, "error": error})
        self.update(**values)
        self.emit("status", values)

    def wake(self) -> None:
        """Give a waiting workflow a new run. One that has a run needs none, since that will see this change."""
        if self.row.status == "waiting" and self.woken_run is None:
            self.woken_run = self.row.num_runs + 1
            self.update(num_runs=self.woken_run, woken_at=int(self.now_s))
            self.set_status("running")

    def add_action(self, call: Call, proposed_by: str | None, **values: Any) -> Row:
        values |= {"id": new_id("act"), "workflow_id": self.owner.workflow_id, "status": "pending"}
        values |= call.model_dump() | {"proposed_by": proposed_by} | self._erased
        row = self.db.execute(actions.insert().values(values).returning(actions)).one()
        self.note_reads(call.based_on, row.id)
        action = as_action(row)
        self.emit("action", action.model_dump())
        proposal = action.model_dump(include={"tool", "arguments", "digest", "untrusted", "based_on"})
        self.audit("proposal", "proposed", proposal, row.id, proposed_by)
        return row

    def note_reads(self, refs: Iterable[Ref], action_id: str = "") -> None:
        """So that a correction finds the action, and an erasure the workflow."""
        reader = {"tenant": self.owner.tenant, "workflow_id": self.owner.workflow_id, "action_id": action_id}
        for ref in refs:
            upsert(self.db, reads, reader | dict(ref), replace=False)

    def move(self, row: Row, kind: Kind, event: str, actor: str | None, **values: Any) -> Action:
        """Change an action. One that is known to have had no effect gives back what it had spent."""
        update = actions.update().filter_by(id=row.id).values(values | self._erased)
        moved = self.db.execute(update.returning(actions)).one()
        before, after = ((each.spent or {}) if may_have_acted(each) else {} for each in (row, moved))
        if before != after:
            self._spend(before, -1)
            self._spend(after, +1)
        action = as_action(moved)
        if action.status != row.status:
            self.emit("action", action.model_dump())
        payload = action.model_dump(include={"tool", "digest", "reason", "result"})
        self.audit(kind, event, payload | ({"text": action.text} if action.text else {}), row.id, actor)
        return action

    def refuse(self, row: Row, outcome: Outcome, decided_by: str, event: str | None = None) -> Action:
        """Settle an action that is not being sent. One that was sent before may have taken effect then."""
        if row.num_sends:
            outcome = Outcome(
                "in_doubt", f"It got no answer, and was not sent again: {outcome.reason} {CHECK_THE_TOOL}"
            )
        if outcome.status == "denied":
            _DENIALS.labels("approver" if event == "rejected" else decided_by).inc()
        values = vars(outcome) | {"decided_by": decided_by, "expires_at": None}
        return self.move(row, "verdict", event or outcome.status, decided_by, **values)

    def total_with(self, budget: str, amount: Decimal) -> Decimal:
        with localcontext(prec=_SUM_DIGITS):
            return Decimal(self.db.scalar(sql.select(budgets.c.spent).filter_by(key=budget)) or 0) + amount

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        mine = {"workflow_id": self.owner.workflow_id}
        last = self.db.scalar(sql.select(sql.func.max(events.c.number)).filter_by(**mine)) or 0
        self.db.execute(events.insert(), mine | {"number": last + 1, "type": kind, "data": data})

    def audit(
        self, kind: Kind, event: str, payload: dict[str, Any], action_id: str | None = None, actor: str | None = None
    ) -> None:
        salt = secrets.token_hex(16)
        self._num_entries += 1
        entry = Entry(
            tenant=self.owner.tenant,
            number=self._num_entries,
            at_ms=int(1000 * self.now_s),
            kind=kind,
            event=event,
            workflow_id=self.owner.workflow_id,
            action_id=action_id,
            actor=actor,
            digest=payload_digest(salt, payload),
            hash="",
            salt=salt,
            payload=payload,
        )
        self._last_hash = entry.hash = entry.hash_after(self._last_hash)
        self.db.execute(audit_entries.insert(), dict(entry))
        head = {"number": entry.number, "hash": entry.hash}
        self.db.execute(audit_heads.update().filter_by(tenant=entry.tenant).values(head))

    @property
    def _erased(self) -> dict[str, Any]:
        """A call that was in flight at an erasure must not bring a payload back."""
        return ERASED_ACTION if self.row.is_erased else {}

    def _spend(self, amounts: Mapping[str, str], sign: int) -> None:
        for budget, text in amounts.items():
            amount = Decimal(text).copy_sign(sign)
            upsert(self.db, budgets, {"key": budget, "spent": str(self.total_with(budget, amount))})
