"""What the connector's scheduler and worker say to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from memplane.engine.connector.groups import CacheGeometry
from memplane.engine.connector.splices import SpliceRun
from memplane.engine.reuse import BlockFormat
from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import LookupResult
from memplane.kvpool.policy.base import FinishedRequest


class Load(NamedTuple):
    request_id: str
    keys: list[Key]
    found: list[LookupResult]
    """By part."""
    slices: list[int | None]
    """The slices of those chunks, from the first of the prompt. None stands for one that the engine does not need."""


class SplicedLoad(NamedTuple):
    request_id: str
    pieces: list[SpliceRun]
    span: range
    """The tokens that the engine lacks."""
    slices: list[int | None]


class StoreJob(NamedTuple):
    tenant: str
    parent: Key | None
    keys: list[Key]
    slices: list[int]
    span: range | None = None
    """For a stash: which of these slices' tokens it takes."""


class StateSnapshot(NamedTuple):
    """A copy of a recurrent state, which the next step would overwrite."""

    group: int
    source_block: int
    target_block: int


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Load | SplicedLoad] = field(default_factory=list)
    cleared: list[tuple[int, int]] = field(default_factory=list)
    """Blocks that a load fills only in part, each after its group. What they held could read as NaN."""
    snapshots: list[StateSnapshot] = field(default_factory=list)
    stores: list[StoreJob] = field(default_factory=list)
    serial: int = 0
    """Names these stores, which end together."""
    turns: list[tuple[str, FinishedRequest]] = field(default_factory=list)
    """Requests that have ended, by prompt id. They go this way so as to reach the shard after their stores."""

    @property
    def is_empty(self) -> bool:
        return not (self.loads or self.snapshots or self.stores or self.turns)


NO_JOBS = Jobs()


@dataclass
class FinishedStores(KVConnectorWorkerMetadata):
    serials: list[int]
    """Each worker gives each once."""

    def aggregate(self, other: Self) -> Self:
        return type(self)(self.serials + other.serials)


@dataclass
class WorkerCache(KVConnectorHandshakeMetadata):
    """The cache as the worker really laid it out."""

    geometry: CacheGeometry | None = None
    slice_bytes: int = 0
    layout: object = None
    is_lossy: bool = False
    on_cpu: bool = False
    block: BlockFormat | None = None
    why_not_pooled: str | None = None
    why_not_spliced: str | None = None
    why_not_coded: str | None = None
