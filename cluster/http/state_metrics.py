"""Metrics that are read from the replicas, the shards and the database at each scrape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sql
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from memplane.storage.workflow_tables import actions

Described = Mapping[str, Any]
# By the field of /v1/cluster. A name that ends with _total is a counter's.
_OF_TIERS = {
    "bytes": ("tier_bytes", "Held by chunks."),
    "capacity": ("tier_capacity_bytes", "The most that it can hold."),
    "fragmented_bytes": ("tier_fragmented_bytes", "Free, but in gaps too small for the tier's largest chunk."),
    "evictions": ("evictions_total", "Chunks that left to make room."),
    "bytes_written": ("disk_written_bytes_total", "KV written to a disk."),
    "bytes_read": ("disk_read_bytes_total", "KV read from a disk."),
}
_OF_SHARDS = {
    "leases": ("leases", "Reads that are under way."),
    "pending_writes": ("pending_writes", "Chunks that are being written."),
}
_OF_TRANSFERS = {
    "bytes_read": ("transfer_bytes_total", "KV read from other nodes."),
    "failed_reads": ("transfer_failures_total", "Reads from other nodes that were given up."),
}
_OF_SHARED = {
    "up": ("shared_up", "1 while the node can read the shared tier."),
    "bytes": ("shared_bytes", "Held by the shared tier. Every node reports the same."),
    "capacity": ("shared_capacity_bytes", "The most that the shared tier may hold."),
    "bytes_read": ("shared_read_bytes_total", "KV read from the shared tier."),
    "bytes_written": ("shared_written_bytes_total", "KV written to the shared tier."),
}


def family(name: str, about: str, rows: Iterable[tuple[Mapping[str, str], float]]) -> Metric:
    metric = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(f"memplane_{name}", about)
    for labels, value in rows:
        metric.add_sample(f"memplane_{name}", dict(labels), value)
    return metric


def of_replicas(by_model: Mapping[str, Sequence[Described]]) -> Iterator[Metric]:
    yield family("replicas", "Those that answer.", (({"model": name}, len(some)) for name, some in by_model.items()))
    replicas = [({"model": each["model"], "replica": each["id"]}, each) for some in by_model.values() for each in some]
    yield family("running_requests", "In a replica's engine.", ((labels, each["running"]) for labels, each in replicas))
    yield family(
        "attention_steps_total",
        "Decode steps of ended on-demand requests, by the attention that gave their token.",
        (
            ({**labels, "attention": kind}, each["attention"][kind])
            for labels, each in replicas
            if each["attention"]
            for kind in ("full", "local")
        ),
    )


def of_shards(described: Sequence[Described]) -> Iterator[Metric]:
    shards = [({"node": shard["node"][:8]}, shard) for shard in described]
    tiers = [({**labels, "tier": tier["name"]}, tier) for labels, shard in shards for tier in shard["tiers"]]
    transfers = [({**labels, "transport": shard["transport"]}, shard.get("remote", {})) for labels, shard in shards]
    for table, sources in ((_OF_TIERS, tiers), (_OF_SHARDS, shards)):
        for field, (name, about) in table.items():
            yield family(name, about, ((labels, source[field]) for labels, source in sources if field in source))
    for field, (name, about) in _OF_TRANSFERS.items():
        yield family(name, about, ((labels, source.get(field, 0)) for labels, source in transfers))
    faults = ("failed_reads", "failed_writes", "stalls")
    rows = (({**labels, "fault": kind}, tier[kind]) for labels, tier in tiers for kind in faults if kind in tier)
    yield family("disk_faults_total", "Each cost a miss.", rows)
    if views := [(labels, shard["shared"]) for labels, shard in shards if "shared" in shard]:
        for field, (name, about) in _OF_SHARED.items():
            yield family(name, about, ((labels, view[field]) for labels, view in views))
        rows = (({**labels, "fault": kind}, view[kind]) for labels, view in views for kind in faults if kind in view)
        yield family("shared_faults_total", "Reads and writes of the shared tier that failed.", rows)


def count_awaiting(engine: sql.Engine) -> int:
    """It blocks."""
    with engine.connect() as db:
        return db.execute(sql.select(sql.func.count()).where(actions.c.expires_at > 0)).scalar_one()
