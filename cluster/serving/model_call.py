"""One model request on its way through vLLM's protocol code: whose it is, and what it has reused."""

import hashlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from memplane.cluster.serving.request_fields import Options
from memplane.cluster.serving.request_record import Move
from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.on_demand.steps import Steps
from memplane.engine.reuse import Miss, Report, Reused
from memplane.kvpool.index.keys import Key
from memplane.memory.capsule import Ref
from memplane.memory.sessions.context_edits import ContextEdit
from memplane.memory.sessions.schema import Applied
from memplane.wire.errors import ApiError


class ReplyField(BaseModel):
    """The `memplane` field of a reply."""

    replica: str
    reused: Reused
    exact: bool = True
    miss: Miss
    capsules: list[Ref] = []
    directives: list[Applied] = Field(default=[], exclude_if=lambda value: not value)
    message_index: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """In a session, that of the reply."""
    attention: Steps | None = Field(default=None, exclude_if=lambda value: value is None)
    prefill_replica: str | None = Field(default=None, exclude_if=lambda value: value is None)
    moves: list[Move] = Field(default=[], exclude_if=lambda value: not value)


class Spliced(NamedTuple):
    lineage: str
    num_tokens: int
    """That need no prefill."""
    replica: str | None
    """The one that is likely to hold them."""


class ServedPrompt(NamedTuple):
    replica: str
    info: ReplicaInfo
    report: Report
    first_token_s: float
    chunk_keys: Callable[[], Sequence[Key]]
    prompt_tokens: int = 0

    @property
    def node(self) -> str:
        return self.info.node


@dataclass(eq=False)
class ModelCall:
    id: str
    tenant: str
    options: Options
    may_be_refused: bool
    """For overload. A workflow has been accepted already, so its calls wait."""
    began_s: float = field(default_factory=time.monotonic)
    subject: str | None = None
    """Whose it is, once that is known: the one that it names, or that of its session or its capsules."""
    attempts: int = 0
    attainable_tokens: int = 0
    output_tokens: int = 0
    """Of the prompts that have ended, however they did."""
    on_prompt: Callable[[int], None] | None = None
    """Takes each prompt's length before it is routed. It may raise ApiError."""
    prefill_replica: str | None = None
    moves: list[Move] = field(default_factory=list)
    served: list[ServedPrompt] = field(default_factory=list)
    """One for each prompt that has its first token."""
    refusal: ApiError | None = None
    is_logged: bool = False
    called_tool: bool = False
    capsules: list[Ref] = field(default_factory=list)
    place: Callable[[Generation, ReplicaInfo, Sequence[Key]], Awaitable[Generation]] | None = None
    """Each prompt passes through this once its replica is chosen."""
    on_first_token: Callable[[str], object] | None = None
    """Takes the replica."""
    spliced: Spliced | None = None
    directives: list[Applied] = field(default_factory=list)
    context_edits: list[ContextEdit] = field(default_factory=list)
    applied_edits: list[dict[str, Any]] | None = None
    """None if it has no `context_management`."""
    namespaces: dict[str, str] = field(default_factory=dict)
    """Of its custom tools, by name. vLLM does not know them."""
    ignored: list[str] = field(default_factory=list)
    """The fields that have no effect."""
    message_index: int | None = None
    generated: list[int] | None = None
    """If it is a list, the reply's tokens are added to it."""
    steps: dict[str, Steps] = field(default_factory=dict)
    """By prompt, under on-demand attention."""

    def salt(self, codec: str, callers_salt: str | None) -> str:
        if self.options.cache == "off":
            return salt_of(self.tenant, codec, callers_salt, uuid.uuid4().hex)
        return salt_of(self.tenant, codec, callers_salt, self.spliced.lineage if self.spliced else None)

    def reply_field(self) -> ReplyField | None:
        """For several prompts, `reused` is their sum and the rest speaks of the first to answer."""
        if not (reports := [each.report for each in self.served]):
            return None
        sums = {tier: sum(getattr(report.reused, tier) for report in reports) for tier in Reused.model_fields}
        steps = Steps.total(self.steps.values()) if self.options.on_demand else None
        exact = all(report.exact for report in reports) and not self.spliced and not (steps and steps.local)
        replica = self.served[0].replica
        miss = reports[0].miss
        names = "capsules", "directives", "message_index", "prefill_replica", "moves"
        own: dict[str, Any] = {name: getattr(self, name) for name in names}
        return ReplyField(replica=replica, reused=Reused(**sums), exact=exact, miss=miss, attention=steps, **own)


def salt_of(tenant: str, codec: str, callers_salt: str | None, lineage: str | None = None) -> str:
    """The only handle on vLLM's own prefix cache, and the root of the pool's keys."""
    return hashlib.sha256(json.dumps([tenant, codec, callers_salt, lineage]).encode()).hexdigest()


CURRENT_CALL: ContextVar[ModelCall] = ContextVar("model_call")
