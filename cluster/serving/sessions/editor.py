"""Carries out `drop`, `replace` and `summarize`, and a session's policies, on a conversation that is not yet saved."""

import asyncio
import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from memplane.cluster.serving.memory.service import Memory
from memplane.cluster.serving.sessions.context import Context
from memplane.engine.channel.messages import ReplicaInfo
from memplane.memory import prompt, summaries
from memplane.memory.capsule import Author, NewCapsule
from memplane.memory.sessions import policies, transcripts
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.context_edits import ClearToolUses, Compact, ContextEdit
from memplane.memory.sessions.conversation import Body, overlap, text_of
from memplane.memory.sessions.schema import EDITS, Directive, Mode, Summarize
from memplane.memory.sessions.store import SessionStore
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.protocols.prompter import Prompter

logger = logging.getLogger(__name__)


def need_splices(info: ReplicaInfo) -> None:
    if reason := info.cache.why_not_spliced:
        raise ApiError(400, f'This model cannot splice, because {reason}. Use "mode": "recompute".', param="mode")


class Editor:
    def __init__(self, memory: Memory, sessions: SessionStore, summariser: "Prompter") -> None:
        self._memory = memory
        self._sessions = sessions
        self._summariser = summariser

    async def apply(self, context: Context, directives: Sequence[Directive], first_new: int) -> None:
        """It checks them all first. The messages from `first_new` on came with them."""
        context.conversation.check(directives, first_new, context.slots())
        if any(each.mode == "splice" for each in directives):
            need_splices(context.info)
        for each in directives:
            if each.op in EDITS and each.messages:
                await self._edit(context, each.op, each.messages, each.mode or "recompute", content=each.content)

    async def follow_policies(self, context: Context, first_new: int) -> None:
        conversation = context.conversation
        cutting = conversation.policies.cut_tool_output
        summarising = conversation.policies.summarize
        if cutting and (indices := policies.tool_output_to_cut(cutting, context.slots(), conversation.pins())):
            span = (indices[0], indices[-1] + 1)
            cut_to = dict.fromkeys(indices, cutting.keep_chars)
            await self._edit(context, "cut", span, cutting.mode, source="policy", cut_to=cut_to)
        if summarising and len(await context.render()) > summarising.at * context.prompter.max_tokens:
            for span in policies.ranges_to_summarize(summarising, context.slots(), conversation.pins(), first_new):
                try:
                    await self._edit(context, "summarize", span, summarising.mode, source="policy")
                except ApiError as refusal:
                    if refusal.status != 502:
                        raise
                    logger.warning("The session %s keeps its messages. %s", conversation.id, refusal.message)

    async def manage(self, context: Context, edits: Sequence[ContextEdit]) -> list[Body]:
        """Anthropic's edits. Returns the `applied_edits` of its reply."""
        applied = []
        for edit in edits:
            if isinstance(edit, ClearToolUses):
                applied += await self._clear_tool_uses(context, edit)
            elif isinstance(edit, Compact) and len(await context.render()) > edit.trigger_tokens:
                conversation = context.conversation
                end = len(conversation.messages)
                for span in policies.ranges_to_summarize(Summarize(), context.slots(), conversation.pins(), end):
                    await self._edit(context, "summarize", span, "recompute")
        return applied

    async def _clear_tool_uses(self, context: Context, edit: ClearToolUses) -> list[Body]:
        uses = policies.tool_uses(context.slots())
        size = len(uses) if edit.trigger.type == "tool_uses" else len(await context.render())
        cleared = policies.tool_uses_to_clear(edit, uses, context.conversation.pins())
        if size <= edit.trigger.value or not cleared:
            return []
        emptied = [use.call for use in cleared if edit.clears_input_of(use.call["function"].get("name"))]
        if edit.clear_at_least:
            texts = [text_of(use.result.body or {}) for use in cleared]
            texts += [str(call["function"].get("arguments")) for call in emptied]
            if (
                len(await asyncio.to_thread(context.prompter.tokenizer.encode, "".join(texts)))
                < edit.clear_at_least.value
            ):
                return []
        before = len(await context.render())
        span = min(use.call_index for use in cleared), cleared[-1].result.end
        cut_to = {use.result.first: 0 for use in cleared}
        await self._edit(
            context, "cut", span, "recompute", cut_to=cut_to, emptied_calls=[str(call.get("id")) for call in emptied]
        )
        num_tokens = max(before - len(await context.render()), 0)
        return [{"type": edit.type, "cleared_tool_uses": len(cleared), "cleared_input_tokens": num_tokens}]

    async def _edit(self, context: Context, op: str, span: tuple[int, int], mode: Mode, **fields: Any) -> None:
        conversation = context.conversation
        before = await context.render()
        made = await self._summarise(context, span) if op == "summarize" else {}
        entry = conversation.note(op, span, mode=mode, capsules=list(made), transcripts=list(made.values()), **fields)
        if made:
            context.memory = await asyncio.to_thread(self._sessions.recollect, conversation)
        tokens, entry.kept, moves = await context.align(before, await context.render(), finds_moves=True)
        num_later = sum(move.length for move in moves)
        entry.dropped = len(before) - entry.kept - num_later
        entry.moved = num_later if mode == "splice" else 0
        entry.recomputed = len(tokens) - entry.kept - entry.moved
        if mode == "splice":
            conversation.cached.splices.append(entry.number)
        else:  # Nothing inexact may stay, not even a reply's own spelling in tokens.
            conversation.cached = CachedPrompt(splices=conversation.cached.splices)

    async def _summarise(self, context: Context, span: tuple[int, int]) -> dict[str, str]:
        """One summary for each piece that the model can read at once, with its transcript."""
        conversation = context.conversation
        slots = context.slots()
        replaced = [slot for slot in slots if span[0] <= slot.first < span[1]]
        entries = set(context.entries(span[1])).difference(*(slot.summaries for slot in slots if slot.first < span[0]))
        read = {ref for ref, each in conversation.reads.items() if overlap((each.first, each.end), span)}
        read -= {context.memory.seal.ref} if context.memory.seal else set()
        sources = sorted(
            {*prompt.public_refs(entries), *read.difference(context.memory.outdated)}, key=lambda ref: ref.id
        )
        pieces = await asyncio.to_thread(transcripts.divide, transcripts.transcribe(replaced), self._fits)
        if not pieces:
            raise ApiError(400, f"The range {list(span)} has no message left to summarise. Choose another.")
        author = Author(conversation.tenant, may_curate=False)
        made = {}
        for piece in pieces:
            ref, subject, known = await self._memory.write(
                transcripts.write, self._memory.store, conversation, piece, sources
            )
            new = NewCapsule(subject=subject, depends_on=[ref])
            made[known or (await self._memory.add(author, new, None)).id] = ref.id
        return made

    def _fits(self, text: str) -> bool:
        count = len(self._summariser.tokenizer.encode(json.dumps(text, ensure_ascii=False)))
        limit = self._summariser.max_tokens
        return count <= max(limit - 2 * summaries.MAX_TOKENS, limit // 2)
