"""Readies each prompt of a conversation for its replica: what it may load and leave, and how a purge will find that."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from memplane.cluster.serving.memory.service import Memory
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, ServedPrompt, Spliced, salt_of
from memplane.cluster.serving.request_log import RequestLog
from memplane.cluster.serving.sessions.context import Context
from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.connector.options import ScopeStartTokens
from memplane.engine.splice import Source, Stash
from memplane.kvpool.index.keys import KEY_BYTES, Key, KeyChain, part_keys
from memplane.memory import prompt, purge_log
from memplane.memory.prompt import Entry
from memplane.memory.purge_log import Mark, Place
from memplane.memory.sessions.cached_prompt import CachedPrompt, Run, shortened
from memplane.memory.sessions.policies import INSTRUCTING_ROLES
from memplane.memory.sessions.store import SessionStore
from memplane.wire.errors import ApiError

MAX_HOLDERS = 4


@dataclass
class PreparedPrompt:
    """One prompt. It is the first `length` tokens of `cached`."""

    cached: CachedPrompt
    length: int
    entries: Sequence[Entry] = ()
    stash: Run | None = None
    is_pinned: bool = False
    """Spliced KV is pooled whole only then. Otherwise it is put together again where it is needed."""
    scratch_from: int | None = None
    openers: ScopeStartTokens | None = None
    pools_reply: bool = True

    @property
    def runs(self) -> list[Run]:
        return shortened(self.cached.runs, self.length)


def chain_of(
    context: Context, info: ReplicaInfo, cached: CachedPrompt, stash: str | None, num_tokens: int
) -> list[Key]:
    """The keys of a stash, or else of the original, as far as that many tokens."""
    size = info.cache.chunk_tokens
    adapter = info.adapters.get(context.fields["model"])
    salt = salt_of(context.conversation.tenant, context.model.codec, context.fields.get("cache_salt"), stash)
    count = -(-num_tokens // size)
    chain = KeyChain(bytes.fromhex(info.cache.root), 1 if stash else size, salt=salt, adapter=adapter)
    chain.extend(range(count) if stash else cached.original[: count * size])
    return chain.keys


class Sender:
    def __init__(self, memory: Memory, sessions: SessionStore, log: RequestLog) -> None:
        self._memory = memory
        self._sessions = sessions
        self._log = log

    def ready(self, context: Context, call: ModelCall, sending: PreparedPrompt) -> None:
        call.subject = context.conversation.subject
        if lineage := sending.cached.lineage:
            call.spliced = Spliced(lineage, sum(run.length for run in sending.runs), sending.cached.replica)
        call.place = partial(self._place, context, sending)

    async def prefill(self, context: Context, sending: PreparedPrompt) -> ServedPrompt:
        """It is listed among the tenant's requests."""
        name = f"{context.request_id}/{uuid.uuid4().hex[:8]}"
        model = context.fields["model"]
        call = ModelCall(name, context.conversation.tenant, context.options, context.may_be_refused)
        self.ready(context, call, sending)
        generation = context.prompter.prefill(
            model, sending.cached.tokens[: sending.length], context.fields.get("cache_salt")
        )
        outer = CURRENT_CALL.set(call)
        try:
            async with aclosing(context.model.generate(generation)) as outputs:
                async for _ in outputs:
                    pass
        except ApiError as error:
            self._log.add(call, model, error.status, error.message)
            raise
        finally:
            CURRENT_CALL.reset(outer)
        self._log.add(call, model, 200)
        note_served(sending, call.served[0])
        return call.served[0]

    async def _place(
        self, context: Context, sending: PreparedPrompt, generation: Generation, info: ReplicaInfo, keys: Sequence[Key]
    ) -> Generation:
        generation = generation.with_options(
            is_pinned=sending.is_pinned, scratch_from=sending.scratch_from, openers=sending.openers
        )
        if not generation.options.use_cache:
            return generation
        if sending.cached.lineage:
            generation = await self._place_spliced(context, sending, generation, info)
        else:
            generation = await self._memory.marks.place(
                sending.entries, context.prompter.tokenizer, generation, info, keys
            )
            generation = await self._place_exact(context, generation, info, keys)
        if context.stored:
            generation = generation.with_options(quotes={**generation.options.quotes, context.conversation.tag: 0})
        return generation if sending.pools_reply else _pooling_at_most(generation, sending.length)

    async def _place_exact(
        self, context: Context, generation: Generation, info: ReplicaInfo, keys: Sequence[Key]
    ) -> Generation:
        """A session's KV is known by the chunk that ends its first message. All that it adds later follows that one."""
        if not context.stored or not info.cache.root:
            return generation
        first = next(
            (slot for slot in context.slots() if slot.body and slot.body["role"] not in INSTRUCTING_ROLES), None
        )
        chunk = info.cache.chunk_of(await context.count_before(first.end if first else None, generation.tokens))
        if chunk >= len(keys):  # The reply will fill that chunk, so its key is unknown.
            generation = _pooling_at_most(generation, len(generation.tokens))
        branch = keys[: chunk + 1] if chunk < len(keys) else [*keys, bytes(KEY_BYTES)]
        return generation if await self._note(context, info, branch) else generation.with_options(use_cache=False)

    async def _place_spliced(
        self, context: Context, sending: PreparedPrompt, generation: Generation, info: ReplicaInfo
    ) -> Generation:
        cached = sending.cached
        stash = None
        roots = []
        original = chain_of(context, info, cached, None, len(cached.original))
        sources = []
        for run in sending.runs:
            end = run.stored_at + run.length
            keys = (
                chain_of(context, info, cached, run.stash, end)
                if run.stash
                else original[: -(-end // info.cache.chunk_tokens)]
            )
            sources.append(Source(keys, run.stored_at, run.length, run.computed_at))
        if new := sending.stash:
            stash = Stash(chain_of(context, info, cached, new.stash, new.length), new.position, new.end)
            roots.append(stash.keys[0])
        if sending.is_pinned:
            whole = KeyChain(
                bytes.fromhex(info.cache.root),
                info.cache.chunk_tokens,
                salt=generation.prompt["cache_salt"],
                adapter=info.adapters.get(context.fields["model"]),
            )
            whole.extend(cached.tokens[: info.cache.chunk_tokens])
            roots += whole.keys
        # Moved KV remembers the capsules of messages that have been cut out, too.
        memory = context.memory
        entries = prompt.quoted_entries(
            [*(each for some in memory.entries.values() for each in some), *filter(None, [memory.seal])]
        )
        for root in roots:
            if not await self._note(context, info, [root]) or not await self._mark(context, info, entries, root):
                return generation.with_options(use_cache=False)
        return generation.with_options(
            sources=sources,
            stash=stash,
            holders=[node for node in cached.nodes if node != info.node],
            quotes=dict.fromkeys((entry.tag for entry in entries), 0),
            pooled_tokens=None if sending.is_pinned and sending.length >= info.cache.chunk_tokens else 0,
        )

    async def _note(self, context: Context, info: ReplicaInfo, branch: Sequence[Key]) -> bool:
        chains = [part_keys(branch, part) for part in range(info.cache.num_parts)]
        return not context.stored or await asyncio.to_thread(self._sessions.note_branches, context.stored, chains)

    async def _mark(self, context: Context, info: ReplicaInfo, entries: Sequence[Entry], root: Key) -> bool:
        keys = [part_keys([root], part)[0] for part in range(info.cache.num_parts)]
        marks = [Mark(entry.ref, entry.tag, keys, Place("", [], 0)) for entry in entries]
        return not marks or await asyncio.to_thread(
            purge_log.record, self._memory.store.engine, context.conversation.tenant, marks
        )


def note_served(sending: PreparedPrompt, served: ServedPrompt) -> None:
    cached = sending.cached
    cached.replica = served.replica
    cached.nodes = list(dict.fromkeys([served.node, *cached.nodes]))[:MAX_HOLDERS]
    if sending.stash:
        cached.runs = sorted([*cached.runs, sending.stash])


def _pooling_at_most(generation: Generation, num_tokens: int) -> Generation:
    limit = generation.options.pooled_tokens
    return generation.with_options(pooled_tokens=num_tokens if limit is None else min(limit, num_tokens))
