"""Pins that a caller asks for: each computes its prefix if need be, and has that node keep it in DRAM."""

import time
from collections.abc import Sequence

from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.model_call import ServedPrompt
from memplane.cluster.serving.sessions.context import Context
from memplane.cluster.serving.sessions.sender import PreparedPrompt, Sender
from memplane.kvpool.messages import Pin
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Conversation, LoggedDirective
from memplane.memory.sessions.schema import MAX_PINS, Directive
from memplane.storage.records import digest_of
from memplane.wire.errors import ApiError


def pin_names(conversation: Conversation) -> set[str]:
    return {f"{conversation.id}/{pin.number}" for pin in conversation.pins()}


class Pinner:
    def __init__(self, sender: Sender, shards: ShardWatch) -> None:
        self._sender = sender
        self._shards = shards

    def check(self, context: Context, directives: Sequence[Directive]) -> None:
        if not (spans := {each.messages for each in directives if each.op == "pin"}):
            return
        if context.options.cache == "off":
            raise ApiError(400, 'With "cache": "off" there is nothing to pin. Leave out one of them.')
        if reason := context.info.cache.why_not_pooled:
            raise ApiError(400, f"This model's KV cannot be pinned, because {reason}. Leave out the pin.")
        if len(spans | {pin.messages for pin in context.conversation.pins()}) > MAX_PINS:
            raise ApiError(409, f"A conversation has at most {MAX_PINS} pins. Release one.")

    async def pin(self, context: Context, cached: CachedPrompt, pins: Sequence[LoggedDirective], limit: int) -> None:
        """None reaches past `limit` tokens. The longest goes first: once it fits, the others cost nothing."""
        if not context.model.uses_pool:
            return
        cache = context.info.cache
        served = None
        lengths = [await self._length(context, cached, pin, limit) for pin in pins]
        for length, pin in sorted(zip(lengths, pins, strict=True), key=lambda each: -each[0]):
            if not cache.chunk_of(length) or (ttl_s := (pin.expires_at or 0) - time.time()) <= 0:
                continue
            entries = context.entries(pin.messages[1] if pin.messages else None)
            if cache.has_checkpoints:  # Each pin needs one at its own end.
                served = None
            served = served or await self._sender.prefill(
                context, PreparedPrompt(cached, length, entries, is_pinned=True, pools_reply=False)
            )
            name = self._name(context, cached, pin, length)
            pin.kept = cache.chunk_tokens * await self._hold(context, served, name, cache.chunk_of(length), ttl_s)
            pin.recomputed = max(length - served.report.reused.total, 0)

    async def names(
        self, context: Context, cached: CachedPrompt, entries: Sequence[LoggedDirective], limit: int
    ) -> set[str]:
        """Without a session, a pin is known by the prefix that it holds."""
        return {self._name(context, cached, each, await self._length(context, cached, each, limit)) for each in entries}

    async def _hold(self, context: Context, served: ServedPrompt, name: str, num_chunks: int, ttl_s: float) -> int:
        cache = context.info.cache
        pin = Pin(name, served.chunk_keys()[:num_chunks], cache.num_parts, ttl_s, with_checkpoint=cache.has_checkpoints)
        num_pinned = await self._shards.pin(served.node, pin)
        if not num_pinned:
            raise ApiError(503, "The pool did not take the KV that was to be pinned. Retry, and see `memplane status`.")
        await self._shards.unpin(name, but_on=served.node)
        return num_pinned

    async def _length(self, context: Context, cached: CachedPrompt, pin: LoggedDirective, limit: int) -> int:
        return min(await context.count_before(pin.messages[1] if pin.messages else None, cached.tokens), limit)

    def _name(self, context: Context, cached: CachedPrompt, pin: LoggedDirective, length: int) -> str:
        if context.stored:
            return f"{context.conversation.id}/{pin.number}"
        return digest_of([context.conversation.tenant, cached.holds_for, cached.tokens[:length]])
