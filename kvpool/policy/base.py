"""What a policy is told and asked, and the baseline, LRU. Time is always an argument."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from memplane.kvpool.index.keys import Key


class FinishedRequest(NamedTuple):
    """One request, once it has ended."""

    keys: Sequence[Key]
    num_prompt_chunks: int
    """The chunks after these hold some of the reply."""
    chunk_tokens: int
    output_tokens: int
    duration_s: float = 0.0
    tool_call: bool = False
    checkpoints: Sequence[int] = ()
    """After how many chunks it loaded or stored one."""
    own_ends: Sequence[int] = ()
    """Those of them that it stored only because its prompt or its reply ends there, in order."""


@dataclass(slots=True, eq=False)
class LastUse:
    """The last use of a run of chunks."""

    used_s: float
    running: bool = False
    """Its request has not ended, so the policy has not heard of it."""


class ChunkRun(NamedTuple):
    """The chunks of a turn up to `end`, from where the run before it ended."""

    end: int
    visit: LastUse


class Policy(Protocol):
    def record(self, turn: FinishedRequest, now_s: float) -> list[ChunkRun]:
        """Learn from a turn, and divide its chunks into runs that are likely to share a fate."""

    def worth(self, visit: LastUse, now_s: float) -> float:
        """The chunks of least worth leave first; among equals, those used longest ago."""

    def is_worth_writing(self, visit: LastUse, rival: LastUse, now_s: float) -> bool:
        """Whether to wear a full disk with a chunk that would displace one of `rival`'s."""


class Lru:
    def record(self, turn: FinishedRequest, now_s: float) -> list[ChunkRun]:
        return [ChunkRun(len(turn.keys), LastUse(now_s))]

    def worth(self, visit: LastUse, now_s: float) -> float:
        return 0.0

    def is_worth_writing(self, visit: LastUse, rival: LastUse, now_s: float) -> bool:
        return True
