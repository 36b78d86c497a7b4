"""One chat request that has a session or directives, from its body to its saved reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError
from starlette.types import Send

from memplane.cluster.serving.memory import bodies
from memplane.cluster.serving.memory.prompts import assemble
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.sessions.context import Context
from memplane.cluster.serving.sessions.recorder import Recorder
from memplane.cluster.serving.sessions.sender import Sending, note_served
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.sessions.splicer import holds_for, tail_of
from memplane.engine.connector.options import Openers
from memplane.memory import prompt
from memplane.memory.access import Viewer
from memplane.memory.sessions.basis import Basis
from memplane.memory.sessions.conversation import Body, Conversation, Message
from memplane.memory.sessions.schema import Messages
from memplane.memory.sessions.scopes import Scopes, find_openers
from memplane.storage.database import OUTAGES, outage_error
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.protocols.prompter import Prompter

CHAT_PATH = "/v1/chat/completions"
_SHAPING = {"model", "tools", "tool_choice", "documents", "cache_salt", "reasoning_effort", "add_special_tokens"}
_SHAPING |= {"chat_template", "chat_template_kwargs"}
_NEVER = ("echo", "return_prompt_text", "truncate_prompt_tokens")
_MESSAGES: TypeAdapter[list[Body]] = TypeAdapter(Messages)


@asynccontextmanager
async def take_turn(
    sessions: Sessions, viewer: Viewer, call: ModelCall, path: str, body: Body, send: Send
) -> AsyncIterator[Send]:
    """Makes `body` the whole request, with its tokens. Yields where to send vLLM's answer to that."""
    options, new = call.options, _check(call, path, body)
    async with AsyncExitStack() as stack:
        if options.session:
            stored = await stack.enter_async_context(sessions.holding(viewer, options.session))
            conversation = stored.conversation
            body["model"] = body.get("model") or conversation.model
            if conversation.tools and "tools" not in body:
                body["tools"] = conversation.tools
        else:
            body["model"] = body.get("model") or next(iter(sessions.models))
            stored, conversation = None, Conversation(call.tenant, body["model"], options.subject or "")
        fields = {name: value for name, value in body.items() if name != "messages"}
        about = {"request_id": call.id, "options": options, "may_be_refused": call.may_be_refused}
        turn = _Turn(sessions, await sessions.context(conversation, stored, fields, **about), call)
        sending = await turn.prepare(new)
        body |= deepcopy({**body, "messages": turn.context.bodies()})  # vLLM changes what it is given.
        body["kv_transfer_params"] = {"prompt_token_ids": list(sending.basis.tokens)}
        yield await turn.recorder(sending, send) if stored else send
        if not call.served:
            await sessions.release(turn.new_pins)


