"""What the cluster's other processes ask of an ingress."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from memplane.cluster.serving.request_log import RequestLog, RequestRecord
from memplane.memory.access import Viewer
from memplane.wire import metrics
from memplane.wire.errors import ApiError
from memplane.wire.members import Members
from memplane.wire.methods import exposed

WAIT_FOR_INGRESS_S = 120.0
Chat = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""A chat completion for a tenant, with where its KV is under `kv`. Raises ApiError."""


@dataclass
class IngressService:
    name: str
    log: RequestLog
    own_chat: Chat
    own_recall: Callable[[str, str, str, int], Awaitable[list[str]]]
    read_pool_switch: Callable[[], Awaitable[None]]
    stop_serving: Callable[[], Awaitable[None]]

    @exposed
    async def chat(self, tenant: str, body: str) -> str:
        """Both are JSON, whose numbers have no limit."""
        return json.dumps(await self.own_chat(tenant, json.loads(body)))

    @exposed
    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        return await self.own_recall(tenant, subject, query, limit)

    @exposed
    def requests(self, viewer: Viewer) -> list[RequestRecord]:
        return self.log.of(viewer)

    @exposed
    def forget_requests(self, tenant: str, subject: str) -> None:
        self.log.forget(tenant, subject)

    @exposed
    def metrics(self) -> list[metrics.Family]:
        return metrics.collect("memplane_", {"process": self.name})

    @exposed
    async def follow_pool_switch(self) -> None:
        await self.read_pool_switch()

    @exposed
    async def drain(self) -> None:
        """It takes no more HTTP requests. Returns once those that it has are answered."""
        await self.stop_serving()


class IngressClient:
    """Its calls go to any ingress, and raise ApiError."""

    def __init__(self, ingresses: Members) -> None:
        self._ingresses = ingresses

    async def chat(self, tenant: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            ingress = await self._ingresses.any_connection(WAIT_FOR_INGRESS_S)
            return json.loads(await ingress.call(IngressService.chat, tenant, json.dumps(body)))
        except ConnectionError as error:
            raise ApiError(503, f"No ingress answers: {error}.") from None

    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        """Raises ConnectionError too."""
        ingress = await self._ingresses.any_connection(WAIT_FOR_INGRESS_S)
        return await ingress.call(IngressService.recall, tenant, subject, query, limit)
