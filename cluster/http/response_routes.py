"""Reading and deleting a stored response."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import Viewing
from memplane.cluster.serving.responses.items import ItemPage, Paging, page_of
from memplane.cluster.serving.responses.service import Responses
from memplane.wire.errors import ApiError

ResponseId = Annotated[str, Path(description="The response's id.")]


def response_routes(responses: Responses) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/responses", tags=["responses"], route_class=FairRoute)

    @router.get("", include_in_schema=False)
    async def refuse_websocket(request: Request) -> None:
        """Codex tries one first. Only after a 426 does it turn to HTTP at once."""
        raise ApiError(426 if "upgrade" in request.headers else 405, "This route takes a POST, over plain HTTP.")

    @router.get("/{response_id}")
    def get_response(response_id: ResponseId, viewer: Viewing) -> dict[str, Any]:
        """Show a stored response.

        Needs the role `use`. Responses that continue one another are kept until `memory.response_days` after the last
        of them.
        """
        return responses.read(viewer, response_id)[0]

    @router.get("/{response_id}/input_items")
    def list_input_items(response_id: ResponseId, viewer: Viewing, paging: Paging) -> ItemPage:
        """List all the items that came before a stored response's output.

        Needs the role `use`.
        """
        return page_of(responses.read(viewer, response_id)[1], paging)

    @router.delete("/{response_id}")
    async def delete_response(response_id: ResponseId, viewer: Viewing) -> dict[str, Any]:
        """Delete a stored response.

        Needs the role `use`. Its messages go too, unless a conversation or a later response still holds them. Deleting
        the only one left in a chain also purges its KV.
        """
        await responses.delete(viewer, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