class _Turn:
    def __init__(self, sessions: Sessions, context: Context, call: ModelCall) -> None:
        self._sessions, self.context, self._call, self._conversation = sessions, context, call, context.conversation
        self.new_pins: set[str] = set()
        """Of a request without a session."""

    async def prepare(self, new: list[Body]) -> Sending:
        sessions, context, conversation, call = self._sessions, self.context, self._conversation, self._call
        first_new, first_entry = len(conversation.messages), len(conversation.log)
        if context.fields["model"] != conversation.model:
            conversation.model, conversation.basis = context.fields["model"], Basis(splices=conversation.basis.splices)
        conversation.messages += map(Message, new)
        await self._add_capsules(new)
        if not context.stored:
            conversation.basis = Basis(holds_for=holds_for(context), tokens=await context.render())
        others = await sessions.edit(context, call.options.directives, first_new)
        await sessions.editor.follow_policies(context, first_new)
        if not any(slot.body for slot in context.slots()):
            raise ApiError(400, "No message is left to answer. Add one.", param="messages")

        scratches = [entry for entry in others if entry.op == "scratch" and entry.messages]
        basis, scratch_from = await sessions.splicer.advance(
            context, min((each.messages[0] for each in scratches if each.messages), default=None)
        )
        end = len(basis.tokens) if scratch_from is None else scratch_from
        for entry in scratches:
            entry.kept, entry.dropped = end, len(basis.tokens) - end
        if pins := [entry for entry in others if entry in conversation.pins()]:
            await sessions.pinner.pin(context, basis, pins, end)
        if not context.stored:
            self.new_pins = await sessions.pinner.names(context, basis, pins, end)
            ended = await sessions.pinner.names(context, basis, [each for each in others if each.op == "release"], end)
            call.on_first_token = lambda replica: sessions.spawn(sessions.release(ended))

        sending = Sending(
            basis,
            len(basis.tokens),
            context.entries(),
            tail_of(basis, end) if context.stored else None,
            scratch_from=scratch_from,
        )
        call.capsules = prompt.public_refs(sending.entries)
        call.directives = [entry.shown() for entry in conversation.log[first_entry:]]
        sessions.sender.ready(context, call, sending)
        return sending

    async def recorder(self, sending: Sending, send: Send) -> Send:
        prompter, fields = self.context.prompter, self.context.fields
        # In JSON, a tag can only be part of a string.
        is_json = (fields.get("response_format") or {}).get("type") in ("json_object", "json_schema")
        is_json |= any((fields.get("structured_outputs") or {}).get(name) for name in ("json", "json_object"))
        is_open = fields.get("add_generation_prompt", True) and not prompter.parses_reasoning
        end = prompter.tokenizer.decode(sending.basis.tokens[-8:], skip_special_tokens=False) if is_open else ""
        scopes = None if is_json else Scopes(end, everywhere=self._conversation.policies.scopes)
        if prompter.parses_reasoning or (scopes and scopes.has_hidden):  # The reply may open with its thoughts.
            sending.scratch_from = sending.length if sending.scratch_from is None else sending.scratch_from
        elif scopes:
            sending.openers = await asyncio.to_thread(_openers, prompter)
        self._call.generated, self._call.message_index = [], len(self._conversation.messages)

        async def save(reply: Body) -> bool:
            try:
                await self._save(sending, reply, has_hidden=bool(scopes and scopes.has_hidden))
            except ApiError as refusal:
                self._call.refusal = refusal
            except OUTAGES as error:
                self._call.refusal = ApiError(503, f"{outage_error(error).message} Read the session first.")
            return not self._call.refusal

        return Recorder(send, scopes, save)

    async def _save(self, sending: Sending, reply: Body, *, has_hidden: bool) -> None:
        conversation, call, basis = self._conversation, self._call, sending.basis
        note_served(sending, call.served[0])
        if sending.scratch_from is not None:
            basis.tokens = basis.tokens[: sending.scratch_from]
        elif not has_hidden:
            basis.tokens = [*basis.tokens, *(call.generated or ())]
        for entry in call.directives:
            for index in range(*entry.messages) if entry.op == "scratch" and entry.messages else ():
                body, capsules, _ = conversation.messages[index]
                conversation.messages[index] = Message({"role": body["role"]}, capsules, "scratch")
        conversation.note_reads(sending.entries, len(conversation.messages))
        conversation.messages.append(Message(reply, (), "model"))
        conversation.fields = {name: value for name, value in self.context.fields.items() if name in _SHAPING}
        assert self.context.stored
        await self._sessions.save(self.context.stored, warms=bool(conversation.pins()) and call.options.cache == "on")

    async def _add_capsules(self, new: list[Body]) -> None:
        """After the first turn they stand with its last message, so that the tokens before that stay as they were."""
        context, conversation, options, prompts = (
            self.context,
            self._conversation,
            self._call.options,
            self._sessions.memory.prompts,
        )
        if not (options.capsules or options.recall):
            return
        whose, limit, recalled = (
            (conversation.tenant, conversation.subject),
            options.recall.limit if options.recall else 0,
            list[str](),
        )
        if limit:
            recalled = await prompts.recall(
                context.model, *whose, bodies.last_text({"messages": context.bodies()}), limit
            )
        entries = await asyncio.to_thread(
            assemble, self._sessions.memory.store.engine, *whose, options.capsules, recalled, limit
        )
        present = {entry.ref.id for entry in context.entries()}
        ids = [ref.id for ref in prompt.public_refs(entries) if ref.id not in present]
        if new and any(message.origin == "model" for message in conversation.messages):
            conversation.messages[-1] = conversation.messages[-1]._replace(capsules=ids)
        else:
            conversation.capsules |= dict.fromkeys(ids, len(conversation.messages))
        context.memory = await asyncio.to_thread(self._sessions.store.recollect, conversation)


@cache
def _openers(prompter: "Prompter") -> Openers:
    return find_openers(prompter.vocabulary())


def _check(call: ModelCall, path: str, body: Body) -> list[Body]:
    if path != CHAT_PATH:
        raise ApiError(400, f"Sessions and directives need {CHAT_PATH}. Send the request there.", param="memplane")
    refused = [name for name in _NEVER if body.get(name)]
    if call.options.session:
        refused += ["n"] * (body.get("n") not in (None, 1)) + ["continue_final_message"] * bool(
            body.get("continue_final_message")
        )
    if refused:
        raise ApiError(400, f"`{refused[0]}` does not go with a session or directives. Leave it out.", param=refused[0])
    if not isinstance(body.get("model") or "", str):
        raise ApiError(400, "`model` must be text. Take a name from /v1/models.", param="model")
    try:
        return _MESSAGES.validate_python(body.get("messages"))
    except ValidationError as error:
        where = ".".join(map(str, ("messages", *error.errors()[0]["loc"])))
        raise ApiError(400, f"{where}: {error.errors()[0]['msg']}.", param=where) from None
