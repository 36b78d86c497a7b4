"""Computes again the starts of recent prompts that a correction has left cold."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sql

from memplane.cluster.serving.memory.prompts import confirm
from memplane.cluster.serving.memory.summariser import Summariser
from memplane.memory import rows
from memplane.wire.errors import ApiError

REMEMBERED_PROMPTS = 1024
WARMED_PER_PURGE = 2
WAIT_FOR_REBUILD_S = 300.0
SHAPING_FIELDS = ("model", "cache_salt", "chat_template_kwargs")


class PromptStart(NamedTuple):
    tenant: str
    subject: str
    ids: tuple[str, ...]
    """Of its capsules."""
    fields: str
    """Its SHAPING_FIELDS, as JSON."""


class Warmer:
    def __init__(self, engine: sql.Engine, summariser: Summariser) -> None:
        self.cold: OrderedDict[PromptStart, float] = OrderedDict()  # Since when.
        self._engine = engine
        self._summariser = summariser
        self._recent: OrderedDict[PromptStart, frozenset[str]] = OrderedDict()  # With their tags.

    def note_prompt(self, start: PromptStart, tags: frozenset[str]) -> None:
        self.cold.pop(start, None)
        self._recent[start] = tags
        self._recent.move_to_end(start)
        if len(self._recent) > REMEMBERED_PROMPTS:
            self._recent.popitem(last=False)

    def note_purge(self, tags: Collection[str], *, is_erasure: bool) -> None:
        purged = frozenset(tags)
        for index, start in enumerate([each for each, own in reversed(self._recent.items()) if own & purged]):
            del self._recent[start]
            if index < WARMED_PER_PURGE and not is_erasure:
                self.cold[start] = time.monotonic()
        while len(self.cold) > REMEMBERED_PROMPTS:
            self.cold.popitem(last=False)

    async def warm_one(self) -> bool:
        """Returns whether to go on at once."""
        if not self.cold:
            return False
        start, since_s = self.cold.popitem(last=False)
        try:
            _, entries = await asyncio.to_thread(confirm, self._engine, start.tenant, start.ids)
            await self._summariser.ask(start.tenant, entries, "Wait.", json.loads(start.fields) | {"max_tokens": 1})
        except rows.BeingRebuilt:
            if time.monotonic() - since_s < WAIT_FOR_REBUILD_S:
                self.cold[start] = since_s
            return False
        except ApiError:
            pass  # One of them is out of use, so no prompt will begin like this again.
        return True
