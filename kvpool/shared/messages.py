"""What the shared tier's coordinator and the shards say to each other."""

from typing import NamedTuple

from memplane.kvpool.shared.segment import Segment

Change = Segment | str
"""One that has come, or the name of one that has gone."""


class ShardReport(NamedTuple):
    epoch: str
    serial: int
    """How many changes of that epoch it has."""
    written: list[Segment]
    """It tells of each until it hears that the coordinator has heard."""
    used: list[str]
    broken: list[str]
    purged: int
    """Nothing that it began to write before it took this purge is still on its way."""


class TierState(NamedTuple):
    identity: str = ""
    """Of the store."""
    log: str = ""
    purged: int = 0
    """The catalogue has nothing of the log up to this number."""
    used_bytes: int = 0
    allowance_bytes: int = 0
    """What each shard may have written that the coordinator has not counted."""


class CatalogueUpdate(NamedTuple):
    epoch: str
    first: int
    changes: list[Change]
    terms: TierState | None
    """They come with the last page of changes."""
    heard: list[str]
