"""Joins a workflow worker to the models, the memory and the pool."""

from typing import Any

from memplane.agents.authority.issuer import TokenIssuer
from memplane.agents.authority.oracle import PolicyOracle
from memplane.agents.roles.models import ModelCallError
from memplane.agents.roles.moves import WorkflowFailure
from memplane.agents.service import WorkerDependencies, WorkflowService
from memplane.cluster.config.schema import Config
from memplane.cluster.serving.internal import IngressClient
from memplane.cluster.serving.workflow_pins import WorkflowPins
from memplane.kvpool.client import Shards
from memplane.wire.errors import ApiError
from memplane.wire.members import Members


def workflow_service(
    config: Config, issuer: TokenIssuer, oracle: PolicyOracle, ingresses: Members, shards: Shards, node: str
) -> WorkflowService:
    ingress = IngressClient(ingresses)

    async def chat(tenant: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            return await ingress.chat(tenant, body)
        except ApiError as error:
            raise ModelCallError(error.status, error.message) from None

    async def recall(tenant: str, subject: str, query: str, limit: int) -> list[str]:
        try:
            return await ingress.recall(tenant, subject, query, limit)
        except ApiError as error:
            if error.status == 429 or error.status >= 500:  # An outage, which the workflow waits out.
                raise ConnectionError(error.message) from None
            raise WorkflowFailure(error.message) from None

    model = config.models[0].alias[0]
    return WorkflowService(config, WorkerDependencies(issuer, oracle, chat, model, recall, WorkflowPins(shards), node))
