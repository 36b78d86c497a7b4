"""The routes under /v1/workflows, the templates and the audit log."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import StreamingResponse
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from memplane.agents.audit import EntryPage
from memplane.agents.ledger.reader import Reader
from memplane.agents.workflow import (
    Action,
    Approval,
    Call,
    EventPage,
    Owner,
    Rejection,
    Resolution,
    Status,
    Submission,
    TemplateList,
    Workflow,
    WorkflowPage,
)
from memplane.cluster.http.auth import Caller
from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import IdempotencyKey, Limit, Subject, User, caller_with
from memplane.wire.errors import ApiError

KEEP_ALIVE_S = 15.0
MAX_READ_ATTEMPTS = 3


Approver = Annotated[Caller, caller_with("approve")]
Follower = Annotated[Caller, caller_with("use", "approve")]
Auditor = Annotated[Caller, caller_with("use", "approve", "admin")]


async def answer_of(reply: Awaitable[Any]) -> Any:
    try:
        answer = await reply
    except (RayActorError, RayServeException):
        raise ApiError(503, "The workflow worker is restarting. Try again, with the same Idempotency-Key.") from None
    if isinstance(answer, ApiError):
        raise ApiError(answer.status, answer.message)
    return answer


async def _read(method: Any, *arguments: Any) -> Any:
    """A read changes nothing, so one that met a dying worker is put to another."""
    for _ in range(MAX_READ_ATTEMPTS - 1):
        try:
            return await answer_of(method.remote(*arguments))
        except ApiError as error:
            if error.status != 503:
                raise
    return await answer_of(method.remote(*arguments))


def workflow_routes(worker: Any, reader: Reader) -> APIRouter:
    """`worker` is the handle of the WorkflowWorkers. A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1", tags=["workflows"], route_class=FairRoute)

    async def find(workflow_id: str, user: Follower, subject: Subject = None) -> Owner:
        return await asyncio.to_thread(reader.find, user.viewer(subject, "approve"), workflow_id)

    found = Depends(find)

    @router.get("/templates")
    async def list_templates(user: User) -> TemplateList:
        """Those under which the policy lets this tenant do something, with the parameters that each takes."""
        return await _read(worker.templates, user.tenant)

    @router.post("/workflows", status_code=202)
    async def submit_workflow(submission: Submission, user: User, idempotency_key: IdempotencyKey = None) -> Workflow:
        """Start a workflow under a template's scope."""
        return await answer_of(worker.submit.remote(user.tenant, user.key_name, submission, idempotency_key))

    @router.get("/workflows")
    def list_workflows(
        user: Follower,
        subject: Subject = None,
        limit: Limit = 20,
        after: str | None = None,
        status: Status | None = None,
    ) -> WorkflowPage:
        """Newest first. For the next page, pass the last id as `after`."""
        return reader.page(user.viewer(subject, "approve"), limit, after, status)

    @router.get("/workflows/{workflow_id}")
    def get_workflow(owner: Annotated[Owner, found]) -> Workflow:
        return reader.workflow(owner)

    @router.get(
        "/workflows/{workflow_id}/events",
        response_class=StreamingResponse,
        responses={200: {"content": {"text/event-stream": {}}}},
    )
    async def follow_workflow(
        owner: Annotated[Owner, found], last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
    ) -> StreamingResponse:
        """`status`, `step` and `action` events, from the first until the workflow has ended."""

        async def stream(page: EventPage, after: int) -> AsyncIterator[str]:
            while True:
                lines = (f"id: {e.number}\nevent: {e.type}\ndata: {json.dumps(e.data)}\n\n" for e in page.events)
                yield "".join(lines) or ": waiting\n\n"
                if page.ended:
                    return
                after = page.events[-1].number if page.events else after
                try:
                    page = await _read(worker.events, owner, after, KEEP_ALIVE_S)
                except ApiError:  # The status line is gone. The client resumes with Last-Event-ID.
                    return

        first = await _read(worker.events, owner, last_event_id, 0)
        headers = {"cache-control": "no-cache"}
        return StreamingResponse(stream(first, last_event_id), media_type="text/event-stream", headers=headers)

    @router.post("/workflows/{workflow_id}/cancel")
    async def cancel_workflow(user: User, owner: Annotated[Owner, found]) -> Workflow:
        """No further call is sent. A workflow that has ended stays as it is."""
        return await answer_of(worker.cancel.remote(owner))

    @router.post("/workflows/{workflow_id}/actions")
    async def add_action(
        call: Call, user: User, owner: Annotated[Owner, found], idempotency_key: IdempotencyKey = None
    ) -> Action:
        """Take one more call of an open workflow through the gate. Answers once it is settled or awaits approval."""
        return await answer_of(worker.add_action.remote(owner, user.key_name, call, idempotency_key))

    @router.post("/workflows/{workflow_id}/close")
    async def close_workflow(user: User, owner: Annotated[Owner, found]) -> Workflow:
        """Let an open workflow end once its actions are decided."""
        return await answer_of(worker.close_workflow.remote(owner))

    async def decide(workflow_id: str, action_id: str, user: Caller, decision: object) -> Action:
        return await answer_of(
            worker.decide.remote(Owner(user.tenant, workflow_id), action_id, user.key_name, decision)
        )

    @router.post("/workflows/{workflow_id}/actions/{action_id}/approve")
    async def approve_action(workflow_id: str, action_id: str, approval: Approval, user: Approver) -> Action:
        """Let exactly this call go on to the gate, once."""
        return await decide(workflow_id, action_id, user, approval)

    @router.post("/workflows/{workflow_id}/actions/{action_id}/reject")
    async def reject_action(
        workflow_id: str, action_id: str, user: Approver, rejection: Rejection | None = None
    ) -> Action:
        return await decide(workflow_id, action_id, user, rejection or Rejection())

    @router.post("/workflows/{workflow_id}/actions/{action_id}/resolve")
    async def resolve_action(workflow_id: str, action_id: str, resolution: Resolution, user: Approver) -> Action:
        """Record what really became of an action that is in doubt. Nothing is sent."""
        return await decide(workflow_id, action_id, user, resolution)

    @router.get("/audit")
    def read_audit_log(
        user: Auditor,
        subject: Subject = None,
        limit: Limit = 100,
        after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    ) -> EntryPage:
        """The tenant's proposals, verdicts and effects, oldest first. For the next page, pass the last `number`."""
        return reader.audit(user.viewer(subject, "approve"), limit, after)

    return router
