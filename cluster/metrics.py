"""GET /metrics, for Prometheus. The replicas keep the counts, so every ingress gives the same answer."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from memplane.cluster.routing.replica_set import ReplicaSet


class _Replicas(Collector):
    def __init__(self, replicas: list[dict[str, Any]]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterable[Metric]:
        about = "Decode steps of ended on-demand requests, by the attention that gave their token."
        steps = CounterMetricFamily("memplane_attention_steps", about, labels=["model", "replica", "attention"])
        for replica in self._replicas:
            for kind in ("full", "local") if replica["attention"] else ():
                steps.add_metric([replica["model"], replica["id"], kind], replica["attention"][kind])
        yield steps


def metrics_routes(models: Sequence[ReplicaSet]) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """In Prometheus's text format."""
        request.state.caller.require("admin")
        groups = await asyncio.gather(*(model.describe() for model in models))
        collector = _Replicas([replica for group in groups for replica in group])
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    return router
