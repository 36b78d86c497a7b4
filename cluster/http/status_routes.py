"""The routes that say how the cluster is."""

import asyncio
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from memplane.cluster.http.auth import Caller
from memplane.cluster.http.identity import Identity
from memplane.cluster.http.workflow_routes import answer_of
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.replica_set import DESCRIBE_DEADLINE_S, ReplicaSet
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.server import ShardServer
from memplane.wire.errors import ApiError


class Rotation(BaseModel, extra="forbid"):
    revoke: bool = Field(False, strict=True, description="Also deny every further call of workflows submitted before.")


def identity_routes(ingresses: IngressSync) -> APIRouter:
    router = APIRouter(tags=["cluster"])
    own_version = version("memplane")

    @router.get("/v1/whoami")
    async def whoami(request: Request) -> Identity:
        """Say whose key this is, and which roles it has.

        Any key may ask. Every ingress gives the same `started_at`. If that grows, all the ingresses have restarted, and
        the records of earlier requests are gone.
        """
        caller: Caller = request.state.caller
        return Identity(
            tenant=caller.tenant,
            key_name=caller.key_name,
            roles=sorted(caller.roles),
            keyless=caller.key_name is None,
            version=own_version,
            started_at=ingresses.started_s,
        )

    return router


def status_routes(models: Sequence[ReplicaSet], pool_shards: Shards, pool: PoolConfig, worker: Any) -> APIRouter:
    router = APIRouter(tags=["cluster"])

    @router.get("/healthz")
    @router.get("/-/healthz", include_in_schema=False)  # KubeRay asks here whether a pod serves.
    async def health() -> dict[str, str]:
        """Say that this ingress is alive.

        Needs no key.
        """
        return {"status": "ok"}

    @router.get("/readyz")
    async def readiness() -> dict[str, str]:
        """Say whether the cluster can answer.

        Needs no key. The answer is a 200 if every model has a replica and this ingress is not stopping, and otherwise a
        503.
        """
        if not all(await asyncio.gather(*(model.is_ready() for model in models))):
            raise ApiError(503, "A model has no running replica. Wait for one to start.")
        return {"status": "ready"}

    @router.get("/v1/cluster")
    async def cluster(request: Request) -> dict[str, Any]:
        """Describe the replicas, the pool's shards and the workflow workers that answer.

        Needs the role `admin`. A replica has its `model`, `node`, `running` requests and the shape of its `cache`. A
        shard, which is one node's part of the pool, has its `transport`, and the `bytes`, `capacity` and faults of each
        of its `tiers`. `memplane status` prints the same.
        """
        request.state.caller.require("admin")
        replicas, shards, workers = await asyncio.gather(
            asyncio.gather(*(model.describe() for model in models)),
            describe_shards(pool_shards),
            _describe_workers(worker),
        )
        parts = {"replicas": [replica for group in replicas for replica in group], "shards": shards, "workers": workers}
        return {**parts, "pool": {"enabled": models[0].uses_pool}}

    @router.post("/v1/cluster/rotate-key")
    async def rotate_key(request: Request, rotation: Rotation | None = None) -> dict[str, str]:
        """Sign workflows' task tokens with a new key from here on.

        Needs the role `admin`. Workflows that are under way go on, unless you set `revoke`, which is for a key that has
        leaked.
        """
        request.state.caller.require("admin")
        await answer_of(worker.rotate_key.remote(bool(rotation and rotation.revoke)))
        return {"status": "rotated"}

    @router.post("/v1/cluster/flush")
    async def flush(request: Request) -> dict[str, int]:
        """Write what the pool holds in DRAM to its disks and its shared tier.

        Needs the role `admin`. It answers once that is done. `unwritten_chunks` counts the chunks that found no place.
        A pool with neither gives a 409.
        """
        request.state.caller.require("admin")
        if not pool.can_flush:
            raise ApiError(409, "The pool has no disk to flush to. Add one under pool.disks, or set pool.shared.")
        try:
            return {"unwritten_chunks": await pool_shards.flush_all()}
        except (ConnectionError, TimeoutError):
            raise ApiError(503, "A shard is not answering, so its DRAM may not be on disk. Retry.") from None

    return router


async def describe_shards(shards: Shards) -> list[dict[str, Any]]:
    """Those that answer."""

    async def describe(node: str) -> dict[str, Any]:
        async with asyncio.timeout(DESCRIBE_DEADLINE_S):
            return await (await shards.connection(node)).call(ShardServer.describe)

    replies = await asyncio.gather(*map(describe, await shards.nodes()), return_exceptions=True)
    return [reply for reply in replies if isinstance(reply, dict)]


async def _describe_workers(worker: Any) -> list[dict[str, Any]]:
    try:
        return await asyncio.wait_for(answer_of(worker.workers.remote()), DESCRIBE_DEADLINE_S)
    except (ApiError, TimeoutError):
        return []
