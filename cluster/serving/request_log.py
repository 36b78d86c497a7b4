"""Each tenant's latest model requests, without their text, and the routes under /v1/requests."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel

from memplane.cluster.http.workflow_routes import User
from memplane.cluster.serving.metrics import note_end
from memplane.cluster.serving.model_call import ModelCall
from memplane.engine.on_demand.steps import Steps
from memplane.engine.reuse import Miss, Reused
from memplane.memory.capsule import Ref
from memplane.memory.sessions.schema import Applied
from memplane.wire.errors import ApiError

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


class RequestPage(BaseModel):
    data: list[RequestRecord]
    has_more: bool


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

    def of(self, tenant: str) -> list[RequestRecord]:
        return list(self._records[tenant].values())


def request_routes(of_every_ingress: Callable[[str], Awaitable[list[RequestRecord]]]) -> APIRouter:
    router = APIRouter(prefix="/v1/requests", tags=["requests"])

    def find(records: list[RequestRecord], request_id: str) -> int:
        for index, record in enumerate(records):
            if record.id == request_id:
                return index
        raise ApiError(404, "No such model request has ended lately. List those that have at /v1/requests.")

    async def newest_first(tenant: str) -> list[RequestRecord]:
        return sorted(await of_every_ingress(tenant), key=lambda record: -record.created)

    @router.get("")
    async def list_requests(
        user: User, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
    ) -> RequestPage:
        """Newest first. For the next page, pass the last id as `after`."""
        records = await newest_first(user.tenant)
        records = records[find(records, after) + 1 :] if after else records
        return RequestPage(data=records[:limit], has_more=len(records) > limit)

    @router.get("/{request_id:path}")
    async def get_request(request_id: str, user: User) -> RequestRecord:
        records = await newest_first(user.tenant)
        return records[find(records, request_id)]

    return router
