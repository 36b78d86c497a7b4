"""The record of a model request that has ended, as callers see it. It needs pydantic alone."""

from typing import Literal

from pydantic import BaseModel, Field, computed_field

from memplane.engine.on_demand.steps import Steps
from memplane.engine.reuse import Miss, MissCause, Reused
from memplane.memory.capsule import Ref
from memplane.memory.sessions.schema import Applied

RequestStatus = Literal["succeeded", "failed", "cancelled"]
RequestOrder = Literal["newest", "slowest"]
_MISS_REASONS = {
    MissCause.END_OF_PROMPT: (
        "Everything that can be cached was reused. The last few tokens of a prompt are always computed."
    ),
    MissCause.NOT_CACHED: "No cache held the text from token {at_token} on. It is new, or was last sent long ago.",
    MissCause.DIVERGED: (
        "The prompt differs from a recent one at token {diverged_at_token}, and then goes on as that one did. "
        "Look there for a date, an id or an order that changes, and move it to the end of the prompt."
    ),
    MissCause.EVICTED: (
        "A recent prompt had the text from token {at_token} on, but the pool has dropped it or cannot reach it. "
        "If that is common, raise pool.dram or add pool.disks."
    ),
    MissCause.NO_CHECKPOINT: (
        "The pool held more than {at_token} tokens, but no saved window or recurrent state to go on from there."
    ),
    MissCause.SLOWER_TO_LOAD: (
        "A disk or another node held the text from token {at_token} on, but computing it was faster."
    ),
    MissCause.CACHE_OFF: "The request asked for no caching.",
    MissCause.NOT_POOLED: "The pool cannot hold this model's cache, or the request needs every token to be computed.",
    MissCause.POOL_OFF: "The pool is switched off. `memplane cache on` switches it on.",
    MissCause.POOL_UNAVAILABLE: "The pool did not answer. See `memplane status`.",
    MissCause.LOAD_FAILED: (
        "The pool held the text from token {at_token} on, but loading it failed or took too long. "
        "See the faults in `memplane status`."
    ),
}


def explain_miss(miss: Miss) -> str:
    """Where and why reuse stopped, in words."""
    return _MISS_REASONS[miss.cause].format(at_token=miss.at_token, diverged_at_token=miss.diverged_at_token)


class Move(BaseModel):
    """A request left a replica that had failed or was draining, and went on elsewhere."""

    replica: str = Field(description="The replica that it left.")
    cause: Literal["failed", "drained"]
    created: float = Field(description="When it moved, in Unix time.")
    at_token: int = Field(description="How many tokens of the reply had come by then.")
    reused: Reused | None = Field(
        default=None, description="What the next replica reused of the prompt and the reply so far."
    )


class Milliseconds(BaseModel):
    """They sum to the request's time in the ingress. A request that got no token has all of it in `queue`."""

    queue: float = Field(description="Tokenising, waiting in the ingress and the engine, and any failed attempt.")
    load: float = Field(default=0, description="Loading KV from the pool.")
    prefill: float = Field(default=0, description="Computing the rest of the prompt, up to the first token.")
    decode: float = Field(default=0, description="From the first token to the end.")


class RequestRecord(BaseModel):
    """It holds no text of the prompt or the reply. It has the reply's `memplane` field, if it reached a replica."""

    id: str = Field(description="The reply's `x-request-id`.")
    created: float = Field(description="When it arrived, in Unix time.")
    model: str
    subject: str | None = None
    session: str | None = Field(default=None, description="The session that its `memplane` field named.")
    status: RequestStatus = Field(description="`cancelled` if the client left first.")
    http_status: int | None = Field(description="Of the reply, or of the error that ended its stream.")
    error: str | None = Field(default=None, description="The error's message, without whatever it quoted.")
    attempts: int = Field(description="How many replicas it was sent to.")
    ms: Milliseconds
    prompt_tokens: int
    output_tokens: int
    attainable_tokens: int = Field(description="The prompt tokens that a cache without limit would have reused.")
    replica: str | None = None
    reused: Reused | None = None
    exact: bool | None = Field(default=None, description="False if it rests on 8-bit KV, a splice or local attention.")
    miss: Miss | None = Field(default=None, description="Where and why reuse stopped.")
    diverged_from: str | None = Field(default=None, description="The earlier request whose prompt this one left.")
    capsules: list[Ref] = Field(default=[], description="The capsule versions in its prompt.")
    directives: list[Applied] = []
    attention: Steps | None = None
    prefill_replica: str | None = Field(
        default=None, description="The replica that computed its prompt, if another decoded."
    )
    moves: list[Move] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_ms(self) -> float:
        return round(self.ms.queue + self.ms.load + self.ms.prefill + self.ms.decode, 1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def miss_reason(self) -> str | None:
        """`miss`, in words."""
        return explain_miss(self.miss) if self.miss else None


class RequestPage(BaseModel):
    data: list[RequestRecord]
    has_more: bool
