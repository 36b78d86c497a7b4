"""What the cluster's other processes ask of an ingress."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from memplane.cluster.serving.recent_requests import Entry, Erased, Position, RecentRequests, RequestQuery
from memplane.cluster.serving.token_rates import TokensSpent
from memplane.memory.access import Viewer
from memplane.wire import metrics
from memplane.wire.errors import ApiError
from memplane.wire.members import Members
from memplane.wire.methods import exposed

WAIT_FOR_INGRESS_S = 120.0
Chat = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""A chat completion for a tenant, with where its KV is under `kv`. Raises ApiError."""


class Update(NamedTuple):
    """From another ingress."""

    erased: list[Erased]
    entries: list[Entry]
    spending: dict[str, TokensSpent]
    paid_by_s: dict[str, float]
    """Its buckets of tokens, after that spending. Only the first update on a connection has them."""


@dataclass
class IngressService:
    name: str
    recent: RecentRequests
    take_update: Callable[[Update], None]
    own_chat: Chat
    own_recall: Callable[[str, str, str, int], Awaitable[list[str]]]
    read_pool_switch: Callable[[], Awaitable[None]]
    become_unready: Callable[[], None]
    stop_serving: Callable[[], Awaitable[None]]

    @exposed
    async def chat(self, tenant: str, body: str) -> str:
        """Both are JSON, whose numbers have no limit."""
        return json.dumps(await self.own_chat(tenant, json.loads(body)))

    @exposed
    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        return await self.own_recall(tenant, subject, query, limit)

    @exposed
    def find(self, viewer: Viewer, request_id: str) -> list[Entry]:
        return self.recent.find(viewer, request_id)

    @exposed
    def page(self, viewer: Viewer, before: Position | None, limit: int, query: RequestQuery) -> list[Entry]:
        return self.recent.page(viewer, before, limit, query)

    @exposed
    def take(self, update: Update) -> float:
        """Returns its `started_s`, so that a new ingress knows that before it serves."""
        self.take_update(update)
        return self.recent.started_s

    @exposed
    def metrics(self) -> list[metrics.MetricFamily]:
        return metrics.collect("memplane_", {"process": self.name})

    @exposed
    async def follow_pool_switch(self) -> None:
        await self.read_pool_switch()

    @exposed
    def announce_stop(self) -> None:
        """Probes find it not ready. It still serves."""
        self.become_unready()

    @exposed
    async def drain(self) -> None:
        """It answers new HTTP requests with a 503. Returns once those that it has are answered."""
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
