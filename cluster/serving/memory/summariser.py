"""The model calls that memory makes for itself."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from memplane.cluster.serving.internal import Chat
from memplane.cluster.serving.memory.prompts import assemble
from memplane.memory import prompt, rows, summaries
from memplane.memory.prompt import Entry
from memplane.memory.store import Store, Summary
from memplane.storage.database import Row
from memplane.wire.errors import ApiError

LOOP_PENALTY = 0.5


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
        (choice,) = (await self.ask(tenant, entries, summaries.INSTRUCTION, fields))["choices"]
        if choice["finish_reason"] == "length":
            choice = await self._try_again(tenant, entries, fields)
        text = (choice["message"].get("content") or "").strip()
        if not text or choice["finish_reason"] == "length":
            problem = "did not finish its summary" if text else "wrote an empty summary"
            raise ApiError(502, f"The model {problem}. Give `text`, or set memory.summary_model.")
        return Summary(text, self._model, entries)

    async def _try_again(self, tenant: str, entries: Sequence[Entry], fields: Mapping[str, Any]) -> dict[str, Any]:
        """With more room, and a penalty for the loops into which small models fall."""
        ask = partial(self.ask, tenant, entries, summaries.INSTRUCTION)
        fields = {**fields, "max_tokens": summaries.SECOND_TRY_TOKENS, "frequency_penalty": LOOP_PENALTY}
        try:
            reply = await ask(fields)
        except ApiError as refusal:
            if refusal.status != 400:
                raise
            reply = await ask({**fields, "max_tokens": None})  # The context has less room than that, so all of it.
        return reply["choices"][0]

    async def ask(self, tenant: str, entries: Sequence[Entry], words: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        messages = [{"role": "system", "content": prompt.render(entries)}, {"role": "user", "content": words}]
        quoted = [dict(entry.ref) for entry in entries]
        return await self._chat(tenant, {**fields, "messages": messages, "quoted": quoted, "is_upkeep": True})
