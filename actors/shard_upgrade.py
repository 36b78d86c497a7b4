"""A shard outlives the replicas of its node, and so would keep the `pool` section that it began with."""

import asyncio
import logging
from contextlib import suppress

import ray
from ray.exceptions import RayActorError

from memplane.actors.shard import RayShardDirectory, ensure_shard
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig

logger = logging.getLogger(__name__)
DEADLINE_S = 120.0
MAX_TRIES = 20
RETRY_S = 0.25


async def ensure_current_shard(config: PoolConfig) -> None:
    """One that has other settings writes its DRAM out and is replaced. The node's engines compute meanwhile."""
    for _ in range(MAX_TRIES):  # An old replica may be first to start the next one.
        shard = ensure_shard(config, is_alone=False)
        with suppress(RayActorError):
            running: PoolConfig = await asyncio.wait_for(shard.config.remote(), DEADLINE_S)
            if running == config:
                return
            logger.warning("The `pool` section has changed, so this node's shard is replaced.")
            if running.can_flush:
                await _flush()
            ray.kill(shard)
        await asyncio.sleep(RETRY_S)
    raise ConnectionError("This node's shard does not start with the `pool` section as it now is. See its log.")


async def _flush() -> None:
    shards = Shards(RayShardDirectory())
    with suppress(ConnectionError, TimeoutError):
        await shards.flush(ray.get_runtime_context().get_node_id())
    shards.close()
