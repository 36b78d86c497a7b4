"""How much context the caches can keep for one ingress's conversations with one model."""

import math

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.conversations import mark_tokens
from memplane.cluster.routing.holds import Capacity
from memplane.cluster.routing.router import DISK_BYTES_PER_S, Router
from memplane.kvpool.messages import ReadSpeeds


def estimate_capacity(router: Router, config: Config) -> Capacity:
    """One replica stands for them all. The pool has a copy of what the engines hold, so the two are not added."""
    replica = router.any_replica()
    if replica is None:
        return Capacity(math.inf, math.inf)
    totals = router.totals
    cache = replica.heartbeat.info.cache
    tokens_per_s = replica.heartbeat.tokens_per_s
    pool_tokens = 0.0
    if cache.chunk_bytes:
        token_bytes = cache.chunk_bytes / cache.chunk_tokens
        speeds = router.speeds.get(replica.heartbeat.info.node, ReadSpeeds())
        node_bytes = int(config.pool.dram)
        for tier, disk in enumerate(config.pool.disks, 1):
            if (speeds.of_tier(tier) or DISK_BYTES_PER_S) > tokens_per_s * token_bytes:
                node_bytes += disk.capacity
        pool_tokens = totals.num_nodes * node_bytes / token_bytes
    share = 1 / config.http.replicas / mark_tokens(cache.chunk_tokens)
    return Capacity(max(totals.capacity_tokens, pool_tokens) * share, totals.num_replicas * tokens_per_s * share)
