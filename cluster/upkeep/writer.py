"""The model calls that memory makes for itself: writing summaries, and warming what a correction has left cold."""

import asyncio
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from memplane.cluster.serving.memory.prompts import Prompts
from memplane.memory import prompt, rows, summaries
from memplane.memory.capsule import MAX_TEXT_CHARS
from memplane.memory.prompt import Entry
from memplane.memory.store import Store, Summary
from memplane.storage.database import Row
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
Chat = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
REMEMBERED_CONTEXTS = 1024
WARMED_PER_PURGE = 2
WAIT_FOR_REBUILD_S = 300.0
_SHAPING_FIELDS = ("model", "cache_salt", "chat_template_kwargs")


class _Context(NamedTuple):
    """How a recent prompt began."""

    tenant: str
    subject: str
    ids: tuple[str, ...]
    fields: str


class Writer:
    def __init__(self, store: Store, prompts: Prompts, chat: Chat, model: str) -> None:
        self._store, self._prompts, self._chat, self._model = store, prompts, chat, model
        self._recent: OrderedDict[_Context, frozenset[str]] = OrderedDict()  # With their tags.
        self._cold: OrderedDict[_Context, float] = OrderedDict()  # Since when.

    async def summarise(self, tenant: str, subject: str, sources: Sequence[Row]) -> Summary:
        """Raises ApiError."""
        entries = await asyncio.to_thread(self._prompts.assemble, tenant, subject, list(map(rows.ref_of, sources)))
        if not prompt.public_refs(prompt.quoted_entries(entries)):
            raise ApiError(400, "Its sources have no valid passage, so there is nothing to summarise. Choose others.")
        fields = {"model": self._model, "max_tokens": summaries.MAX_TOKENS, "temperature": 0}
        reply = await self._ask(tenant, entries, summaries.INSTRUCTION, fields)
        if not (text := (reply["choices"][0]["message"].get("content") or "").strip()[:MAX_TEXT_CHARS]):
            raise ApiError(502, "The model wrote an empty summary. Give `text`, or set memory.summary_model.")
        return Summary(text, self._model, entries)

    async def rebuild_one(self) -> bool:
        """Returns whether one was due."""
        if rebuild := await asyncio.to_thread(summaries.take_rebuild, self._store):
            old = rebuild.summary
            try:
                summary = await self.summarise(old.tenant, old.subject, rebuild.sources)
                await asyncio.to_thread(summaries.finish_rebuild, self._store, rebuild, summary)
            except ApiError as refusal:
                if refusal.status in (404, 409):  # A source has changed meanwhile.
                    await asyncio.to_thread(summaries.put_off, self._store, old, summaries.WAIT_FOR_SOURCES_S)
                elif refusal.status != 503:
                    logger.warning("The summary %s stays stale: its model answered %s.", old.id, refusal.status)
                    await asyncio.to_thread(summaries.put_off, self._store, old, None)
        return rebuild is not None

    def note_prompt(self, tenant: str, subject: str, entries: Sequence[Entry], body: Mapping[str, Any]) -> None:
        fields = json.dumps({name: body[name] for name in _SHAPING_FIELDS if name in body})
        context = _Context(tenant, subject, tuple(entry.ref.id for entry in entries), fields)
        self._cold.pop(context, None)
        self._recent[context] = frozenset(entry.tag for entry in entries)
        self._recent.move_to_end(context)
        if len(self._recent) > REMEMBERED_CONTEXTS:
            self._recent.popitem(last=False)

    def note_purge(self, tags: Collection[str], *, is_erasure: bool) -> None:
        purged = frozenset(tags)
        for index, context in enumerate([each for each, own in reversed(self._recent.items()) if own & purged]):
            del self._recent[context]
            if index < WARMED_PER_PURGE and not is_erasure:
                self._cold[context] = time.monotonic()
        while len(self._cold) > REMEMBERED_CONTEXTS:
            self._cold.popitem(last=False)

    async def warm_one(self) -> bool:
        """Returns whether to go on at once."""
        if not self._cold:
            return False
        context, since_s = self._cold.popitem(last=False)
        try:
            _, entries = await asyncio.to_thread(self._prompts.confirm, context.tenant, context.ids)
            await self._ask(context.tenant, entries, "Wait.", json.loads(context.fields) | {"max_tokens": 1})
        except rows.BeingRebuilt:
            if time.monotonic() - since_s < WAIT_FOR_REBUILD_S:
                self._cold[context] = since_s
            return False
        except ApiError:
            pass  # One of them is out of use, so no prompt will begin like this again.
        return True

    async def _ask(
        self, tenant: str, entries: Sequence[Entry], words: str, fields: Mapping[str, Any]
    ) -> dict[str, Any]:
        messages = [{"role": "system", "content": prompt.render(entries)}, {"role": "user", "content": words}]
        quoted = [dict(entry.ref) for entry in entries]
        reply = await self._chat(tenant, {**fields, "messages": messages, "quoted": quoted, "is_upkeep": True})
        if "error" in reply:
            raise ApiError(reply["error"]["code"], reply["error"]["message"])
        return reply
