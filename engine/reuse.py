"""What a request reused, and why no more. It imports neither vLLM nor torch."""

from enum import StrEnum

from pydantic import BaseModel, Field

REPORT_HEADER = "memplane-reuse"


class MissCause(StrEnum):
    END_OF_PROMPT = "end_of_prompt"
    NOT_CACHED = "not_cached"
    NO_CHECKPOINT = "no_checkpoint"
    DIVERGED = "diverged"
    EVICTED = "evicted"
    SLOWER_TO_LOAD = "slower_to_load"
    CACHE_OFF = "cache_off"
    NOT_POOLED = "not_pooled"
    POOL_OFF = "pool_off"
    POOL_UNAVAILABLE = "pool_unavailable"
    LOAD_FAILED = "load_failed"


class Reused(BaseModel):
    """Prompt tokens that were not computed, by where their KV came from."""

    engine: int = Field(default=0, description="From the replica's own prefix cache.")
    dram: int = Field(default=0, description="From the pool's memory on the replica's node.")
    disk: int = Field(default=0, description="From that node's disks.")
    remote: int = Field(default=0, description="From another node.")
    shared: int = Field(default=0, description="From the shared tier.")

    @property
    def total(self) -> int:
        return self.engine + self.dram + self.disk + self.remote + self.shared


class Miss(BaseModel):
    cause: MissCause
    at_token: int = Field(description="The position in the prompt at which reuse stopped.")
    diverged_at_token: int | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="For `diverged`: the first token that differs from the recent prompt.",
    )
    diverged_from: str | None = Field(default=None, exclude=True)
    """The id of the earlier request. Only the request's record shows it."""


class BlockFormat(BaseModel, frozen=True):
    """How to read the numbers of a stored block."""

    dtype: str
    codec: str
    shape: list[int]
    num_bytes: int


class CacheShape(BaseModel, frozen=True):
    """An engine's cache. Engines with the same root share their KV."""

    root: str = ""
    """In hexadecimal. Empty if the cache is not pooled."""
    weights: str = ""
    """Likewise, but a digest of the model's weights alone."""
    chunk_tokens: int
    chunk_bytes: int = 0
    """With all its parts."""
    num_parts: int = 1
    lookahead: int = 0
    """A chunk's KV depends on this many tokens after it, through a draft's layers."""
    has_checkpoints: bool = False
    block_tokens: int = 0
    state_bytes: int = 0
    """Of all its recurrent layers, for one sequence."""
    block: BlockFormat | None = None
    """Only for a cache that can be verified."""
    capacity_tokens: int
    why_not_pooled: str | None = None
    why_not_spliced: str | None = None
    why_not_coded: str | None = None
    """Why it is stored exactly, although the pool has a codec."""

    def chunk_of(self, token: int) -> int:
        """The first chunk that depends on the token at this position. So the tokens before it fill as many."""
        return max(token - self.lookahead, 0) // self.chunk_tokens


class Report(BaseModel):
    """The connector's account of one request. It rides with the engine's first output."""

    prompt_id: str
    reused: Reused
    exact: bool
    miss: Miss
    load_s: float = 0.0
    scheduled_s: float
    """When its prefill began, on the node's monotonic clock."""
    prefill_s: float = 0.0
    cache: CacheShape | None = None
    """Only if the request asked."""
