"""The routes with which an operator checks the pool, and takes it out of the path."""

import asyncio
import random
import uuid
from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sql
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.actors.shard import flush_shards
from memplane.cluster.routing.replica_set import ReplicaSet
from memplane.engine.verification.findings import Sample, TierCheck
from memplane.storage.capsule_tables import counters
from memplane.storage.database import OUTAGES, read_counter, upsert
from memplane.wire.errors import ApiError

POLL_S = 1.0
MAX_CHECKED_TOKENS, PROBE_TOKENS = 4096, 512
CHECK_DEADLINE_S = 600.0  # For one prompt on one node.
_POOL_IS_OFF = "pool_is_off"


class PoolState(BaseModel, extra="forbid"):
    enabled: bool = Field(strict=True)


class Verification(BaseModel, extra="forbid"):
    samples: int = Field(default=8, ge=1, le=64, strict=True, description="Of each model's recent prompts.")


class Checks(BaseModel):
    data: list[TierCheck]


class PoolSwitch:
    """It is kept in the database, where every ingress reads it and it outlasts a restart."""

    def __init__(self, engine: sql.Engine, models: Sequence[ReplicaSet]) -> None:
        self._engine, self._models = engine, models
        self._read()
        self._follower = asyncio.create_task(self._follow())

    async def turn(self, is_on: bool) -> None:
        """Returns once every ingress has had the time to notice."""

        def write() -> None:
            with self._engine.begin() as db:
                upsert(db, counters, {"name": _POOL_IS_OFF, "value": int(not is_on)})

        await asyncio.to_thread(write)
        await asyncio.sleep(2 * POLL_S)
        await asyncio.to_thread(self._read)

    def _read(self) -> None:
        with self._engine.connect() as db:
            is_on = not read_counter(db, _POOL_IS_OFF)
        for model in self._models:
            model.uses_pool = is_on

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            with suppress(sql.exc.TimeoutError, *OUTAGES):
                await asyncio.to_thread(self._read)


def cache_routes(models: Sequence[ReplicaSet], switch: PoolSwitch, has_disks: bool) -> APIRouter:
    router, checking = APIRouter(prefix="/v1/cluster", tags=["cache"]), asyncio.Lock()

    @router.post("/pool")
    async def switch_pool(state: PoolState, request: Request) -> PoolState:
        """While it is off, replicas have only their own caches. The pool keeps what it holds, and is still purged."""
        request.state.caller.require("admin")
        await switch.turn(state.enabled)
        return state

    @router.post("/verify")
    async def verify_cache(request: Request, wanted: Verification | None = None) -> Checks:
        """Compute recent prompts again, and compare with every tier of every node. A faulty chunk leaves its tier."""
        request.state.caller.require("admin")
        if checking.locked():
            raise ApiError(409, "A check is under way. Wait for it to end.")
        count, tenant = (wanted or Verification()).samples, request.state.caller.tenant
        try:
            async with checking:
                return Checks(data=[each for model in models for each in await _check(model, count, tenant, has_disks)])
        except (RayError, RayServeException, TimeoutError):
            raise ApiError(503, "A replica or its shard did not finish the check. See `memplane status`.") from None

    return router


async def _check(model: ReplicaSet, count: int, tenant: str, has_disks: bool) -> list[TierCheck]:
    """A model with no recent prompt in the pool gets a made-up one."""
    infos = {name: info for name in model.nodes() if (info := model.info(name)) and info.cache.root}
    replicas = list({info.node: name for name, info in infos.items()}.values())

    async def on_each_node(method: str, sample: Sample) -> list[TierCheck]:
        async with asyncio.timeout(CHECK_DEADLINE_S):
            replies = await asyncio.gather(*(model.call(replica, method, sample) for replica in replicas))
        return [check for reply in replies for check in reply or ()]

    samples = model.seen.samples(count, MAX_CHECKED_TOKENS)
    if (checks := [each for sample in samples for each in await on_each_node("verify", sample)]) or not replicas:
        return checks
    probe = Sample(random.choices(range(100, 1000), k=PROBE_TOKENS), uuid.uuid4().hex, tenant)
    await on_each_node("seed", probe)
    if has_disks:
        await flush_shards()
    return await on_each_node("verify", probe)
