"""The workflow worker: the actor through which the ingress reaches the workflow service."""

from collections.abc import Awaitable, Callable, Collection
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

from memplane.agents.config import WorkflowsConfig
from memplane.agents.preflight import first_problem
from memplane.agents.service import Chat, WorkflowService
from memplane.agents.tokens import Owner
from memplane.agents.workflow import Action, Call, EventPage, Refusal, Submission, Workflow, WorkflowPage

DRAIN_S = 20.0


def _returning_refusals(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    # Ray would treat a raised Refusal as a crash, and wrap it in a traceback.
    @wraps(method)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return await method(*args, **kwargs)
        except Refusal as refusal:
            return refusal

    return wrapper


class WorkflowWorker:
    def __init__(self, config: WorkflowsConfig, state_dir: Path, default_model: str, chat: Chat) -> None:
        self._config, self._state_dir, self._default_model, self._chat = config, state_dir, default_model, chat

    @cached_property
    def _service(self) -> WorkflowService:
        # On first use, since after a restart Ray runs only the constructor.
        return WorkflowService(self._config, self._state_dir, self._default_model, self._chat)

    async def start(self, tenants: Collection[str] = ()) -> str | None:
        """Open the state, start the tool servers and check the templates. Returns the problem, if there is one."""
        try:
            return await first_problem(self._config, self._service.toolbox, tenants)
        except Refusal as refusal:
            return refusal.message

    async def close(self, grace_s: float = DRAIN_S) -> None:
        """Give running workflows this long to end, fail the rest, and stop the tool servers."""
        if "_service" in vars(self):
            await self._service.close(grace_s)

    @_returning_refusals
    async def submit(self, tenant: str, key_name: str | None, submission: Submission, key: str | None) -> Workflow:
        return self._service.submit(tenant, key_name, submission, key)

    @_returning_refusals
    async def get(self, tenant: str, workflow_id: str) -> Workflow:
        return self._service.ledger.workflow(Owner(tenant, workflow_id))

    @_returning_refusals
    async def page(self, tenant: str, limit: int, after: str | None) -> WorkflowPage:
        return self._service.ledger.page(tenant, limit, after)

    @_returning_refusals
    async def events(self, tenant: str, workflow_id: str, after: int, wait_s: float) -> EventPage:
        return await self._service.events(Owner(tenant, workflow_id), after, wait_s)

    @_returning_refusals
    async def add_action(self, tenant: str, workflow_id: str, call: Call, key: str | None) -> Action:
        return await self._service.add_action(Owner(tenant, workflow_id), call, key)

    @_returning_refusals
    async def close_workflow(self, tenant: str, workflow_id: str) -> Workflow:
        return self._service.close_workflow(Owner(tenant, workflow_id))

    @_returning_refusals
    async def cancel(self, tenant: str, workflow_id: str) -> Workflow:
        return self._service.cancel(Owner(tenant, workflow_id))
