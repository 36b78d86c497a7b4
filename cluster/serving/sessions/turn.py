"""One model request that has a session or directives, from its body to its saved reply."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING

from starlette.types import Send

from memplane.cluster.serving.content.templates import fit_to_template
from memplane.cluster.serving.memory import bodies
from memplane.cluster.serving.memory.prompts import assemble
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.sessions.context import INSTRUCTIONS, Context
from memplane.cluster.serving.sessions.new_messages import as_sent, check_turn, renumbered
from memplane.cluster.serving.sessions.readers import ReplyReader
from memplane.cluster.serving.sessions.recorder import Recorder
from memplane.cluster.serving.sessions.sender import PreparedPrompt, note_served
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.splicer import holds_for, tail_of
from memplane.engine.connector.options import ScopeStartTokens
from memplane.engine.protocols.translator import Chat, with_tools
from memplane.memory import prompt
from memplane.memory.access import Viewer
from memplane.memory.capsule import Ref
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Body, Conversation, LoggedDirective, Message
from memplane.memory.sessions.schema import EDITS, Directive
from memplane.memory.sessions.scopes import Scopes, find_openers
from memplane.memory.sessions.store import Stored
from memplane.storage.database import OUTAGES, outage_error
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.protocols.prompter import Prompter

_SHAPING = {"model", "tools", "tool_choice", "documents", "cache_salt", "reasoning_effort", "add_special_tokens"}
_SHAPING |= {"chat_template", "chat_template_kwargs", INSTRUCTIONS}
NewReader = Callable[[Scopes | None], ReplyReader]


@asynccontextmanager
async def take_turn(
    sessions: Sessions, viewer: Viewer, call: ModelCall, path: str, body: Body, send: Send, new_reader: NewReader
) -> AsyncIterator[Send]:
    """Gives `body` the tokens of the whole prompt. Yields where to send vLLM's answer to that."""
    async with _opened(sessions, viewer, call) as (conversation, stored):
        turn = await Turn.begin(
            sessions, call, conversation, stored, await read_chat(sessions, path, body, conversation)
        )
        async with turn.running(body):
            yield await turn.recorder(send, new_reader) if stored else send


async def count_turn(sessions: Sessions, viewer: Viewer, call: ModelCall, path: str, body: Body) -> int:
    """The tokens of its prompt. The session stays as it is."""
    conversation = _own_conversation(sessions, call)
    if call.options.session:
        conversation = (await asyncio.to_thread(sessions.store.read, viewer, call.options.session)).conversation
        conversation.id = None
    turn = await Turn.begin(sessions, call, conversation, None, await read_chat(sessions, path, body, conversation))
    return await turn.count()


async def read_chat(sessions: Sessions, path: str, body: Body, conversation: Conversation) -> Chat:
    """`body` gets the conversation's model and tools, if it has none."""
    body["model"] = body.get("model") or conversation.model
    if conversation.tools and "tools" not in body:
        body["tools"] = with_tools(path, conversation.tools)
    translator = sessions.translator(body["model"])
    fit_to_template(path, body, translator)
    chat = await translator.read(path, body)
    return chat._replace(messages=check_turn(chat))


@asynccontextmanager
async def _opened(
    sessions: Sessions, viewer: Viewer, call: ModelCall
) -> AsyncIterator[tuple[Conversation, Stored | None]]:
    if not call.options.session:
        yield _own_conversation(sessions, call), None
        return
    async with sessions.holding(viewer, call.options.session) as stored:
        call.subject = stored.conversation.subject
        yield stored.conversation, stored


def _own_conversation(sessions: Sessions, call: ModelCall) -> Conversation:
    return Conversation(call.tenant, next(iter(sessions.models)), call.options.subject or "")


