"""The record of a model request that has ended, without its text."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal

from pydantic import BaseModel

from memplane.cluster.serving.metrics import note_end
from memplane.cluster.serving.model_call import ModelCall, Move
from memplane.cluster.serving.recent_requests import Entry
from memplane.engine.on_demand.steps import Steps
from memplane.engine.reuse import Miss, Reused
from memplane.memory.capsule import Ref
from memplane.memory.sessions.schema import Applied

CALLERS_HEADERS: ContextVar[list[tuple[bytes, bytes]]] = ContextVar("callers_headers")
"""They may name a trace."""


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
    output_tokens: int
    attainable_tokens: int
    replica: str | None = None
    reused: Reused | None = None
    exact: bool | None = None
    miss: Miss | None = None
    capsules: list[Ref] = []
    directives: list[Applied] = []
    attention: Steps | None = None
    prefill_replica: str | None = None
    moves: list[Move] = []


class RequestLog:
    def __init__(self, ingress: str, keep: Callable[[Entry], object]) -> None:
        self.on_record: Callable[[str, RequestRecord], object] | None = None
        """Takes the tenant too."""
        self._ingress = ingress
        self._keep = keep

    def add(self, call: ModelCall, model: str, status: int | None) -> None:
        """`status` is None if the client left first."""
        total_s, field = time.monotonic() - call.began_s, call.reply_field()
        times_s = {"queue": total_s}
        if call.served:
            report, first_s = call.served[0].report, call.served[0].first_token_s - call.began_s
            times_s = {"queue": max(first_s - report.load_s - report.prefill_s, 0), "load": report.load_s}
            times_s |= {"prefill": report.prefill_s, "decode": total_s - first_s}
        note_end(model, status, times_s)
        now_s = time.time()
        record = RequestRecord(
            id=call.id,
            created=now_s - total_s,
            model=model,
            subject=call.subject or None,
            status="cancelled" if status is None else "succeeded" if status < 400 else "failed",
            http_status=status,
            attempts=call.attempts,
            prompt_tokens=sum(each.prompt_tokens for each in call.served),
            output_tokens=call.output_tokens,
            attainable_tokens=call.attainable_tokens,
            ms=Milliseconds(**{name: round(1000 * time_s, 1) for name, time_s in times_s.items()}),
            **dict(field or {}),
        )
        as_json = record.model_dump_json().encode()
        self._keep(Entry(call.tenant, call.id, record.subject, record.created, now_s, self._ingress, as_json))
        if self.on_record:
            self.on_record(call.tenant, record)
