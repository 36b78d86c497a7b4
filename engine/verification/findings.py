"""What a check of the cache is given, and what it finds. It imports neither vLLM nor torch."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

Kind = Literal["misplaced", "lost", "foreign"]


class Sample(NamedTuple):
    """A prompt that has been served."""

    tokens: list[int]
    salt: str
    tenant: str
    adapter: str | None = None


class Fault(BaseModel):
    kind: Kind
    chunk: str = Field(description="Its key.")
    part: int = Field(description="Under tensor parallelism.")
    at_token: int
    belongs_at_token: int | None = Field(default=None, description="Of a misplaced block.")


class TierCheck(BaseModel):
    """One prompt on one tier."""

    model: str = ""
    node: str = ""
    tier: str
    blocks: int = 0
    largest_error: float = Field(default=0, description="Among the sound blocks, relative to their size.")
    faults: list[Fault] = []
