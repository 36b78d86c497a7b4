"""One model request on its way through vLLM's protocol code: whose it is, and what it has reused."""

import hashlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from memplane.cluster.request_fields import Options
from memplane.engine.generation import Card, Generation, Refusal
from memplane.engine.reuse import Miss, Report, Reused
from memplane.kvpool.keys import Key
from memplane.memory.capsule import Ref


class ReplyField(BaseModel):
    """The `memplane` field of a reply."""

    replica: str
    reused: Reused
    exact: bool = True
    miss: Miss
    capsules: list[Ref] = []


class Served(NamedTuple):
    replica: str
    node: str
    report: Report
    first_token_s: float
    chunk_keys: Callable[[], Sequence[Key]]


@dataclass(eq=False)
class ModelCall:
    id: str
    tenant: str
    options: Options
    may_be_refused: bool
    """For overload. A workflow has been accepted already, so its calls wait."""
    began_s: float = field(default_factory=time.monotonic)
    attempts: int = 0
    served: list[Served] = field(default_factory=list)
    """One for each prompt that has its first token."""
    refusal: Refusal | None = None
    called_tool: bool = False
    capsules: list[Ref] = field(default_factory=list)
    place_capsules: Callable[[Generation, Card, Sequence[Key]], Awaitable[Generation]] | None = None
    """Each prompt passes through this once its replica is chosen."""
    on_first_token: Callable[[str], None] | None = None
    """Takes the replica."""

    def salt(self, codec: str, callers_salt: str | None) -> str:
        """The only handle on vLLM's own prefix cache, and the root of the pool's keys."""
        nonce = uuid.uuid4().hex if self.options.cache == "off" else None
        return hashlib.sha256(json.dumps([self.tenant, codec, callers_salt, nonce]).encode()).hexdigest()

    def reply_field(self) -> ReplyField | None:
        """For several prompts, `reused` is their sum and the rest speaks of the first to answer."""
        if not (reports := [each.report for each in self.served]):
            return None
        sums = {tier: sum(getattr(report.reused, tier) for report in reports) for tier in Reused.model_fields}
        exact = all(report.exact for report in reports)
        replica, miss = self.served[0].replica, reports[0].miss
        return ReplyField(replica=replica, reused=Reused(**sums), exact=exact, miss=miss, capsules=self.capsules)


CURRENT_CALL: ContextVar[ModelCall] = ContextVar("model_call")
