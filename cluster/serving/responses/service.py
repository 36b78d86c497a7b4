"""The state of the Responses API. A conversation is a session, and so is a chain of stored responses, which expires."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from starlette.types import Send

from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.responses.items import Item, list_items
from memplane.cluster.serving.responses.reader import ResponsesReader
from memplane.cluster.serving.responses.state import StateFields, items_of, reference_in, why_not_kept
from memplane.cluster.serving.sessions.new_messages import check_fields_of_turn, unfit_field
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.turn import Turn, read_chat
from memplane.engine.protocols.paths import RESPONSES_PATH
from memplane.engine.protocols.translator import Chat
from memplane.memory.access import Viewer
from memplane.memory.capsule import Ref
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Body, Conversation
from memplane.memory.sessions.responses import NewResponse, Referenced, ResponseStore
from memplane.memory.sessions.store import Stored
from memplane.storage.database import OUTAGES, Row
from memplane.storage.records import digest_of, new_id
from memplane.wire.errors import ApiError

UNANSWERED_S = 3600.0  # If its ingress dies in a new chain's first turn.


class Responses:
    def __init__(self, sessions: Sessions, days: float) -> None:
        self.store = ResponseStore(sessions.memory.store.engine)
        self._sessions = sessions
        self._kept_s = days * 24 * 3600

    def keeps_state(self, state: StateFields, call: ModelCall, body: Body) -> bool:
        """Settles `state.store`. Like OpenAI it stores unless told not to, but then only what it can."""
        has_references = any(map(reference_in, items_of(body)))
        continues = has_references or bool(state.previous_response_id or state.conversation or call.options.session)
        reason = why_not_kept(body)
        if reason and (state.store or continues):
            fix = 'Send "store": false, and all earlier items in full'
            raise ApiError(400, f"This request {reason}, so it cannot be stored or continue from state. {fix}.")
        if state.store and not self._kept_s:
            raise ApiError(400, 'This cluster stores no responses. Send "store": false.', param="store")
        if state.store is None:
            state.store = bool(self._kept_s) and not reason and not unfit_field(body, is_kept=True)
        return state.store or continues

    @asynccontextmanager
    async def take_turn(
        self, viewer: Viewer, call: ModelCall, state: StateFields, body: Body, send: Send
    ) -> AsyncIterator[Send]:
        """Gives `body` the tokens of the whole prompt. Yields where to send vLLM's answer to that."""
        sessions = self._sessions
        options = call.options
        check_fields_of_turn(RESPONSES_PATH, body, is_kept=True)
        if sum(map(bool, (state.previous_response_id, state.conversation, options.session))) > 1:
            raise ApiError(400, "Give only one of `previous_response_id`, `conversation` and `memplane.session`.")
        referenced = await self._resolve(call.tenant, options.subject or "", items_of(body))
        session_id = state.conversation_id or options.session
        stored: Stored | None = None
        async with AsyncExitStack() as stack:
            if session_id:
                stored = await stack.enter_async_context(sessions.holding(viewer, session_id))
                conversation = stored.conversation
            elif state.previous_response_id:
                previous = await asyncio.to_thread(
                    self.store.find, viewer, state.previous_response_id, "previous_response_id"
                )
                conversation, stored = await self._continue(stack, viewer, previous, stores=bool(state.store))
            else:
                conversation = Conversation(call.tenant, next(iter(sessions.models)), options.subject or "")
            call.subject = conversation.subject
            chat = await read_chat(sessions, RESPONSES_PATH, body, conversation)
            num_known = 0
            if state.store and not stored:
                stored = await self._find_chain(stack, viewer, call, chat)
                num_known = len(stored.conversation.messages) if stored else 0
                stored = stored or await self._start_chain(stack, conversation)
                conversation = stored.conversation

            turn = await Turn.begin(sessions, call, conversation, stored, chat)
            turn.counts_own_messages = not session_id
            del turn.new[:num_known]
            await turn.take_over(_replies_in(chat, referenced, num_known))
            body["request_id"] = new_id("resp")
            about: Body = {"store": bool(state.store), "previous_response_id": state.previous_response_id}
            about |= {"conversation": {"id": state.conversation_id}} if state.conversation else {}
            is_verbatim = not options.session and not conversation.policies.scopes
            keep = partial(self._keep, bool(state.store))
            reader = partial(ResponsesReader, about=about, keep=keep, keeps_thoughts=is_verbatim)
            async with turn.running(body):
                yield await turn.recorder(send, reader, is_verbatim=is_verbatim)

    async def _resolve(self, tenant: str, subject: str, items: list[Body]) -> dict[int, Referenced]:
        """Puts each stored item in the place of its reference. Returns them by their place."""
        ids = {place: name for place, item in enumerate(items) if (name := reference_in(item))}
        found = await asyncio.to_thread(self.store.referenced, tenant, subject, list(ids.values())) if ids else {}
        for place, name in ids.items():
            if name not in found:
                message = f"There is no item {name[:80]!r} of that subject. It was not stored, or is gone."
                raise ApiError(404, f'{message} Send it in full, as clients do with "store": false.', param="input")
            items[place] = dict(found[name].item)
        return {place: found[name] for place, name in ids.items()}

    def read(self, viewer: Viewer, response_id: str) -> tuple[Body, list[Item]]:
        """With the items before it. It blocks."""
        row = self.store.find(viewer, response_id)
        items = self.items(self._sessions.store.read(viewer, row.session_id).conversation)
        output = [item.body for item in items if item.number == row.number]
        return row.body | {"output": output}, [item for item in items if item.number < row.number]

    def items(self, conversation: Conversation) -> list[Item]:
        """It blocks."""
        assert conversation.id
        slots = conversation.slots(self._sessions.store.recollect(conversation))
        return list_items(conversation.id, slots, self.store.outputs(conversation.id))

    async def delete(self, viewer: Viewer, response_id: str) -> None:
        """Its messages stay only for a conversation, or for later responses that continue from them."""
        row = await asyncio.to_thread(self.store.find, viewer, response_id)
        async with self._sessions.holding(viewer, row.session_id) as stored:
            last = await asyncio.to_thread(self.store.last_other, row)
            if row.expires_at is None or (last is not None and last > row.number):
                await asyncio.to_thread(self.store.delete, row)
            elif last is None:
                await self._sessions.erase(viewer, row.session_id)
            else:
                stored.conversation.roll_back(last + 1)
                stored.conversation.forget_undone()
                stored.conversation.fields = {}
                stored.conversation.cached = CachedPrompt()
                await self._sessions.save(stored)

    async def _continue(
        self, stack: AsyncExitStack, viewer: Viewer, previous: Row, *, stores: bool
    ) -> tuple[Conversation, Stored | None]:
        """In its own chain if it is the last there, and otherwise in a copy."""
        if stores and previous.expires_at is not None and (stored := await self._hold_end(stack, viewer, previous)):
            return stored.conversation, stored
        parent = await asyncio.to_thread(self._sessions.store.read, viewer, previous.session_id)
        conversation = parent.conversation.fork(previous.number + 1)
        conversation.id = None
        conversation.cached = CachedPrompt()
        if not stores:
            return conversation, None
        stored = await self._start_chain(stack, conversation, parent.row)
        return stored.conversation, stored

    async def _find_chain(self, stack: AsyncExitStack, viewer: Viewer, call: ModelCall, chat: Chat) -> Stored | None:
        """Many clients send the whole conversation at each turn. It is stored only once."""
        options = call.options
        replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not replies or options.directives or options.capsules or options.recall:
            return None
        digest = await asyncio.to_thread(_digest, options.subject or "", chat.messages[: replies[-1] + 1])
        last = await asyncio.to_thread(self.store.find_by_history, call.tenant, digest)
        return await self._hold_end(stack, viewer, last) if last else None

    async def _hold_end(self, stack: AsyncExitStack, viewer: Viewer, response: Row) -> Stored | None:
        """None if another turn follows that response, or is under way."""
        async with AsyncExitStack() as own:
            with suppress(ApiError):
                stored = await own.enter_async_context(self._sessions.holding(viewer, response.session_id))
                if len(stored.conversation.messages) == response.number + 1:
                    stack.push_async_exit(own.pop_all())
                    return stored
        return None

    async def _start_chain(
        self, stack: AsyncExitStack, conversation: Conversation, parent: Row | None = None
    ) -> Stored:
        conversation.expires_at = time.time() + UNANSWERED_S
        stored = await stack.enter_async_context(self._sessions.holding_new(conversation, parent))
        stack.push_async_callback(self._give_up_if_unsaved, stored)
        return stored

    async def _give_up_if_unsaved(self, stored: Stored) -> None:
        if stored.holder:
            with suppress(*OUTAGES):
                await asyncio.shield(asyncio.to_thread(self.store.give_up_chain, stored.row.id))

    def _keep(self, stores: bool, stored: Stored, response: Body) -> None:
        conversation = stored.conversation
        digest = None
        if conversation.expires_at is not None:
            conversation.expires_at = time.time() + self._kept_s
            if not conversation.log and not conversation.capsule_ids():  # The same messages would give the same prompt.
                digest = _digest(conversation.subject, [message.body for message in conversation.messages])
        if stores:
            stored.response = NewResponse(response, len(conversation.messages) - 1, digest)


def _digest(subject: str, messages: Sequence[Body]) -> str:
    return digest_of([subject, messages])


def _replies_in(chat: Chat, referenced: Mapping[int, Referenced], first: int) -> dict[int, list[Ref]]:
    """The capsules under each referenced reply, by the index of its message among those from `first` on."""
    assert chat.starts
    replies: dict[int, list[Ref]] = {}
    for place, each in referenced.items():
        if (index := chat.starts[place + 1] - 1 - first) >= 0:
            replies.setdefault(index, []).extend(each.read)
    return replies
