"""The routes under /v1/requests."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from memplane.cluster.http.parameters import After, Limit, Viewing
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.recent_requests import Entry, RequestQuery
from memplane.cluster.serving.request_record import RequestOrder, RequestPage, RequestRecord, RequestStatus
from memplane.engine.reuse import MissCause
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError


def request_routes(ingresses: IngressSync) -> APIRouter:
    router = APIRouter(prefix="/v1/requests", tags=["requests"])

    async def find(viewer: Viewer, request_id: str) -> Entry:
        if entry := await ingresses.find(viewer, request_id):
            return entry
        raise ApiError(404, "No such model request has ended lately. If it has a subject, give that too, as ?subject=.")

    @router.get("")
    async def list_requests(
        viewer: Viewing,
        status: Annotated[RequestStatus | None, Query(description="Only those that ended so.")] = None,
        model: Annotated[str | None, Query(description="Only those that asked for this model name.")] = None,
        session: Annotated[str | None, Query(description="Only those that named this session.")] = None,
        miss: Annotated[MissCause | None, Query(description="Only those whose reuse stopped for this cause.")] = None,
        order: Annotated[RequestOrder, Query(description="Which come first.")] = "newest",
        limit: Limit = 20,
        after: After = None,
    ) -> RequestPage:
        """List the tenant's recent model requests.

        Needs the role `use`. Each ingress keeps the records of a tenant's last 1,000 requests in memory, and any
        ingress answers for all of them. The cluster's own requests for the tenant, such as warming, are listed too.
        A request that is refused for its key, its model or its `memplane` field has no record.
        """
        query = RequestQuery(status, model, session, miss.value if miss else None, order)
        before = query.position(await find(viewer, after)) if after else None
        entries = await ingresses.page(viewer, before, limit + 1, query)
        records = [RequestRecord.model_validate_json(entry.record) for entry in entries[:limit]]
        return RequestPage(data=records, has_more=len(entries) > limit)

    @router.get("/{request_id:path}")
    async def get_request(
        request_id: Annotated[str, Path(description="The `x-request-id` of its reply.")], viewer: Viewing
    ) -> RequestRecord:
        """Show where a request spent its time, and why it reused no more.

        Needs the role `use`. A request has a record once it has ended. `ms` gives its phases, and `miss` says where
        its prompt left the cached one. If it failed, `error` says why. A record holds no text of the prompt, so
        whatever the error quoted is left out.
        """
        return RequestRecord.model_validate_json((await find(viewer, request_id)).record)

    return router
