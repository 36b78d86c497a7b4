"""Metrics that are read from the replicas, the shards and the database at each scrape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from memplane.storage.workflow_tables import actions

Described = Mapping[str, Any]


class StateMetric(NamedTuple):
    name: str
    """One that ends with _total is a counter's."""
    labels: tuple[str, ...]
    description: str

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")

    def family(self, rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
        """Each row has the labels' values, in their order, and the metric's value."""
        kind = CounterMetricFamily if self.is_counter else GaugeMetricFamily
        metric = kind(self.name, self.description)
        for label_values, value in rows:
            metric.add_sample(self.name, dict(zip(self.labels, label_values, strict=True)), value)
        return metric


_REPLICAS = StateMetric("memplane_replicas", ("model",), "Replicas that answer.")
_RUNNING = StateMetric("memplane_running_requests", ("model", "replica"), "Requests that are in a replica's engine.")
_ATTENTION_STEPS = StateMetric(
    "memplane_attention_steps_total",
    ("model", "replica", "attention"),
    "Decode steps of ended requests that used on-demand attention. `attention` is `full` or `local`.",
)
POOL_ENABLED = StateMetric("memplane_pool_enabled", (), "0 after `memplane cache off`, and otherwise 1.")
DATABASE_UP = StateMetric("memplane_database_up", (), "1 while the database answers, and otherwise 0.")
APPROVALS_WAITING = StateMetric("memplane_approvals_waiting", (), "Actions that wait for a person's approval.")

_NODE = ("node",)
_TIER = ("node", "tier")
_TRANSPORT = ("node", "transport")
_FAULTS = ("failed_reads", "failed_writes", "stalls")
# By the field of /v1/cluster.
_OF_TIERS = {
    "bytes": StateMetric("memplane_tier_bytes", _TIER, "Bytes of KV that the tier holds."),
    "capacity": StateMetric("memplane_tier_capacity_bytes", _TIER, "The most bytes that the tier can hold."),
    "fragmented_bytes": StateMetric(
        "memplane_tier_fragmented_bytes", _TIER, "Free bytes that lie in gaps too small for the tier's largest chunk."
    ),
    "evictions": StateMetric("memplane_evictions_total", _TIER, "Chunks that were evicted to make room."),
    "bytes_written": StateMetric("memplane_disk_written_bytes_total", _TIER, "Bytes of KV written to a disk."),
    "bytes_read": StateMetric("memplane_disk_read_bytes_total", _TIER, "Bytes of KV read from a disk."),
}
_DISK_FAULTS = StateMetric(
    "memplane_disk_faults_total",
    (*_TIER, "fault"),
    "Faults of a disk. None fails a request. `fault` is `failed_reads`, `failed_writes` or `stalls`.",
)
_OF_SHARDS = {
    "leases": StateMetric("memplane_leases", _NODE, "Reads of the pool that are under way. It returns to 0 at rest."),
    "pending_writes": StateMetric(
        "memplane_pending_writes", _NODE, "Chunks that are being written to the pool. It returns to 0 at rest."
    ),
}
_OF_TRANSFERS = {
    "bytes_read": StateMetric("memplane_transfer_bytes_total", _TRANSPORT, "Bytes of KV read from other nodes."),
    "failed_reads": StateMetric(
        "memplane_transfer_failures_total", _TRANSPORT, "Reads from other nodes that were given up."
    ),
}
_OF_SHARED = {
    "up": StateMetric("memplane_shared_up", _NODE, "1 while the node can read the shared tier, and otherwise 0."),
    "bytes": StateMetric(
        "memplane_shared_bytes", _NODE, "Bytes that the shared tier holds. Each node reports the whole: take the max."
    ),
    "capacity": StateMetric(
        "memplane_shared_capacity_bytes", _NODE, "The most bytes that the shared tier may hold. Take the max."
    ),
    "bytes_read": StateMetric("memplane_shared_read_bytes_total", _NODE, "Bytes of KV read from the shared tier."),
    "bytes_written": StateMetric(
        "memplane_shared_written_bytes_total", _NODE, "Bytes of KV written to the shared tier."
    ),
}
_SHARED_FAULTS = StateMetric(
    "memplane_shared_faults_total", (*_NODE, "fault"), "Reads and writes of the shared tier that failed."
)

REPLICA_METRICS = (_REPLICAS, _RUNNING, _ATTENTION_STEPS)
POOL_METRICS = (POOL_ENABLED, *_OF_TIERS.values(), _DISK_FAULTS, *_OF_SHARDS.values(), *_OF_TRANSFERS.values())
SHARED_TIER_METRICS = (*_OF_SHARED.values(), _SHARED_FAULTS)
DATABASE_METRICS = (DATABASE_UP, APPROVALS_WAITING)


def of_replicas(by_model: Mapping[str, Sequence[Described]]) -> Iterator[Metric]:
    yield _REPLICAS.family(([name], len(some)) for name, some in by_model.items())
    replicas = [([each["model"], each["id"]], each) for some in by_model.values() for each in some]
    yield _RUNNING.family((labels, each["running"]) for labels, each in replicas)
    yield _ATTENTION_STEPS.family(
        ([*labels, kind], each["attention"][kind])
        for labels, each in replicas
        if each["attention"]
        for kind in ("full", "local")
    )


def of_shards(described: Sequence[Described]) -> Iterator[Metric]:
    shards = [([shard["node"][:8]], shard) for shard in described]
    tiers = [([*labels, tier["name"]], tier) for labels, shard in shards for tier in shard["tiers"]]
    transfers = [([*labels, shard["transport"]], shard.get("remote", {})) for labels, shard in shards]
    for table, sources in ((_OF_TIERS, tiers), (_OF_SHARDS, shards)):
        for field, metric in table.items():
            yield metric.family((labels, source[field]) for labels, source in sources if field in source)
    for field, metric in _OF_TRANSFERS.items():
        yield metric.family((labels, source.get(field, 0)) for labels, source in transfers)
    yield _DISK_FAULTS.family(_faults(tiers))
    views = [(labels, shard["shared"]) for labels, shard in shards if "shared" in shard]
    if views:
        for field, metric in _OF_SHARED.items():
            yield metric.family((labels, view[field]) for labels, view in views)
        yield _SHARED_FAULTS.family(_faults(views))


def _faults(sources: Iterable[tuple[list[str], Described]]) -> Iterator[tuple[list[str], float]]:
    return (([*labels, kind], source[kind]) for labels, source in sources for kind in _FAULTS if kind in source)


def count_awaiting(engine: sql.Engine) -> int:
    """It blocks."""
    with engine.connect() as db:
        return db.execute(sql.select(sql.func.count()).where(actions.c.expires_at > 0)).scalar_one()
