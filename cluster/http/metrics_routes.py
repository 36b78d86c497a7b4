"""GET /metrics, for Prometheus. Whichever ingress answers gathers from every process."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sql
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.cluster.http import state_metrics
from memplane.cluster.http.status_routes import describe_shards
from memplane.cluster.peers import Peers
from memplane.cluster.serving.internal import IngressService
from memplane.cluster.serving.replica_set import DESCRIBE_DEADLINE_S, ReplicaSet
from memplane.cluster.upkeep.service import Upkeep
from memplane.engine.channel.server import ReplicaService
from memplane.storage.database import OUTAGES
from memplane.wire.members import Members
from memplane.wire.metrics import MetricFamily


class _Gathered(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for metric in metrics:
            if self._by_name.setdefault(metric.name, metric) is not metric:
                self._by_name[metric.name].samples += metric.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


def _metric(family: MetricFamily) -> Metric:
    metric = Metric(family.name, family.documentation, family.kind)
    for sample in family.samples:
        metric.add_sample(*sample)
    return metric


def metrics_routes(models: Sequence[ReplicaSet], peers: Peers, worker: Any, engine: sql.Engine) -> APIRouter:
    router = APIRouter(tags=["cluster"])

    async def of_members(members: Members, method: Callable[[Any], list[MetricFamily]]) -> list[Metric]:
        replies = await members.ask_all(lambda each: each.call(method), DESCRIBE_DEADLINE_S)
        return [_metric(family) for reply in replies.values() for family in reply]

    async def of_workers() -> list[Metric]:
        try:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S):
                replies = await worker.broadcast("metrics").results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            return []
        return [_metric(family) for reply in replies if isinstance(reply, list) for family in reply]

    async def of_models() -> list[Metric]:
        groups = await asyncio.gather(*(model.describe() for model in models))
        return list(state_metrics.of_replicas({model.name: group for model, group in zip(models, groups, strict=True)}))

    async def of_pool() -> list[Metric]:
        switch = state_metrics.POOL_ENABLED.family([((), models[0].uses_pool)])
        return [switch, *state_metrics.of_shards(await describe_shards(peers.shards))]

    async def of_database() -> list[Metric]:
        try:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S):
                waiting = [await asyncio.to_thread(state_metrics.count_awaiting, engine)]
        except (TimeoutError, *OUTAGES):
            waiting = []
        return [
            state_metrics.DATABASE_UP.family([((), len(waiting))]),
            state_metrics.APPROVALS_WAITING.family(((), count) for count in waiting),
        ]

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Give the whole cluster's metrics, in Prometheus's text format.

        Needs the role `admin`. Whichever ingress answers gathers them from every process.
        """
        request.state.caller.require("admin")
        groups = await asyncio.gather(
            of_members(peers.ingresses, IngressService.metrics),
            of_members(peers.upkeep, Upkeep.metrics),
            *(of_members(members, ReplicaService.metrics) for members in peers.replicas),
            of_workers(),
            of_models(),
            of_pool(),
            of_database(),
        )
        gathered = _Gathered(metric for group in groups for metric in group)
        return Response(generate_latest(gathered), media_type=CONTENT_TYPE_LATEST)

    return router
