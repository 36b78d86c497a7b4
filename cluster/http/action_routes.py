"""The routes under /v1/actions. Decisions on an action go through its workflow's routes."""

from typing import Annotated, get_args

from fastapi import APIRouter, Query

from memplane.agents.ledger.action_list import ActionList, Decider
from memplane.agents.workflow import ActionPage, OpenStatus, WorkflowAction
from memplane.cluster.http.auth import Caller
from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import After, Limit, Subject
from memplane.cluster.http.workflow_routes import ActionId, Follower, TemplateFilter


def action_routes(actions: ActionList) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/actions", tags=["approvals"], route_class=FairRoute)

    @router.get("")
    def list_actions(
        user: Follower,
        status: Annotated[list[OpenStatus] | None, Query(description="By default, both.")] = None,
        template: TemplateFilter = None,
        subject: Subject = None,
        limit: Limit = 20,
        after: After = None,
    ) -> ActionPage:
        """List the actions that await approval or are in doubt, however old, newest first.

        Needs the role `use` or `approve`. Each comes with its workflow's task, parameters and subject, and with
        `may_decide`, which says whether this key may decide on it. `total` counts all that match.
        """
        viewer = user.viewer(subject, "approve")
        return actions.page(viewer, _decider(user), status or get_args(OpenStatus), template, limit, after)

    @router.get("/{action_id}")
    def get_action(action_id: ActionId, user: Follower, subject: Subject = None) -> WorkflowAction:
        """Show one action of any status, with its workflow's id, task, parameters and subject.

        Needs the role `use` or `approve`.
        """
        return actions.get(user.viewer(subject, "approve"), _decider(user), action_id)

    return router


def _decider(user: Caller) -> Decider:
    return Decider(user.key_name, "approve" in user.roles)
