"""OpenAI's conversations. Each is a session, under the same id."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path
from pydantic import BaseModel, Field

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import IdempotencyKey, User, Viewing
from memplane.cluster.serving.content.openai import admit_items
from memplane.cluster.serving.responses.items import ItemPage, Paging, find_item, page_of, whole_page, without_item
from memplane.cluster.serving.responses.service import Responses
from memplane.cluster.serving.responses.state import reference_in
from memplane.cluster.serving.sessions.new_messages import check_turn
from memplane.cluster.serving.sessions.service import Sessions
from memplane.engine.protocols.translator import Chat, messages_of
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Body, Conversation, Message
from memplane.memory.sessions.schema import MAX_MESSAGES
from memplane.memory.sessions.store import Stored, check_size
from memplane.storage.records import Name, digest_of
from memplane.wire.errors import ApiError

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]
Metadata = Annotated[dict[_Key, _Value], Field(max_length=16)]
Items = Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES)]
ConversationId = Annotated[str, Path(description="The conversation's id.")]
ItemId = Annotated[str, Path(description="An id from the conversation's items.")]


class NewConversation(BaseModel):
    items: Items | None = Field(default=None, description="The items to begin with.")
    metadata: Metadata | None = Field(default=None, description="Up to 16 pairs of strings, for your own use.")
    subject: Name | None = Field(
        default=None, description="The end user whom it concerns. Later calls must name it too."
    )


class NewItems(BaseModel):
    items: Items = Field(description="In the form of a response's `input`, with no item references.")


class NewMetadata(BaseModel):
    metadata: Metadata | None = Field(description="Up to 16 pairs of strings. They replace the old ones.")


class ShownConversation(BaseModel):
    id: str
    object: Literal["conversation"] = "conversation"
    created_at: int
    metadata: dict[str, str]


def conversation_routes(sessions: Sessions, responses: Responses) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/conversations", tags=["responses"], route_class=FairRoute)
    store = sessions.store

    @router.post("")
    def create_conversation(
        user: User, new: NewConversation | None = None, idempotency_key: IdempotencyKey = None
    ) -> ShownConversation:
        """Create a conversation.

        Needs the role `use`. It is a session with the same id, so it also takes directives, forks and rollbacks. It
        stays until you delete it.
        """
        new = new or NewConversation()
        digest = digest_of(new.model_dump())
        conversation = Conversation(user.tenant, next(iter(sessions.models)), new.subject or "")
        conversation.messages = _messages(new.items or [])
        conversation.metadata = new.metadata or {}
        check_size(conversation)
        return get_conversation(store.create(conversation, idempotency_key, digest), user.viewer(new.subject))

    @router.get("/{conversation_id}")
    def get_conversation(conversation_id: ConversationId, viewer: Viewing) -> ShownConversation:
        """Show a conversation's metadata.

        Needs the role `use`.
        """
        return _shown(store.read(viewer, conversation_id))

    @router.post("/{conversation_id}")
    async def update_conversation(
        conversation_id: ConversationId, new: NewMetadata, viewer: Viewing
    ) -> ShownConversation:
        """Set a conversation's metadata.

        Needs the role `use`.
        """
        async with sessions.holding(viewer, conversation_id) as stored:
            stored.conversation.metadata = new.metadata or {}
            await sessions.save(stored)
        return _shown(stored)

    @router.delete("/{conversation_id}")
    async def delete_conversation(conversation_id: ConversationId, viewer: Viewing) -> dict[str, Any]:
        """Erase a conversation, with its items, its responses and its KV.

        Needs the role `use`. A response that branched off by `previous_response_id` has its own copy of what came
        before, which stays.
        """
        await sessions.erase(viewer, conversation_id)
        return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}

    @router.get("/{conversation_id}/items")
    def list_items(conversation_id: ConversationId, viewer: Viewing, paging: Paging) -> ItemPage:
        """List a conversation's items.

        Needs the role `use`.
        """
        return page_of(responses.items(store.read(viewer, conversation_id).conversation), paging)

    @router.post("/{conversation_id}/items")
    async def add_items(conversation_id: ConversationId, new: NewItems, viewer: Viewing) -> ItemPage:
        """Add items to the end of a conversation.

        Needs the role `use`. A conversation that is in the middle of a turn gives a 409.
        """
        messages = await asyncio.to_thread(_messages, new.items)
        async with sessions.holding(viewer, conversation_id) as stored:
            stored.conversation.messages += messages
            await sessions.save(stored)
        items = await asyncio.to_thread(responses.items, stored.conversation)
        return whole_page([item for item in items if item.number >= stored.row.num_messages])

    @router.get("/{conversation_id}/items/{item_id}")
    def get_item(conversation_id: ConversationId, item_id: ItemId, viewer: Viewing) -> dict[str, Any]:
        """Show one item of a conversation.

        Needs the role `use`.
        """
        items = responses.items(store.read(viewer, conversation_id).conversation)
        return items[find_item(items, item_id)].body

    @router.delete("/{conversation_id}/items/{item_id}")
    async def delete_item(conversation_id: ConversationId, item_id: ItemId, viewer: Viewing) -> ShownConversation:
        """Delete one item of a conversation.

        Needs the role `use`. An item that a directive has edited gives a 409.
        """
        async with sessions.holding(viewer, conversation_id) as stored:
            conversation = stored.conversation
            items = await asyncio.to_thread(responses.items, conversation)
            item = items[find_item(items, item_id)]
            if any(
                entry.messages and entry.messages[0] <= item.number < entry.messages[1]
                for entry in conversation.edits()
            ):
                raise ApiError(409, "A directive has edited that item. Drop it with another, or roll the session back.")
            message = conversation.messages[item.number]
            left = without_item(message.body, item.body)
            emptied = Message({"role": message.body["role"]}, message.capsules, "scratch")
            conversation.messages[item.number] = message._replace(body=left) if left else emptied
            conversation.cached = CachedPrompt()
            stored.rewritten = item.number
            await sessions.save(stored)
        return _shown(stored)

    return router


def _messages(items: list[Body]) -> list[Message]:
    if any(map(reference_in, items)):
        raise ApiError(400, "A conversation takes an item reference only in a response's `input`.", param="items")
    admit_items({"items": items}, "items")
    return list(map(Message, check_turn(Chat({}, messages_of(items)))))


def _shown(stored: Stored) -> ShownConversation:
    return ShownConversation(
        id=stored.row.id, created_at=int(stored.row.created_at), metadata=stored.conversation.metadata
    )
