"""Finds actions across a tenant's workflows, each with what a person needs to decide on it."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sql

from memplane.agents.ledger.reader import FULL_PAGE_CHARS, Condition, as_action, is_own_call
from memplane.agents.workflow import ActionPage, OpenStatus, WorkflowAction
from memplane.memory.access import Viewer
from memplane.storage.database import Row
from memplane.storage.workflow_tables import actions, workflows
from memplane.wire.errors import ApiError

_WITH_WORKFLOW = sql.select(
    actions, *workflows.c["template", "task", "parameters", "subject", "key_name", "created_at"]
).join(workflows)


class Decider(NamedTuple):
    """The key that asks."""

    key_name: str | None
    may_approve: bool


class ActionList:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def get(self, viewer: Viewer, decider: Decider, action_id: str) -> WorkflowAction:
        with self._engine.connect() as db:
            return _shown(_visible_row(db, viewer, action_id), decider)

    def page(
        self,
        viewer: Viewer,
        decider: Decider,
        statuses: Collection[OpenStatus],
        template: str | None,
        limit: int,
        after: str | None,
    ) -> ActionPage:
        """Newest first. `after` may have been decided since."""
        wanted = [actions.c.status.in_(set(statuses)), _of_tenant(viewer), viewer.listing(workflows.c.subject)]
        if template is not None:
            wanted.append(workflows.c.template + "" == template)
        numbers = sql.select(actions.c.number).join(workflows).where(*wanted)
        with self._engine.connect() as db:
            total = db.execute(sql.select(sql.func.count()).select_from(numbers.subquery())).scalar_one()
            if after is not None:
                numbers = numbers.where(actions.c.number < _visible_row(db, viewer, after).number)
            found = db.scalars(numbers.order_by(actions.c.number.desc()).limit(limit + 1)).all()
            data: list[WorkflowAction] = []
            num_chars = 0
            chosen = _WITH_WORKFLOW.where(actions.c.number.in_(found[:limit]))
            for row in db.execute(chosen.order_by(actions.c.number.desc())).all():
                data.append(_shown(row, decider))
                num_chars += len(data[-1].model_dump_json())
                if num_chars > FULL_PAGE_CHARS:
                    break
        return ActionPage(data=data, has_more=len(found) > len(data), total=total)


def _of_tenant(viewer: Viewer) -> Condition:
    """Few actions are open, and a tenant may have millions of workflows. The sum keeps the planner off their index."""
    return workflows.c.tenant + "" == viewer.tenant


def _visible_row(db: sql.Connection, viewer: Viewer, action_id: str) -> Row:
    row = db.execute(_WITH_WORKFLOW.where(actions.c.id == action_id, _of_tenant(viewer))).first()
    if row and viewer.may_see(row.subject):
        return row
    raise ApiError(404, "There is no action with that id. If its workflow has a subject, give that too, as ?subject=.")


def _shown(row: Row, decider: Decider) -> WorkflowAction:
    return WorkflowAction(
        **dict(as_action(row)),
        workflow_id=row.workflow_id,
        template=row.template,
        task=row.task,
        parameters=row.parameters,
        subject=row.subject,
        submitted_by=row.key_name,
        submitted_at=row.created_at,
        may_decide=decider.may_approve and not is_own_call(decider.key_name, row.key_name, row),
    )
