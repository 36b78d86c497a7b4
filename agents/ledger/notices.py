"""Which waiting actions the approvers have yet to hear of. The audit log says of which they have."""

import time
from typing import Literal, NamedTuple

import sqlalchemy as sql

from memplane.agents.ledger.change import Ledger
from memplane.agents.ledger.reader import AWAITING, count_actions
from memplane.agents.workflow import Owner
from memplane.storage.workflow_tables import actions, audit_entries, workflows

_IS_ON_RECORD = sql.exists().where(
    audit_entries.c.workflow_id == actions.c.workflow_id,
    audit_entries.c.action_id == actions.c.id,
    audit_entries.c.kind == "notice",
)


class Notice(NamedTuple):
    tenant: str
    workflow_id: str
    action_id: str
    template: str
    tool: str
    expires_at: int


class Notices:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def unsent(self) -> list[tuple[Owner, str]]:
        return [(Owner(each.tenant, each.workflow_id), each.action_id) for each in self._due()]

    def due(self, owner: Owner, action_id: str) -> Notice | None:
        """None once the action has stopped waiting, or its notice is on record."""
        return next(iter(self._due(actions.c.id == action_id, workflows.c.tenant == owner.tenant)), None)

    def record(self, owner: Owner, action_id: str, event: Literal["delivered", "undelivered"]) -> None:
        with self._ledger.change(owner) as change:
            if count_actions(change.db, owner, actions.c.id == action_id, ~_IS_ON_RECORD) and not change.row.is_erased:
                change.audit("notice", event, {}, action_id)

    def _due(self, *conditions: sql.ColumnElement[bool]) -> list[Notice]:
        columns = (workflows.c.tenant, workflows.c.id, actions.c.id, workflows.c.template, actions.c.tool)
        query = sql.select(*columns, actions.c.expires_at).join_from(workflows, actions)
        query = query.where(actions.c.expires_at > time.time(), AWAITING, ~_IS_ON_RECORD, *conditions)
        with self._ledger.engine.connect() as db:
            return [Notice(*row) for row in db.execute(query)]
