"""The routes under /v1/requests."""

from fastapi import APIRouter
from pydantic import BaseModel

from memplane.cluster.http.parameters import Limit, Viewing
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.recent_requests import Entry
from memplane.cluster.serving.request_log import RequestRecord
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError


class RequestPage(BaseModel):
    data: list[RequestRecord]
    has_more: bool


def request_routes(ingresses: IngressSync) -> APIRouter:
    router = APIRouter(prefix="/v1/requests", tags=["requests"])

    async def find(viewer: Viewer, request_id: str) -> Entry:
        if entry := await ingresses.find(viewer, request_id):
            return entry
        raise ApiError(404, "No such model request has ended lately. If it has a subject, give that too, as ?subject=.")

    @router.get("")
    async def list_requests(viewer: Viewing, limit: Limit = 20, after: str | None = None) -> RequestPage:
        """Newest first. For the next page, pass the last id as `after`."""
        before = (await find(viewer, after)).position if after else None
        entries = await ingresses.page(viewer, before, limit + 1)
        records = [RequestRecord.model_validate_json(entry.record) for entry in entries[:limit]]
        return RequestPage(data=records, has_more=len(entries) > limit)

    @router.get("/{request_id:path}")
    async def get_request(request_id: str, viewer: Viewing) -> RequestRecord:
        return RequestRecord.model_validate_json((await find(viewer, request_id)).record)

    return router
