"""The routes under /v1/workflows."""

import json
from collections.abc import AsyncIterator, Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from memplane.agents.workflow import Action, Call, EventPage, Refusal, Submission, Workflow, WorkflowPage
from memplane.cluster.auth import Caller
from memplane.cluster.errors import ApiError

KEEP_ALIVE_S = 15.0


async def _user(request: Request) -> Caller:
    caller: Caller = request.state.caller
    caller.require("use")
    return caller


User = Annotated[Caller, Depends(_user)]
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=256)]


async def _answer(reply: Awaitable[Any]) -> Any:
    try:
        answer = await reply
    except (RayActorError, RayServeException):
        raise ApiError(503, "The workflow worker is restarting. Try again, with the same Idempotency-Key.") from None
    if isinstance(answer, Refusal):
        raise ApiError(answer.status, answer.message)
    return answer


def workflow_routes(worker: Any) -> APIRouter:
    """`worker` is the handle of a WorkflowWorker actor."""
    router = APIRouter(prefix="/v1/workflows", tags=["workflows"])

    @router.post("", status_code=202)
    async def submit_workflow(submission: Submission, user: User, idempotency_key: IdempotencyKey = None) -> Workflow:
        """Start a workflow under a template's scope."""
        return await _answer(worker.submit.remote(user.tenant, user.key_name, submission, idempotency_key))

    @router.get("")
    async def list_workflows(
        user: User, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
    ) -> WorkflowPage:
        """Newest first. For the next page, pass the last id as `after`."""
        return await _answer(worker.page.remote(user.tenant, limit, after))

    @router.get("/{workflow_id}")
    async def get_workflow(workflow_id: str, user: User) -> Workflow:
        return await _answer(worker.get.remote(user.tenant, workflow_id))

    @router.get(
        "/{workflow_id}/events",
        response_class=StreamingResponse,
        responses={200: {"content": {"text/event-stream": {}}}},
    )
    async def follow_workflow(
        workflow_id: str, user: User, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
    ) -> StreamingResponse:
        """`status`, `step` and `action` events, from the first until the workflow has ended."""

        async def read(after: int, wait_s: float) -> EventPage:
            return await _answer(worker.events.remote(user.tenant, workflow_id, after, wait_s))

        async def stream(page: EventPage, after: int) -> AsyncIterator[str]:
            while True:
                lines = (f"id: {e.number}\nevent: {e.type}\ndata: {json.dumps(e.data)}\n\n" for e in page.events)
                yield "".join(lines) or ": waiting\n\n"
                if page.ended:
                    return
                after = page.events[-1].number if page.events else after
                try:
                    page = await read(after, KEEP_ALIVE_S)
                except ApiError:  # The status line is gone. The client resumes with Last-Event-ID.
                    return

        first = await read(last_event_id, 0)
        headers = {"cache-control": "no-cache"}
        return StreamingResponse(stream(first, last_event_id), media_type="text/event-stream", headers=headers)

    @router.post("/{workflow_id}/cancel")
    async def cancel_workflow(workflow_id: str, user: User) -> Workflow:
        """No further call is sent. A workflow that has ended stays as it is."""
        return await _answer(worker.cancel.remote(user.tenant, workflow_id))

    @router.post("/{workflow_id}/actions")
    async def add_action(workflow_id: str, call: Call, user: User, idempotency_key: IdempotencyKey = None) -> Action:
        """Take one more call of an open workflow through the gate, and answer with its outcome."""
        return await _answer(worker.add_action.remote(user.tenant, workflow_id, call, idempotency_key))

    @router.post("/{workflow_id}/close")
    async def close_workflow(workflow_id: str, user: User) -> Workflow:
        """Let an open workflow end once its actions are decided."""
        return await _answer(worker.close_workflow.remote(user.tenant, workflow_id))

    return router