class Turn:
    _sending: PreparedPrompt

    def __init__(self, sessions: Sessions, context: Context, call: ModelCall, chat: Chat) -> None:
        self._sessions = sessions
        self._context = context
        self._call = call
        self._chat = chat
        self._conversation = context.conversation
        self._first_new = len(self._conversation.messages)
        self._new_pins: set[str] = set()  # Of a request without a session.
        self.new = list(map(Message, chat.messages))
        self.counts_own_messages = not call.options.session
        """Its directives count the request's own messages or items, and not the conversation's."""

    @classmethod
    async def begin(
        cls, sessions: Sessions, call: ModelCall, conversation: Conversation, stored: Stored | None, chat: Chat
    ) -> "Turn":
        fields = {name: value for name, value in chat.fields.items() if name != INSTRUCTIONS}
        earlier = conversation.fields.get(INSTRUCTIONS) if call.options.session else None
        if instructions := earlier if chat.instructions is None else chat.instructions:
            fields[INSTRUCTIONS] = instructions
        about = {"request_id": call.id, "options": call.options, "may_be_refused": call.may_be_refused}
        return cls(sessions, await sessions.context(conversation, stored, fields, **about), call, chat)

    async def take_over(self, replies: Mapping[int, Sequence[Ref]]) -> None:
        """These new messages were copied from other sessions, where a model wrote them from those capsules."""
        for index, refs in sorted(replies.items()):
            self.new[index] = self.new[index]._replace(origin="model")
            for ref in refs:
                self._conversation.note_read(ref, self._first_new + index)
        if any(replies.values()):
            self._context.memory = await asyncio.to_thread(self._sessions.store.recollect, self._conversation)

    @asynccontextmanager
    async def running(self, body: Body) -> AsyncIterator[None]:
        self._sending = await self._prepare()
        if self._chat.starts is None:
            body |= deepcopy({**body, "messages": self._context.bodies()})  # vLLM changes what it is given.
        body["kv_transfer_params"] = {"prompt_token_ids": list(self._sending.cached.tokens)}
        yield
        if not self._call.served:
            await self._sessions.release(self._new_pins)

    async def count(self) -> int:
        await self._edit([each for each in self._directives() if each.op in EDITS])
        return len(await self._context.render())

    def _directives(self) -> Sequence[Directive]:
        directives = self._call.options.directives
        return renumbered(directives, self._chat, self._first_new) if self.counts_own_messages else directives

    async def _edit(self, directives: Sequence[Directive]) -> list[LoggedDirective]:
        """Adds the new messages, and returns the directives that are no edits."""
        sessions = self._sessions
        context = self._context
        conversation = self._conversation
        if context.fields["model"] != conversation.model:
            conversation.model = context.fields["model"]
            conversation.cached = CachedPrompt(splices=conversation.cached.splices)
        conversation.messages += self.new
        await self._add_capsules()
        if not context.stored:
            conversation.cached = CachedPrompt(holds_for=holds_for(context), tokens=await context.render())
        others = await sessions.edit(context, directives, self._first_new)
        await sessions.editor.follow_policies(context, self._first_new)
        if self._call.applied_edits is not None:
            self._call.applied_edits += await sessions.editor.manage(context, self._call.context_edits)
        if not any(slot.body for slot in context.slots()):
            raise ApiError(400, "No message is left to answer. Add one.", param="messages")
        return others

    async def _prepare(self) -> PreparedPrompt:
        sessions = self._sessions
        context = self._context
        conversation = self._conversation
        call = self._call
        first_entry = len(conversation.log)
        others = await self._edit(self._directives())
        scratches = [entry for entry in others if entry.op == "scratch" and entry.messages]
        cached, scratch_from = await sessions.splicer.advance(
            context, min((each.messages[0] for each in scratches if each.messages), default=None)
        )
        end = len(cached.tokens) if scratch_from is None else scratch_from
        for entry in scratches:
            entry.kept = end
            entry.dropped = len(cached.tokens) - end
        if pins := [entry for entry in others if entry in conversation.pins()]:
            await sessions.pinner.pin(context, cached, pins, end)
        if not context.stored:
            self._new_pins = await sessions.pinner.names(context, cached, pins, end)
            ended = await sessions.pinner.names(context, cached, [each for each in others if each.op == "release"], end)
            call.on_first_token = lambda replica: sessions.spawn(sessions.release(ended))

        sending = PreparedPrompt(
            cached,
            len(cached.tokens),
            context.entries(),
            tail_of(cached, end) if context.stored else None,
            scratch_from=scratch_from,
        )
        call.capsules = prompt.public_refs(sending.entries)
        call.directives = [entry.shown() for entry in conversation.log[first_entry:]]
        if self.counts_own_messages:
            call.directives = as_sent(call.directives, self._chat, self._first_new)
        sessions.sender.ready(context, call, sending)
        return sending

    async def recorder(self, send: Send, new_reader: NewReader, *, is_verbatim: bool = False) -> Send:
        """A verbatim reply keeps its thoughts, and may pass by the recorder as plain text."""
        scopes = None if is_verbatim else await self._find_scopes()
        if not is_verbatim:
            self._call.generated = []
        if not self.counts_own_messages:
            self._call.message_index = len(self._conversation.messages)
        reader = new_reader(scopes)

        async def save(reply: Body) -> bool:
            try:
                if self._context.stored:
                    await self._save(reply, reader, has_hidden=bool(scopes and scopes.has_hidden))
            except ApiError as refusal:
                self._call.refusal = refusal
            except OUTAGES as error:
                self._call.refusal = ApiError(503, f"{outage_error(error).message} Read the session first.")
            return not self._call.refusal

        return Recorder(send, reader, save)

    async def _find_scopes(self) -> Scopes | None:
        prompter = self._context.prompter
        fields = self._context.fields
        sending = self._sending
        # In JSON, a tag can only be part of a string.
        is_json = (fields.get("response_format") or {}).get("type") in ("json_object", "json_schema")
        is_json |= any((fields.get("structured_outputs") or {}).get(name) for name in ("json", "json_object"))
        is_open = fields.get("add_generation_prompt", True) and not prompter.parses_reasoning
        end = prompter.tokenizer.decode(sending.cached.tokens[-8:], skip_special_tokens=False) if is_open else ""
        scopes = None if is_json else Scopes(end, everywhere=self._conversation.policies.scopes)
        if prompter.parses_reasoning or (scopes and scopes.has_hidden):  # The reply may open with its thoughts.
            sending.scratch_from = sending.length if sending.scratch_from is None else sending.scratch_from
        elif scopes:
            sending.openers = await asyncio.to_thread(_openers, prompter)
        return scopes

    async def _save(self, reply: Body, reader: ReplyReader, *, has_hidden: bool) -> None:
        conversation = self._conversation
        call = self._call
        sending = self._sending
        cached = sending.cached
        note_served(sending, call.served[0])
        if sending.scratch_from is not None:
            cached.tokens = cached.tokens[: sending.scratch_from]
        elif not has_hidden:
            cached.tokens = [*cached.tokens, *(call.generated or ())]
        for entry in conversation.log[len(conversation.log) - len(call.directives) :]:
            for index in range(*entry.messages) if entry.op == "scratch" and entry.messages else ():
                body, capsules, _ = conversation.messages[index]
                conversation.messages[index] = Message({"role": body["role"]}, capsules, "scratch")
        conversation.note_reads(sending.entries, len(conversation.messages))
        conversation.messages.append(Message(reply, (), "model"))
        conversation.fields = {name: value for name, value in self._context.fields.items() if name in _SHAPING}
        assert self._context.stored
        await asyncio.to_thread(reader.before_saving, self._context.stored)
        await self._sessions.save(self._context.stored, warms=bool(conversation.pins()) and call.options.cache == "on")

    async def _add_capsules(self) -> None:
        """After the first turn they stand with its last message, so that the tokens before that stay as they were."""
        context = self._context
        conversation = self._conversation
        options = self._call.options
        prompts = self._sessions.memory.prompts
        if not (options.capsules or options.recall):
            return
        whose = (conversation.tenant, conversation.subject)
        limit = options.recall.limit if options.recall else 0
        recalled = list[str]()
        if limit:
            recalled = await prompts.recall(
                context.model, *whose, bodies.last_text({"messages": context.bodies()}), limit
            )
        entries = await asyncio.to_thread(
            assemble, self._sessions.memory.store.engine, *whose, options.capsules, recalled, limit
        )
        present = {entry.ref.id for entry in context.entries()}
        ids = [ref.id for ref in prompt.public_refs(entries) if ref.id not in present]
        if self.new and any(message.origin == "model" for message in conversation.messages):
            conversation.messages[-1] = conversation.messages[-1]._replace(capsules=ids)
        else:
            conversation.capsules |= dict.fromkeys(ids, len(conversation.messages))
        context.memory = await asyncio.to_thread(self._sessions.store.recollect, conversation)


@cache
def _openers(prompter: "Prompter") -> ScopeStartTokens:
    return find_openers(prompter.vocabulary())
