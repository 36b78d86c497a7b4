"""The routes with which an operator checks the pool, and takes it out of the path."""

import asyncio
import random
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from memplane.cluster.serving.pool_switch import PoolSwitch
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.engine.channel.server import ReplicaService
from memplane.engine.verification.findings import Sample, TierCheck
from memplane.kvpool.client import Shards
from memplane.wire.errors import ApiError

MAX_CHECKED_TOKENS = 4096
PROBE_TOKENS = 512
CHECK_DEADLINE_S = 600.0  # For one prompt on one node.


class PoolState(BaseModel, extra="forbid"):
    enabled: bool = Field(strict=True, description="Whether replicas use the pool.")


class Verification(BaseModel, extra="forbid"):
    samples: int = Field(
        default=8, ge=1, le=64, strict=True, description="How many recent prompts to check, for each model."
    )


class Checks(BaseModel):
    data: list[TierCheck]
    unchecked: list[str] = Field(
        description="The models that it cannot check, for their windows, states, drafts or pipeline stages."
    )


def cache_routes(models: Sequence[ReplicaSet], shards: Shards, switch: PoolSwitch, has_disks: bool) -> APIRouter:
    router = APIRouter(prefix="/v1/cluster", tags=["cluster"])
    checking = asyncio.Lock()

    @router.post("/pool")
    async def switch_pool(state: PoolState, request: Request) -> PoolState:
        """Switch the KV pool off or on.

        Needs the role `admin`. While it is off, replicas have only their own caches. The pool keeps what it holds, and
        corrections still purge it.
        """
        request.state.caller.require("admin")
        await switch.turn(state.enabled)
        return state

    @router.post("/verify")
    async def verify_cache(request: Request, wanted: Verification | None = None) -> Checks:
        """Compute recent prompts again, and compare their KV with every tier of every node.

        Needs the role `admin`. A faulty chunk is removed from its tier. While a check is under way, another gets a 409.
        """
        request.state.caller.require("admin")
        if checking.locked():
            raise ApiError(409, "A check is under way. Wait for it to end.")
        count = (wanted or Verification()).samples
        tenant = request.state.caller.tenant
        try:
            async with checking:
                checks = [await _check(model, count, tenant, shards if has_disks else None) for model in models]
        except (ConnectionError, TimeoutError):
            raise ApiError(503, "A replica or its shard did not finish the check. See `memplane status`.") from None
        caches = {model.name: info.cache for model in models if (info := model.any_info())}
        unchecked = [name for name, cache in caches.items() if cache.root and not cache.block]
        return Checks(data=[each for some in checks for each in some], unchecked=unchecked)

    return router


async def _check(model: ReplicaSet, count: int, tenant: str, disks: Shards | None) -> list[TierCheck]:
    """A model with no recent prompt in the pool gets a made-up one."""
    infos = {name: info for name in model.members.running if (info := model.info(name)) and info.cache.block}
    replicas = list({info.node: name for name, info in infos.items()}.values())

    async def on_replica(replica: str, method: Callable[..., Any], sample: Sample) -> Any:
        return await (await model.members.connection(replica)).call(method, sample)

    async def on_each_node(method: Callable[..., Any], sample: Sample) -> list[TierCheck]:
        async with asyncio.timeout(CHECK_DEADLINE_S):
            replies = await asyncio.gather(*(on_replica(replica, method, sample) for replica in replicas))
        return [check for reply in replies for check in reply or ()]

    samples = model.seen.samples(count, MAX_CHECKED_TOKENS)
    if (
        checks := [each for sample in samples for each in await on_each_node(ReplicaService.verify, sample)]
    ) or not replicas:
        return checks
    probe = Sample(random.choices(range(100, 1000), k=PROBE_TOKENS), uuid.uuid4().hex, tenant)
    await on_each_node(ReplicaService.seed, probe)
    if disks:
        await disks.flush_all()
    return await on_each_node(ReplicaService.verify, probe)
