"""The stored truth about workflows and their actions. Each change is one transaction, its event included."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from memplane.agents.tokens import Owner
from memplane.agents.workflow import (
    ENDED,
    MAX_ACTIONS,
    Action,
    ActionStatus,
    Call,
    Event,
    EventPage,
    Refusal,
    Status,
    Step,
    Submission,
    Usage,
    Workflow,
    WorkflowPage,
    digest_of,
)
from memplane.memory.database import actions, events, workflows

Row = sql.Row[*tuple[Any, ...]]
EVENTS_PER_PAGE = 100
_PENDING = actions.c.status == "pending"
_CLAIMED = actions.c.claimed_at.is_not(None)


@dataclass(frozen=True)
class Authority:
    """What was fixed at submission."""

    template: str
    parameters: dict[str, Any]
    token: str


@dataclass(frozen=True)
class Outcome:
    status: ActionStatus
    reason: str | None = None
    result: Any = None


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Ledger:
    def __init__(self, engine: sql.Engine, on_change: Callable[[Owner], None] = lambda owner: None) -> None:
        self._engine, self._on_change = engine, on_change

    # Workflows

    def create(
        self, owner: Owner, key_name: str | None, key: str | None, submission: Submission, authority: Authority
    ) -> None:
        with self._engine.begin() as db:
            db.execute(
                workflows.insert().values(
                    id=owner.workflow_id,
                    tenant=owner.tenant,
                    key_name=key_name,
                    idempotency_key=key,
                    submission_digest=_submission_digest(submission),
                    template=authority.template,
                    parameters=authority.parameters,
                    token=authority.token,
                    task=submission.task,
                    subject=submission.subject,
                    open=submission.open,
                    status="queued",
                    steps=[],
                    created_at=int(time.time()),
                    updated_at=int(time.time()),
                )
            )
            _set_status(db, owner, "queued")
            for call in submission.actions or []:
                _insert_action(db, owner, call, None)

    def replayed(self, tenant: str, key: str, submission: Submission) -> Owner | None:
        """The workflow that this idempotency key has already made."""
        with self._engine.connect() as db:
            row = db.execute(workflows.select().filter_by(tenant=tenant, idempotency_key=key)).first()
        if row and row.submission_digest != _submission_digest(submission):
            raise _key_reused()
        return Owner(tenant, row.id) if row else None

    def authority(self, owner: Owner) -> Authority:
        with self._engine.connect() as db:
            row = _workflow_row(db, owner)
        return Authority(row.template, row.parameters, row.token)

    def workflow(self, owner: Owner) -> Workflow:
        with self._engine.connect() as db:
            return _workflow(db, _workflow_row(db, owner))

    def page(self, tenant: str, limit: int, after: str | None) -> WorkflowPage:
        query = workflows.select().filter_by(tenant=tenant).order_by(workflows.c.number.desc()).limit(limit + 1)
        with self._engine.connect() as db:
            if after is not None:
                query = query.where(workflows.c.number < _workflow_row(db, Owner(tenant, after)).number)
            rows = db.execute(query).all()
            return WorkflowPage(data=[_workflow(db, row) for row in rows[:limit]], has_more=len(rows) > limit)

    def events(self, owner: Owner, after: int) -> EventPage:
        query = events.select().filter_by(workflow_id=owner.workflow_id).where(events.c.number > after)
        with self._engine.connect() as db:
            # A call that was in flight at a cancel still has its outcome to report.
            ended = _workflow_row(db, owner).status in ENDED and not _count(db, owner, _PENDING)
            rows = db.execute(query.order_by(events.c.number).limit(EVENTS_PER_PAGE)).all()
        found = [Event(number=row.number, type=row.type, data=row.data) for row in rows]
        return EventPage(events=found, ended=ended and len(found) < EVENTS_PER_PAGE)

    def set_status(self, owner: Owner, status: Status, *, result: str | None = None, error: str | None = None) -> None:
        """Move on a workflow that has not ended. Ending it denies whatever has not been claimed."""
        with self._change(owner) as (db, row):
            if row.status not in (*ENDED, status):
                _set_status(db, owner, status, result, error)

    def add_step(self, owner: Owner, step: Step) -> None:
        with self._change(owner) as (db, row):
            db.execute(workflows.update().filter_by(id=row.id).values(steps=[*row.steps, step.model_dump()]))
            _emit(db, owner, "step", step.model_dump())

    def close(self, owner: Owner) -> bool:
        """Take no more actions from the caller. Returns whether the workflow was open."""
        with self._change(owner) as (db, row):
            db.execute(workflows.update().filter_by(id=row.id).values(open=False))
            return row.open and row.status not in ENDED

    def rest(self, owner: Owner) -> None:
        """The caller's actions have all been decided: wait for more, or end."""
        with self._change(owner) as (db, row):
            if row.status in ENDED:
                return
            if row.open:
                _set_status(db, owner, "waiting")
            elif num_bad := _count(db, owner, actions.c.status.in_(["failed", "in_doubt"])):
                _set_status(
                    db, owner, "failed", error=f"{num_bad} of the actions failed or are in doubt. See `reason`."
                )
            else:
                _set_status(db, owner, "succeeded")

    def fail_interrupted(self, cause: str) -> None:
        """With nothing running: fail the workflows that were under way. Those that wait for a caller live on."""
        unsettled = workflows.c.id.in_(sql.select(actions.c.workflow_id).where(_PENDING))
        query = sql.select(workflows.c.tenant, workflows.c.id)
        with self._engine.connect() as db:
            found = db.execute(query.where(workflows.c.status.in_(["queued", "running"]) | unsettled)).all()
        for owner in (Owner(*row) for row in found):
            with self._change(owner) as (db, row):
                doubt = f"{cause} while the call was under way. Check at the tool whether it took effect."
                _settle(db, owner, _CLAIMED, Outcome("in_doubt", doubt), "oracle")
                if row.status not in ENDED:
                    error = f"{cause} before the workflow ended. Check its actions, then submit it again."
                    _set_status(db, owner, "failed", error=error)

    # Actions

    def propose(self, owner: Owner, call: Call) -> Action:
        """Record a call that the agents want to make."""
        with self._change(owner) as (db, _):
            return _insert_action(db, owner, call, None)

    def append(self, owner: Owner, call: Call, key: str | None) -> Action:
        """Record one more of the caller's calls, or find the one that this idempotency key has already made."""
        with self._change(owner) as (db, row):
            if key is not None and (earlier := _actions(db, owner, actions.c.idempotency_key == key)):
                if earlier[0].digest != call.digest:
                    raise _key_reused()
                return earlier[0]
            if not row.open or row.status in ENDED:
                raise Refusal(409, 'The workflow takes no more actions. Submit a new one with "open": true.')
            if _count(db, owner) >= MAX_ACTIONS:
                raise Refusal(409, f"A workflow holds at most {MAX_ACTIONS} actions. Close it and submit another.")
            if row.status == "waiting":
                _set_status(db, owner, "running")
            return _insert_action(db, owner, call, key)

    def action(self, owner: Owner, action_id: str) -> Action:
        with self._engine.connect() as db:
            return _actions(db, owner, actions.c.id == action_id)[0]

    def next_pending(self, owner: Owner) -> str | None:
        query = sql.select(actions.c.id).filter_by(workflow_id=owner.workflow_id).where(_PENDING, ~_CLAIMED)
        with self._engine.connect() as db:
            return db.scalar(query.order_by(actions.c.number).limit(1))

    def results(self, owner: Owner, tool: str) -> list[Any]:
        with self._engine.connect() as db:
            executed = _actions(db, owner, actions.c.tool == tool, actions.c.status == "executed")
        return [action.result for action in executed]

    def claim(self, owner: Owner, action: Action, max_calls: int | None) -> bool:
        """Spend the action's one chance to be sent. Of any number of attempts, at most one gets True."""
        unclaimed = (actions.c.id == action.id) & ~_CLAIMED
        with self._change(owner) as (db, row):
            if row.status in ENDED:
                reason = "The workflow has ended."
            elif max_calls is not None and _count(db, owner, actions.c.tool == action.tool, _CLAIMED) >= max_calls:
                reason = f"The template's max_calls for {action.tool} is {max_calls}, and that is spent."
            else:
                claim = actions.update().where(unclaimed, _PENDING).values(claimed_at=int(time.time()))
                return db.execute(claim).rowcount == 1
            _settle(db, owner, unclaimed, Outcome("denied", reason), "ledger")
            return False

    def refuse(self, owner: Owner, action_id: str, outcome: Outcome, decided_by: str) -> None:
        """Settle an action that was never sent. One that has been claimed is left to its sender."""
        with self._change(owner) as (db, _):
            _settle(db, owner, (actions.c.id == action_id) & ~_CLAIMED, outcome, decided_by)

    def settle(self, owner: Owner, action_id: str, outcome: Outcome) -> None:
        """Record what became of a claimed action."""
        with self._change(owner) as (db, _):
            _settle(db, owner, actions.c.id == action_id, outcome, "oracle")

    @contextmanager
    def _change(self, owner: Owner) -> Iterator[tuple[sql.Connection, Row]]:
        with self._engine.begin() as db:
            # Writing first takes the lock, on SQLite as on PostgreSQL, so what is read next stays true.
            mine = workflows.update().filter_by(id=owner.workflow_id, tenant=owner.tenant)
            db.execute(mine.values(updated_at=int(time.time())))
            yield db, _workflow_row(db, owner)
        self._on_change(owner)


