"""One model request on its way through vLLM's protocol code: whose it is, and what it has reused."""

import hashlib
import json
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic import BaseModel

from memplane.cluster.request_fields import Options
from memplane.engine.generation import Refusal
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
    reports: list[tuple[str, Report]] = field(default_factory=list)
    """One for each prompt, with the replica that served it."""
    refusal: Refusal | None = None

    def salt(self, callers_salt: str | None) -> str:
        """The only handle on vLLM's own prefix cache, and the root of the pool's keys."""
        nonce = uuid.uuid4().hex if self.options.cache == "off" else None
        return hashlib.sha256(json.dumps([self.tenant, "exact", callers_salt, nonce]).encode()).hexdigest()

    def reply_field(self) -> ReplyField | None:
        """For several prompts, `reused` is their sum and the rest speaks of the first to answer."""
        if not self.reports:
            return None
        replica, first = self.reports[0]
        sums = {tier: sum(getattr(report.reused, tier) for _, report in self.reports) for tier in Reused.model_fields}
        return ReplyField(replica=replica, reused=Reused(**sums), miss=first.miss)


CURRENT_CALL: ContextVar[ModelCall] = ContextVar("model_call")
