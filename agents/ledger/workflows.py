"""A workflow's life in the ledger.

queued ──> running <──> waiting        Each stretch of `running` is one run.
              └──> succeeded, failed, cancelled
"""

from typing import Any

import sqlalchemy as sql

from memplane.agents.ledger.change import Ledger, LedgerChange
from memplane.agents.ledger.reader import (
    AWAITING,
    PENDING,
    Authority,
    action_rows,
    as_action,
    count_actions,
    is_memory_erased,
    next_action_row,
)
from memplane.agents.outcome import ACTIONS_FAILED
from memplane.agents.workflow import ENDED, MAX_ACTIONS, Action, Call, Outcome, Owner, Status, Step, Submission
from memplane.storage.records import digest_of, key_reused
from memplane.storage.workflow_tables import actions, workflows
from memplane.wire.errors import ApiError

MAX_PER_TENANT = {("queued", "running"): 1000, ("waiting",): 10_000}


class Workflows:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def replayed(self, tenant: str, key: str | None, submission: Submission) -> Owner | None:
        """The workflow that this idempotency key has already made."""
        with self._ledger.engine.connect() as db:
            return _replayed(db, tenant, key, submission)

    def create(
        self,
        owner: Owner,
        submission: Submission,
        authority: Authority,
        expires_at: int,
        key_name: str | None = None,
        key: str | None = None,
    ) -> Owner:
        """Returns the workflow, which is an earlier one if another request has just used the idempotency key."""
        with self._ledger.change(owner, is_new=True) as change:
            if earlier := _replayed(change.db, owner.tenant, key, submission):
                return earlier
            _check_room(change)
            request = {name: value for name, value in vars(authority).items() if name != "token"}
            request |= {"subject": submission.subject, "open": submission.open}
            change.db.execute(
                workflows.insert().values(
                    **request,
                    **dict.fromkeys(("created_at", "updated_at", "woken_at"), int(change.now_s)),
                    id=owner.workflow_id,
                    tenant=owner.tenant,
                    key_name=key_name,
                    idempotency_key=key,
                    submission_digest=_submission_digest(submission),
                    token=authority.token,
                    uses_agents=submission.uses_agents,
                    status="queued",
                    steps=[],
                    expires_at=expires_at,
                    num_runs=1,
                )
            )
            change.woken_run = 1
            change.audit("workflow", "submitted", request, actor=key_name)
            change.set_status("queued")
            for index, call in enumerate(submission.actions or []):
                change.add_action(call, key_name, place=f"listed.{index}")
        return owner

    def append(self, owner: Owner, call: Call, key_name: str | None = None, key: str | None = None) -> Action:
        """Record one more of the caller's calls, or find the one that this idempotency key has already made."""
        with self._ledger.change(owner) as change:
            row = change.row
            if key is not None and (earlier := action_rows(change.db, owner, actions.c.idempotency_key == key)):
                if (action := as_action(earlier[0])).digest != call.digest or action.based_on != call.based_on:
                    raise key_reused()
                return action
            if not row.open or row.status in ENDED:
                raise ApiError(409, 'The workflow takes no more actions. Submit a new one with "open": true.')
            if count_actions(change.db, owner) >= MAX_ACTIONS:
                raise ApiError(409, f"A workflow holds at most {MAX_ACTIONS} actions. Close it and submit another.")
            change.wake()
            return as_action(change.add_action(call, key_name, idempotency_key=key))

    def note_started(self, owner: Owner, run: int) -> None:
        """DBOS has the run, and will see it through."""
        with self._ledger.engine.begin() as db:
            db.execute(workflows.update().filter_by(id=owner.workflow_id, num_runs=run).values(woken_at=None))

    def begin(self, owner: Owner) -> None:
        with self._ledger.change(owner) as change:
            if change.row.status == "queued":
                change.set_status("running")

    def add_step(self, owner: Owner, place: str, step: Step, answer: Any, kv: dict[str, Any]) -> None:
        """The first answer to be stored at a place stands for good."""
        with self._ledger.change(owner) as change:
            row = change.row
            is_wanted = row.status not in ENDED and not is_memory_erased(row)
            if is_wanted and all(stored["place"] != place for stored in row.steps):
                stored = step.model_dump() | {"place": place, "answer": answer}
                change.update(steps=[*row.steps, stored], kv=(row.kv or {}) | kv)
                change.emit("step", step.model_dump())
                if step.flag:
                    change.audit("flag", "unfounded_approval", {"flag": step.flag}, actor="observer")

    def rest(self, owner: Owner) -> bool:
        """End the run, unless there is more to do at once. Returns whether it has ended."""
        with self._ledger.change(owner) as change:
            return _rest(change)

    def close(self, owner: Owner) -> None:
        """Take no more actions from the caller."""
        with self._ledger.change(owner) as change:
            change.update(open=False)
            if change.row.status == "waiting" and not count_actions(change.db, owner, AWAITING):
                _conclude(change)

    def end(self, owner: Owner, status: Status, *, result: str | None = None, error: str | None = None) -> None:
        with self._ledger.change(owner) as change:
            if change.row.status not in ENDED:
                change.set_status(status, result, error)

    def expire(self, owner: Owner) -> None:
        """Deny the calls that nobody has approved in time, and fail the workflow if its own time is up."""
        with self._ledger.change(owner) as change:
            if (expires_at := change.row.expires_at) is not None and expires_at <= change.now_s:
                return change.set_status("failed", error="Its time is up. Submit it again, or raise limits.time_s.")
            for row in action_rows(change.db, owner, AWAITING, actions.c.expires_at <= change.now_s):
                change.refuse(row, Outcome("denied", "Nobody approved it in time."), "timeout")
                change.wake()


def _check_room(change: LedgerChange) -> None:
    for statuses, most in MAX_PER_TENANT.items():
        theirs = workflows.c.status.in_(statuses) & (workflows.c.tenant == change.owner.tenant)
        if change.db.execute(sql.select(sql.func.count()).where(theirs)).scalar_one() >= most:
            raise ApiError(
                429, f"{most} of your workflows are {' or '.join(statuses)}. Try again when some have ended."
            )


def _rest(change: LedgerChange) -> bool:
    row = change.row
    db = change.db
    owner = change.owner
    if row.status != "running":
        return True
    is_awaiting = count_actions(db, owner, AWAITING)
    if (count_actions(db, owner, PENDING) or not is_awaiting) if row.uses_agents else next_action_row(db, owner):
        return False
    if is_awaiting or row.open:
        change.set_status("waiting")
    else:
        _conclude(change)
    return True


def _conclude(change: LedgerChange) -> None:
    if num_bad := count_actions(change.db, change.owner, actions.c.status.in_(["failed", "in_doubt"])):
        change.set_status("failed", error=f"{num_bad} {ACTIONS_FAILED}")
    else:
        change.set_status("succeeded")


def _replayed(db: sql.Connection, tenant: str, key: str | None, submission: Submission) -> Owner | None:
    if key is None or not (row := db.execute(workflows.select().filter_by(tenant=tenant, idempotency_key=key)).first()):
        return None
    if row.submission_digest != _submission_digest(submission):
        raise key_reused()
    return Owner(tenant, row.id)


def _submission_digest(submission: Submission) -> str:
    return digest_of(submission.model_dump(exclude_defaults=True))
