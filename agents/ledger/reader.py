"""Reads the ledger: the stored truth about workflows and their actions."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sql
from pydantic import ValidationError

from memplane.agents.audit import Entry, EntryPage, Head
from memplane.agents.outcome import summarise
from memplane.agents.workflow import (
    ENDED,
    Action,
    ActionStatus,
    Call,
    Event,
    EventPage,
    Owner,
    Status,
    Workflow,
    WorkflowPage,
    result_and_text,
)
from memplane.memory.access import Viewer
from memplane.storage.database import Row
from memplane.storage.workflow_tables import actions, audit_entries, audit_heads, events, workflows
from memplane.wire.errors import ApiError

Condition = sql.ColumnElement[bool]
EVENTS_PER_PAGE = 100
FULL_PAGE_CHARS = 8 << 20
PENDING = actions.c.status == "pending"
AWAITING = actions.c.status == "awaiting_approval"

# Built once, since they run for every call, and building one costs more than running it.
_WORKFLOW = workflows.select().filter_by(id=sql.bindparam("id"), tenant=sql.bindparam("tenant"))
_RESULTS = (
    sql.select(actions.c.result)
    .where(actions.c.workflow_id == sql.bindparam("id"), actions.c.status == "executed")
    .where(actions.c.tool == sql.bindparam("tool"))
    .order_by(actions.c.number)
)
_DEADLINES = sql.select(
    *(
        sql.select(sql.func.min(column)).scalar_subquery()
        for column in (workflows.c.expires_at, actions.c.expires_at, workflows.c.woken_at)
    )
)


class Deadlines(NamedTuple):
    """The earliest of each kind, over all workflows."""

    workflow_expires_at: int | None
    approval_expires_at: int | None
    woken_at: int | None
    """Of a run that has yet to start."""


@dataclass(frozen=True)
class Authority:
    """What was fixed at submission."""

    template: str
    task: str
    parameters: dict[str, Any]
    token: str


class LedgerReader:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def authority(self, owner: Owner) -> Authority:
        row = self.row(owner)
        return Authority(row.template, row.task, row.parameters, row.token)

    def results(self, owner: Owner, tool: str) -> list[Any]:
        with self._engine.connect() as db:
            stored = db.scalars(_RESULTS, {"id": owner.workflow_id, "tool": tool})
            return [result_and_text(each)["result"] for each in stored]

    def row(self, owner: Owner) -> Row:
        with self._engine.connect() as db:
            return workflow_row(db, owner)

    def find(self, viewer: Viewer, workflow_id: str) -> Owner:
        with self._engine.connect() as db:
            _visible_row(db, viewer, workflow_id)
        return Owner(viewer.tenant, workflow_id)

    def workflow(self, owner: Owner) -> Workflow:
        with self._engine.connect() as db:
            return _workflow(db, workflow_row(db, owner))

    def page(
        self,
        viewer: Viewer,
        limit: int,
        after: str | None,
        status: Status | None = None,
        template: str | None = None,
        action_status: ActionStatus | None = None,
    ) -> WorkflowPage:
        query = workflows.select().filter_by(tenant=viewer.tenant).where(viewer.listing(workflows.c.subject))
        if status:
            query = query.where(workflows.c.status == status)
        if template is not None:
            query = query.where(workflows.c.template == template)
        if action_status:
            its_actions = actions.c.workflow_id == workflows.c.id
            query = query.where(sql.exists().where(its_actions, actions.c.status == action_status))
        query = query.order_by(workflows.c.number.desc()).limit(limit + 1)
        with self._engine.connect() as db:
            if after is not None:
                query = query.where(workflows.c.number < _visible_row(db, viewer, after).number)
            rows = db.execute(query).all()
            found = []
            num_chars = 0
            for row in rows[:limit]:
                found.append(_workflow(db, row))
                num_chars += len(found[-1].model_dump_json())
                if num_chars > FULL_PAGE_CHARS:
                    break
        return WorkflowPage(data=found, has_more=len(rows) > len(found))

    def events(self, owner: Owner, after: int) -> EventPage:
        query = events.select().filter_by(workflow_id=owner.workflow_id).where(events.c.number > after)
        with self._engine.connect() as db:
            # A call that was in flight at a cancel still has its outcome to report.
            ended = workflow_row(db, owner).status in ENDED and not count_actions(db, owner, PENDING)
            rows = db.execute(query.order_by(events.c.number).limit(EVENTS_PER_PAGE)).all()
        found = [Event(number=row.number, type=row.type, data=row.data) for row in rows]
        return EventPage(events=found, ended=ended and len(found) < EVENTS_PER_PAGE)

    def action(self, owner: Owner, action_id: str) -> Action:
        with self._engine.connect() as db:
            return as_action(action_row(db, owner, action_id))

    def placed_actions(self, owner: Owner) -> dict[str, Action]:
        with self._engine.connect() as db:
            return {row.place: as_action(row) for row in action_rows(db, owner)}

    def sending(self, owner: Owner, action_id: str) -> tuple[str | None, int]:
        """The worker that is sending it, and how often it has been sent."""
        query = sql.select(*actions.c["sender", "num_sends"]).filter_by(workflow_id=owner.workflow_id, id=action_id)
        with self._engine.connect() as db:
            sender, num_sends = db.execute(query).one()
        return sender, num_sends

    def next_action(self, owner: Owner) -> Action | None:
        with self._engine.connect() as db:
            row = next_action_row(db, owner)
        return as_action(row) if row else None

    def deadlines(self) -> Deadlines:
        with self._engine.connect() as db:
            return Deadlines(*db.execute(_DEADLINES).one())

    def overdue(self, unstarted_s: float) -> tuple[list[Owner], list[tuple[Owner, int]]]:
        """The workflows in which a time limit has passed, and the runs that have waited this long to start."""
        now_s = time.time()
        owners = sql.select(*workflows.c["tenant", "id", "num_runs"])
        unanswered = sql.select(actions.c.workflow_id).where(actions.c.expires_at <= now_s)
        late = owners.where(workflows.c.expires_at <= now_s).union(owners.where(workflows.c.id.in_(unanswered)))
        with self._engine.connect() as db:
            unstarted = db.execute(owners.where(workflows.c.woken_at <= now_s - unstarted_s)).all()
            expired = [Owner(row.tenant, row.id) for row in db.execute(late)]
        return expired, [(Owner(row.tenant, row.id), row.num_runs) for row in unstarted]

    def audit(self, viewer: Viewer, limit: int, after: int) -> EntryPage:
        query = audit_entries.select().filter_by(tenant=viewer.tenant).where(audit_entries.c.number > after)
        with self._engine.connect() as db:
            head = db.execute(audit_heads.select().filter_by(tenant=viewer.tenant)).first()
            rows = db.execute(query.order_by(audit_entries.c.number).limit(limit + 1)).all()
            theirs = workflows.c.id.in_({row.workflow_id for row in rows})
            subjects = db.execute(sql.select(*workflows.c["id", "subject", "is_erased"]).where(theirs)).all()
        # One that was erased just now has lost its subject, and its payloads were read before that.
        hidden = {row.id for row in subjects if not viewer.may_see(row.subject)}
        blank = hidden | {row.id for row in subjects if row.is_erased}
        try:
            entries = [Entry(**row._asdict()) for row in rows[:limit]]
        except ValidationError:
            raise ApiError(500, f"An audit entry after {after} is damaged. Restore the database.") from None
        for entry in (entry for entry in entries if entry.workflow_id in blank and viewer.subjects is not None):
            entry.salt = entry.payload = None
        return EntryPage(
            data=entries,
            has_more=len(rows) > limit,
            head=Head(**head._asdict()) if head else Head(number=0, hash=""),
            num_withheld=sum(entry.workflow_id in hidden for entry in entries),
        )


def no_such_workflow() -> ApiError:
    return ApiError(404, "There is no workflow with that id. If it has a subject, give that too, as ?subject=.")


def workflow_row(db: sql.Connection, owner: Owner) -> Row:
    if row := db.execute(_WORKFLOW, {"id": owner.workflow_id, "tenant": owner.tenant}).first():
        return row
    raise no_such_workflow()


def _visible_row(db: sql.Connection, viewer: Viewer, workflow_id: str) -> Row:
    query = sql.select(*workflows.c["number", "subject"]).filter_by(id=workflow_id, tenant=viewer.tenant)
    if (row := db.execute(query).first()) and viewer.may_see(row.subject):
        return row
    raise no_such_workflow()


def action_rows(db: sql.Connection, owner: Owner, *conditions: Condition, limit: int | None = None) -> list[Row]:
    query = actions.select().filter_by(workflow_id=owner.workflow_id).where(*conditions)
    return list(db.execute(query.order_by(actions.c.number).limit(limit)))


def action_row(db: sql.Connection, owner: Owner, action_id: str) -> Row:
    if rows := action_rows(db, owner, actions.c.id == action_id):
        return rows[0]
    raise ApiError(404, "The workflow has no action with that id. Take one from its `actions`.")


def next_action_row(db: sql.Connection, owner: Owner) -> Row | None:
    """Of the caller's. Those of the submission's list keep their order even across an approval."""
    listed = actions.c.place.is_not(None)
    turn = [~listed] if count_actions(db, owner, AWAITING, listed) else []
    return next(iter(action_rows(db, owner, PENDING, *turn, limit=1)), None)


def count_actions(db: sql.Connection, owner: Owner, *conditions: Condition) -> int:
    query = sql.select(sql.func.count()).where(actions.c.workflow_id == owner.workflow_id, *conditions)
    return db.execute(query).scalar_one()


def is_memory_erased(workflow: Row) -> bool:
    """Something that its agents have before them has been erased, and they have yet to begin again."""
    return bool(workflow.memory and workflow.memory.get("is_erased"))


def may_have_acted(action: Row) -> bool:
    """Or may yet. A tool that reports an error may have acted first, so only a person can say that it did not."""
    if action.status == "failed":
        return action.num_sends > 0 and action.resolved_by is None
    return action.status != "denied"


def is_resolvable(action: Row) -> bool:
    return action.status == "in_doubt" or (action.status == "failed" and may_have_acted(action))


def is_own_call(key_name: str | None, submitter: str | None, action: Row) -> bool:
    """No key decides on a call that it asked for. Where no keys are set, nobody can be told apart."""
    return key_name is not None and key_name in (submitter, action.proposed_by)


def as_action(row: Row) -> Action:
    digest = Call.model_construct(tool=row.tool, arguments=row.arguments).digest
    return Action(**row._asdict() | result_and_text(row.result), digest=digest, resolvable=is_resolvable(row))


def _workflow(db: sql.Connection, row: Row) -> Workflow:
    counts = ("prompt_tokens", "completion_tokens", "cached_tokens")
    usage: dict[str, Any] = {name: sum(step[name] for step in row.steps) for name in counts}
    usage["reused"] = Counter()
    for step in row.steps:
        usage["reused"].update(step.get("reused", {}))
    found = list(map(as_action, action_rows(db, Owner(row.tenant, row.id))))
    memory = {name: (row.memory or {}).get(name, []) for name in ("capsules", "remembered")}
    derived = {"actions": found, "usage": usage, "submitted_by": row.key_name, "erased": row.is_erased}
    outcome = summarise(row.status, row.error, found)._asdict()
    return Workflow.model_validate(row._asdict() | memory | derived | outcome)
