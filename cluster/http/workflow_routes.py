"""The routes under /v1/workflows, the templates and the audit log."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query
from fastapi.responses import StreamingResponse
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from memplane.agents.audit import EntryPage
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.workflow import (
    Action,
    ActionStatus,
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
from memplane.cluster.http.parameters import After, IdempotencyKey, Limit, Subject, User, caller_with
from memplane.wire.errors import ApiError

KEEP_ALIVE_S = 15.0
MAX_READ_ATTEMPTS = 3


Approver = Annotated[Caller, caller_with("approve")]
Follower = Annotated[Caller, caller_with("use", "approve")]
Auditor = Annotated[Caller, caller_with("use", "approve", "admin")]
WorkflowId = Annotated[str, Path(description="The workflow's id.")]
ActionId = Annotated[str, Path(description="The action's id.")]
TemplateFilter = Annotated[str | None, Query(description="Only those under this template.")]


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


def workflow_routes(worker: Any, reader: LedgerReader) -> APIRouter:
    """`worker` is the handle of the workflow workers. A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1", route_class=FairRoute)

    async def find(workflow_id: WorkflowId, user: Follower, subject: Subject = None) -> Owner:
        return await asyncio.to_thread(reader.find, user.viewer(subject, "approve"), workflow_id)

    found = Depends(find)

    @router.get("/templates", tags=["workflows"])
    async def list_templates(user: User) -> TemplateList:
        """List the templates that this tenant may submit.

        Needs the role `use`. Each has its `parameters` as one JSON Schema, and its `tools`. A tool that the policy
        always denies this tenant is left out, and so is a template that has no other.
        """
        return await _read(worker.templates, user.tenant)

    @router.post("/workflows", tags=["workflows"], status_code=202)
    async def submit_workflow(submission: Submission, user: User, idempotency_key: IdempotencyKey = None) -> Workflow:
        """Start a workflow under a template.

        Needs the role `use`. It answers 202 with the workflow, which goes on in the background. Give a `task` for
        memplane's agents, or make your own calls with `actions` or `open`. A 503 means that a worker is restarting or
        the database is away, so send an `Idempotency-Key` and retry. A tenant gets a 429 while 1,000 of its workflows
        are queued or running, or 10,000 are waiting.
        """
        return await answer_of(worker.submit.remote(user.tenant, user.key_name, submission, idempotency_key))

    @router.get("/workflows", tags=["workflows"])
    def list_workflows(
        user: Follower,
        subject: Subject = None,
        status: Annotated[Status | None, Query(description="Only those with this status.")] = None,
        template: TemplateFilter = None,
        action_status: Annotated[ActionStatus | None, Query(description="Only those with such an action.")] = None,
        limit: Limit = 20,
        after: After = None,
    ) -> WorkflowPage:
        """List workflows, newest first.

        Needs the role `use` or `approve`. A key with `approve` or `curate` that names no subject lists every subject's.
        """
        return reader.page(user.viewer(subject, "approve"), limit, after, status, template, action_status)

    @router.get("/workflows/{workflow_id}", tags=["workflows"])
    def get_workflow(owner: Annotated[Owner, found]) -> Workflow:
        """Show a workflow, with its actions and its agents' steps.

        Needs the role `use` or `approve`. `status` says how its run went, and can be `succeeded` although an action was
        denied. `outcome` says what it came to, and `outcome_reason` says why. The outcome is `awaiting_approval` or
        `in_doubt` while an action is. It is `partial` if some actions were executed and others were denied or failed.
        If none was executed, it is `denied`, `failed`, or `timed_out` if nobody approved in time. Otherwise it is the
        status.
        """
        return reader.workflow(owner)

    @router.get(
        "/workflows/{workflow_id}/events",
        tags=["workflows"],
        response_class=StreamingResponse,
        responses={200: {"content": {"text/event-stream": {}}}},
    )
    async def follow_workflow(
        owner: Annotated[Owner, found],
        last_event_id: Annotated[int, Header(ge=0, lt=2**31, description="Resume after this event.")] = 0,
    ) -> StreamingResponse:
        """Follow a workflow as server-sent events.

        Needs the role `use` or `approve`. The events are `status`, `step` and `action`, from the first until the
        workflow has ended. `Last-Event-ID` resumes the stream, also after a restart.
        """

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

    @router.post("/workflows/{workflow_id}/cancel", tags=["workflows"])
    async def cancel_workflow(user: User, owner: Annotated[Owner, found]) -> Workflow:
        """Cancel a workflow, so that no further call is sent.

        Needs the role `use`. A workflow that has ended stays as it is.
        """
        return await answer_of(worker.cancel.remote(owner))

    @router.post("/workflows/{workflow_id}/actions", tags=["workflows"])
    async def add_action(
        call: Call, user: User, owner: Annotated[Owner, found], idempotency_key: IdempotencyKey = None
    ) -> Action:
        """Make one more call in an open workflow.

        Needs the role `use`. It answers with the action, once that is settled or awaits approval. A denial is a 200
        too, so read the action's `status` and `reason`. A workflow holds at most 1,000 actions.
        """
        return await answer_of(worker.add_action.remote(owner, user.key_name, call, idempotency_key))

    @router.post("/workflows/{workflow_id}/close", tags=["workflows"])
    async def close_workflow(user: User, owner: Annotated[Owner, found]) -> Workflow:
        """Let an open workflow end once its actions are decided.

        Needs the role `use`.
        """
        return await answer_of(worker.close_workflow.remote(owner))

    async def decide(workflow_id: WorkflowId, action_id: ActionId, user: Caller, decision: object) -> Action:
        return await answer_of(
            worker.decide.remote(Owner(user.tenant, workflow_id), action_id, user.key_name, decision)
        )

    @router.post("/workflows/{workflow_id}/actions/{action_id}/approve", tags=["approvals"])
    async def approve_action(
        workflow_id: WorkflowId, action_id: ActionId, approval: Approval, user: Approver
    ) -> Action:
        """Approve a call that awaits approval.

        Needs the role `approve`, on another key than those that submitted the workflow and the call. The call is
        checked again, and then sent once. Another digest, or an action that does not wait, gets a 409. The same
        approval from the same key may be sent again, and changes nothing.
        """
        return await decide(workflow_id, action_id, user, approval)

    @router.post("/workflows/{workflow_id}/actions/{action_id}/reject", tags=["approvals"])
    async def reject_action(
        workflow_id: WorkflowId, action_id: ActionId, user: Approver, rejection: Rejection | None = None
    ) -> Action:
        """Deny a call that awaits approval.

        Needs the role `approve`, on another key than those that submitted the workflow and the call. The same rejection
        from the same key may be sent again, and changes nothing.
        """
        return await decide(workflow_id, action_id, user, rejection or Rejection())

    @router.post("/workflows/{workflow_id}/actions/{action_id}/resolve", tags=["approvals"])
    async def resolve_action(
        workflow_id: WorkflowId, action_id: ActionId, resolution: Resolution, user: Approver
    ) -> Action:
        """Record what really became of a call that is in doubt, or that was sent and failed.

        Needs the role `approve`, on another key than those that submitted the workflow and the call. Check the tool's
        own records first. Nothing is sent, and a workflow that has ended stays ended. The outcome `failed` gives back
        the call's share of the template's totals. The same resolution from the same key may be sent again.
        """
        return await decide(workflow_id, action_id, user, resolution)

    @router.get("/audit", tags=["approvals"])
    def read_audit_log(
        user: Auditor,
        subject: Subject = None,
        limit: Limit = 100,
        after: Annotated[int, Query(ge=0, lt=2**62, description="For the next page, the last entry's `number`.")] = 0,
    ) -> EntryPage:
        """Read the tenant's audit log, oldest entry first.

        Needs the role `use`, `approve` or `admin`. `head` is the end of the hash chain. An entry of a subject that the
        key may not see comes without its salt and payload, and still verifies; `num_withheld` counts those.
        """
        return reader.audit(user.viewer(subject, "approve"), limit, after)

    return router
