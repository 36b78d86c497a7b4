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
    chunk: str = Field(description="The key of the block's chunk.")
    part: int = Field(description="Which tensor-parallel part of the chunk holds the block.")
    at_token: int = Field(description="The block's position in the prompt.")
    belongs_at_token: int | None = Field(
        default=None, description="For a misplaced block: the position whose KV it holds."
    )


class TierCheck(BaseModel):
    """One prompt on one tier."""

    model: str = ""
    node: str = ""
    tier: str
    blocks: int = Field(default=0, description="How many blocks were compared.")
    largest_error: float = Field(default=0, description="Among the sound blocks, relative to their size.")
    faults: list[Fault] = []
