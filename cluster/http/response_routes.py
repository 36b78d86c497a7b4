"""Reading and deleting a stored response."""

from typing import Any

from fastapi import APIRouter, Request

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import Viewing
from memplane.cluster.serving.responses.items import ItemPage, Paging, page_of
from memplane.cluster.serving.responses.service import Responses
from memplane.wire.errors import ApiError


def response_routes(responses: Responses) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/responses", tags=["responses"], route_class=FairRoute)

    @router.get("", include_in_schema=False)
    async def refuse_websocket(request: Request) -> None:
        """Codex tries one first. Only after a 426 does it turn to HTTP at once."""
        raise ApiError(426 if "upgrade" in request.headers else 405, "This route takes a POST, over plain HTTP.")

    @router.get("/{response_id}")
    def get_response(response_id: str, viewer: Viewing) -> dict[str, Any]:
        return responses.read(viewer, response_id)[0]

    @router.get("/{response_id}/input_items")
    def list_input_items(response_id: str, viewer: Viewing, paging: Paging) -> ItemPage:
        return page_of(responses.read(viewer, response_id)[1], paging)

    @router.delete("/{response_id}")
    async def delete_response(response_id: str, viewer: Viewing) -> dict[str, Any]:
        await responses.delete(viewer, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
