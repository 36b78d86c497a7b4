"""Reading and deleting a stored response."""

from typing import Any

from fastapi import APIRouter

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import Viewing
from memplane.cluster.serving.responses.items import ItemPage, Paging, page_of
from memplane.cluster.serving.responses.service import Responses


def response_routes(responses: Responses) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/responses/{response_id}", tags=["responses"], route_class=FairRoute)

    @router.get("")
    def get_response(response_id: str, viewer: Viewing) -> dict[str, Any]:
        return responses.read(viewer, response_id)[0]

    @router.get("/input_items")
    def list_input_items(response_id: str, viewer: Viewing, paging: Paging) -> ItemPage:
        return page_of(responses.read(viewer, response_id)[1], paging)

    @router.delete("")
    async def delete_response(response_id: str, viewer: Viewing) -> dict[str, Any]:
        await responses.delete(viewer, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