def _submission_digest(submission: Submission) -> str:
    return digest_of(submission.model_dump(exclude_defaults=True))


def _key_reused() -> Refusal:
    return Refusal(409, "This Idempotency-Key was used with another body. Send the same body, or use a new key.")


def _workflow_row(db: sql.Connection, owner: Owner) -> Row:
    row = db.execute(workflows.select().filter_by(id=owner.workflow_id, tenant=owner.tenant)).first()
    if row is None:
        raise Refusal(404, "There is no workflow with that id. GET /v1/workflows lists yours.")
    return row


def _workflow(db: sql.Connection, row: Row) -> Workflow:
    usage = {name: sum(step[name] for step in row.steps) for name in Usage.model_fields}
    return Workflow.model_validate(
        {**row._asdict(), "actions": _actions(db, Owner(row.tenant, row.id)), "usage": usage}
    )


def _actions(db: sql.Connection, owner: Owner, *conditions: sql.ColumnElement[bool]) -> list[Action]:
    query = actions.select().filter_by(workflow_id=owner.workflow_id).where(*conditions).order_by(actions.c.number)
    return [
        Action(**row._asdict(), digest=Call(tool=row.tool, arguments=row.arguments).digest) for row in db.execute(query)
    ]


def _count(db: sql.Connection, owner: Owner, *conditions: sql.ColumnElement[bool]) -> int:
    query = sql.select(sql.func.count()).where(actions.c.workflow_id == owner.workflow_id, *conditions)
    return db.execute(query).scalar_one()


