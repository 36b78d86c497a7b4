"""A workflow worker as a Ray Serve replica, joined to its oracle, the issuer, the models and the pool."""

from functools import cached_property
from typing import Any

import ray
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.actors.listening import listen_on_node_address
from memplane.actors.observing import log_as_json, own_metrics
from memplane.actors.start_errors import explained
from memplane.actors.worker import WorkflowWorker
from memplane.cluster.config.schema import Config
from memplane.wire.errors import ApiError


class Worker(WorkflowWorker):
    async def __init__(self, config: Config, issuer: Any) -> None:  # type: ignore[misc]  # Serve awaits it.
        """With no template there is nothing to sign or judge, and so no `issuer` and no oracle."""
        from memplane.actors.issuer import RemoteIssuer
        from memplane.actors.keeper import Keeper
        from memplane.actors.oracle import RemoteOracle

        listen_on_node_address()
        log_as_json()
        oracle: Any = RemoteOracle(config) if config.templates else None

        from memplane.agents.service import Surroundings, WorkflowService  # While the oracle starts.

        with explained("workflows"):
            if oracle:
                await oracle.start()
            node, model = ray.get_runtime_context().get_node_id(), config.models[0].alias[0]
            around = Surroundings(RemoteIssuer(issuer), oracle, self._ask_ingress, model, self._recall, Keeper(), node)
            super().__init__(WorkflowService(config, around))

    async def metrics(self) -> list[Metric]:
        return own_metrics()

    async def __del__(self) -> None:
        """Serve awaits this as it retires the replica."""
        if hasattr(self, "_service"):
            await self.close()

    @cached_property
    def _ingress(self) -> Any:
        return serve.get_deployment_handle("ingress", serve.get_replica_context().app_name, _check_exists=False)

    async def _recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        from memplane.agents.roles.moves import WorkflowFailure

        try:
            found = await self._ingress.recall.remote(tenant, subject, query, limit)
        except (RayError, RayServeException) as error:
            raise ConnectionError(f"The ingress did not recall ({type(error).__name__}).") from error
        if isinstance(found, ApiError):
            raise WorkflowFailure(found.message)
        return found

    async def _ask_ingress(self, tenant: str, body: dict[str, Any]) -> dict[str, Any]:
        from memplane.agents.roles.models import ModelError

        try:
            reply = await self._ingress.chat.remote(tenant, body)
        except (RayError, RayServeException) as error:
            raise ModelError(503, f"The ingress stopped ({type(error).__name__}).") from error
        if "error" in reply:
            raise ModelError(reply["error"]["code"], reply["error"]["message"])
        return reply
