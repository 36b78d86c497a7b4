"""A worker with its issuer and oracle in the same process, for benchmarks and tests that need no cluster."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, NoReturn

from memplane.agents import sql_threads
from memplane.agents.authority.issuer import Issuer
from memplane.agents.authority.oracle import Oracle
from memplane.agents.authority.scope import Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.roles.models import Chat, ModelCallError
from memplane.agents.roles.moves import WorkflowFailure
from memplane.agents.service import WorkerDependencies, WorkflowService
from memplane.agents.workflow import Call, Owner, Submission, Workflow
from memplane.storage.database import connect


async def _no_model(tenant: str, body: dict[str, Any]) -> NoReturn:
    raise ModelCallError(404, "This worker has no cluster, and so no model of its own.")


async def _no_recall(tenant: str, subject: str, query: str, limit: int) -> NoReturn:
    raise WorkflowFailure("This worker has no cluster, and so cannot recall.")


@asynccontextmanager
async def standalone(
    config: WorkflowsConfig, chat: Chat = _no_model, model: str = "model"
) -> AsyncIterator[WorkflowService]:
    with closing(Issuer(config.state_dir)) as issuer:
        engine = connect(config.database_target)
        oracle = Oracle(config, LedgerReader(engine))

        async def judge(owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant:
            return await sql_threads.read(oracle.judge, owner, signed_scope, call, untrusted)

        service = WorkflowService(config, WorkerDependencies(issuer, judge, chat, model, _no_recall))
        try:
            yield service
        finally:
            await service.close(0)
            engine.dispose()


async def until_rest(service: WorkflowService, owner: Owner) -> Workflow:
    """The workflow, once it has ended or waits for someone."""
    await service.watch(owner, lambda: service.reader.row(owner).status, lambda now: now not in ("queued", "running"))
    return service.reader.workflow(owner)


async def run_to_rest(service: WorkflowService, tenant: str, submission: Submission) -> Workflow:
    return await until_rest(service, Owner(tenant, (await service.submit(tenant, None, submission, None)).id))
