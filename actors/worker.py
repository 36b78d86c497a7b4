"""The workflow worker: the actor through which the ingress reaches the workflow service."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from memplane.agents import sql_threads
from memplane.agents.workflow import (
    Action,
    Approval,
    Call,
    EventPage,
    Owner,
    Rejection,
    Resolution,
    Submission,
    TemplateList,
    Workflow,
)
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.agents.service import WorkflowService

DRAIN_S = 20.0


def _returning_refusals(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    # Ray would treat a raised ApiError as a crash, and wrap it in a traceback.
    @wraps(method)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        from memplane.storage.database import OUTAGES, outage_error

        try:
            return await method(*args, **kwargs)
        except ApiError as refusal:
            return refusal
        except OUTAGES as error:
            return outage_error(error)
        except ConnectionError:
            return ApiError(503, "The issuer does not answer. Try again, with the same Idempotency-Key.")

    return wrapper


class WorkflowWorker:
    def __init__(self, service: "WorkflowService") -> None:
        self._service = service

    async def close(self, grace_s: float = DRAIN_S) -> None:
        await self._service.close(grace_s)

    @_returning_refusals
    async def submit(self, tenant: str, key_name: str | None, submission: Submission, key: str | None) -> Workflow:
        return await self._service.submit(tenant, key_name, submission, key)

    @_returning_refusals
    async def templates(self, tenant: str) -> TemplateList:
        return await sql_threads.read(self._service.templates, tenant)

    @_returning_refusals
    async def events(self, owner: Owner, after: int, wait_s: float) -> EventPage:
        return await self._service.events(owner, after, wait_s)

    @_returning_refusals
    async def add_action(self, owner: Owner, key_name: str | None, call: Call, key: str | None) -> Action:
        return await self._service.add_action(owner, key_name, call, key)

    @_returning_refusals
    async def decide(
        self, owner: Owner, action_id: str, key_name: str | None, decision: Approval | Rejection | Resolution
    ) -> Action:
        return await sql_threads.write(self._service.decide, owner, action_id, key_name, decision)

    @_returning_refusals
    async def close_workflow(self, owner: Owner) -> Workflow:
        return await sql_threads.write(self._service.close_workflow, owner)

    @_returning_refusals
    async def cancel(self, owner: Owner) -> Workflow:
        return await sql_threads.write(self._service.cancel, owner)

    @_returning_refusals
    async def rotate_key(self, revoke: bool) -> None:
        await self._service.rotate_key(revoke)

    @_returning_refusals
    async def workers(self) -> list[dict[str, Any]]:
        return await sql_threads.read(self._service.registry.living)
