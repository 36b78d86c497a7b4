"""Turns a conversation into its next prompt: the tokens that it had, and after a splice, where their KV lies."""

import asyncio
from collections.abc import Sequence

from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.sessions.context import Context
from memplane.cluster.serving.sessions.sender import MAX_HOLDERS, PreparedPrompt, Sender, chain_of
from memplane.memory.sessions.cached_prompt import CachedPrompt, Run, is_exact, shortened
from memplane.storage.records import digest_of
from memplane.wire.errors import ApiError

PAUSES_S = (0.1, 0.3)  # For the last turn's KV, which may still be on its way to the pool.
WORTH_WAITING_TOKENS = 256


def holds_for(context: Context) -> str:
    outdated = sorted([ref.id, ref.version] for ref in context.memory.outdated)
    return digest_of([context.fields["model"], context.fields.get("cache_salt"), outdated])


def stash_of(cached: CachedPrompt, first: int, end: int) -> Run | None:
    """For these tokens, once they have been computed."""
    if not cached.lineage or first >= end:
        return None
    return Run(first, end - first, digest_of([cached.lineage, first, cached.tokens[:end]])[:32], 0, first)


def tail_of(cached: CachedPrompt, end: int) -> Run | None:
    return stash_of(cached, cached.runs[-1].end if cached.runs else 0, end)


class Splicer:
    def __init__(self, sender: Sender, shards: ShardWatch) -> None:
        self._sender = sender
        self._shards = shards

    async def advance(self, context: Context, scratch: int | None = None) -> tuple[CachedPrompt, int | None]:
        """Its runs have no gap: the replacements are prefilled here. Also the first token of the message `scratch`."""
        conversation = context.conversation
        state = holds_for(context)
        old = conversation.cached
        # After a correction, all is computed afresh from the corrected words.
        holds = old.holds_for == state and context.options.cache == "on"
        is_splicing = holds and bool(old.splices) and not context.info.cache.why_not_spliced
        alignment = await context.align(old.tokens, await context.render(), finds_moves=is_splicing)
        if (count := len(alignment.tokens)) >= (limit := context.prompter.max_tokens):
            raise ApiError(
                400, f"The chat has {count} tokens, and the model's context is {limit}. Drop or summarize some."
            )
        new = CachedPrompt(holds_for=state, tokens=alignment.tokens, nodes=old.nodes, replica=old.replica)
        new.original = old.original if old.lineage else old.tokens
        scratch_from = None if scratch is None else await context.count_before(scratch, new.tokens)
        runs = old.carry_over(alignment) if is_splicing or (holds and old.lineage) else []
        runs = runs if scratch_from is None else shortened(runs, scratch_from)
        runs = await self._held(context, new, runs) if is_splicing else runs
        num_moved = sum(run.length for run in runs if run.position >= alignment.kept)
        for entry in map(conversation.log.__getitem__, old.splices):
            lost = max(entry.moved - num_moved, 0)
            entry.moved -= lost
            entry.recomputed += lost
            entry.mode = "splice" if not is_exact(runs) else "recompute"
        if is_exact(runs):
            new.original = []
        else:
            new.runs = runs
            owner = conversation.tag if context.stored else None
            reach = max((run.stored_at + run.length for run in runs if not run.stash), default=0)
            new.lineage = digest_of([owner, old.lineage, runs, new.original[:reach]]) if num_moved else old.lineage
            for first, end in zip([0, *(run.end for run in runs)], [run.position for run in runs], strict=False):
                if gap := stash_of(new, first, end):
                    await self._sender.prefill(context, PreparedPrompt(new, end, stash=gap))
        conversation.cached = new
        return new, scratch_from

    async def _held(self, context: Context, cached: CachedPrompt, runs: Sequence[Run]) -> list[Run]:
        """As far as the pool still has their KV."""
        held = await self._count(context, cached, runs)
        for pause_s in PAUSES_S:
            if sum(run.length for run in runs) - sum(run.length for run in held) > WORTH_WAITING_TOKENS:
                await asyncio.sleep(pause_s)
                held = await self._count(context, cached, runs)
        return held

    async def _count(self, context: Context, cached: CachedPrompt, runs: Sequence[Run]) -> list[Run]:
        info = context.info
        ends = dict[str | None, int]()
        for run in runs:
            ends[run.stash] = max(ends.get(run.stash, 0), run.stored_at + run.length)
        chains = [chain_of(context, info, cached, stash, end) for stash, end in ends.items()]
        seen = [node for keys in chains for node, _ in self._shards.view.holders.match(keys)]
        cached.nodes = list(dict.fromkeys([*cached.nodes[:1], *seen, *cached.nodes, info.node]))[:MAX_HOLDERS]
        counts = await asyncio.gather(*(self._shards.count(node, chains) for node in cached.nodes))
        reach = {stash: max(some) * info.cache.chunk_tokens for stash, *some in zip(ends, *counts, strict=True)}
        for index, run in enumerate(runs):
            if (length := reach[run.stash] - run.stored_at) < run.length:
                return [*runs[:index], *([run._replace(length=length)] if length > 0 else [])]
        return list(runs)
