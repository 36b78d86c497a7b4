"""A replica's end of the channel: what ingresses and the upkeep may ask of it. Importing it loads no vLLM."""

import asyncio
import os
import time
from typing import TYPE_CHECKING, Any

from memplane.engine.channel.backlog import Backlog
from memplane.engine.channel.messages import PROMPT_ID_CHARS, Heartbeat, ReplicaInfo
from memplane.engine.config import ModelConfig
from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.reuse import Report
from memplane.engine.verification.findings import Sample, TierCheck
from memplane.kvpool.client import Shards
from memplane.wire import metrics
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError
from memplane.wire.methods import exposed

if TYPE_CHECKING:
    from memplane.engine.channel.engine import Engine
    from memplane.engine.verification.check import Check

QUIET_S = 0.5  # An ingress may not have heard yet that this replica is leaving.


class ReplicaServer:
    """What all of a replica's connections share."""

    def __init__(self, name: str, model: ModelConfig, engine: "Engine", info: ReplicaInfo, shards: Shards) -> None:
        from memplane.engine.channel import codec
        from memplane.engine.channel.client import ReplicaChannel

        self.name = name
        self.model = model
        self.engine = engine
        self.info = info
        self.shards = shards
        self.codec = codec
        self.channel_type = ReplicaChannel
        self.services: set[ReplicaService] = set()
        self.purged_through = 0

    @property
    def demand(self) -> float:
        """The requests that it runs, and its share of those that wait in the ingresses."""
        return self.engine.num_running + sum(service.num_queued for service in self.services)

    def accept(self, connection: Connection) -> "ReplicaService":
        return ReplicaService(self, connection)

    async def drain(self) -> None:
        """Returns once no request has run for a moment."""
        await asyncio.sleep(QUIET_S)
        while self.engine.num_running:
            await asyncio.sleep(QUIET_S)


class ReplicaService:
    """For one connection. When that ends, so do its requests."""

    def __init__(self, server: ReplicaServer, connection: Connection) -> None:
        self.num_queued = 0.0
        self._server = server
        self._engine = server.engine
        self._connection = connection
        self._prompt_ids: set[str] = set()
        self._backlog = Backlog()
        self._aborts: set[asyncio.Task[None]] = set()
        server.services.add(self)
        connection.closed.add_done_callback(self._on_close)

    @exposed
    async def generate(self, prompt_id: str, request: bytes, options: ConnectorOptions, work_s: float) -> None:
        """The answer comes as calls of `step` or `refuse`. `work_s` is the prefill that the ingress expects."""
        self._prompt_ids.add(prompt_id)
        self._backlog.add(prompt_id, work_s, time.monotonic())
        try:
            generation = self._server.codec.decode_request(request)
            generation.options = options
            await self._engine.add(prompt_id, generation, self)
        except Exception as error:  # noqa: BLE001
            self._refuse(prompt_id, self._server.codec.api_error(error))

    @exposed
    async def abort(self, prompt_id: str) -> None:
        await self._engine.abort(prompt_id)

    @exposed
    async def stop(self, sequences: list[str]) -> None:
        await self._engine.stop(sequences)

    @exposed
    async def heartbeat(self, num_queued: float) -> Heartbeat:
        """`num_queued` is this replica's share of the prompts that wait in the caller. A frozen engine gives none."""
        self.num_queued = num_queued
        await self._engine.until_unfrozen()
        now_s = time.monotonic()
        rate = self._engine.prefill_rate
        others = self._server.services - {self}
        return Heartbeat(
            info=self._server.info,
            tokens_per_s=rate.per_s or 1.0,
            is_well_timed=rate.is_known(now_s),
            others_running=sum(len(other._prompt_ids) for other in others),
            others_work_s=sum(other._backlog.left_s(now_s) for other in others),
            purged_through=self._server.purged_through,
        )

    @exposed
    async def purge(self, tags: list[str], through: int) -> int:
        """Takes the tags of the purges up to that number. Returns the last that it has taken."""
        if tags:
            await self._engine.purge(tags)
        self._server.purged_through = max(self._server.purged_through, through)
        return self._server.purged_through

    @exposed
    async def seed(self, sample: Sample) -> None:
        await self._check().seed(sample)

    @exposed
    async def verify(self, sample: Sample) -> list[TierCheck]:
        where = {"model": self._server.model.alias[0], "node": self._server.info.node}
        return [each.model_copy(update=where) for each in await self._check().run(sample)]

    @exposed
    def describe(self) -> dict[str, Any]:
        server = self._server
        return {
            "id": server.name,
            "model": server.model.alias[0],
            "node": server.info.node,
            "pid": os.getpid(),
            "running": self._engine.num_running,
            "cache": server.info.cache.model_dump(
                include={"chunk_tokens", "chunk_bytes", "block_tokens", "state_bytes"}
            ),
            "why_not_pooled": server.info.cache.why_not_pooled,
            "why_not_coded": server.info.cache.why_not_coded,
            "attention": self._engine.step_counter.ended.model_dump() if server.model.on_demand_attention else None,
        }

    @exposed
    def metrics(self) -> list[metrics.MetricFamily]:
        return metrics.collect("vllm:", {"replica": self._server.name})

    def on_step(self, outputs: list[Any], reports: list[Report], step: Any) -> None:
        for report in reports:
            self._backlog.remove(report.prompt_id, time.monotonic())
        packed = self._server.codec.encode_outputs(outputs)
        try:
            self._connection.notify(
                self._server.channel_type.step, packed, reports, step.timestamp, step.weight_version
            )
        except ApiError as too_large:
            if len(outputs) == 1:
                self._refuse(outputs[0].request_id[-PROMPT_ID_CHARS:], too_large)
                return
            for index, output in enumerate(outputs):
                self.on_step([output], [] if index else reports, step)

    def on_end(self, prompt_id: str) -> None:
        self._prompt_ids.discard(prompt_id)
        self._backlog.remove(prompt_id, time.monotonic())

    def _refuse(self, prompt_id: str, error: ApiError) -> None:
        self.on_end(prompt_id)
        self._connection.notify(self._server.channel_type.refuse, prompt_id, error)

    def _on_close(self, _: object) -> None:
        self._server.services.remove(self)
        for prompt_id in self._prompt_ids:
            task = asyncio.create_task(self._engine.abort(prompt_id))
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    def _check(self) -> "Check":
        from memplane.engine.verification.check import Check

        return Check(self._engine, self._server.info, self._server.shards)
