"""What a request reused, and why no more. It imports neither vLLM nor torch."""

from enum import StrEnum

from pydantic import BaseModel

REPORT_HEADER = "memplane-reuse"


class MissCause(StrEnum):
    END_OF_PROMPT = "end_of_prompt"
    NOT_CACHED = "not_cached"
    CACHE_OFF = "cache_off"
    NOT_POOLED = "not_pooled"
    POOL_UNAVAILABLE = "pool_unavailable"
    LOAD_FAILED = "load_failed"


class Reused(BaseModel):
    """Prompt tokens that were not computed, by where their KV came from."""

    engine: int = 0
    dram: int = 0
    disk: int = 0
    remote: int = 0

    @property
    def total(self) -> int:
        return self.engine + self.dram + self.disk + self.remote


class Miss(BaseModel):
    cause: MissCause
    at_token: int


class Report(BaseModel):
    """The connector's account of one request. It rides with the engine's first output."""

    ticket: str
    reused: Reused
    exact: bool
    miss: Miss
    why_not_pooled: str | None = None
