"""The routes under /v1/sessions. A turn is a model request that names its session."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query

from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import After, IdempotencyKey, Limit, User, Viewing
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

SessionId = Annotated[str, Path(description="The session's id.")]


def session_routes(sessions: Sessions) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1/sessions", tags=["sessions"], route_class=FairRoute)
    store = sessions.store

    @router.post("", status_code=201)
    async def create_session(
        user: User, new: NewSession | None = None, idempotency_key: IdempotencyKey = None
    ) -> Session:
        """Create a session.

        Needs the role `use`. It answers 201. To take a turn, send a model request with the session's id as
        `memplane.session`, and only the new messages.
        """
        new = new or NewSession()
        conversation = Conversation(user.tenant, new.model or next(iter(sessions.models)), new.subject or "")
        conversation.policies = new.policies
        conversation.tools = new.tools
        conversation.messages = list(map(Message, new.messages))
        check_size(conversation)
        context = await sessions.context(conversation, None)
        if any(policy and policy.mode == "splice" for policy in (new.policies.cut_tool_output, new.policies.summarize)):
            need_splices(context.info)
        await context.check_messages()
        made = await asyncio.to_thread(store.create, conversation, idempotency_key, digest_of(new.model_dump()))
        return await asyncio.to_thread(get_session, made, user.viewer(new.subject))

    @router.get("")
    def list_sessions(
        viewer: Viewing,
        model: Annotated[str | None, Query(description="Only those whose last turn used this model name.")] = None,
        limit: Limit = 20,
        after: After = None,
    ) -> SessionPage:
        """List sessions without their messages, newest first.

        Needs the role `use`. A key that also has `curate` and names no subject lists every subject's.
        """
        return store.page(viewer, after, limit, model)

    @router.get("/{session_id}")
    def get_session(session_id: SessionId, viewer: Viewing) -> Session:
        """Show a session, with its messages as the model now sees them.

        Needs the role `use`.
        """
        stored = store.read(viewer, session_id)
        return Session(
            **dict(head_of(stored.row)), messages=stored.conversation.shown(store.recollect(stored.conversation))
        )

    @router.delete("/{session_id}")
    async def erase_session(
        session_id: SessionId,
        viewer: Viewing,
        dry_run: Annotated[bool, Query(description="Only say what it would take.")] = False,
    ) -> Erasure:
        """Erase a session, with its summaries and its KV.

        Needs the role `use`. Its forks stay. To take those too, give its id to `POST /v1/erasures`.
        """
        return await sessions.memory.report(await sessions.erase(viewer, session_id, dry_run), waits=True)

    @router.post("/{session_id}/directives")
    async def direct_session(session_id: SessionId, request: SessionDirectives, viewer: Viewing) -> AppliedPage:
        """Pin, drop, replace or summarise messages of a session.

        Needs the role `use`. Either all the directives are carried out or none is. It answers with their entries in the
        log. A session that is in the middle of a turn gives a 409.
        """
        entries = await sessions.direct(viewer, session_id, request)
        return AppliedPage(data=[entry.shown() for entry in entries], has_more=False)

    @router.get("/{session_id}/directives")
    def list_directives(
        session_id: SessionId,
        viewer: Viewing,
        limit: Limit = 100,
        after: Annotated[int, Query(ge=-1, description="For the next page, the last entry's `number`.")] = -1,
    ) -> AppliedPage:
        """List the directives that were carried out in a session, oldest first.

        Needs the role `use`.
        """
        entries = store.read(viewer, session_id).conversation.log[after + 1 :]
        return AppliedPage(data=[entry.shown() for entry in entries[:limit]], has_more=len(entries) > limit)

    @router.post("/{session_id}/fork", status_code=201)
    async def fork_session(
        session_id: SessionId,
        viewer: Viewing,
        fork: Fork | None = None,
        idempotency_key: IdempotencyKey = None,
    ) -> Session:
        """Make a new session that is as this one was when it had that many messages.

        Needs the role `use`. It answers 201. The fork has the pins of that time, and the two share their KV. They share
        spliced KV only if the fork takes all the messages.
        """
        parent = await asyncio.to_thread(store.read, viewer, session_id)
        count = (fork or Fork()).messages
        child = parent.conversation.fork(parent.row.num_messages if count is None else count)
        if len(child.messages) < parent.row.num_messages:
            child.cached = await (await sessions.context(child, None)).own_cached_prompt()
        made = await asyncio.to_thread(store.create, child, idempotency_key, digest_of([session_id, count]), parent.row)
        return await asyncio.to_thread(get_session, made, viewer)

    @router.post("/{session_id}/rollback")
    async def roll_back_session(session_id: SessionId, rollback: Rollback, viewer: Viewing) -> Session:
        """Take a session back to how it was when it had that many messages.

        Needs the role `use`. Later edits and pins are undone, so a message that was dropped since returns. Those that
        were made at exactly that length stay.
        """
        async with sessions.holding(viewer, session_id) as stored:
            conversation = stored.conversation
            removed = rollback.messages, len(conversation.messages)
            conversation.roll_back(rollback.messages)
            conversation.note("rollback", removed)
            await sessions.save(stored, warms=bool(conversation.pins()))
        return await asyncio.to_thread(get_session, session_id, viewer)

    return router
