"""One model request on its way through vLLM's protocol code: whose it is, and what it has reused."""

import hashlib
import json
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic import BaseModel

from memplane.cluster.request_fields import Options
from memplane.engine.generation import Accepted, Refusal
from memplane.engine.reuse import Miss, Report, Reused


class ReplyField(BaseModel):
    """The `memplane` field of a reply."""

    replica: str
    reused: Reused
    exact: bool = True
    miss: Miss
    capsules: list[dict[str, str | int]] = []


@dataclass
class ModelCall:
    tenant: str
    options: Options
    reports: list[tuple[Accepted, Report]] = field(default_factory=list)
    """One for each prompt, with the replica that served it."""
    refusal: Refusal | None = None
    called_tool: bool = False

    def salt(self, codec: str, callers_salt: str | None) -> str:
        """The only handle on vLLM's own prefix cache, and the root of the pool's keys."""
        nonce = uuid.uuid4().hex if self.options.cache == "off" else None
        return hashlib.sha256(json.dumps([self.tenant, codec, callers_salt, nonce]).encode()).hexdigest()

    def reply_field(self) -> ReplyField | None:
        """For several prompts, `reused` is their sum and the rest speaks of the first to answer."""
        if not self.reports:
            return None
        accepted, first = self.reports[0]
        sums = {tier: sum(getattr(report.reused, tier) for _, report in self.reports) for tier in Reused.model_fields}
        exact = all(report.exact for _, report in self.reports)
        return ReplyField(replica=accepted.replica, reused=Reused(**sums), exact=exact, miss=first.miss)


CURRENT_CALL: ContextVar[ModelCall] = ContextVar("model_call")