def _insert_action(db: sql.Connection, owner: Owner, call: Call, key: str | None) -> Action:
    action_id = new_id("act")
    values = {"id": action_id, "workflow_id": owner.workflow_id, "idempotency_key": key, "status": "pending"}
    db.execute(actions.insert(), values | call.model_dump())
    action = Action(
        id=action_id, digest=call.digest, status="pending", reason=None, result=None, decided_by=None, **dict(call)
    )
    _emit(db, owner, "action", action.model_dump())
    return action


def _settle(db: sql.Connection, owner: Owner, which: sql.ColumnElement[bool], outcome: Outcome, by: str) -> None:
    values = vars(outcome) | {"decided_by": by}
    for action in _actions(db, owner, which, _PENDING):
        db.execute(actions.update().filter_by(id=action.id).values(values))
        _emit(db, owner, "action", action.model_dump() | values)


def _set_status(
    db: sql.Connection, owner: Owner, status: Status, result: str | None = None, error: str | None = None
) -> None:
    if status in ENDED:
        _settle(db, owner, ~_CLAIMED, Outcome("denied", "The workflow ended before the call was sent."), "ledger")
    values = {"status": status, "result": result, "error": error}
    db.execute(workflows.update().filter_by(id=owner.workflow_id).values(values))
    _emit(db, owner, "status", values)


def _emit(db: sql.Connection, owner: Owner, kind: str, data: dict[str, Any]) -> None:
    last = db.scalar(sql.select(sql.func.max(events.c.number)).filter_by(workflow_id=owner.workflow_id)) or 0
    db.execute(events.insert(), {"workflow_id": owner.workflow_id, "number": last + 1, "type": kind, "data": data})
