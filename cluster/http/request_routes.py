"""The routes under /v1/requests."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from pydantic import BaseModel

from memplane.cluster.http.parameters import Limit, Viewing
from memplane.cluster.serving.request_log import RequestRecord
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError


class RequestPage(BaseModel):
    data: list[RequestRecord]
    has_more: bool


def request_routes(of_every_ingress: Callable[[Viewer], Awaitable[list[RequestRecord]]]) -> APIRouter:
    router = APIRouter(prefix="/v1/requests", tags=["requests"])

    def find(records: list[RequestRecord], request_id: str) -> int:
        for index, record in enumerate(records):
            if record.id == request_id:
                return index
        raise ApiError(404, "No such model request has ended lately. If it has a subject, give that too, as ?subject=.")

    async def newest_first(viewer: Viewer) -> list[RequestRecord]:
        return sorted(await of_every_ingress(viewer), key=lambda record: -record.created)

    @router.get("")
    async def list_requests(viewer: Viewing, limit: Limit = 20, after: str | None = None) -> RequestPage:
        """Newest first. For the next page, pass the last id as `after`."""
        records = [record for record in await newest_first(viewer) if viewer.lists(record.subject)]
        records = records[find(records, after) + 1 :] if after else records
        return RequestPage(data=records[:limit], has_more=len(records) > limit)

    @router.get("/{request_id:path}")
    async def get_request(request_id: str, viewer: Viewing) -> RequestRecord:
        records = await newest_first(viewer)
        return records[find(records, request_id)]

    return router
