"""GET /metrics, for Prometheus. Whichever ingress answers gathers from every process."""

import asyncio
from collections.abc import Iterable, Sequence

import sqlalchemy as sql
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from memplane.cluster.http import state_metrics as state
from memplane.cluster.http.status_routes import describe_shards
from memplane.cluster.routing.replica_set import DESCRIBE_DEADLINE_S, ReplicaSet
from memplane.storage.database import OUTAGES


class _Gathered(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for metric in metrics:
            if self._by_name.setdefault(metric.name, metric) is not metric:
                self._by_name[metric.name].samples += metric.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


def metrics_routes(models: Sequence[ReplicaSet], counting: Sequence[DeploymentHandle], engine: sql.Engine) -> APIRouter:
    """Each replica of `counting` keeps counts of its own."""
    router = APIRouter()

    async def of_process(handle: DeploymentHandle) -> list[Metric]:
        try:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S):
                replies = await handle.broadcast("metrics").results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            return []
        return [metric for reply in replies if isinstance(reply, list) for metric in reply]

    async def of_models() -> list[Metric]:
        groups = await asyncio.gather(*(model.describe() for model in models))
        return list(state.of_replicas({model.name: group for model, group in zip(models, groups, strict=True)}))

    async def of_pool() -> list[Metric]:
        switch = state.family("pool_enabled", "0 after `memplane cache off`.", [({}, models[0].uses_pool)])
        return [switch, *state.of_shards(await describe_shards())]

    async def of_database() -> list[Metric]:
        try:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S):
                waiting = [await asyncio.to_thread(state.count_awaiting, engine)]
        except (TimeoutError, *OUTAGES):
            waiting = []
        return [
            state.family("database_up", "Whether it answers.", [({}, len(waiting))]),
            state.family("approvals_waiting", "Actions that await a person.", [({}, count) for count in waiting]),
        ]

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """In Prometheus's text format."""
        request.state.caller.require("admin")
        groups = await asyncio.gather(*map(of_process, counting), of_models(), of_pool(), of_database())
        gathered = _Gathered(metric for group in groups for metric in group)
        return Response(generate_latest(gathered), media_type=CONTENT_TYPE_LATEST)

    return router
