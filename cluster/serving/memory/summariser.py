"""The model calls that memory makes for itself."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from memplane.cluster.serving.internal import Chat
from memplane.cluster.serving.memory.prompts import assemble
from memplane.memory import prompt, rows, summaries
from memplane.memory.capsule import MAX_TEXT_CHARS
from memplane.memory.prompt import Entry
from memplane.memory.store import Store, Summary
from memplane.storage.database import Row
from memplane.wire.errors import ApiError


class Summariser:
    def __init__(self, store: Store, chat: Chat, model: str) -> None:
        self._store = store
        self._chat = chat
        self._model = model

    async def summarise(self, tenant: str, subject: str, sources: Sequence[Row]) -> Summary:
        """Raises ApiError."""
        entries = await asyncio.to_thread(
            assemble, self._store.engine, tenant, subject, list(map(rows.ref_of, sources))
        )
        if not prompt.public_refs(prompt.quoted_entries(entries)):
            raise ApiError(400, "Its sources have no valid passage, so there is nothing to summarise. Choose others.")
        fields = {"model": self._model, "max_tokens": summaries.MAX_TOKENS, "temperature": 0}
        reply = await self.ask(tenant, entries, summaries.INSTRUCTION, fields)
        text = (reply["choices"][0]["message"].get("content") or "").strip()[:MAX_TEXT_CHARS]
        if not text:
            raise ApiError(502, "The model wrote an empty summary. Give `text`, or set memory.summary_model.")
        return Summary(text, self._model, entries)

    async def ask(self, tenant: str, entries: Sequence[Entry], words: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        messages = [{"role": "system", "content": prompt.render(entries)}, {"role": "user", "content": words}]
        quoted = [dict(entry.ref) for entry in entries]
        return await self._chat(tenant, {**fields, "messages": messages, "quoted": quoted, "is_upkeep": True})
