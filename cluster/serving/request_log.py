"""Each tenant's latest model requests, without their text."""

import time
from collections import OrderedDict, defaultdict
from typing import Literal

from pydantic import BaseModel

from memplane.cluster.serving.metrics import note_end
from memplane.cluster.serving.model_call import ModelCall
from memplane.engine.on_demand.steps import Steps
from memplane.engine.reuse import Miss, Reused
from memplane.memory.access import Viewer
from memplane.memory.capsule import Ref
from memplane.memory.sessions.schema import Applied

REQUESTS_PER_TENANT = 1000


class Milliseconds(BaseModel):
    """They sum to the request's time in the ingress."""

    queue: float
    load: float = 0
    prefill: float = 0
    decode: float = 0


class RequestRecord(BaseModel):
    """With the reply's `memplane` field, if it reached a replica."""

    id: str
    created: float
    model: str
    subject: str | None = None
    status: Literal["succeeded", "failed", "cancelled"]
    http_status: int | None
    attempts: int
    ms: Milliseconds
    prompt_tokens: int
    attainable_tokens: int
    replica: str | None = None
    reused: Reused | None = None
    exact: bool | None = None
    miss: Miss | None = None
    capsules: list[Ref] = []
    directives: list[Applied] = []
    attention: Steps | None = None


class RequestLog:
    def __init__(self) -> None:
        self._records: dict[str, OrderedDict[str, RequestRecord]] = defaultdict(OrderedDict)

    def add(self, call: ModelCall, model: str, status: int | None) -> None:
        """`status` is None if the client left first."""
        total_s, field = time.monotonic() - call.began_s, call.reply_field()
        times_s = {"queue": total_s}
        if call.served:
            report, first_s = call.served[0].report, call.served[0].first_token_s - call.began_s
            times_s = {"queue": max(first_s - report.load_s - report.prefill_s, 0), "load": report.load_s}
            times_s |= {"prefill": report.prefill_s, "decode": total_s - first_s}
        note_end(model, status, times_s)
        records = self._records[call.tenant]
        records[call.id] = RequestRecord(
            id=call.id,
            created=time.time() - total_s,
            model=model,
            subject=call.subject or None,
            status="cancelled" if status is None else "succeeded" if status < 400 else "failed",
            http_status=status,
            attempts=call.attempts,
            prompt_tokens=sum(each.prompt_tokens for each in call.served),
            attainable_tokens=call.attainable_tokens,
            ms=Milliseconds(**{name: round(1000 * time_s, 1) for name, time_s in times_s.items()}),
            **dict(field or {}),
        )
        records.move_to_end(call.id)
        if len(records) > REQUESTS_PER_TENANT:
            records.popitem(last=False)

    def forget(self, tenant: str, subject: str) -> None:
        self._records[tenant] = OrderedDict(
            each for each in self._records[tenant].items() if each[1].subject != subject
        )

    def of(self, viewer: Viewer) -> list[RequestRecord]:
        return [record for record in self._records[viewer.tenant].values() if viewer.may_see(record.subject)]
