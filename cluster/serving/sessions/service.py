"""Sessions and directives as one ingress runs them: who holds a session, and what goes on in the background."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.memory.service import Memory
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.serving.request_fields import find_model
from memplane.cluster.serving.request_log import RequestLog
from memplane.cluster.serving.sessions.context import Context
from memplane.cluster.serving.sessions.editor import Editor
from memplane.cluster.serving.sessions.pinner import Pinner, pin_names
from memplane.cluster.serving.sessions.sender import PreparedPrompt, Sender
from memplane.cluster.serving.sessions.splicer import Splicer, tail_of
from memplane.memory import erasure
from memplane.memory.access import Viewer
from memplane.memory.sessions.conversation import Body, Conversation, LoggedDirective
from memplane.memory.sessions.schema import DEFAULT_TTL_S, EDITS, Directive, SessionDirectives
from memplane.memory.sessions.store import HOLD_S, SessionStore, Stored, check_size
from memplane.storage.database import OUTAGES, Row
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.protocols.prompter import Prompter
    from memplane.engine.protocols.translator import Translator

logger = logging.getLogger(__name__)
LAST_STORE_S = 1.0  # A prompt's last chunks reach the pool within this of its end.


class Sessions:
    def __init__(
        self,
        memory: Memory,
        models: Mapping[str, ReplicaSet],
        prompters: Mapping[str, "Prompter"],
        shards: ShardWatch,
        log: RequestLog,
    ) -> None:
        """Both mappings are by alias, with the default first."""
        self.memory = memory
        self.models = models
        self._prompters = prompters
        self._shards = shards
        self.store = SessionStore(memory.store.engine)
        self.sender = Sender(memory, self.store, log)
        self.editor = Editor(memory, self.store, prompters[memory.summary_model])
        self.splicer = Splicer(self.sender, shards)
        self.pinner = Pinner(self.sender, shards)
        self._warming: dict[str, tuple[asyncio.Task[None], bool]] = {}  # With whether a turn should wait for it.
        self._tasks: set[asyncio.Task[None]] = set()

    def translator(self, model: object) -> "Translator":
        return find_model(self._prompters, model).translator

    async def context(
        self, conversation: Conversation, stored: Stored | None, fields: Body | None = None, **more: Any
    ) -> Context:
        """Without `fields`, it is shaped as its last turn was, and asks for no reply."""
        if fields is None:
            tools = {"tools": conversation.tools} if conversation.tools else {}
            fields = (conversation.fields or {"model": conversation.model, **tools}) | {"add_generation_prompt": False}
        model = fields["model"]
        prompter = find_model(self._prompters, model)
        more.setdefault("request_id", conversation.id or uuid.uuid4().hex)
        context = Context(conversation, stored, fields, prompter, self.models[model], **more)
        if conversation.uses_memory:
            context.memory = await asyncio.to_thread(self.store.recollect, conversation)
        return context

    @asynccontextmanager
    async def holding(self, viewer: Viewer, session_id: str) -> AsyncIterator[Stored]:
        """Nothing changes unless `save` is called within."""
        task, is_awaited = self._warming.get(f"{viewer.tenant}/{session_id}", (None, False))
        if task and is_awaited:  # It computes what this would have to.
            await asyncio.wait([task])
        async with self._keeping(await asyncio.to_thread(self.store.take, viewer, session_id)) as stored:
            yield stored

    @asynccontextmanager
    async def holding_new(self, conversation: Conversation, parent: Row | None) -> AsyncIterator[Stored]:
        async with self._keeping(await asyncio.to_thread(self.store.create_and_take, conversation, parent)) as stored:
            yield stored

    @asynccontextmanager
    async def _keeping(self, stored: Stored) -> AsyncIterator[Stored]:
        keeper = self.spawn(self._keep_holding(stored))
        before = pin_names(stored.conversation)
        try:
            yield stored
        finally:
            keeper.cancel()
            if stored.holder:
                await asyncio.shield(self.spawn(self._give_up(stored, pin_names(stored.conversation) - before)))

    async def save(self, stored: Stored, *, warms: bool = False) -> None:
        conversation = stored.conversation
        await asyncio.to_thread(self.store.save, stored)
        await self.release({f"{conversation.id}/{entry.number}" for entry in stored.pins} - pin_names(conversation))
        if warms:
            name = f"{conversation.tenant}/{conversation.id}"
            earlier, _ = self._warming.get(name, (None, False))
            task = self.spawn(self._warm(name, stored.row.tenant, stored.row.id, earlier))
            self._warming[name] = task, conversation.cached.is_behind

    async def erase(self, viewer: Viewer, session_id: str, dry_run: bool = False) -> erasure.Record:
        stored = await asyncio.to_thread(self.store.read, viewer, session_id)
        record = await self.memory.write(erasure.erase_session, self.memory.store, viewer.tenant, session_id, dry_run)
        if not dry_run:
            await self.release(pin_names(stored.conversation))
        return record

    async def release(self, names: set[str]) -> None:
        await asyncio.gather(*map(self._shards.unpin, names))

    async def edit(self, context: Context, directives: Sequence[Directive], first_new: int) -> list[LoggedDirective]:
        """Carry out the edits, and log the other directives, which it returns."""
        conversation = context.conversation
        self.pinner.check(context, directives)
        await self.editor.apply(context, directives, first_new)
        others = [each for each in directives if each.op not in EDITS]
        entries = [conversation.note(each.op, each.messages) for each in others]
        for each, entry in zip(others, entries, strict=True):
            entry.expires_at = entry.created_at + (each.ttl_s or DEFAULT_TTL_S) if each.op == "pin" else None
        check_size(conversation, context.stored.row if context.stored else None)
        return entries

    async def direct(self, viewer: Viewer, session_id: str, request: SessionDirectives) -> list[LoggedDirective]:
        async with self.holding(viewer, session_id) as stored:
            conversation = stored.conversation
            context = await self.context(conversation, stored)
            others = await self.edit(context, request.directives, len(conversation.messages))
            conversation.note_reads(context.entries())
            if pins := [entry for entry in others if entry in conversation.pins()]:
                cached, _ = await self.splicer.advance(context)
                await self.pinner.pin(context, cached, pins, len(cached.tokens))
            ops = {each.op for each in request.directives}
            await self.save(stored, warms="prefetch" in ops or (request.warm and not ops.isdisjoint(EDITS)))
        return conversation.log[len(stored.log) :]

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _warm(self, name: str, tenant: str, session_id: str, earlier: asyncio.Task[None] | None) -> None:
        """Compute the session as it stands, or load it, and move its pins there."""
        stored = None
        try:
            if earlier:
                await asyncio.wait([earlier])
            stored = await asyncio.to_thread(self.store.read, Viewer(tenant), session_id)
            context = await self.context(stored.conversation, stored, may_be_refused=False)
            is_edited = stored.conversation.cached.is_behind
            cached, _ = await self.splicer.advance(context)
            pins = [pin.model_copy() for pin in stored.conversation.pins()]
            if cached.tokens and (is_edited or not pins or all(pin.messages for pin in pins)):
                stash = tail_of(cached, len(cached.tokens)) if is_edited else None
                await self.sender.prefill(
                    context, PreparedPrompt(cached, len(cached.tokens), context.entries(), stash, pools_reply=False)
                )
            if is_edited:
                await asyncio.to_thread(self.store.save_warmed, stored)
            await self.pinner.pin(context, cached, pins, len(cached.tokens))
            if pins:  # One may have been released meanwhile.
                now = await asyncio.to_thread(self.store.read, Viewer(tenant), session_id)
                await self.release(pin_names(stored.conversation) - pin_names(now.conversation))
        except (ApiError, *OUTAGES) as error:
            logger.warning(
                "The session %s was not warmed or pinned: %s",
                session_id,
                getattr(error, "status", type(error).__name__),
            )
        finally:
            if self._warming.get(name, [None])[0] is asyncio.current_task():
                del self._warming[name]
            if stored:
                self.spawn(self._purge_if_erased(stored))

    async def _keep_holding(self, stored: Stored) -> None:
        while True:
            await asyncio.sleep(HOLD_S / 5)
            with suppress(*OUTAGES):
                await asyncio.to_thread(self.store.keep_holding, stored)

    async def _give_up(self, stored: Stored, new_pins: set[str]) -> None:
        with suppress(*OUTAGES):
            await asyncio.to_thread(self.store.release, stored)
        await self.release(new_pins)
        self.spawn(self._purge_if_erased(stored))

    async def _purge_if_erased(self, stored: Stored) -> None:
        if stored.new_branches:
            await asyncio.sleep(LAST_STORE_S)
            with suppress(*OUTAGES):
                await self.memory.write(self.store.purge_if_erased, stored)
