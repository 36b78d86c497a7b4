"""The routes under /v1/sessions. A turn is a model request that names its session."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import IdempotencyKey, Limit, User, Viewing
from memplane.cluster.serving.sessions.editor import need_splices
from memplane.cluster.serving.sessions.service import Sessions
from memplane.memory.capsule import Erasure
from memplane.memory.sessions.conversation import Conversation, Message
from memplane.memory.sessions.schema import (
    AppliedPage,
    Fork,
    NewSession,
    Rollback,
    Session,
    SessionDirectives,
    SessionPage,
)
from memplane.memory.sessions.store import check_size, head_of
from memplane.storage.records import digest_of


def session_routes(sessions: Sessions) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/sessions", tags=["sessions"], route_class=FairRoute)
    store = sessions.store

    @router.post("", status_code=201)
    async def create_session(
        user: User, new: NewSession | None = None, idempotency_key: IdempotencyKey = None
    ) -> Session:
        new = new or NewSession()
        conversation = Conversation(user.tenant, new.model or next(iter(sessions.models)), new.subject or "")
        conversation.policies, conversation.tools, conversation.messages = (
            new.policies,
            new.tools,
            list(map(Message, new.messages)),
        )
        check_size(conversation)
        context = await sessions.context(conversation, None)
        if any(policy and policy.mode == "splice" for policy in (new.policies.cut_tool_output, new.policies.summarize)):
            need_splices(context.info)
        await context.check_messages()
        made = await asyncio.to_thread(store.create, conversation, idempotency_key, digest_of(new.model_dump()))
        return await asyncio.to_thread(get_session, made, user.viewer(new.subject))

    @router.get("")
    def list_sessions(viewer: Viewing, limit: Limit = 20, after: str | None = None) -> SessionPage:
        """Newest first. For the next page, pass the last id as `after`."""
        return store.page(viewer, after, limit)

    @router.get("/{session_id}")
    def get_session(session_id: str, viewer: Viewing) -> Session:
        stored = store.read(viewer, session_id)
        return Session(
            **dict(head_of(stored.row)), messages=stored.conversation.shown(store.recollect(stored.conversation))
        )

    @router.delete("/{session_id}")
    async def erase_session(session_id: str, viewer: Viewing, dry_run: bool = False) -> Erasure:
        """With its summaries and its KV. Its forks stay."""
        return await sessions.memory.report(await sessions.erase(viewer, session_id, dry_run), waits=True)

    @router.post("/{session_id}/directives")
    async def direct_session(session_id: str, request: SessionDirectives, viewer: Viewing) -> AppliedPage:
        """All or none."""
        entries = await sessions.direct(viewer, session_id, request)
        return AppliedPage(data=[entry.shown() for entry in entries], has_more=False)

    @router.get("/{session_id}/directives")
    def list_directives(
        session_id: str,
        viewer: Viewing,
        limit: Limit = 100,
        after: Annotated[int, Query(ge=-1)] = -1,
    ) -> AppliedPage:
        """Oldest first. For the next page, pass the last number as `after`."""
        entries = store.read(viewer, session_id).conversation.log[after + 1 :]
        return AppliedPage(data=[entry.shown() for entry in entries[:limit]], has_more=len(entries) > limit)

    @router.post("/{session_id}/fork", status_code=201)
    async def fork_session(
        session_id: str,
        viewer: Viewing,
        fork: Fork | None = None,
        idempotency_key: IdempotencyKey = None,
    ) -> Session:
        """A new session that is as this one was when it had that many messages. They share their KV."""
        parent, count = await asyncio.to_thread(store.read, viewer, session_id), (fork or Fork()).messages
        child = parent.conversation.fork(parent.row.num_messages if count is None else count)
        if len(child.messages) < parent.row.num_messages:
            child.basis = await (await sessions.context(child, None)).own_basis()
        made = await asyncio.to_thread(store.create, child, idempotency_key, digest_of([session_id, count]), parent.row)
        return await asyncio.to_thread(get_session, made, viewer)

    @router.post("/{session_id}/rollback")
    async def roll_back_session(session_id: str, rollback: Rollback, viewer: Viewing) -> Session:
        """To how it was when it had that many messages. Later directives are undone."""
        async with sessions.holding(viewer, session_id) as stored:
            conversation = stored.conversation
            removed = rollback.messages, len(conversation.messages)
            conversation.roll_back(rollback.messages)
            conversation.note("rollback", removed)
            await sessions.save(stored, warms=bool(conversation.pins()))
        return await asyncio.to_thread(get_session, session_id, viewer)

    return router
